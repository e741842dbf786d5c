//! Decompositions of the composite primitives into simpler ones.

use tensor_ops::kernel::Formula;

use super::{DecomposedAttention, build_masked_attention};
use crate::error::bail;
use crate::ir::{AttentionConfig, Op};
use crate::{Expr, Result};

/// Decomposes a composite `op` with one result, or an `Output` of one with multiple results, into
/// simpler primitives. Returns `None` for any other op.
pub fn decompose<'g>(op: &Op, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
    Some(match (op, operands) {
        (&Op::Softmax { axis }, &[x]) => Formula(x).softmax(&[axis]).0,
        (&Op::LogSoftmax { axis }, &[x]) => Formula(x).log_softmax(&[axis]).0,
        (Op::Normalize { eps }, &[x]) => x.decompose_standardize(eps.0)[0],
        (Op::Norm { p, axes }, &[x]) => Formula(x).norm(p.0, axes).0,
        (&Op::SearchSorted { is_right }, &[sequences, values]) => {
            sequences.decompose_search_sorted(values, is_right).ok()?
        }
        (&Op::CachedAttention { window, scale, soft_cap }, _) => {
            let config = AttentionConfig { soft_cap, ..AttentionConfig::new(scale.0) };
            let operands = build_masked_attention(operands, window).ok()?;
            decompose_results(&Op::Attention(config), &operands, false).ok()?[0]
        }
        (&Op::Output(index), &[producer]) => {
            let op = Some(producer.to_node().ok()?.op).filter(Op::is_composite)?;
            *decompose_results(&op, &producer.operands(), false).ok()?.get(index)?
        }
        (Op::CustomVjp(_) | Op::LinearSolve { .. }, &[y, ..]) => y,
        _ => return None,
    })
}

/// Decomposes a composite `op` with multiple results. Set `is_differentiated` if derivatives will be
/// taken through the decomposition. Half precision is computed in f32.
pub(crate) fn decompose_results<'g>(
    op: &Op,
    operands: &[Expr<'g>],
    is_differentiated: bool,
) -> Result<Vec<Expr<'g>>> {
    let types = operands.iter().map(|x| x.ty()).collect::<Result<Vec<_>>>()?;
    let types = op.infer_result_types(&types)?;
    let operands = &Vec::from_iter(operands.iter().map(|x| x.upcast_half()));
    let results = match op {
        Op::Attention(config) if let Some(operands) = config.split_operands(operands) => {
            DecomposedAttention::new(config, operands, is_differentiated).build_results()
        }
        Op::AttentionGrad(config)
            if let Some((operands, [.., dy])) = config.split_gradient_operands(operands) =>
        {
            DecomposedAttention::new(config, operands, is_differentiated).build_gradients(dy)?
        }
        _ => bail!("`{}` has no decomposition into multiple results", op.name()),
    };
    Ok(results.iter().zip(types).map(|(result, ty)| result.cast(ty.dtype)).collect())
}
