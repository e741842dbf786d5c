//! Dispatches each primitive to its kernel.

use tensor_core::{Scalar, Tensor, TensorView, TensorViewMut, with_element};
use tensor_ops::kernel;

use super::random;
use crate::Result;
use crate::error::bail;
use crate::ir::{Op, RandomKey};

/// Like [`evaluate_primitive_into`], for a primitive with any number of `results`.
pub(crate) fn evaluate_results_into(
    op: &Op,
    operands: &[TensorView<'_>],
    results: &mut [TensorViewMut<'_>],
    key: RandomKey,
) -> Result<()> {
    match (op, results) {
        (Op::Custom(op), results) => {
            op.run(operands, results).map_err(|error| error.with_op_name(op.name()))
        }
        (_, [out]) => evaluate_primitive_into(op, operands, out, key),
        _ => bail!("{} has no kernel", op.name()),
    }
}

/// Runs one primitive with concrete shapes that is not a view, an input or a parameter.
/// `Iota`, `Random` and `Custom` need a contiguous `out`.
#[deny(clippy::wildcard_enum_match_arm)]
pub(crate) fn evaluate_primitive_into(
    op: &Op,
    operands: &[TensorView<'_>],
    out: &mut TensorViewMut<'_>,
    key: RandomKey,
) -> Result<()> {
    let x = |index: usize| &operands[index];
    match *op {
        Op::Constant(ref value) => kernel::copy(&value.view(), out)?,
        Op::Literal(value) => kernel::fill(value.0, out)?,
        Op::Iota => with_element!(out.dtype(), T => {
            let destination = out.as_slice_mut::<T>()?.iter_mut();
            destination.zip(0_i64..).for_each(|(slot, i)| *slot = Scalar::from(i).to());
        }),
        Op::Random { distribution, stream } => random::fill_random(distribution, key, stream, out)?,

        Op::Unary(op) => kernel::unary(op, x(0), out)?,
        Op::Binary(op) => kernel::binary(op, x(0), x(1), out)?,
        Op::Compare(op) => kernel::compare(op, x(0), x(1), out)?,
        Op::Select => kernel::select(x(0), x(1), x(2), out)?,
        Op::Cast => kernel::copy(x(0), out)?,
        Op::Complex => kernel::complex_from_parts(x(0), x(1), out)?,
        Op::ComplexPart { imaginary } => kernel::copy(&if imaginary { x(0).imag() } else { x(0).real() }?, out)?,

        Op::Reduce { op, .. } => kernel::reduce(op, x(0), out)?,
        Op::ArgReduce { op, axis } => kernel::arg_reduce(op, x(0), axis, out)?,
        Op::CumulativeReduce { op, axis } => kernel::cumulative_reduce(op, x(0), axis, out)?,
        Op::ArgSort { axis, descending } => kernel::argsort(x(0), axis, descending, out)?,
        Op::SearchSorted { is_right } => kernel::search_sorted(x(0), x(1), is_right, out)?,

        Op::Pad { axis, start, step } => {
            kernel::fill(Scalar::from(0).cast(out.dtype()), out)?;
            let destination = out.reborrow().slice_step(axis, start.as_concrete().., step as isize)?;
            kernel::copy(x(0), &mut destination.narrow(axis, 0, x(0).shape()[axis])?)?;
        }
        Op::Concat { axis } => kernel::concat(operands, axis, out)?,

        Op::Take { axis } => kernel::take(x(0), axis, x(1), out)?,
        Op::IndexAdd { axis } => kernel::index_add(x(0), axis, x(1), out)?,
        Op::Gather { axis } => kernel::gather(x(0), axis, x(1), out)?,
        Op::Scatter { axis, mode } => {
            kernel::copy(x(0), out)?;
            kernel::scatter(mode, axis, x(1), x(2), out)?;
        }

        Op::MatMul => kernel::matmul_any_dtype(x(0), x(1), 0.0, out)?,
        Op::GroupedMatMul => kernel::grouped_matmul([0, 1, 2].map(x), out)?,
        Op::GroupedMatMulWeightGrad => kernel::grouped_matmul_weight_grad([0, 1, 2].map(x), out)?,
        Op::Conv { window, groups } => kernel::conv(&window, groups, kernel::ConvOptions::default(), x(0), x(1), out)?,
        Op::ConvInputGrad { window, groups } => {
            kernel::conv_input_grad(&window, groups, kernel::ConvOptions::default(), x(0), x(1), out)?
        }
        Op::ConvWeightGrad { window, groups } => {
            kernel::conv_weight_grad(&window, groups, kernel::ConvOptions::default(), x(0), x(1), out)?
        }
        Op::MaxPool(window) => kernel::max_pool(&window, x(0), out)?,
        Op::MaxPoolScatter(window) => kernel::max_pool_scatter(&window, x(0), x(1), out)?,
        Op::MaxPoolGather(window) => kernel::max_pool_gather(&window, x(0), x(1), out)?,
        Op::Unfold(window) => kernel::unfold(&window, x(0), out)?,
        Op::Fold(window) => kernel::fold(&window, x(0), out)?,

        #[cfg(feature = "linalg")]
        Op::Linalg(op) => kernel::linalg(op, operands, out)?,
        #[cfg(not(feature = "linalg"))]
        Op::Linalg(_) | Op::SparseSolve { .. } => bail!("{} requires the feature `linalg` of tensor-graph", op.name()),
        Op::Fourier { kind, axis } => kernel::fourier(kind, axis, x(0), out)?,
        Op::ConjugateGradients { tolerance, max_iterations } => {
            let (triplets, guess) = ([x(2), x(3), x(0)], operands.get(4));
            kernel::conjugate_gradients(triplets, x(1), guess, tolerance.0, max_iterations, out)?
        }
        #[cfg(feature = "linalg")]
        Op::SparseSolve { is_positive_definite, is_transposed } => {
            kernel::sparse_solve([x(2), x(3), x(0)], x(1), is_positive_definite, is_transposed, out)?
        }
        Op::IntegerMatMul => kernel::integer_matmul([0, 1, 2, 3].map(x), out)?,
        Op::BitCast => {
            let bits = x(0).to_tensor()?.contiguous()?;
            out.assign(&Tensor::from_bytes(out.dtype(), out.shape(), bits.as_bytes()?)?)?;
        }
        Op::BindDim(_) => kernel::copy(x(0), out)?,
        Op::Custom(_) => evaluate_results_into(op, operands, std::slice::from_mut(out), key)?,

        // The caller supplies these, creates them as views, or runs their bodies.
        Op::Input(_)
        | Op::Parameter(_)
        | Op::Argument(_)
        | Op::Reshape
        | Op::Permute(_)
        | Op::Broadcast
        | Op::Slice { .. }
        | Op::Flip { .. }
        | Op::Scan(_)
        | Op::Output(_)
        // `specialize_dims` eliminates these.
        | Op::Size(_)
        | Op::StopGradient
        | Op::Variable
        | Op::CustomVjp(_)
        | Op::LinearSolve { .. }
        | Op::Softmax { .. }
        | Op::LogSoftmax { .. }
        | Op::Normalize { .. }
        | Op::Norm { .. }
        | Op::Attention(_)
        | Op::CachedAttention { .. }
        | Op::AttentionGrad(_) => bail!("{} has no kernel", op.name()),
    }
    Ok(())
}
