//! Lowers a scan with a small body to one kernel, whose blocks each run a shard of the batch.

mod shards;

use tensor_core::{Layout, Shape};

use self::shards::{ShardOperand, ShardOperands, Shards};
use super::{GpuBackend, Lowering};
use crate::Result;
use crate::backend::gpu::ir::KernelOptions;
use crate::backend::gpu::kernel::{AllocatedPlan, Kernel};
use crate::backend::gpu::kernels::persistent_loop::{
    KernelCall, Location, LoopOperand, PersistentLoop,
};
use crate::backend::gpu::kernels::{BLOCK_SIZE, GeneratedKernel, KernelRequest};
use crate::backend::lower::{Argument, Backend, IoLayouts};
use crate::backend::pipeline::{allocate_plan, lower_graph};
use crate::backend::{Node, StorageOptions, byte_count};
use crate::ir::{Body, IrGraph, LoopKind, NodeId, Op};
use crate::plan::{BufferSource, BufferView, UnallocatedPlan, compute_dependencies};

/// The time of a small kernel in a chain of launches, and of the step of a loop that is not unrolled.
const LAUNCH_NS: usize = 1700;
const LOOP_STEP_NS: usize = 5000;
/// The time of a call in a persistent loop, and of each of its blocks.
const CALL_NS: usize = 150;
const BLOCK_NS: usize = 50;
/// What one multiprocessor reads from the L2 cache.
const BYTES_PER_NS: usize = 120;
/// Larger bodies would take long to compile as one kernel.
const MAX_CALLS: usize = 64;
/// The parameters of a kernel are limited to 4 KiB.
const MAX_PARAMETERS: usize = 500;

impl<B: GpuBackend> Lowering<'_, B> {
    /// Lowers loop `id` to one kernel if that is faster than a launch for each kernel of each
    /// iteration, and returns whether it did. If not, no instruction uses the buffers that it allocated.
    pub(super) fn try_lower_persistent_loop(
        &mut self,
        id: NodeId,
        body: &Body,
        is_unrolled: bool,
    ) -> Result<bool> {
        if body.kind != LoopKind::Scan || body.length.as_concrete() < 2 {
            return Ok(false);
        }
        let (step, options) = (self.extract_loop_body(id, body, false), self.backend.options());
        let shards = Shards::new(&step.graph, body.carry_count);
        let is_supported = |node: &Node| {
            let is_computed = !node.operands.is_empty() && !node.op.is_view();
            let max_bytes = if is_computed { options.max_shared_bytes } else { usize::MAX };
            !matches!(node.op, Op::Scan(_)) && (1..=max_bytes).contains(&byte_count(node))
        };
        if !shards.graph.nodes.iter().all(is_supported) {
            return Ok(false);
        }

        let (mut inputs, mut weight_copies) = (self.resolve_operands(id)?, Vec::new());
        for (index, layout) in find_strided_weights(&shards.graph, body, &inputs) {
            let copy =
                self.allocate_buffer(BufferSource::Temporary, inputs[index].dtype, layout)?;
            weight_copies.push((std::mem::replace(&mut inputs[index], copy.clone()), copy));
        }
        let operands = shards.locate_operands(self, (body, &step), &inputs)?;
        let backend = self.backend.with_options(KernelOptions {
            vector_bytes: operands.compute_alignment(options.vector_bytes),
            max_block_size: BLOCK_SIZE,
            has_fast_tf32: false,
            is_single_block: true,
            ..options
        });
        let plan = plan_shard_body(backend, shards.graph, &operands)?;
        if estimate_iteration_ns(&plan)
            .is_none_or(|time| time >= estimate_launches_ns(&plan, is_unrolled))
        {
            return Ok(false);
        }

        let create_copy = |[from, to]: &[ShardOperand; 2]| {
            create_call(
                &backend.create_copy_kernel(&from.view, &to.view),
                vec![from.location, to.location],
            )
        };
        let persistent = PersistentLoop {
            shard_count: shards.count,
            trip_count: body.length.as_concrete(),
            reverse: body.reverse,
            state_bytes: operands.carry_bytes + plan.arena_bytes,
            prologue: operands.initial_copies.iter().map(create_copy).collect(),
            body: self.bind_body_calls(&plan, &operands, &mut inputs)?,
            epilogue: operands.final_copies.iter().map(create_copy).collect(),
        };
        let outputs = &operands.outputs;
        let kernel = persistent.generate(KernelRequest { options, inputs: &inputs, outputs });
        if kernel.arguments.len() + inputs.len() + outputs.len() > MAX_PARAMETERS
            || kernel.body.shared_bytes > options.max_shared_bytes
        {
            return Ok(false);
        }
        weight_copies.into_iter().for_each(|(from, to)| self.emit_copy(id, from, &to));
        self.emit_instruction(kernel.into(), &[id], inputs, outputs);
        Ok(true)
    }

    /// Returns a call for each instruction of `plan`, and appends its constants to `inputs`.
    fn bind_body_calls(
        &mut self,
        plan: &AllocatedPlan<B::Call>,
        operands: &ShardOperands,
        inputs: &mut Vec<BufferView>,
    ) -> Result<Vec<KernelCall>> {
        let mut bases = vec![Location::default().add_offset(operands.carry_bytes as isize)];
        for &buffer in &plan.external_buffers {
            bases.push(match &plan.buffers[buffer].source {
                &BufferSource::Argument { position, .. } => {
                    operands.arguments[position].locate_buffer()
                }
                &BufferSource::Output(index) => operands.results[index].locate_buffer(),
                source @ BufferSource::Constant(tensor) => {
                    let layout = Layout::contiguous(tensor.shape());
                    inputs.push(self.allocate_buffer(source.clone(), tensor.dtype(), layout)?);
                    Location::from_operand(LoopOperand::Input(inputs.len() - 1))
                }
                other => unreachable!("a loop body has no external buffer {other:?}"),
            });
        }
        let calls = plan.instructions.iter().enumerate().map(|(index, instruction)| {
            let addresses = plan.addresses[plan.operand_address_range(index)].iter();
            let locations = addresses.map(|x| bases[x.base as usize].add_offset(x.offset as isize));
            create_call(&instruction.kernel, locations.collect())
        });
        Ok(calls.collect())
    }
}

