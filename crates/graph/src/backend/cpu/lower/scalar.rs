//! Lowering a loop or an op on tiny tensors to scalar code.

use std::sync::Arc;

use tensor_core::{Layout, Shape};
use tensor_ops::kernel::MemoryFormat;

use super::Lowering;
use crate::Result;
use crate::backend::cpu::kernel::ScalarBatch;
use crate::backend::cpu::scalar::{CostEstimate, ScalarKernel};
use crate::backend::cpu::unmask::{has_single_conditions, unmask_loops};
use crate::backend::cpu::{Kernel, Node, TARGET, element_count};
use crate::ir::{IrGraph, NodeId, Op, Operands};
use crate::optimize::Sharding;
use crate::optimize::iter_shardings;
use crate::plan::BufferView;

/// A single op that runs less often does not amortize the time to compile it.
const MIN_OP_CALL_COUNT: f64 = 4.0;
/// A masked loop runs as long as its slowest sample, and its threads synchronize after each kernel.
/// It exceeds the ratio of `NATIVE_OPERATION` to `VECTOR_ELEMENT`, so plain arithmetic is not masked.
const MASKED_LOOP_SLOWDOWN: f64 = 6.0;
/// The cost of a body whose values do not fit in registers, relative to its estimate.
const SPILLING_SLOWDOWN: f64 = 1.5;

/// The graph that scalar code runs for each of `sample_count` samples.
struct SampleGraph {
    graph: IrGraph<Shape>,
    sharding: Vec<Sharding>,
    sample_count: usize,
    /// The cost of all samples.
    estimate: CostEstimate,
}

impl SampleGraph {
    /// Returns all of `graph` as one sample, if its scalar code beats vector kernels.
    fn from_whole_graph(graph: IrGraph<Shape>, estimate: CostEstimate) -> Option<Self> {
        let sharding = vec![Sharding::Replicated; graph.nodes.len()];
        let is_faster = estimate.is_scalar_code_faster_than(estimate.vector_ns);
        is_faster.then_some(Self { graph, sharding, sample_count: 1, estimate })
    }
}

impl Lowering<'_, '_> {
    /// Lowers an op without a prepared kernel to scalar code if that is faster. Returns whether it
    /// did.
    pub(super) fn try_lower_scalar_op(&mut self, id: NodeId) -> Result<bool> {
        let node = &self.nodes[id];
        let is_tiny =
            |x: &NodeId| element_count(&self.nodes[*x]) <= TARGET.cost.max_scalarized_elements;
        let has_table =
            matches!(node.op, Op::Take { .. } | Op::Gather { .. } | Op::SearchSorted { .. });
        let is_candidate = self.backend.call_count >= MIN_OP_CALL_COUNT
            && !node.op.has_multiple_results()
            && node.operands[usize::from(has_table)..].iter().chain([&id]).all(is_tiny);
        Ok(is_candidate && self.try_lower_scalar_code(id, &[id])?)
    }

    /// Lowers loop `id` to scalar code if that is faster. Returns whether it did.
    pub(super) fn try_lower_scalar_loop(&mut self, id: NodeId) -> Result<bool> {
        let readers: Vec<_> = self.iter_result_readers(id).map(|(_, reader)| reader).collect();
        self.try_lower_scalar_code(id, &readers)
    }

