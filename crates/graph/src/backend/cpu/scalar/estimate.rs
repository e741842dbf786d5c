//! A shape-based cost model that decides whether a graph should become scalar code.

use tensor_core::Shape;

use super::elements::MAX_UNROLLED_COPY;
use super::in_place::InPlaceUpdates;
use super::operator::DTYPES;
use super::primitives::is_redundant_select;
use crate::ir::{BinaryOp, Body, IrGraph, LinalgOp, LoopKind, Node, NodeId, Op, ReduceOp, UnaryOp};
use crate::optimize::is_indexed_access_cheaper;

/// Larger code would not stay in the CPU's caches, and would be slow to compile.
const MAX_OPERATIONS: f64 = 10_000.0;
const MAX_COMPACT_OPERATIONS: f64 = 500.0;
/// The maximum total element count of the tensors in scratch memory.
const MAX_SCRATCH_ELEMENTS: f64 = 1_048_576.0;
/// The assumed trip count of a while loop, unless its iteration limit is lower.
const ASSUMED_WHILE_ITERATIONS: f64 = 1000.0;

// Costs in nanoseconds.
const VM_OPERATION: f64 = 1.3;
const NATIVE_OPERATION: f64 = 0.25;
const COMPILE_OPERATION: f64 = 4000.0;
const COMPILE_FUNCTION: f64 = 150_000.0;
const SCALAR_FUNCTION: f64 = 10.0;
/// Includes the op's share of the instruction overhead.
const FUSED_OP: f64 = 10.0;
const VECTOR_INSTRUCTION: f64 = 50.0;
/// The overhead of a kernel that is not prepared, such as an integer op or a scatter.
const GENERIC_INSTRUCTION: f64 = 150.0;
const VECTOR_MATMUL: f64 = 110.0;
/// The overhead of one call of faer, which allocates its factors and its workspace.
const LIBRARY_FACTORIZATION: f64 = 1000.0;
const VECTOR_ELEMENT: f64 = 0.05;
/// The time of an operation in a kernel that takes one element at a time, such as a gather.
const UNVECTORIZED_ELEMENT: f64 = 0.5;
const VECTOR_FUNCTION: f64 = 1.0;
/// JIT compilation must be amortized within this many runs.
const AMORTIZATION_RUNS: f64 = 20.0;

/// Counts are floats, because those of nested loops would overflow an integer.
#[derive(Default)]
pub(in crate::backend::cpu) struct CostEstimate {
    /// Operations in the code.
    static_operations: f64,
    /// Operations executed per run.
    dynamic_operations: f64,
    /// Calls of functions such as `exp` per run.
    calls: f64,
    /// Elements in scratch memory.
    scratch: f64,
    /// The time per run with vector kernels.
    pub(in crate::backend::cpu) vector_ns: f64,
}

impl CostEstimate {
    /// Returns `None` if `graph` has no scalar form. Each run executes it `call_count` times.
    pub(in crate::backend::cpu) fn from_graph(
        graph: &IrGraph<Shape>,
        call_count: f64,
    ) -> Option<Self> {
        let mut estimate = Self::default();
        estimate.add_graph_cost(graph, &InPlaceUpdates::default(), call_count)?;
        for node in graph.outputs.iter().map(|&id| &graph.nodes[id]) {
            match is_stacked_output(graph, node) || is_carry_in_buffer(graph, node) {
                true => estimate.scratch -= element_count(&node.shape),
                false => estimate.add_copy_cost(element_count(&node.shape), call_count),
            }
        }
        Some(estimate)
    }

    /// Returns whether the code is within the size limits, and takes at most `time_ns` per run.
    pub(in crate::backend::cpu) fn is_scalar_code_faster_than(&self, time_ns: f64) -> bool {
        self.static_operations <= MAX_OPERATIONS
            && self.scratch <= MAX_SCRATCH_ELEMENTS
            && self.estimate_scalar_ns() <= time_ns
    }

    /// Returns whether the code is small enough to keep most of its values in registers.
    pub(in crate::backend::cpu) fn is_compact(&self) -> bool {
        self.static_operations <= MAX_COMPACT_OPERATIONS
    }

    /// Returns the time per run with scalar code.
    pub(in crate::backend::cpu) fn estimate_scalar_ns(&self) -> f64 {
        let operation_ns = if self.should_jit_compile() { NATIVE_OPERATION } else { VM_OPERATION };
        self.dynamic_operations * operation_ns + self.calls * SCALAR_FUNCTION
    }

    pub(super) fn should_jit_compile(&self) -> bool {
        let saved = AMORTIZATION_RUNS * self.dynamic_operations * (VM_OPERATION - NATIVE_OPERATION);
        cfg!(feature = "jit")
            && saved > COMPILE_FUNCTION + self.static_operations * COMPILE_OPERATION
    }

