//! The steps that a region runs at each point of its loop nest.

use smallvec::SmallVec;
use tensor_core::DType;

use super::AxisSet;
use crate::op::{BinaryOp, CompareOp, ReduceOp, UnaryOp};

/// An elementwise operation. Within a region, bools are the floats 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementwiseOp {
    /// An op with one operand.
    Unary(UnaryOp),
    /// An op with two operands.
    Binary(BinaryOp),
    /// A comparison of two operands, which yields a bool.
    Compare(CompareOp),
    /// The second operand where the first is true, and otherwise the third.
    Select,
}

impl ElementwiseOp {
    /// Returns the op's stable name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "select",
        }
    }

    pub(super) fn arity(self) -> usize {
        match self {
            Self::Unary(_) => 1,
            Self::Binary(_) | Self::Compare(_) => 2,
            Self::Select => 3,
        }
    }

    /// Returns whether the operands are bools.
    pub fn is_logical(self) -> bool {
        use BinaryOp::{And, Or, Xor};
        matches!(self, Self::Unary(UnaryOp::Not) | Self::Binary(And | Or | Xor))
    }
}

/// The result of a step, identified by the step's index in the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

impl Value {
    /// The placeholder for a step that is removed or has no result.
    pub const NONE: Self = Self(usize::MAX);
}

/// The operation of a step. Each `usize` is an index into the region's accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StepKind {
    /// The bits of an `f64`.
    Literal(u64),
    Load(usize),
    Store(usize),
    /// Adds at each point of `axes`. Points that differ only along `colliding` may collide.
    Scatter {
        access: usize,
        axes: AxisSet,
        colliding: AxisSet,
    },
    Reduce(ReduceOp, AxisSet),
    /// Rounds to the nearest value of a lower-precision float.
    Round(DType),
    Apply(ElementwiseOp),

    // The remaining variants are created by lowering.
    /// Accumulates a tile's partial reduction into that of its task.
    Accumulate {
        op: ReduceOp,
        access: usize,
        axes: AxisSet,
    },
    Merged(MergedOp),
    /// Merged into a later step.
    Nop,
}

/// Several elementwise ops in one loop, each rounded separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MergedOp {
    /// `(a first b) then c`, or `c then (a first b)` if reversed.
    Pair { first: BinaryOp, then: BinaryOp, reversed: bool },
    /// `c` where `a > b`, and otherwise `d`.
    SelectGreater,
}

impl StepKind {
    /// Returns the index of the access that the step reads or writes through.
    pub(super) fn access(mut self) -> Option<usize> {
        self.access_mut().copied()
    }

    pub(super) fn access_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Load(access)
            | Self::Store(access)
            | Self::Scatter { access, .. }
            | Self::Accumulate { access, .. } => Some(access),
            _ => None,
        }
    }

    pub fn is_write(self) -> bool {
        matches!(self, Self::Store(_) | Self::Scatter { .. } | Self::Accumulate { .. })
    }

    /// Returns the axis sets that the step refers to.
    pub(super) fn axis_sets(&mut self) -> impl Iterator<Item = &mut AxisSet> {
        let sets = match self {
            Self::Scatter { axes, colliding, .. } => [Some(axes), Some(colliding)],
            Self::Reduce(_, axes) | Self::Accumulate { axes, .. } => [Some(axes), None],
            _ => [None, None],
        };
        sets.into_iter().flatten()
    }

    /// Returns the approximate cost, in units of one addition.
    pub(super) fn relative_cost(self) -> usize {
        use UnaryOp::{Abs, Neg, Not, Relu, Round};
        match self {
            Self::Nop | Self::Literal(_) => 0,
            Self::Apply(ElementwiseOp::Unary(Neg | Abs | Relu | Not | Round)) => 1,
            Self::Apply(
                ElementwiseOp::Unary(_) | ElementwiseOp::Binary(BinaryOp::Div | BinaryOp::Pow),
            ) => 8,
            _ => 1,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RegionStep {
    pub kind: StepKind,
    pub operands: SmallVec<Value, 4>,
}
