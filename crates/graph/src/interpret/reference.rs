//! Matmul and convolution for the reference interpreter, by ndarray and matrixmultiply in f64.
//! They share no code with the production kernels, so tests can compare the two.

use std::num::Wrapping;

use ndarray::{Array, Array3, ArrayView2, ArrayView3, ArrayViewMut2, Dimension, Ix3, Ix4, Ix5};
use ndarray::{Slice, s};
use tensor_core::DType::{F64, I64};
use tensor_core::{DType, Shape, Tensor};

use super::evaluate_op;
use crate::Result;
use crate::ir::{Op, RandomKey, Window};

/// Evaluates one primitive like [`evaluate_op`], but without the production GEMM.
pub(super) fn evaluate_reference_op(
    op: &Op,
    operands: &[Tensor],
    dtype: DType,
    shape: &Shape,
    key: RandomKey,
) -> Result<Tensor> {
    let is_empty = shape.contains(&0) || operands.iter().any(Tensor::is_empty);
    let result = match (op, operands) {
        (
            Op::MatMul | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. },
            _,
        ) if is_empty => Tensor::zeros(dtype, shape)?,
        (Op::MatMul, [a, b]) if dtype.is_float() => matmul_float_tensors(a, b)?,
        (Op::MatMul, [a, b]) => matmul_integer_tensors(a, b)?,
        (&Op::Conv { window, groups }, [x, w]) => {
            Convolution::new(window, groups, [x.shape(), w.shape(), shape]).compute_output(x, w)?
        }
        (&Op::ConvInputGrad { window, groups }, [dy, w]) => {
            Convolution::new(window, groups, [shape, w.shape(), dy.shape()])
                .compute_input_gradient(dy, w)?
        }
        (&Op::ConvWeightGrad { window, groups }, [x, dy]) => {
            Convolution::new(window, groups, [x.shape(), shape, dy.shape()])
                .compute_weight_gradient(x, dy)?
        }
        _ => return evaluate_op(op, operands, dtype, shape, key),
    };
    Ok(result.reshape(shape)?.cast(dtype)?)
}

/// Returns the shape of `x` as a batch of matrices.
fn to_batched_shape(x: &Tensor) -> [usize; 3] {
    let (batch, matrix) = x.shape().split_at(x.rank() - 2);
    [batch.iter().product(), matrix[0], matrix[1]]
}

/// Copies `x` to a row-major f64 array of `shape`.
fn to_array<D: Dimension>(x: &Tensor, shape: &[usize]) -> Result<Array<f64, D>> {
    Ok(x.cast(F64)?.contiguous()?.reshape(shape)?.try_into()?)
}

/// Allocates an array, and returns an error instead of aborting if it is too large.
fn allocate_zeros<D: Dimension>(shape: &[usize]) -> Result<Array<f64, D>> {
    Ok(Tensor::zeros(F64, shape)?.try_into()?)
}

fn matmul_float_tensors(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [a, b] = [a, b].map(|x| to_array::<Ix3>(x, &to_batched_shape(x)));
    Ok(matmul_batched_arrays(a?.view(), b?.view())?.into())
}

/// Multiplies in wrapping i64 arithmetic, whose low bits are the result for any integer dtype.
fn matmul_integer_tensors(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [a, b] = [a, b].map(|x| -> Result<_> {
        Ok(Array3::<i64>::try_from(x.cast(I64)?.reshape(to_batched_shape(x))?)?.mapv(Wrapping))
    });
    let (a, b) = (a?, b?);
    let mut products = Array3::try_from(Tensor::zeros(I64, [a.dim().0, a.dim().1, b.dim().2])?)?;
    for ((a, b), mut product) in a.outer_iter().zip(b.outer_iter()).zip(products.outer_iter_mut()) {
        product.zip_mut_with(&a.dot(&b), |element: &mut i64, sum| *element = sum.0);
    }
    Ok(products.into())
}

/// Multiplies `[batch, m, k]` by `[batch, k, n]`.
fn matmul_batched_arrays(a: ArrayView3<'_, f64>, b: ArrayView3<'_, f64>) -> Result<Array3<f64>> {
    let mut products = allocate_zeros::<Ix3>(&[a.dim().0, a.dim().1, b.dim().2])?;
    for ((a, b), product) in a.outer_iter().zip(b.outer_iter()).zip(products.outer_iter_mut()) {
        multiply_matrices(a, b, product);
    }
    Ok(products)
}

fn multiply_matrices(
    a: ArrayView2<'_, f64>,
    b: ArrayView2<'_, f64>,
    mut c: ArrayViewMut2<'_, f64>,
) {
    let ((m, k), n) = (a.dim(), b.ncols());
    assert_eq!((b.nrows(), c.dim()), (k, (m, n)), "the matrices must be m x k, k x n and m x n");
    let [[a_row, a_column], [b_row, b_column], [c_row, c_column]] =
        [a.strides(), b.strides(), c.strides()].map(|strides| [strides[0], strides[1]]);
    let (a, b, c) = (a.as_ptr(), b.as_ptr(), c.as_mut_ptr());
    // SAFETY: each pointer and its strides come from a live view of the asserted shape, and the
    // mutable view `c` aliases neither itself nor the others.
    unsafe {
        matrixmultiply::dgemm(
            m, k, n, 1.0, a, a_row, a_column, b, b_row, b_column, 0.0, c, c_row, c_column,
        );
    }
}

