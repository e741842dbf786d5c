//! Device-independent lowering of schedule items to instructions, and of values to buffer layouts.
//!
//! Views only change a layout and emit no instruction. A tensor is copied only for a kernel that
//! does not support its layout.

mod epilogue;
mod epilogue_body;
mod index_map;
mod loop_outputs;
mod loops;
mod regions;
mod results;
mod values;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tensor_core::{Layout, Shape};
use tensor_ops::kernel::{MemoryFormat, Region};

pub(super) use self::epilogue_body::EpilogueBody;
pub(super) use self::loop_outputs::{CarryReaders, LoopBody, select_row};
pub(super) use self::loops::{
    CARRY_SLOT_COUNT, Iteration, LoopBindings, LoopControl, LoopOperands, OperandBinding,
};
pub(super) use self::regions::{build_copy_region, build_sum_region};
use super::{Node, StorageOptions};
use crate::Result;
use crate::ir::{IrGraph, NodeId, Op};
use crate::optimize::InnermostAxis;
use crate::optimize::fuse::{NodeAnalysis, Schedule, ScheduleItem};
use crate::plan::{self, Buffer, BufferId, BufferSource, BufferView, Instruction, UnallocatedPlan};

/// The device-specific part of lowering, and its state.
pub(crate) trait Backend: Sized {
    type Kernel: plan::Kernel;

    /// Emits the instructions of one schedule item.
    fn lower_item(lowering: &mut Lowering<'_, Self>, item: &ScheduleItem) -> Result<()>;

    /// Emits the instructions of a fused region. Its accesses index `inputs`, then `outputs`.
    fn lower_region(
        lowering: &mut Lowering<'_, Self>,
        region: Region,
        nodes: &[NodeId],
        inputs: Vec<BufferView>,
        outputs: &[BufferView],
    ) -> Result<()>;

    /// Creates a kernel that copies between two tensors of the same shape and dtype.
    fn create_copy_kernel(&self, from: &BufferView, to: &BufferView) -> Self::Kernel;

    /// Creates a kernel that fails unless all `indices` are in `0..len`.
    fn create_index_check_kernel(&self, indices: &BufferView, len: usize) -> Self::Kernel;

    /// Emits the instructions that load a leaf and returns its location, or `None` if it needs
    /// none.
    fn materialize_leaf(_: &mut Lowering<'_, Self>, _leaf: NodeId) -> Result<Option<BufferView>> {
        Ok(None)
    }
}

/// The layouts of a plan's leaves, and the required layouts of its outputs.
pub(super) struct IoLayouts<'a> {
    pub(super) storage: &'a StorageOptions,
    pub(super) arguments: &'a [Argument],
    pub(super) targets: &'a [Layout],
}

impl IoLayouts<'_> {
    pub(super) fn analyze_nodes(&self, graph: &IrGraph<Shape>) -> NodeAnalysis {
        let orders: Vec<_> = self.arguments.iter().map(|argument| argument.innermost).collect();
        NodeAnalysis::new(graph, &orders)
    }

    /// Returns the layout of the plan's output, argument or strided input `source`.
    pub(super) fn find_layout(&self, source: &BufferSource) -> Option<&Layout> {
        match source {
            BufferSource::Output(index) => Some(&self.targets[*index]),
            BufferSource::Argument { position, .. } => Some(&self.arguments[*position].layout),
            BufferSource::Input(name) => self.storage.strided.get(name),
            _ => None,
        }
    }
}

/// A value that a nested plan receives from its parent.
pub(super) struct Argument {
    pub(super) layout: Layout,
    /// Whether the value is the same for every invocation of the plan.
    pub(super) is_invariant: bool,
    pub(super) innermost: Option<InnermostAxis>,
}

pub(crate) struct Lowering<'a, B: Backend> {
    pub(super) backend: B,
    pub(super) nodes: &'a [Node],
    pub(super) analysis: &'a NodeAnalysis,
    pub(super) stored: &'a [bool],
    io_layouts: &'a IoLayouts<'a>,
    pub(super) plan: UnallocatedPlan<B::Kernel>,
    /// The location of each node that has been computed or viewed. The elements are in the node's
    /// row-major order, but the shape may differ.
    pub(super) values: Vec<Option<BufferView>>,
    /// The nodes that are inlined into their consumers, each with the depth of its deferred chain.
    deferred: FxHashMap<NodeId, usize>,
    /// The required location of each output, keyed by its node, or by the operand of a reshape.
    targets: FxHashMap<NodeId, BufferView>,
    /// For each operand of a concatenation: the concat node, and the operand's start and size in
    /// it.
    pub(super) concat_slots: FxHashMap<NodeId, (NodeId, usize, usize)>,
    /// The location of each concatenation, assigned when its first operand is computed.
    pub(super) concat_locations: FxHashMap<NodeId, BufferView>,
    /// The `Output` nodes of each node with multiple results.
    result_readers: FxHashMap<NodeId, Vec<NodeId>>,
    /// The index tensors that have been bounds-checked, each with its exclusive upper bound.
    checked_indices: FxHashSet<(NodeId, usize)>,
    /// The axis and the indices of each sort for a GPU's scatters, with its results.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(super) sorted_indices: Vec<(usize, BufferView, [BufferView; 3])>,
}

