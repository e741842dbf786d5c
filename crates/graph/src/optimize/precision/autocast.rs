//! Autocast: runs the large matmuls, convolutions and attention ops of an f32 graph in bf16.
//!
//! The graph is already differentiated, so one policy covers both passes:
//!
//! - A large contraction reads bf16 operands and accumulates in f32. Its result is bf16 if a later
//!   one depends on it. Weight gradients of matmuls and final outputs are f32.
//! - An *activation* is such a bf16 result, or a value that is derived from activations alone. It
//!   may be stored in bf16. A value that also depends on an f32 tensor, such as a residual stream
//!   or an optimizer's state, is never rounded, except in the copy that a contraction reads.
//! - Elementwise arithmetic and reductions stay in f32. Fusion absorbs the casts around them.

use std::sync::Arc;

use tensor_core::DType::{BF16, F32};

use crate::Dims;
use crate::ir::{
    AttentionConfig, BinaryOp, BitwiseEq, Body, Family, IrGraph, Node, NodeId, Op, UnaryOp,
};
use crate::optimize::graph_utils::{push_cast, replace_nodes};
use crate::optimize::{ShapeBucket, count_uses};

/// A smaller contraction takes less time than the casts of its operands.
const MIN_MULTIPLY_ADDS: usize = 1 << 22;
/// With fewer rows, columns, terms or channels, a contraction is bound by memory traffic. Such ops
/// are also typical of stencils and coordinate transforms, which need all their bits.
const MIN_CONTRACTION_DIM: usize = 16;

/// Applies the policy to `graph` and its loop bodies.
pub(crate) fn autocast_to_bf16(graph: &mut IrGraph, bucket: &ShapeBucket) {
    if !has_large_contraction(graph, bucket) {
        return;
    }
    let mut pass = Autocast {
        old: &graph.nodes,
        uses: count_uses(graph),
        roles: vec![Role::default(); graph.nodes.len()],
        bodies: Vec::new(),
        nodes: Vec::new(),
        f32_ids: Vec::new(),
        bf16_ids: Vec::new(),
    };
    pass.select_contractions(bucket);
    pass.mark_activations();
    pass.mark_bf16_operands();
    (0..graph.nodes.len()).for_each(|id| pass.rewrite_node(id));
    let Autocast { nodes, f32_ids, .. } = pass;
    replace_nodes(graph, nodes, &f32_ids);
}

fn has_large_contraction(graph: &IrGraph, bucket: &ShapeBucket) -> bool {
    graph.nodes.iter().any(|node| match &node.op {
        Op::Scan(body) => has_large_contraction(&body.graph, bucket),
        _ => is_large_contraction(node, &graph.nodes, bucket),
    })
}

/// Returns whether `node` is an f32 contraction that runs faster in bf16. An op and its gradients
/// get the same answer.
fn is_large_contraction(node: &Node, nodes: &[Node], bucket: &ShapeBucket) -> bool {
    let operand = |index: usize| &nodes[node.operands[index]].shape;
    let (size, count) = (|dim| bucket.dim_size(dim), |shape| bucket.element_count(shape));
    let (output, term_count, narrowest_dim) = match node.op {
        _ if node.dtype != F32 => return false,
        Op::MatMul => {
            let &[.., rows, depth] = &operand(0)[..] else { return false };
            let dims = [rows, depth, node.shape[node.shape.len() - 1]].map(size);
            (&node.shape, dims[1], dims.into_iter().fold(usize::MAX, usize::min))
        }
        Op::GroupedMatMul | Op::GroupedMatMulWeightGrad => {
            let weights = if node.op == Op::GroupedMatMul { operand(1) } else { &node.shape };
            let [groups, depth, columns] = [0, 1, 2].map(|axis| size(weights[axis]));
            let rows_per_group = size(operand(0)[0]) / groups.max(1);
            (operand(0), columns, rows_per_group.min(depth).min(columns))
        }
        Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => {
            let (output, filters) = match node.op {
                Op::Conv { .. } => (&node.shape, operand(1)),
                Op::ConvInputGrad { .. } => (operand(0), operand(1)),
                _ => (operand(1), &node.shape),
            };
            let channels = size(filters[0]).max(size(filters[1]));
            (output, count(filters) / size(filters[0]).max(1), channels)
        }
        Op::Attention { .. } | Op::AttentionGrad { .. } => {
            (operand(0), size(operand(1)[1]), size(operand(0)[1]).min(size(operand(0)[3])))
        }
        _ => return false,
    };
    narrowest_dim >= MIN_CONTRACTION_DIM
        && count(output).saturating_mul(term_count) >= MIN_MULTIPLY_ADDS
}