/// A convolution as one matmul per image and group, of the filters and the im2col matrix.
struct Convolution {
    window: Window,
    /// `[images, channels, height, width]`.
    input_shape: [usize; 4],
    /// `[groups, output channels per group, input channels per group * taps]`.
    filter_shape: [usize; 3],
    /// `[images, groups, output channels per group, output pixels]`.
    output_shape: [usize; 4],
    /// The height and the width of the output.
    output_size: [usize; 2],
}

impl Convolution {
    fn new(window: Window, groups: usize, [x, w, y]: [&Shape; 3]) -> Self {
        Self {
            window,
            input_shape: [x[0], x[1], x[2], x[3]],
            filter_shape: [groups, w[0] / groups, w[1] * w[2] * w[3]],
            output_shape: [y[0], groups, y[1] / groups, y[2] * y[3]],
            output_size: [y[2], y[3]],
        }
    }

    fn compute_output(&self, x: &Tensor, w: &Tensor) -> Result<Tensor> {
        let x = to_array::<Ix4>(x, &self.input_shape)?;
        let w = to_array::<Ix3>(w, &self.filter_shape)?;
        let mut y = allocate_zeros::<Ix4>(&self.output_shape)?;
        for (image, mut y) in x.outer_iter().zip(y.outer_iter_mut()) {
            y.assign(&matmul_batched_arrays(w.view(), self.im2col(image)?.view())?);
        }
        Ok(y.into())
    }

    fn compute_input_gradient(&self, dy: &Tensor, w: &Tensor) -> Result<Tensor> {
        let dy = to_array::<Ix4>(dy, &self.output_shape)?;
        let w = to_array::<Ix3>(w, &self.filter_shape)?.permuted_axes([0, 2, 1]);
        let mut dx = allocate_zeros::<Ix4>(&self.input_shape)?;
        for (dy, mut image) in dy.outer_iter().zip(dx.outer_iter_mut()) {
            let columns = matmul_batched_arrays(w.view(), dy)?.into();
            let columns = to_array::<Ix5>(&columns, &self.column_shape())?;
            for ([i, j], [(rows, ys), (cols, xs)]) in self.iter_taps() {
                let mut pixels = image.slice_mut(s![.., ys, xs]);
                pixels += &columns.slice(s![.., i, j, rows, cols]);
            }
        }
        Ok(dx.into())
    }

    fn compute_weight_gradient(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let x = to_array::<Ix4>(x, &self.input_shape)?;
        let dy = to_array::<Ix4>(dy, &self.output_shape)?;
        let mut dw = allocate_zeros::<Ix3>(&self.filter_shape)?;
        for (image, dy) in x.outer_iter().zip(dy.outer_iter()) {
            dw += &matmul_batched_arrays(dy, self.im2col(image)?.permuted_axes([0, 2, 1]).view())?;
        }
        Ok(dw.into())
    }

    /// Returns `[channels, tap rows, tap columns, output height, output width]`.
    fn column_shape(&self) -> [usize; 5] {
        let ([tap_rows, tap_columns], [height, width]) = (self.window.size, self.output_size);
        [self.input_shape[1], tap_rows, tap_columns, height, width]
    }

    /// Returns a matrix per group, with a row per channel and tap, and a column per output pixel.
    fn im2col(&self, image: ArrayView3<'_, f64>) -> Result<Array3<f64>> {
        let mut columns = allocate_zeros::<Ix5>(&self.column_shape())?;
        for ([i, j], [(rows, ys), (cols, xs)]) in self.iter_taps() {
            columns.slice_mut(s![.., i, j, rows, cols]).assign(&image.slice(s![.., ys, xs]));
        }
        let [groups, _, depth] = self.filter_shape;
        to_array(&columns.into(), &[groups, depth, self.output_shape[3]])
    }

    /// Iterates over the taps that read a pixel. Each comes with a pair of slices per axis: the
    /// outputs for which it is not padding, and the pixels that it reads for them.
    fn iter_taps(&self) -> impl Iterator<Item = ([usize; 2], [(Slice, Slice); 2])> {
        let find_slices = move |axis: usize, tap: usize| {
            let len = self.input_shape[axis + 2];
            let mut pairs = (0..self.output_size[axis])
                .filter_map(|output| Some((output, self.window.source(axis, output, tap, len)?)));
            let first = pairs.next()?;
            let last = pairs.next_back().unwrap_or(first);
            let step = self.window.stride[axis].min(len) as isize;
            Some((Slice::from(first.0..=last.0), Slice::from(first.1..=last.1).step_by(step)))
        };
        let [tap_rows, tap_columns] = self.window.size;
        (0..tap_rows * tap_columns).filter_map(move |tap| {
            let [i, j] = [tap / tap_columns, tap % tap_columns];
            Some(([i, j], [find_slices(0, i)?, find_slices(1, j)?]))
        })
    }
}
