//! The `Op` enum, generated from the [table of primitives](super::primitives).

use std::sync::Arc;

use smallvec::SmallVec;
use tensor_core::{Scalar, Tensor};

use super::IrGraph;
use super::text::FormatAttribute;
use super::{
    AttentionConfig, BinaryOp, BitwiseEq, Body, CompareOp, CustomKernel, Fourier, LinalgOp,
    ReduceOp, UnaryOp, Window,
};
use crate::{Dim, ScatterMode};

/// A list of axis indices.
pub type AxisList = SmallVec<usize, 4>;

macro_rules! declare {
    ($($(#[$family_doc:meta])* $family:ident {$(
        $(#[$doc:meta])* $name:literal => $variant:ident
            $(($only:ident as $only_key:literal: $only_type:ty))?
            $({ $($field:ident as $key:literal: $type:ty),* $(,)? })?,
    )*})*) => {
        /// The operation of a node. The result's shape and dtype are stored on the node.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each variant describes its own fields")]
        pub enum Op {
            $($($(#[$doc])* $variant $(($only_type))? $({ $($field: $type),* })?,)*)*
        }

        /// A category of similar primitives, which one rule can handle together.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Family {
            $($(#[$family_doc])* $family,)*
        }

        impl Op {
            /// The [stored name](Self::stored_name) of each variant.
            pub const STORED_NAMES: &[&str] = &[$($($name,)*)*];

            /// Returns the name of the variant in files.
            pub fn stored_name(&self) -> &'static str {
                match self {
                    $($(Self::$variant { .. } => $name,)*)*
                }
            }

            /// Returns the family under which it is declared.
            pub fn family(&self) -> Family {
                match self {
                    $($(Self::$variant { .. })|* => Family::$family,)*
                }
            }

            /// Formats each attribute.
            pub(super) fn format_each_attribute(&self) -> Vec<Option<String>> {
                match self {
                    $($(Self::$variant $(($only))? $({ $($field),* })? => vec![
                        $($only.format_attribute(stringify!($only)))?
                        $($($field.format_attribute(stringify!($field))),*)?
                    ],)*)*
                }
            }
        }
    };
}

crate::with_primitives!(declare);

/// The distribution that a random node samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Distribution {
    /// Uniform on `[0, 1)`.
    Uniform,
    /// Normal with mean 0 and variance 1.
    Normal,
    /// 1 with this probability, otherwise 0.
    Bernoulli(BitwiseEq<f64>),
}

impl Op {
    /// Returns the primitive's stable name. For a variant that holds a function, it is the
    /// function's.
    pub fn name(&self) -> &str {
        match self {
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Reduce { op, .. } => op.name(),
            Self::ArgReduce { op: ReduceOp::Min, .. } => "argmin",
            Self::ArgReduce { .. } => "argmax",
            Self::CumulativeReduce { op: ReduceOp::Sum, .. } => "cumsum",
            Self::CumulativeReduce { op: ReduceOp::Prod, .. } => "cumprod",
            Self::CumulativeReduce { op: ReduceOp::Min, .. } => "cummin",
            Self::CumulativeReduce { op: ReduceOp::Max, .. } => "cummax",
            Self::Linalg(op) => op.name(),
            Self::Custom(op) => op.name(),
            _ => self.stored_name(),
        }
    }

    /// Returns whether it is a [`Family::View`].
    pub fn is_view(&self) -> bool {
        self.family() == Family::View
    }

    /// Returns whether it is a [`Family::Composite`].
    pub fn is_composite(&self) -> bool {
        self.family() == Family::Composite
    }

    /// Returns whether a node of this op has no value itself, and only [`Op::Output`] nodes read
    /// it. The node's type is that of its first result, or a rank-0 bool for a loop.
    pub fn has_multiple_results(&self) -> bool {
        match self {
            Self::Scan(_) | Self::Attention(_) | Self::AttentionGrad(_) => true,
            Self::Custom(op) => op.has_multiple_results(),
            _ => false,
        }
    }

    /// Returns whether the op is jointly linear in its operands, except a condition or indices.
    pub(crate) fn is_linear(&self) -> bool {
        use Family::{ComplexParts, Indexing, Placement, View};
        match self {
            Self::Scatter { mode, .. } => *mode != ScatterMode::Max,
            Self::Reduce { op, .. } | Self::CumulativeReduce { op, .. } => *op == ReduceOp::Sum,
            Self::Select | Self::Cast | Self::Fourier { .. } => true,
            Self::Unfold(_) | Self::Fold(_) => true,
            _ => matches!(self.family(), View | Placement | Indexing | ComplexParts),
        }
    }

    /// Returns a copy with `map` applied to the op's `Dim` attribute, if it has one.
    pub(crate) fn map_dims(&self, map: impl FnOnce(Dim) -> Dim) -> Self {
        let mut op = self.clone();
        if let Self::Size(dim) | Self::Slice { start: dim, .. } | Self::Pad { start: dim, .. } =
            &mut op
        {
            *dim = map(*dim);
        }
        op
    }
}
