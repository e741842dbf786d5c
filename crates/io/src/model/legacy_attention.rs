//! Loads the attention nodes of release 0.1, which have one result each.
//!
//! Its `attention` has the operands `(q, k, v[, mask])`. Its `attention_grad` has
//! `(q, k, v, dy[, mask])`, and the attribute `wrt` selects one gradient.

use std::sync::Arc;

use tensor_graph::Origin;
use tensor_graph::ir::{AttentionConfig, BitwiseEq, Causality, Node, NodeId, Op, Operands, Type};

use super::field::{Field, Reader};
use crate::binary::serialization::from_stored_name;
use crate::error::{Error, Result};

const GRADIENT_INDICES: [(usize, &str); 3] = [(0, "query"), (1, "key"), (2, "value")];

pub(super) fn is_legacy_node(name: &str, reader: &Reader<'_, '_>) -> bool {
    matches!(name, "attention" | "attention_grad") && reader.attributes.contains_key("causal")
}

/// Appends the nodes that compute the stored node to `nodes`. Returns the op and the operands of
/// the `Output` that replaces it.
pub(super) fn upgrade_node(
    reader: &mut Reader<'_, '_>,
    mut operands: Operands,
    origin: &Origin,
    nodes: &mut Vec<Node>,
) -> Result<(Op, Operands)> {
    let is_causal = bool::load("causal", reader)?;
    let causality = if is_causal { Causality::FromStart } else { Causality::None };
    let scale = BitwiseEq::<f64>::load("scale", reader)?.0;
    let config = AttentionConfig { causality, ..AttentionConfig::new(scale) };
    let is_gradient = reader.attributes.contains_key("wrt") && operands.len() > 3;
    let output_gradient = is_gradient.then(|| operands.remove(3));
    let (forward, types) = push_producer(nodes, Op::Attention(config), operands.clone(), origin)?;
    let Some(output_gradient) = output_gradient else {
        return Ok((Op::Output(0), [forward].into()));
    };
    for (index, ty) in types.into_iter().enumerate() {
        operands.push(push_node(nodes, Op::Output(index), [forward].into(), ty, origin));
    }
    operands.push(output_gradient);
    let (backward, _) = push_producer(nodes, Op::AttentionGrad(config), operands, origin)?;
    let index = from_stored_name(&GRADIENT_INDICES, &Arc::<str>::load("wrt", reader)?)?;
    Ok((Op::Output(index), [backward].into()))
}

/// Appends a node with multiple results, and returns its index and their types.
fn push_producer(
    nodes: &mut Vec<Node>,
    op: Op,
    operands: Operands,
    origin: &Origin,
) -> Result<(NodeId, Vec<Type>)> {
    let types = operands.iter().map(|&id| nodes.get(id).map(Node::ty)).collect::<Option<Vec<_>>>();
    let types =
        types.ok_or_else(|| Error::invalid("an attention node must follow its operands"))?;
    let types = op.infer_result_types(&types)?;
    Ok((push_node(nodes, op, operands, types[0].clone(), origin), types))
}

fn push_node(
    nodes: &mut Vec<Node>,
    op: Op,
    operands: Operands,
    ty: Type,
    origin: &Origin,
) -> NodeId {
    nodes.push(Node { op, operands, dtype: ty.dtype, shape: ty.shape, origin: origin.clone() });
    nodes.len() - 1
}
