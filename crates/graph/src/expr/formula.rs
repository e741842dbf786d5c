//! Records the formulas that graphs share with tensors as nodes.

use tensor_core::DType::F64;
use tensor_ops::kernel::FormulaOperand;

use crate::Expr;
use crate::ir::{AxisList, BinaryOp, CompareOp, ReduceOp, UnaryOp};

#[doc(hidden)]
impl FormulaOperand for Expr<'_> {
    fn is_f64(self) -> bool {
        matches!(self.dtype(), Ok(F64))
    }

    fn create_literal(self, value: f64) -> Self {
        self.graph.define("literal", || self.graph.operand_to_expr(value, self.dtype()?))
    }

    fn count_elements(self, axes: &[usize], correction: usize) -> Self {
        self.graph.define("size", || {
            let count = self.count_elements_along(axes)?;
            let count = if correction == 0 { count } else { (count - correction).max(0) };
            self.graph.operand_to_expr(count, self.dtype()?)
        })
    }

    fn detach(self) -> Self {
        self.stop_gradient()
    }

    fn unary(self, op: UnaryOp) -> Self {
        self.apply_unary(op)
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        self.apply_binary(op, other)
    }

    fn compare(self, op: CompareOp, other: Self) -> Self {
        Expr::compare(self, op, other)
    }

    fn select(self, on_true: Self, on_false: Self) -> Self {
        Expr::select(self, on_true, on_false)
    }

    fn reduce(self, op: ReduceOp, axes: &[usize]) -> Self {
        let mut axes: AxisList = axes.into();
        axes.sort_unstable();
        self.graph.define(op.name(), || self.apply_reduce(op, &axes))
    }
}
