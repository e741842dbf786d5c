//! Lowering of a chain to vector instructions, in SSA form.

use std::ops::Range;

use smallvec::SmallVec;
use tensor_core::DType;

use crate::op::{BinaryOp, CompareOp, UnaryOp};
use crate::region::step::MergedOp;
use crate::region::{ElementwiseOp, Region, StepKind};

/// The index of the instruction that defines a value.
pub(super) type ValueId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum VectorOp {
    /// The bits of an `f64`, in every lane.
    Constant(u64),
    /// The one vector that a slot has for each row.
    Broadcast(usize),
    Load(usize),
    Store(usize),
    Add,
    Sub,
    Mul,
    Div,
    Sqrt,
    /// The second operand, if either is NaN.
    Min,
    /// The second operand, if either is NaN.
    Max,
    Floor,
    Ceil,
    Round,
    And,
    /// `!a & b`.
    AndNot,
    Xor,
    /// Yields a mask.
    Compare(CompareOp),
    /// The second operand where the third, a mask, is set, and otherwise the first.
    Blend,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct VectorInstruction {
    pub(super) op: VectorOp,
    pub(super) operands: SmallVec<ValueId, 3>,
}

/// The instructions for one vector of each slot.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct LoopBody {
    pub(super) is_f64: bool,
    pub(super) slot_count: usize,
    pub(super) instructions: Vec<VectorInstruction>,
}

impl LoopBody {
    /// Lowers `steps`. A slot is read no later, and written no earlier, than by the interpreter, so
    /// the same slots may alias.
    pub(super) fn new(
        region: &Region,
        steps: Range<usize>,
        slots: &[usize],
        is_broadcast: impl Fn(usize) -> bool,
    ) -> Self {
        let is_f64 = region.dtype == DType::F64;
        let mut body = Self { is_f64, slot_count: slots.len(), instructions: Vec::new() };
        let find_slot = |step: usize| slots.iter().position(|&value| value == step);
        let (mut inputs, mut results) = (vec![None; slots.len()], Vec::new());
        for index in steps.clone() {
            let lower_operand = |step: usize| match (region.steps[step].kind, find_slot(step)) {
                (StepKind::Literal(bits), _) => body.push(VectorOp::Constant(bits), &[]),
                (_, Some(slot)) if step < steps.start => *inputs[slot].get_or_insert_with(|| {
                    let read =
                        if is_broadcast(step) { VectorOp::Broadcast } else { VectorOp::Load };
                    body.push(read(slot), &[])
                }),
                _ => results[step - steps.start],
            };
            let step = &region.steps[index];
            let operands: SmallVec<_, 4> =
                step.operands.iter().map(|operand| operand.0).map(lower_operand).collect();
            let result = body.lower_step(step.kind, &operands);
            results.push(result);
            if let Some(slot) = find_slot(index) {
                body.push(VectorOp::Store(slot), &[result]);
            }
        }
        body
    }

    fn push(&mut self, op: VectorOp, operands: &[ValueId]) -> ValueId {
        self.instructions.push(VectorInstruction { op, operands: SmallVec::from(operands) });
        self.instructions.len() - 1
    }

    /// Appends `op(constant, x)`.
    fn push_with_constant(&mut self, op: VectorOp, constant: f64, x: ValueId) -> ValueId {
        let constant = self.push(VectorOp::Constant(constant.to_bits()), &[]);
        self.push(op, &[constant, x])
    }

    fn lower_step(&mut self, kind: StepKind, operands: &[ValueId]) -> ValueId {
        match (kind, operands) {
            (StepKind::Apply(ElementwiseOp::Unary(op)), &[x]) => self.lower_unary(op, x),
            (StepKind::Apply(ElementwiseOp::Binary(op)), &[a, b]) => self.lower_binary(op, a, b),
            (StepKind::Apply(ElementwiseOp::Compare(op)), _) => {
                let mask = self.push(VectorOp::Compare(op), operands);
                self.push_with_constant(VectorOp::And, 1.0, mask)
            }
            (StepKind::Apply(ElementwiseOp::Select), &[condition, on_true, on_false]) => {
                let mask =
                    self.push_with_constant(VectorOp::Compare(CompareOp::Ne), 0.0, condition);
                self.push(VectorOp::Blend, &[on_false, on_true, mask])
            }
            (StepKind::Merged(MergedOp::SelectGreater), &[a, b, on_true, on_false]) => {
                let mask = self.push(VectorOp::Compare(CompareOp::Gt), &[a, b]);
                self.push(VectorOp::Blend, &[on_false, on_true, mask])
            }
            (StepKind::Merged(MergedOp::Pair { first, then, reversed }), &[a, b, c]) => {
                let inner = self.lower_binary(first, a, b);
                let [lhs, rhs] = if reversed { [c, inner] } else { [inner, c] };
                self.lower_binary(then, lhs, rhs)
            }
            _ => unreachable!("{kind:?} is not chainable"),
        }
    }

    fn lower_unary(&mut self, op: UnaryOp, x: ValueId) -> ValueId {
        match op {
            UnaryOp::Neg => self.push_with_constant(VectorOp::Xor, -0.0, x),
            UnaryOp::Abs => self.push_with_constant(VectorOp::AndNot, -0.0, x),
            UnaryOp::Relu => self.push_with_constant(VectorOp::Max, 0.0, x),
            UnaryOp::Not => self.push_with_constant(VectorOp::Sub, 1.0, x),
            UnaryOp::Recip => self.push_with_constant(VectorOp::Div, 1.0, x),
            UnaryOp::Rsqrt => {
                let root = self.push(VectorOp::Sqrt, &[x]);
                self.lower_unary(UnaryOp::Recip, root)
            }
            UnaryOp::Sign => {
                let sign_bit = self.push_with_constant(VectorOp::And, -0.0, x);
                let unit = self.push_with_constant(VectorOp::Xor, 1.0, sign_bit);
                let magnitude = self.lower_unary(UnaryOp::Abs, x);
                let is_nonzero =
                    self.push_with_constant(VectorOp::Compare(CompareOp::Lt), 0.0, magnitude);
                self.push(VectorOp::Blend, &[x, unit, is_nonzero])
            }
            UnaryOp::Sqrt => self.push(VectorOp::Sqrt, &[x]),
            UnaryOp::Floor => self.push(VectorOp::Floor, &[x]),
            UnaryOp::Ceil => self.push(VectorOp::Ceil, &[x]),
            UnaryOp::Round => self.push(VectorOp::Round, &[x]),
            _ => unreachable!("{op:?} is not chainable"),
        }
    }

    fn lower_binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> ValueId {
        let op = match op {
            BinaryOp::Add => VectorOp::Add,
            BinaryOp::Sub => VectorOp::Sub,
            BinaryOp::Mul | BinaryOp::And => VectorOp::Mul,
            BinaryOp::Div => VectorOp::Div,
            BinaryOp::Min => VectorOp::Min,
            BinaryOp::Max | BinaryOp::Or => VectorOp::Max,
            BinaryOp::Xor => VectorOp::Xor,
            _ => unreachable!("{op:?} is not chainable"),
        };
        let result = self.push(op, &[a, b]);
        if !matches!(op, VectorOp::Min | VectorOp::Max) {
            return result;
        }
        let is_nan = self.push(VectorOp::Compare(CompareOp::Ne), &[a, a]);
        self.push(VectorOp::Blend, &[result, a, is_nan])
    }
}
