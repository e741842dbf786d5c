//! Mixed precision: the passes that choose between half precision and f32.

mod autocast;
mod moments;
mod upcast;
mod weight_copies;

pub(crate) use autocast::autocast_to_bf16;
pub(super) use autocast::inherits_reduced_precision;
pub(crate) use moments::expand_centered_moments;
pub(crate) use upcast::{has_half_precision_nodes, upcast_half_ops};
pub(crate) use weight_copies::{BF16_COPY_SUFFIX, read_bf16_weight_copies};

use crate::ir::{Family, Op};

/// Returns whether `op` sums products of its operands: a matmul, a convolution or attention.
fn is_contraction(op: &Op) -> bool {
    op.family() == Family::Bilinear || matches!(op, Op::Attention { .. } | Op::AttentionGrad { .. })
}