    /// Adds the cost of `graph`, which executes `times` times per run.
    fn add_graph_cost(
        &mut self,
        graph: &IrGraph<Shape>,
        in_place: &InPlaceUpdates,
        times: f64,
    ) -> Option<()> {
        for (id, node) in graph.nodes.iter().enumerate() {
            let operand = |index: usize| &graph.nodes[node.operands[index]];
            let is_supported = DTYPES.contains(&node.dtype) || matches!(node.op, Op::Scan(_));
            is_supported.then_some(())?;
            match &node.op {
                Op::Scan(body) => self.add_loop_cost((id, body), in_place, times)?,
                Op::Scatter { .. } if in_place.overwrites_operand(id, 0) => {
                    self.add_operation_cost(4.0 * element_count(&operand(2).shape) + 4.0, times);
                    self.vector_ns += times * GENERIC_INSTRUCTION;
                }
                Op::Output(_) if is_stacked_output(graph, node) => {
                    // Only rows that are read are stored.
                    self.scratch += element_count(&node.shape);
                    self.add_copy_cost(
                        element_count(&node.shape[1..]),
                        times * node.shape[0] as f64,
                    );
                }
                Op::Argument(_) | Op::Output(_) => {}
                _ if is_redundant_select(node) => {}
                Op::Reshape if may_reshape_need_large_copy(operand(0), node) => {
                    self.scratch += element_count(&node.shape);
                    self.add_copy_cost(element_count(&node.shape), times);
                }
                op if op.is_view() => {}
                _ => {
                    let (operations, vector_ns) = estimate_node_cost(node, operand)?;
                    let calls = if is_function_call(node) { operations } else { 0.0 };
                    self.add_operation_cost(
                        operations,
                        if is_pure_rearrangement(&node.op) { 0.0 } else { times },
                    );
                    self.calls += times * calls;
                    let unvectorized = if is_vectorized(node, operand) { 0.0 } else { operations };
                    self.vector_ns += times
                        * (vector_ns
                            + calls * VECTOR_FUNCTION
                            + unvectorized * UNVECTORIZED_ELEMENT);
                }
            }
        }
        Some(())
    }

    /// Adds the cost of loop `id` of a graph with the in-place updates `outer`.
    fn add_loop_cost(
        &mut self,
        (id, body): (NodeId, &Body),
        outer: &InPlaceUpdates,
        times: f64,
    ) -> Option<()> {
        let (step, steps) = (body.graph.to_concrete(), estimate_trip_count(body)?);
        let in_place = InPlaceUpdates::from_body(body);
        for (index, &next) in step.outputs[..body.carry_count].iter().enumerate() {
            let len = element_count(&step.nodes[next].shape);
            if !in_place.is_carry_in_buffer(index) {
                self.add_operation_cost(len, times * steps);
            } else if !outer.overwrites_operand(id, index) {
                // Scalar code starts with a copy of the carry. A vector loop can update it in place,
                // which matters if an enclosing loop repeats a few small updates.
                if times > 1.0 && is_indexed_access_cheaper(steps as usize, len as usize) {
                    return None;
                }
                self.scratch += len;
                self.add_copy_cost(len, times);
            }
        }
        self.vector_ns += times * steps * VECTOR_INSTRUCTION;
        self.add_graph_cost(&step, &in_place, times * steps)
    }

    fn add_operation_cost(&mut self, operations: f64, times: f64) {
        self.static_operations += operations;
        self.dynamic_operations += times * operations;
        self.vector_ns += times * operations * VECTOR_ELEMENT;
    }

    fn add_copy_cost(&mut self, elements: f64, times: f64) {
        let unrolled = elements.clamp(1.0, MAX_UNROLLED_COPY as f64);
        self.add_operation_cost(unrolled, times * elements / unrolled);
    }
}

/// Returns the expected number of iterations of a loop, or `None` if its length is symbolic.
pub(in crate::backend::cpu) fn estimate_trip_count(body: &Body) -> Option<f64> {
    let length = body.length.fixed()? as f64;
    Some(if body.kind == LoopKind::While { length.min(ASSUMED_WHILE_ITERATIONS) } else { length })
}