/// Returns whether `node` is an activation, given which of its operands are.
pub(in crate::optimize) fn inherits_reduced_precision<S>(
    node: &Node<S>,
    nodes: &[Node<S>],
    is_activation: impl Fn(NodeId) -> bool,
) -> bool
where
    for<'a> &'a S: Into<Dims>,
{
    // A scalar or a per-channel vector, such as a bias or a batch norm's statistics.
    let is_coefficient = |x: NodeId| {
        nodes[x].op == Op::Broadcast && {
            let source = &nodes[nodes[x].operands[0]];
            let shape: Dims = (&source.shape).into();
            !requires_f32(&source.op)
                && shape.iter().filter(|dim| dim.fixed() != Some(1)).count() <= 1
        }
    };
    let mut floats = node.operands.iter().copied().filter(|&x| nodes[x].dtype.is_float());
    let is_elementwise = matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Select);
    node.dtype == F32
        && (is_elementwise && !requires_f32(&node.op) || is_data_movement(&node.op))
        && floats.clone().any(&is_activation)
        && floats.all(|x| is_activation(x) || is_coefficient(x))
}

/// Returns whether `op` is part of softmax, norms or losses, which PyTorch also keeps in f32.
fn requires_f32(op: &Op) -> bool {
    use UnaryOp::{Exp, Expm1, Log, Log1p, Log2, Log10, Recip, Rsqrt, Softplus};
    matches!(
        op,
        Op::Unary(Exp | Expm1 | Log | Log1p | Log2 | Log10 | Recip | Rsqrt | Softplus)
            | Op::Binary(BinaryOp::Pow)
    )
}

/// Returns whether `op` copies or selects elements, which needs no more precision than they have.
fn is_data_movement(op: &Op) -> bool {
    matches!(op.family(), Family::View | Family::Placement)
        || matches!(op, Op::Take { .. } | Op::Gather { .. } | Op::Unfold(_))
        || matches!(op, Op::MaxPool(_) | Op::MaxPoolScatter(_) | Op::MaxPoolGather(_))
}

/// Returns whether operand `index` of `node` is the bias or the log-sum-exp of attention.
fn is_f32_attention_operand(node: &Node, index: usize) -> bool {
    match node.op {
        Op::Attention(_) => index >= 3,
        Op::AttentionGrad(_) => index >= 3 && ![1, 3].contains(&(node.operands.len() - index)),
        _ => false,
    }
}

/// Returns whether result `index` of `op` is the log-sum-exp, or the gradient of the bias.
fn is_f32_attention_result(op: &Op, index: usize) -> bool {
    match op {
        Op::Attention(_) => index == AttentionConfig::LOG_SUM_EXP_RESULT,
        _ => index == AttentionConfig::BIAS_GRADIENT_RESULT,
    }
}

/// What the analysis decides for one f32 node.
#[derive(Clone, Copy, Default)]
struct Role {
    /// Whether the node reads the bf16 versions of its operands.
    reads_bf16: bool,
    /// Whether the node's op has a bf16 result, which its f32 version upcasts.
    computes_bf16: bool,
    is_activation: bool,
    /// Whether a user reads the node's bf16 version.
    needs_bf16_version: bool,
}

struct Autocast<'a> {
    old: &'a [Node],
    uses: Vec<u32>,
    roles: Vec<Role>,
    /// The rewritten body of each loop that has a large contraction, from the last to the first.
    bodies: Vec<(NodeId, Body)>,
    nodes: Vec<Node>,
    /// For each old node, the new node with the same dtype.
    f32_ids: Vec<NodeId>,
    /// For each old node, its bf16 version if one is needed, and otherwise as in `f32_ids`.
    bf16_ids: Vec<NodeId>,
}