fn plan_shard_body<B: GpuBackend>(
    backend: B,
    mut graph: IrGraph<Shape>,
    operands: &ShardOperands,
) -> Result<AllocatedPlan<B::Call>> {
    let to_argument = |x: &ShardOperand| Argument {
        layout: x.view.layout.clone(),
        is_invariant: false,
        innermost: None,
    };
    let io_layouts = IoLayouts {
        storage: &StorageOptions::default(),
        arguments: &operands.arguments.iter().map(to_argument).collect::<Vec<_>>(),
        targets: &operands.results.iter().map(|x| x.view.layout.clone()).collect::<Vec<_>>(),
    };
    let (plan, _) = lower_graph(&mut graph, &io_layouts, backend)?;
    allocate_plan::<B>(UnallocatedPlan { reuse_delay: 0, ..plan }, graph, None)
}

fn create_call<C>(kernel: &Kernel<C>, operands: Vec<Location>) -> KernelCall {
    let Kernel::Generated(kernel) = kernel else {
        unreachable!("only a generated kernel has a time estimate")
    };
    KernelCall { kernel: kernel.clone(), operands }
}

/// Returns the time in which one block runs `plan`, or `None` if it cannot.
fn estimate_iteration_ns<C>(plan: &AllocatedPlan<C>) -> Option<usize> {
    let times = plan.instructions.iter().map(|instruction| {
        let Kernel::Generated(kernel) = &instruction.kernel else { return None };
        let GeneratedKernel { grid, check, is_long_running, traffic_bytes, .. } = **kernel;
        (check.is_none() && !is_long_running && grid.block_size == BLOCK_SIZE)
            .then(|| CALL_NS + grid.blocks * BLOCK_NS + traffic_bytes / BYTES_PER_NS)
    });
    if times.len() <= MAX_CALLS { times.sum() } else { None }
}

/// Returns the time of an iteration in which the independent instructions of `plan` share launches.
fn estimate_launches_ns<C>(plan: &AllocatedPlan<C>, is_unrolled: bool) -> usize {
    let mut depths = Vec::new();
    for predecessors in compute_dependencies(plan) {
        depths.push(1 + predecessors.iter().map(|&other| depths[other]).max().unwrap_or(0));
    }
    depths.into_iter().max().unwrap_or(1) * LAUNCH_NS + if is_unrolled { 0 } else { LOOP_STEP_NS }
}

/// Returns each invariant matrix of a loop that the GEMV kernel could read after a copy, with the layout
/// of that copy.
fn find_strided_weights(
    graph: &IrGraph<Shape>,
    body: &Body,
    inputs: &[BufferView],
) -> Vec<(usize, Layout)> {
    let find_weights = |matmul: &Node| {
        let rhs = &graph.nodes[matmul.operands[1]];
        let is_transposed = matches!(rhs.op, Op::Permute(_));
        let source = if is_transposed { &graph.nodes[rhs.operands[0]] } else { rhs };
        let (&Op::Argument(index), &[rows, columns]) = (&source.op, &source.shape[..]) else {
            return None;
        };
        let (input, k_axis) = (&inputs[index].layout, usize::from(is_transposed));
        let is_invariant = index >= body.carry_count + body.sequence_count;
        if !is_invariant || *input.shape() != source.shape || input.strides()[k_axis] == 1 {
            return None;
        }
        let strides = if is_transposed { [columns as isize, 1] } else { [1, rows as isize] };
        Some((index, Layout::new([rows, columns], &strides, 0).ok()?))
    };
    let matmuls = graph.nodes.iter().filter(|node| node.op == Op::MatMul);
    let mut weights: Vec<_> = matmuls.filter_map(find_weights).collect();
    weights.sort_by_key(|&(index, _)| index);
    weights.dedup_by_key(|&mut (index, _)| index);
    weights
}
