//! Validates a loop body against the loop's operands.

use tensor_core::DType::{Bool, I64};

use super::infer_node_type;
use crate::error::ensure;
use crate::ir::{Body, LoopKind, Node, Op, Type};
use crate::{Error, Result, shape};

pub(super) fn validate_loop_body(body: &Body, operands: &[&Node]) -> Result<()> {
    let rows = body.carry_count..body.carry_count.saturating_add(body.sequence_count);
    let mismatch = || {
        let types: Vec<_> = operands.iter().map(|x| x.ty().to_string()).collect();
        Error::Invalid(format!("the loop body does not match the operands [{}]", types.join(", ")))
    };
    if rows.end > operands.len() || body.length.is_undefined() || body.length.is_negative() {
        return Err(mismatch());
    }
    for (index, sequence) in operands[rows.clone()].iter().enumerate() {
        let (shape, length) = (&sequence.shape, body.length);
        ensure!(
            shape.first() == Some(&length),
            "each sequence must have {length} rows, got shape {shape} for sequence {index}"
        );
    }
    for (index, carry) in operands[..body.carry_count].iter().enumerate() {
        let (before, after) = (carry.ty(), body.output_type(index).ok_or_else(mismatch)?);
        ensure!(before == after, "the body must return {before} for carry {index}, got {after}");
    }
    let is_scalar =
        |x: Option<&&Node>, dtype| x.is_some_and(|x| x.ty() == Type::new(dtype, shape![]));
    let has_valid_control = match body.kind {
        LoopKind::Scan => true,
        LoopKind::While => is_scalar(operands[..body.carry_count].first(), Bool) && !body.reverse,
        LoopKind::Counted => is_scalar(operands[rows.end..].last(), I64),
    };
    let has_rows = body.sequence_count > 0 || body.graph.outputs.len() > body.carry_count;
    if !has_valid_control || body.is_unbounded() && has_rows {
        return Err(mismatch());
    }
    let nodes = &body.graph.nodes;
    let has_no_value = |root: usize| nodes.get(root).is_none_or(|x| x.op.has_multiple_results());
    if body.graph.roots().any(has_no_value) {
        return Err(mismatch());
    }
    for (id, node) in nodes.iter().enumerate() {
        let is_outer =
            matches!(node.op, Op::Input(_) | Op::Parameter(_) | Op::Random { .. } | Op::BindDim(_));
        if is_outer || node.operands.iter().any(|&operand| operand >= id) {
            return Err(mismatch());
        }
        infer_node_type(&node.op, &node.operands, nodes, Some(&node.ty()))?;
        let Op::Argument(index) = node.op else { continue };
        let operand = operands.get(index).ok_or_else(mismatch)?;
        let shape = &operand.shape[usize::from(rows.contains(&index))..];
        if operand.dtype != node.dtype || *shape != *node.shape {
            return Err(mismatch());
        }
    }
    Ok(())
}
