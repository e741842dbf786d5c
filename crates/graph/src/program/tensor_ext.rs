//! Exposes composite ops as methods of `Tensor`.

use tensor_core::{Position, Tensor};

use super::resize::try_resize_u8;
use crate::{Axes, Dim, Dims, Expr, Extent, Graph, Interpolation, Result, Sliding};

mod sealed {
    pub trait Sealed {
        #[doc(hidden)]
        fn as_tensor(&self) -> &tensor_core::Tensor;
    }
}

impl sealed::Sealed for Tensor {
    fn as_tensor(&self) -> &Tensor {
        self
    }
}

impl TensorFormulas for Tensor {}

/// `name(tensors; other arguments)`, in the order in which the method of [`Expr`] takes them.
macro_rules! define_tensor_ops {
    ($(#[$doc:meta])* $($name:ident($($tensor:ident),*; $($argument:ident: $type:ty),*);)*) => {
        $(#[$doc])*
        pub trait TensorFormulas: sealed::Sealed {
            /// Evaluates [`Expr::resize`] on a tensor. Images of u8 have a dedicated kernel.
            ///
            /// # Errors
            /// If the dtype or `size` is invalid, or allocation fails.
            #[track_caller]
            fn resize(&self, size: impl Into<Dims>, interpolation: Interpolation) -> Result<Tensor> {
                let (x, size) = (self.as_tensor(), size.into());
                match try_resize_u8(x, &size, interpolation)? {
                    Some(resized) => Ok(resized),
                    None => Graph::new().constant(x).resize(size, interpolation).value(),
                }
            }
        $(
            #[doc = concat!("Evaluates [`Expr::", stringify!($name), "`] on tensors.")]
            ///
            /// # Errors
            /// If a dtype, a shape, an argument or a value is invalid, or allocation fails.
            #[track_caller]
            fn $name(&self, $($tensor: &Tensor,)* $($argument: $type),*) -> Result<Tensor> {
                let g = Graph::new();
                Expr::$name(g.constant(self.as_tensor()), $(g.constant($tensor),)* $($argument),*).value()
            }
        )*}
    };
}

define_tensor_ops! {
    /// Composite ops on tensors, which share their definitions with [`Expr`]. Each call evaluates
    /// one primitive at a time, so a [`Program`](crate::Program) is faster.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let x = Tensor::from_vec(vec![1.0, 3.0], [2])?;
    /// let finer = x.resize([3], Interpolation::linear().align_corners(true))?;
    /// assert_eq!(finer.to_vec::<f64>()?, [1.0, 2.0, 3.0]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    conv(weights; sliding: Sliding);
    conv_transpose(weights; sliding: Sliding);
    max_pool(; size: impl Into<Extent>, sliding: Sliding);
    avg_pool(; size: impl Into<Extent>, sliding: Sliding);
    grid_sample(grid; interpolation: Interpolation);
    affine_grid(; size: impl Into<Dims>, interpolation: Interpolation);

    fftshift(; axes: impl Into<Axes>);
    ifftshift(; axes: impl Into<Axes>);
    stft(window; hop: usize);
    istft(window; hop: usize);
    dct(; axis: impl Position);
    idct(; axis: impl Position);
    dct_ortho(; axis: impl Position);
    idct_ortho(; axis: impl Position);

    roll(; axis: impl Position, shift: impl Into<Dim>);
    diff(; axis: impl Position);
    cross(other;);
    kron(other;);
    diag(; offset: isize);
    diag_embed(; offset: isize);
    trapezoid(x; axis: impl Position);
    expm(;);
    median(; axes: impl Into<Axes>);
    quantile(; q: f64, axes: impl Into<Axes>);
    searchsorted(values;);
    searchsorted_right(values;);
    interp(xs, ys;);
    bincount(; len: impl Into<Dim>);
    histogram(edges;);
    segment_sum(ids; count: impl Into<Dim>);
    segment_mean(ids; count: impl Into<Dim>);
    segment_max(ids; count: impl Into<Dim>);
    segment_softmax(ids; count: impl Into<Dim>);

    digamma(;);
    polygamma(; order: usize);
    i0(;);
    i1(;);
    i0e(;);
    i1e(;);
    logaddexp(other;);
    xlogy(other;);
    bessel_j(; order: usize);
    ndtr(;);
    ndtri(;);
    betainc(b, x;);
}