/// Returns the scalar operation count of a primitive, and the call overhead of its vector kernel.
fn estimate_node_cost<'a>(
    node: &Node<Shape>,
    operand: impl Fn(usize) -> &'a Node<Shape>,
) -> Option<(f64, f64)> {
    let (output_len, operand_len) =
        (element_count(&node.shape), |index| element_count(&operand(index).shape));
    let width = || operand(0).shape.last().map_or(1.0, |&width| width as f64);
    // A dynamic index is bounds-checked, and may select any element of its axis.
    let is_fixed = || matches!(operand(1).op, Op::Constant(_));
    let indexed = |values: f64, cost_per_value: f64| {
        if is_fixed() { values } else { values * cost_per_value + 4.0 * operand_len(1) }
    };
    Some(match node.op {
        Op::Literal(_) => (0.0, 0.0),
        Op::Constant(_) | Op::Iota => (output_len, 0.0),
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast => {
            let is_fused = [node, operand(0)].iter().all(|x| !x.dtype.is_integer());
            (output_len, if is_fused { FUSED_OP } else { GENERIC_INSTRUCTION })
        }
        Op::SearchSorted { .. } => {
            (8.0 * output_len * (width() + 1.0).log2().ceil(), GENERIC_INSTRUCTION)
        }
        Op::Pad { .. } => (output_len, FUSED_OP),
        Op::Concat { .. } => (output_len, VECTOR_INSTRUCTION),
        Op::Reduce { .. } | Op::CumulativeReduce { op: ReduceOp::Sum, .. } => {
            (output_len.max(operand_len(0)), VECTOR_INSTRUCTION)
        }
        Op::ArgReduce { .. } => (5.0 * operand_len(0), GENERIC_INSTRUCTION),
        Op::Take { .. } | Op::Gather { .. } => {
            (indexed(output_len, 3.0) + operand_len(1), VECTOR_INSTRUCTION)
        }
        Op::IndexAdd { axis } => (
            output_len + operand_len(1) + indexed(operand_len(0), 3.0 * node.shape[axis] as f64),
            VECTOR_INSTRUCTION,
        ),
        Op::Scatter { axis, .. } => (
            output_len + indexed(operand_len(2), 3.0 * node.shape[axis] as f64),
            VECTOR_INSTRUCTION,
        ),
        Op::MatMul => (
            (output_len * (2.0 * width()).max(1.0)).max(operand_len(0)).max(operand_len(1)),
            VECTOR_MATMUL,
        ),
        Op::Linalg(op) if cfg!(feature = "linalg") && op.has_branchless_form() => {
            let sides = if op.has_rhs() { 3.0 * output_len } else { 0.0 };
            (output_len + width() * (2.0 * operand_len(0) + sides), 3.0 * GENERIC_INSTRUCTION)
        }
        Op::Linalg(LinalgOp::Qr) if cfg!(feature = "linalg") => {
            let matrix_count = element_count(&node.shape[..node.shape.rank() - 2]);
            (output_len * (2.0 * width() + 4.0), matrix_count * LIBRARY_FACTORIZATION)
        }
        _ => return None,
    })
}

/// Returns whether the kernel of `node` processes several elements at once.
fn is_vectorized<'a>(node: &Node<Shape>, operand: impl Fn(usize) -> &'a Node<Shape>) -> bool {
    match node.op {
        Op::ArgReduce { axis, .. } => operand(0).shape[axis] >= 64,
        Op::Reduce { .. } => true,
        Op::CumulativeReduce { .. } | Op::SearchSorted { .. } | Op::Gather { .. } => false,
        // A gather of whole rows copies them with vectors.
        Op::Take { .. } => element_count(&node.shape) >= 4.0 * element_count(&operand(1).shape),
        _ => !node.dtype.is_integer() || is_pure_rearrangement(&node.op),
    }
}

/// Returns whether `op` only rearranges SSA values, which has no run-time cost.
fn is_pure_rearrangement(op: &Op) -> bool {
    matches!(op, Op::Constant(_) | Op::Iota | Op::Pad { .. } | Op::Concat { .. })
}

fn is_function_call(node: &Node<Shape>) -> bool {
    use UnaryOp::{Abs, Ceil, Floor, Neg, Not, Recip, Relu, Round, Rsqrt, Sign, Sqrt, Square};
    match node.op {
        Op::Binary(BinaryOp::Rem | BinaryOp::Mod) => node.dtype.is_float(),
        Op::Unary(op) => !matches!(
            op,
            Neg | Abs | Sign | Square | Relu | Ceil | Floor | Round | Not | Recip | Sqrt | Rsqrt
        ),
        Op::Binary(op) => {
            use BinaryOp::{Atan2, Hypot, Pow};
            matches!(op, Pow | Atan2 | Hypot) || op.special_function().is_some()
        }
        _ => false,
    }
}

/// Returns whether reshaping `x` may require a copy that is too large to unroll.
fn may_reshape_need_large_copy(x: &Node<Shape>, reshaped: &Node<Shape>) -> bool {
    let [from, to] = [x, reshaped].map(|node| node.shape.iter().filter(|&&dim| dim != 1));
    x.op.is_view() && element_count(&x.shape) > MAX_UNROLLED_COPY as f64 && !from.eq(to)
}

/// Returns whether `node` is a stacked output of a loop.
fn is_stacked_output(graph: &IrGraph<Shape>, node: &Node<Shape>) -> bool {
    let Op::Output(index) = node.op else { return false };
    matches!(&graph.nodes[node.operands[0]].op, Op::Scan(body) if index >= body.carry_count)
}

/// Returns whether `node` is the final value of a carry that its loop updates in place.
fn is_carry_in_buffer(graph: &IrGraph<Shape>, node: &Node<Shape>) -> bool {
    let Op::Output(index) = node.op else { return false };
    let Op::Scan(body) = &graph.nodes[node.operands[0]].op else { return false };
    InPlaceUpdates::from_body(body).is_carry_in_buffer(index)
}

fn element_count(shape: &[usize]) -> f64 {
    shape.iter().map(|&dim| dim as f64).product()
}
