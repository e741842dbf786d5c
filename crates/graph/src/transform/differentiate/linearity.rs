//! A conservative analysis of whether a graph is linear in one argument.

use crate::ir::{BinaryOp, Body, Family, IrGraph, LoopKind, Op, UnaryOp};

/// How a value depends on the argument.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Dependence {
    #[default]
    Independent,
    Linear,
    Nonlinear,
}
use Dependence::{Independent, Linear, Nonlinear};

/// Returns whether the outputs depend on the first `count` arguments through linear ops only.
pub(super) fn is_linear_in_first_arguments(ir_graph: &IrGraph, count: usize) -> bool {
    !analyze_graph(ir_graph, &vec![Linear; count]).contains(&Nonlinear)
}

/// Returns the dependence of each output. Arguments beyond `arguments` are independent.
fn analyze_graph(ir_graph: &IrGraph, arguments: &[Dependence]) -> Vec<Dependence> {
    let mut values = Vec::with_capacity(ir_graph.nodes.len());
    for node in &ir_graph.nodes {
        let operands: Vec<_> = node.operands.iter().map(|&operand| values[operand]).collect();
        values.push(match &node.op {
            Op::Argument(index) => arguments.get(*index).copied().unwrap_or_default(),
            Op::Scan(body) => analyze_loop(body, operands),
            // Its derivatives come from its own rule, not from the value in operand 0.
            Op::CustomVjp(_) => find_strongest_dependence(&operands[1..]),
            Op::LinearSolve { .. } => match find_strongest_dependence(&operands[2..]) {
                Independent => operands[1],
                _ => Nonlinear,
            },
            op => match find_strongest_dependence(&operands) {
                Linear if !node.dtype.real().is_float() || !is_linear_op(op, &operands) => {
                    Nonlinear
                }
                dependence => dependence,
            },
        });
    }
    ir_graph.outputs.iter().map(|&output| values[output]).collect()
}

/// Returns the strongest dependence of any output of the loop, or of its trip count.
fn analyze_loop(body: &Body, mut operands: Vec<Dependence>) -> Dependence {
    if body.kind != LoopKind::Scan && operands.contains(&Nonlinear) {
        return Nonlinear;
    }
    loop {
        let outputs = analyze_graph(&body.graph, &operands);
        let carries = &mut operands[..body.carry_count];
        if carries.iter().zip(&outputs).all(|(carry, next)| carry >= next) {
            return find_strongest_dependence(carries).max(find_strongest_dependence(&outputs));
        }
        carries.iter_mut().zip(outputs).for_each(|(carry, next)| *carry = next.max(*carry));
    }
}

fn find_strongest_dependence(values: &[Dependence]) -> Dependence {
    values.iter().copied().max().unwrap_or_default()
}

/// Returns whether `op` is jointly linear in those of its `operands` that are not independent.
fn is_linear_op(op: &Op, operands: &[Dependence]) -> bool {
    let depends_only_on = |index: usize| {
        operands
            .iter()
            .enumerate()
            .all(|(other, &operand)| other == index || operand == Independent)
    };
    match op {
        Op::Unary(UnaryOp::Neg) | Op::Binary(BinaryOp::Add | BinaryOp::Sub) => true,
        Op::Variable | Op::Output(_) | Op::Custom(_) => true,
        Op::Binary(BinaryOp::Div) => depends_only_on(0),
        Op::Binary(BinaryOp::Mul) => depends_only_on(0) || depends_only_on(1),
        _ if op.family() == Family::Bilinear => depends_only_on(0) || depends_only_on(1),
        Op::Linalg(_) | Op::ConjugateGradients { .. } | Op::SparseSolve { .. } => {
            depends_only_on(1)
        }
        Op::MaxPoolScatter(_) | Op::MaxPoolGather(_) => depends_only_on(1),
        Op::AttentionGrad(_) => depends_only_on(operands.len() - 1),
        _ => op.is_linear(),
    }
}