/// Lowers `schedule` to a plan. The first buffers are the outputs, followed by the arguments.
pub(super) fn lower_schedule<B: Backend>(
    backend: B,
    graph: &IrGraph<Shape>,
    analysis: &NodeAnalysis,
    schedule: &Schedule,
    io_layouts: &IoLayouts<'_>,
) -> Result<(UnallocatedPlan<B::Kernel>, B)> {
    let nodes = &graph.nodes[..];
    let mut lowering = Lowering {
        backend,
        nodes,
        analysis,
        stored: &schedule.is_materialized,
        io_layouts,
        plan: UnallocatedPlan::new(),
        values: vec![None; nodes.len()],
        deferred: FxHashMap::default(),
        targets: FxHashMap::default(),
        concat_slots: values::find_concat_slots(nodes),
        concat_locations: FxHashMap::default(),
        result_readers: results::find_result_readers(nodes),
        checked_indices: FxHashSet::default(),
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        sorted_indices: Vec::new(),
    };
    let targets = lowering.declare_io_buffers(&graph.outputs)?;
    schedule.items.iter().try_for_each(|item| B::lower_item(&mut lowering, item))?;
    for (&node, target) in graph.outputs.iter().zip(&targets) {
        lowering.copy_to_target(node, target)?;
    }
    lowering.lower_assignments(&graph.assignments)?;
    Ok((lowering.plan, lowering.backend))
}

/// Returns the layouts of the tensors that a run returns.
pub(super) fn build_contiguous_output_layouts(graph: &IrGraph<Shape>) -> Vec<Layout> {
    graph.outputs.iter().map(|&id| Layout::contiguous(&graph.nodes[id].shape)).collect()
}

impl<B: Backend> Lowering<'_, B> {
    /// Declares a buffer for each output and argument, and returns the output locations.
    fn declare_io_buffers(&mut self, outputs: &[NodeId]) -> Result<Vec<BufferView>> {
        let mut targets = Vec::with_capacity(outputs.len());
        for (index, (&node, layout)) in outputs.iter().zip(self.io_layouts.targets).enumerate() {
            let target = self.allocate_buffer(
                BufferSource::Output(index),
                self.nodes[node].dtype,
                layout.clone(),
            )?;
            let computed = if self.nodes[node].op == Op::Reshape {
                self.nodes[node].operands[0]
            } else {
                node
            };
            if let Some(layout) = layout.reshape(&self.nodes[computed].shape) {
                self.targets.entry(computed).or_insert(BufferView { layout, ..target });
            }
            targets.push(target);
        }
        for (index, &Argument { is_invariant, .. }) in self.io_layouts.arguments.iter().enumerate()
        {
            self.plan.buffers.push(Buffer {
                source: BufferSource::Argument { position: index, whole: is_invariant },
                bytes: 0,
            });
        }
        Ok(targets)
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(super) fn storage(&self) -> &StorageOptions {
        self.io_layouts.storage
    }

    fn argument_buffer(&self, index: usize) -> BufferId {
        self.io_layouts.targets.len() + index
    }

    pub(super) fn emit_instruction(
        &mut self,
        kernel: B::Kernel,
        nodes: &[NodeId],
        mut operands: Vec<BufferView>,
        outputs: &[BufferView],
    ) -> &mut Instruction<B::Kernel> {
        let input_count = operands.len();
        operands.extend_from_slice(outputs);
        self.plan.instructions.push_mut(Instruction {
            kernel,
            nodes: nodes.into(),
            operands,
            input_count,
            fallible: false,
        })
    }

    fn lower_assignments(&mut self, assignments: &[(Arc<str>, NodeId)]) -> Result<()> {
        // A parameter that is only read by an assignment gets its buffer here.
        assignments.iter().try_for_each(|(_, node)| self.resolve_value(*node).map(drop))?;
        let name_of = |(id, buffer): (usize, &Buffer)| match &buffer.source {
            BufferSource::Parameter(name) => Some((name.clone(), id)),
            _ => None,
        };
        let parameter_buffers: FxHashMap<_, _> =
            self.plan.buffers.iter().enumerate().filter_map(name_of).collect();
        for (name, node) in assignments {
            let mut value = self.resolve_value(*node)?;
            // Copy a parameter's old value before another assignment can overwrite it.
            if matches!(self.plan.buffers[value.buffer].source, BufferSource::Parameter(_)) {
                value = self.copy_to_temporary(*node, value, MemoryFormat::Any)?;
            }
            let mut parameter = self.allocate_node_buffer(
                BufferSource::Parameter(name.clone()),
                *node,
                MemoryFormat::Any,
            )?;
            if let Some(&buffer) = parameter_buffers.get(name) {
                self.plan.buffers.pop();
                parameter.buffer = buffer;
            }
            let (kernel, operands) =
                (self.backend.create_copy_kernel(&value, &parameter), vec![value, parameter]);
            let copy = Instruction {
                kernel,
                nodes: SmallVec::from([*node]),
                operands,
                input_count: 1,
                fallible: false,
            };
            self.plan.assignments.push(copy);
        }
        Ok(())
    }
}
