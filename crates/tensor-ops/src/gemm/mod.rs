//! Matrix multiplication of `f32`, `f64`, bf16 and 8-bit integers.

mod bf16;
mod blocking;
mod epilogue;
mod gemv;
mod grouped;
mod integer;
mod microkernel;
mod pack;
mod panels;
mod small;
mod split_k;

use tensor_core::{Error, Result, Tensor, TensorView, TensorViewMut};

pub(crate) use bf16::Bf16Gemm;
pub use blocking::MatmulKernel;
pub(crate) use epilogue::GemmOutput;
pub(crate) use gemv::dot_rows_into_lanes;
pub use grouped::{compute_group_rows, grouped_matmul, grouped_matmul_weight_grad};
pub(crate) use integer::LhsMatrix;
pub use integer::{IntegerMatmulKernel, PackInt8Rhs, integer_matmul};
pub(crate) use microkernel::{KOffsets, multiply_panels, multiply_windows};
pub use pack::PackRhs;
pub(crate) use panels::{Panels, fill_panel, packed_len, packed_panel_mut, panel_width};
pub use small::SmallMatmul;
pub(crate) use split_k::sum_partial_matrices;

use crate::op::BinaryOp;
use crate::prepared::{MemoryFormat, prepare_and_run, select_compute_dtype};
use crate::region::{ElementwiseOp, apply_elementwise};

/// Computes `out = a @ b + beta * out` over the last two axes of float tensors with equal batch
/// axes. If `beta` is zero, `out` is not read.
///
/// # Errors
/// If the shapes are incompatible, or the dtypes differ or are not floats.
pub fn matmul(
    a: &TensorView<'_>,
    b: &TensorView<'_>,
    beta: f64,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let dtype = select_compute_dtype("matmul", a.dtype())?;
    b.dtype().require_dtype("matmul", a.dtype())?;
    out.dtype().require_dtype("matmul", a.dtype())?;
    let shapes = [&a.shape()[..], &b.shape()[..], &out.shape()[..]];
    let is_valid = match shapes.map(<[usize]>::split_last_chunk) {
        [Some((a_batch, [m, k])), Some((b_batch, [depth, n])), Some((batch, result))] => {
            a_batch == batch && b_batch == batch && k == depth && *result == [*m, *n]
        }
        _ => false,
    };
    if !is_valid {
        let reason = "`a`, `b` and `out` must have shapes (.., m, k), (.., k, n) and (.., m, n)";
        return Err(Error::shape("matmul", reason, &shapes));
    }

    let mut scaled_output =
        (beta != 0.0).then(|| Tensor::zeros(dtype, out.shape().clone())).transpose()?;
    if let Some(scaled_output) = &mut scaled_output {
        let beta = Tensor::scalar(beta).cast(dtype)?.broadcast_to(out.shape().clone())?;
        apply_elementwise(
            ElementwiseOp::Binary(BinaryOp::Mul),
            &[out.view(), beta.view()],
            &mut scaled_output.view_mut()?,
        )?;
    }
    let scaled_output = scaled_output.as_ref().map(Tensor::view);
    let inputs = [
        (a, MemoryFormat::Any),
        (b, MemoryFormat::Any),
        (scaled_output.as_ref().unwrap_or(a), MemoryFormat::ContiguousRows),
    ];
    let inputs = &inputs[..2 + usize::from(scaled_output.is_some())];
    prepare_and_run(dtype, inputs, (out, MemoryFormat::ContiguousRows), |layouts| {
        let kernel = MatmulKernel::new(dtype, layouts[0], layouts[1], layouts[inputs.len()]);
        kernel.with_epilogue(scaled_output.is_some().then_some(layouts[2]), false)
    })
}
