//! Wraps the ops whose ONNX operators differ in edge cases: negative indices, NaN in comparisons,
//! and out-of-range casts.

use std::collections::HashSet;

use tensor_core::DType::{self, F64, I32, I64};
use tensor_core::Scalar;
use tensor_graph::ir::{Node, NodeId, Op, ReduceOp};
use tensor_graph::{Expr, Result, ScatterMode, keep};

/// The nodes that are inside a guard, and are emitted as they are.
#[derive(Default)]
pub(super) struct Guards(HashSet<NodeId>);

impl Guards {
    /// Returns an expression that has the semantics of `x` in any runtime, or `None` if `x` does.
    pub(super) fn guard_op_semantics<'g>(&mut self, x: Expr<'g>) -> Result<Option<Expr<'g>>> {
        let (node, mut operands) = (x.to_node()?, x.operands());
        let Some(&input) =
            operands.first().filter(|_| x.id().is_ok_and(|id| !self.0.contains(&id)))
        else {
            return Ok(None);
        };
        let is_float = input.dtype()?.is_float();
        Ok(Some(match node.op {
            // The scatter of the NaN counts also rejects negative indices.
            Op::Scatter { axis, mode: ScatterMode::Max } if is_float => {
                let (indices, values) = (operands[1], operands[2]);
                let [nan_counts, nan_updates] = [input, values].map(|x| x.is_nan().cast(I32));
                let nan_counts = nan_counts.scatter(axis, indices, nan_updates, ScatterMode::Add);
                let maxima =
                    self.build_unguarded_op(&node, &[input.variable(), indices, values])?;
                nan_counts.greater(0).select(f64::NAN, maxima)
            }
            // ONNX counts a negative index from the end. Moving it out of range makes the run fail.
            Op::Take { .. } | Op::Gather { .. } | Op::Scatter { .. }
                if !is_non_negative(operands[1])? =>
            {
                let indices = operands[1].cast(I64);
                operands[1] = indices.less(0).select(i64::MAX, indices);
                self.build_unguarded_op(&node, &operands)?
            }
            Op::Reduce { op: ReduceOp::Min | ReduceOp::Max, ref axes } if is_float => {
                let has_nan = input.is_nan().any(keep(axes.to_vec()));
                has_nan.select(f64::NAN, self.build_unguarded_op(&node, &[input.variable()])?)
            }
            Op::ArgReduce { axis, .. } if is_float => {
                let (is_nan, index) =
                    (input.is_nan(), self.build_unguarded_op(&node, &[input.variable()])?);
                is_nan.any(keep(axis)).select(is_nan.cast(I32).argmax(keep(axis)), index)
            }
            // NaN sorts as infinity, and a second, stable sort ranks it above infinity.
            Op::ArgSort { axis, .. } if is_float => {
                let is_nan = input.is_nan();
                let order =
                    self.build_unguarded_op(&node, &[is_nan.select(f64::INFINITY, input)])?;
                let flags = is_nan.cast(I32).gather(axis, order);
                order.gather(axis, self.build_unguarded_op(&node, &[flags])?)
            }
            Op::Cast if is_float && node.dtype.is_integer() => {
                self.build_saturating_cast(&node, input.cast(F64))?
            }
            _ => return Ok(None),
        }))
    }

    /// Applies the op of `node` to `operands`, which must differ from its own.
    fn build_unguarded_op<'g>(&mut self, node: &Node, operands: &[Expr<'g>]) -> Result<Expr<'g>> {
        let x = operands[0].graph().add_node(node.op.clone(), operands, node.ty())?;
        self.0.insert(x.id()?);
        Ok(x)
    }

    /// Casts the f64 `x` to the integer dtype of `node`. NaN becomes 0.
    fn build_saturating_cast<'g>(&mut self, node: &Node, x: Expr<'g>) -> Result<Expr<'g>> {
        let saturate = |value: f64, dtype: DType| Scalar::from(value).cast(dtype);
        let [low, high] = [f64::MIN, f64::MAX].map(|limit| saturate(limit, node.dtype).to::<f64>());
        // A 64-bit maximum rounds up in f64, so the rest of it is added after the cast.
        let exact_high = if node.dtype.size() == 8 { high.next_down() } else { high };
        let clamped = x.is_nan().select(0.0, x.clamp(low, exact_high));
        let cast = self.build_unguarded_op(node, &[clamped])?;
        Ok(match (high - exact_high) as i64 {
            0 => cast,
            gap => cast + x.greater(exact_high).cast(node.dtype) * (gap - 1),
        })
    }
}

/// Returns whether `indices` are non-negative by construction.
fn is_non_negative(mut indices: Expr<'_>) -> Result<bool> {
    loop {
        match indices.to_node()?.op {
            Op::Iota | Op::ArgReduce { .. } | Op::ArgSort { .. } => return Ok(true),
            Op::Constant(values) => return Ok(values.cast(I64)?.iter::<i64>()?.all(|i| i >= 0)),
            op if op.is_view() => indices = indices.operands()[0],
            _ => return Ok(false),
        }
    }
}
