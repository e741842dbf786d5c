//! Slices whose start is known only at run time. They are built from `take` and `scatter`.

use tensor_core::DType::I64;

use crate::error::ensure;
use crate::ir::Op;
use crate::{Dim, Dims, Expr, Result, ScatterMode};

impl<'g> Expr<'g> {
    /// Returns the block of shape `sizes` that begins at `starts`, as JAX's `dynamic_slice` does.
    /// `starts` has one integer of rank 0 for each axis. The run fails unless each is in
    /// `0..=dim - size`: a start is neither wrapped nor clamped.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let x = g.arange(I64, 12).reshape([3, 4]);
    /// let block = x.dynamic_slice([g.scalar(I64, 1), g.scalar(I64, 2)], [2, 2]);
    /// assert_eq!(block.value()?.to_vec::<i64>()?, [6, 7, 10, 11]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn dynamic_slice(self, starts: impl AsRef<[Self]>, sizes: impl Into<Dims>) -> Self {
        self.graph.define("dynamic_slice", || {
            let sizes = sizes.into();
            let Block { source, axis, indices } =
                Block::locate(self, starts.as_ref(), &sizes, "`sizes`")?;
            Ok(source.take(axis, indices).reshape(sizes))
        })
    }

    /// Returns a copy with `update` written where [`dynamic_slice`](Self::dynamic_slice) would
    /// read a block of its shape. A loop's carry is updated in place.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let x = g.zeros(I64, [4]).dynamic_update_slice(g.ones(I64, [2]), [g.scalar(I64, 1)]);
    /// assert_eq!(x.value()?.to_vec::<i64>()?, [0, 1, 1, 0]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn dynamic_update_slice(self, update: Self, starts: impl AsRef<[Self]>) -> Self {
        self.graph.define("dynamic_update_slice", || {
            let (dtype, update_dtype) = (self.dtype()?, update.dtype()?);
            ensure!(dtype == update_dtype, "`update` must have dtype {dtype}, got {update_dtype}");
            let Block { source, axis, indices } =
                Block::locate(self, starts.as_ref(), &update.shape()?, "the shape of `update`")?;
            let shape = source.shape()?.with_dim(axis, indices.dim(0));
            let operands =
                [indices.align_to_axis(source, axis).broadcast_to(&shape), update.reshape(&shape)];
            let scatter = Op::Scatter { axis, mode: ScatterMode::Replace };
            Ok(source.apply_op(scatter, &operands)?.reshape(self.shape()?))
        })
    }
}

/// A block of a tensor, as indices along one axis of a reshaped tensor.
struct Block<'g> {
    /// The tensor, with the axes from the first to the last partly covered one merged into `axis`.
    source: Expr<'g>,
    axis: usize,
    /// Of rank 1.
    indices: Expr<'g>,
}

impl<'g> Block<'g> {
    /// `sizes_name` is the name of `sizes` in error messages.
    fn locate(x: Expr<'g>, starts: &[Expr<'g>], sizes: &Dims, sizes_name: &str) -> Result<Self> {
        let (g, shape) = (x.graph, x.shape()?);
        let rank = shape.len();
        ensure!(
            starts.len() == rank,
            "`starts` must have one index for each axis of shape {shape}, got {}",
            starts.len()
        );
        let fits =
            |axis: usize| !sizes[axis].is_negative() && !(shape[axis] - sizes[axis]).is_negative();
        ensure!(
            sizes.len() == rank,
            "{sizes_name} must have the rank of shape {shape}, got {sizes}"
        );
        ensure!((0..rank).all(fits), "{sizes_name} must fit in shape {shape}, got {sizes}");
        let is_partial = |axis: &usize| sizes[*axis] != shape[*axis];
        let merged = (0..rank).find(is_partial).unwrap_or(0)
            ..(0..rank).rfind(is_partial).map_or(0, |last| last + 1);

        let (mut offset, mut positions) = (g.scalar(I64, 0), g.zeros(I64, [1]));
        let mut stride = Dim::ONE;
        for (axis, start) in starts.iter().enumerate().rev() {
            let ty = start.ty()?;
            ensure!(
                ty.dtype.is_integer() && ty.shape.is_empty(),
                "`starts[{axis}]` must be an integer of rank 0, got {ty}"
            );
            if is_partial(&axis) || start.as_splat_f64() != Some(0.0) {
                // Outside `merged`, a valid start is 0. Adding it keeps its bounds check live.
                offset += start.check_index_bounds(shape[axis] - sizes[axis] + 1) * stride;
            }
            if merged.contains(&axis) {
                let steps = g.arange(I64, sizes[axis]) * stride;
                positions = (steps.unsqueeze(1) + positions).flatten(0);
                stride = stride * shape[axis];
            }
        }
        let source = x.reshape(shape.splice(merged.clone(), &[stride]));
        Ok(Self { source, axis: merged.start, indices: positions + offset })
    }
}