impl Autocast<'_> {
    /// Selects the contractions that read bf16, and the dtypes of their results.
    fn select_contractions(&mut self, bucket: &ShapeBucket) {
        // Whether a selected contraction depends on each node, and whether a factorization, a
        // linear solver or an FFT reads it, directly or through elementwise ops and views.
        let (mut precedes_contraction, mut feeds_solver) =
            (vec![false; self.old.len()], vec![false; self.old.len()]);
        for (id, node) in self.old.iter().enumerate().rev() {
            let role = &mut self.roles[id];
            if let Op::Scan(body) = &node.op
                && has_large_contraction(&body.graph, bucket)
            {
                self.bodies.push((id, autocast_loop_body(body, bucket)));
                role.reads_bf16 = true;
            } else if is_large_contraction(node, self.old, bucket) && !feeds_solver[id] {
                role.reads_bf16 = true;
                role.computes_bf16 = precedes_contraction[id] || node.op != Op::MatMul;
            }
            let is_solver_input = match node.op {
                Op::Linalg(_) | Op::ConjugateGradients { .. } | Op::Fourier { .. } => true,
                _ => {
                    feeds_solver[id]
                        && (matches!(node.op.family(), Family::Elementwise | Family::View)
                            || matches!(node.op, Op::Output(_))
                                && self.old[node.operands[0]].op.is_composite())
                }
            };
            for &x in &node.operands {
                precedes_contraction[x] |= role.reads_bf16 || precedes_contraction[id];
                feeds_solver[x] |= is_solver_input;
            }
        }
    }

    /// Marks the activations, and the ops on them that run in bf16.
    fn mark_activations(&mut self) {
        for (id, node) in self.old.iter().enumerate() {
            let roles = &self.roles;
            let is_derived = inherits_reduced_precision(node, self.old, |x| roles[x].is_activation);
            let runs_in_bf16 = is_derived
                && match node.op {
                    Op::Broadcast => false,
                    Op::Reshape | Op::Permute(_) | Op::Unary(UnaryOp::Relu) => {
                        roles[node.operands[0]].computes_bf16
                    }
                    Op::Binary(BinaryOp::Add) => self.is_matmul_bias(node),
                    _ => is_data_movement(&node.op),
                };
            let is_bf16_result = matches!(node.op, Op::Output(index)
                if roles[node.operands[0]].computes_bf16
                    && !is_f32_attention_result(&self.old[node.operands[0]].op, index));
            let role = &mut self.roles[id];
            role.reads_bf16 |= runs_in_bf16;
            role.computes_bf16 |= runs_in_bf16 || is_bf16_result;
            role.is_activation = is_derived || role.computes_bf16;
        }
    }

    /// Returns whether `sum` adds a row to a bf16 matmul, whose epilogue can then compute it.
    fn is_matmul_bias(&self, sum: &Node) -> bool {
        let is_matmul = |x: NodeId| {
            let base = if self.old[x].op == Op::Reshape { self.old[x].operands[0] } else { x };
            self.old[base].op == Op::MatMul
                && self.roles[base].computes_bf16
                && self.uses[x] == 1
                && self.uses[base] == 1
        };
        let is_row = |node: &Node| {
            node.op == Op::Broadcast && self.old[node.operands[0]].shape.last() == node.shape.last()
        };
        let [a, b] = [sum.operands[0], sum.operands[1]];
        is_matmul(a) && is_row(&self.old[b]) || is_matmul(b) && is_row(&self.old[a])
    }

    /// Marks the nodes that need a bf16 version.
    fn mark_bf16_operands(&mut self) {
        for id in (0..self.old.len()).rev() {
            let casts_operands =
                self.roles[id].needs_bf16_version && self.should_cast_before_op(&self.old[id]);
            for (index, &x) in self.old[id].operands.iter().enumerate() {
                if casts_operands || self.reads_bf16_operand(id, index) {
                    self.roles[x].needs_bf16_version = true;
                }
            }
        }
    }

    /// Returns whether the bf16 version of `node` is its op applied to bf16 operands. Their casts
    /// then fuse with their producers, and are shared between views.
    fn should_cast_before_op(&self, node: &Node) -> bool {
        match node.op {
            // A cast between the two writes the elements in the order that the reshape needs.
            Op::Permute(_) | Op::Reshape => !self.is_reshaped_permutation(node),
            Op::Broadcast | Op::Flip { .. } | Op::Concat { .. } => true,
            _ => false,
        }
    }

    fn is_reshaped_permutation(&self, node: &Node) -> bool {
        node.op == Op::Reshape && matches!(self.old[node.operands[0]].op, Op::Permute(_))
    }

    fn reads_bf16_operand(&self, id: NodeId, index: usize) -> bool {
        let node = &self.old[id];
        self.roles[id].reads_bf16
            && self.old[node.operands[index]].dtype == F32
            && !is_f32_attention_operand(node, index)
            && (!matches!(node.op, Op::Scan(_)) || {
                let position = self.bodies.partition_point(|(other, _)| *other > id);
                let mut body_nodes = self.bodies[position].1.graph.nodes.iter();
                body_nodes.any(|x| x.op == Op::Argument(index) && x.dtype == BF16)
            })
    }

    /// Adds the f32 version of node `id`, and its bf16 version if that is needed.
    fn rewrite_node(&mut self, id: NodeId) {
        let (node, role) = (&self.old[id], self.roles[id]);
        let get_operand = |(index, &x): (usize, &NodeId)| match self.reads_bf16_operand(id, index) {
            true => self.bf16_ids[x],
            false => self.f32_ids[x],
        };
        let operands = node.operands.iter().enumerate().map(get_operand).collect();
        let mut copy = Node { operands, ..node.clone() };
        if role.computes_bf16 {
            copy.dtype = BF16;
        } else if let Some((_, body)) = self.bodies.pop_if(|(other, _)| *other == id) {
            copy.op = Op::Scan(BitwiseEq(Arc::new(body)));
        }
        let result = self.push_node(copy);
        let bf16_version = if role.computes_bf16 || !role.needs_bf16_version {
            result
        } else if self.should_cast_before_op(node) {
            let operands = node.operands.iter().map(|&x| self.bf16_ids[x]).collect();
            self.push_node(Node { operands, dtype: BF16, ..node.clone() })
        } else if self.is_reshaped_permutation(node) {
            let permuted = self.f32_ids[node.operands[0]];
            let operands = [push_cast(&mut self.nodes, permuted, BF16, &node.origin)].into();
            self.push_node(Node { operands, dtype: BF16, ..node.clone() })
        } else {
            push_cast(&mut self.nodes, result, BF16, &node.origin)
        };
        // All users of an activation read its bf16 version, so that only that one is stored.
        let source =
            if role.is_activation && node.op != Op::Broadcast { bf16_version } else { result };
        self.f32_ids.push(push_cast(&mut self.nodes, source, node.dtype, &node.origin));
        self.bf16_ids.push(bf16_version);
    }

    fn push_node(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }
}

/// Applies the policy to a loop body. An argument that is only read in bf16 gets that dtype, so
/// that a weight is cast once, outside the loop. Carries stay in f32.
fn autocast_loop_body(body: &Body, bucket: &ShapeBucket) -> Body {
    let mut body = body.clone();
    autocast_to_bf16(&mut body.graph, bucket);
    let (uses, mut nodes) = (count_uses(&body.graph), std::mem::take(&mut body.graph.nodes));
    for id in 0..nodes.len() {
        if let (Op::Cast, BF16, &[x]) = (&nodes[id].op, nodes[id].dtype, &nodes[id].operands[..])
            && let (&Op::Argument(index), F32, 1) = (&nodes[x].op, nodes[x].dtype, uses[x])
            && index >= body.carry_count
        {
            nodes[id] = Node { dtype: BF16, ..nodes[x].clone() };
        }
    }
    let ids = Vec::from_iter(0..nodes.len());
    replace_nodes(&mut body.graph, nodes, &ids);
    body
}
