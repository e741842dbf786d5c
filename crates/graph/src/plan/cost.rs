//! Estimates the execution time of an instruction.

use super::{Instruction, Kernel, Nodes};
use crate::ir::{LoopKind, Op};
use crate::optimize::CostModel;

/// The cost of one fused op, in multiplications.
const MULTIPLICATIONS_PER_OP: f64 = 4.0;

/// Returns the time of `instruction` in nanoseconds, without its launch.
pub(crate) fn estimate_time_ns<K: Kernel>(
    instruction: &Instruction<K>,
    nodes: &Nodes,
    cost: &CostModel,
) -> f64 {
    if let Some((body, repeat_count)) = instruction.kernel.nested_plan() {
        return repeat_count as f64
            * body
                .instructions
                .iter()
                .map(|inner| estimate_time_ns(inner, &body.nodes, cost))
                .sum::<f64>();
    }
    let is_data_movement = instruction.kernel.is_data_movement();
    // In a scan that is one kernel, each iteration takes about as long as a launch.
    if let Some(Op::Scan(body)) = instruction.nodes.first().map(|&id| &nodes[id].op)
        && body.kind == LoopKind::Scan
        && !is_data_movement
    {
        return body.length.as_concrete() as f64 * cost.launch_ns as f64;
    }
    let count = |dims: &[usize]| dims.iter().map(|&len| len as f64).product::<f64>();
    let multiplications = |&id: &usize| {
        let (node, operand) = (&nodes[id], |index: usize| &nodes[nodes[id].operands[index]].shape);
        match node.op {
            Op::MatMul => count(&node.shape) * operand(1)[node.shape.rank() - 2] as f64,
            Op::GroupedMatMul => count(&node.shape) * operand(0)[1] as f64,
            Op::GroupedMatMulWeightGrad => count(operand(0)) * node.shape[2] as f64,
            Op::Conv { .. } => count(&node.shape) * count(&operand(1)[1..]),
            Op::ConvInputGrad { .. } => count(operand(0)) * count(&operand(1)[1..]),
            Op::ConvWeightGrad { .. } => count(operand(1)) * count(&node.shape[1..]),
            Op::Attention(_) => 2.0 * count(operand(0)) * operand(1)[1] as f64,
            Op::CachedAttention { .. } => {
                2.0 * count(operand(0)) * (operand(1)[1] + operand(3)[1]) as f64
            }
            Op::AttentionGrad(_) => 5.0 * count(operand(0)) * operand(1)[1] as f64,
            _ => count(&node.shape) * MULTIPLICATIONS_PER_OP,
        }
    };
    let computed = instruction.nodes.iter().filter(|_| !is_data_movement);
    let moved: f64 = instruction.operands.iter().map(|operand| operand.layout.len() as f64).sum();
    cost.estimate_time_ns(moved, computed.map(multiplications).sum())
}