    /// `results` are node `id` itself, or its `Output` nodes.
    fn try_lower_scalar_code(&mut self, id: NodeId, results: &[NodeId]) -> Result<bool> {
        let (graph, call_count) = (self.extract_node(id, results), self.backend.call_count);
        let Some(estimate) = CostEstimate::from_graph(&graph, call_count) else { return Ok(false) };
        let sample = self
            .split_loop_into_samples(id, &graph, &estimate)
            .or_else(|| SampleGraph::from_whole_graph(graph, estimate));
        let Some(SampleGraph { graph, sharding, sample_count, estimate }) = sample else {
            return Ok(false);
        };

        let operands = self.nodes[id].operands.iter();
        let inputs = operands.map(|&x| self.resolve_value(x)).collect::<Result<Vec<_>>>()?;
        let outputs = results.iter().map(|&x| self.allocate_output(x, MemoryFormat::Any));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let (mut layouts, mut sample_strides) = (Vec::new(), Vec::new());
        let operand_nodes = (0..inputs.len()).chain(graph.outputs.iter().copied());
        for (BufferView { dtype, layout, .. }, node) in
            inputs.iter().chain(&outputs).zip(operand_nodes)
        {
            let shape = &graph.nodes[node].shape;
            layouts.push(Layout::new(shape, layout.strides(), layout.offset())?);
            sample_strides.push(match sharding[node] {
                Sharding::Sharded(axis) => {
                    (shape[axis] * dtype.size()) as isize * layout.strides()[axis]
                }
                _ => 0,
            });
        }
        let (input_layouts, output_layouts) = layouts.split_at(inputs.len());
        let code = ScalarKernel::new(&graph, input_layouts, output_layouts, &estimate)?;
        let (can_fail, sample_ns) =
            (code.can_fail(), estimate.estimate_scalar_ns() / call_count / sample_count as f64);
        let kernel = ScalarBatch::new(code, sample_count, sample_strides, sample_ns);
        self.emit_instruction(Kernel::Scalar(Arc::new(kernel)), &[id], inputs, &outputs).fallible =
            can_fail;
        Ok(true)
    }

    /// Returns one sample of `graph`, which holds node `id`, if that is a loop over independent
    /// samples that run faster one after another. `whole` is the cost of `graph`.
    fn split_loop_into_samples(
        &self,
        id: NodeId,
        graph: &IrGraph<Shape>,
        whole: &CostEstimate,
    ) -> Option<SampleGraph> {
        let node = &self.nodes[id];
        let mut graph = matches!(node.op, Op::Scan(_)).then(|| graph.clone())?;
        let time_ns = match unmask_loops(self.nodes, id, &mut graph.nodes[node.operands.len()]) {
            true => MASKED_LOOP_SLOWDOWN * whole.vector_ns,
            // The samples of one small body overlap their latencies, but a large one spills.
            false if whole.is_scalar_code_faster_than(whole.vector_ns) => {
                (!whole.is_compact()).then(|| SPILLING_SLOWDOWN * whole.estimate_scalar_ns())?
            }
            false => whole.vector_ns,
        };
        let (sample_count, sharding) = iter_shardings(&graph, 0, *graph.outputs.first()?)
            .filter(|(_, sharding)| sharding.are_all_sharded(&graph.outputs))
            .max_by_key(|&(sample_count, _)| sample_count)?;
        let graph = sharding.build_shard_graph(&graph, 1, sample_count);
        let estimate =
            CostEstimate::from_graph(&graph, self.backend.call_count * sample_count as f64)?;
        (has_single_conditions(&graph) && estimate.is_scalar_code_faster_than(time_ns))
            .then_some(SampleGraph { graph, sharding: sharding.nodes, sample_count, estimate })
    }

    /// Returns a graph that computes `results` from the operands of node `id`, as its arguments.
    fn extract_node(&self, id: NodeId, results: &[NodeId]) -> IrGraph<Shape> {
        let operands = &self.nodes[id].operands;
        let derive_node =
            |node: NodeId, op, operands| Node { op, operands, ..self.nodes[node].clone() };
        let arguments = operands
            .iter()
            .enumerate()
            .map(|(index, &x)| derive_node(x, Op::Argument(index), Operands::new()));
        let mut nodes: Vec<_> = arguments.collect();
        nodes.push(derive_node(id, self.nodes[id].op.clone(), (0..operands.len()).collect()));
        nodes.extend(results.iter().filter(|&&x| x != id).map(|&x| {
            derive_node(x, self.nodes[x].op.clone(), [operands.len()].into_iter().collect())
        }));
        let outputs = (nodes.len() - results.len()..nodes.len()).collect();
        IrGraph { nodes, outputs, assignments: Vec::new() }
    }
}
