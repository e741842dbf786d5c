//! Lowers a loop's body, and selects between unrolling and repeating it at fixed addresses.

use std::sync::Arc;

use tensor_core::Layout;

use super::{GpuBackend, Lowering};
use crate::Result;
use crate::backend::StorageOptions;
use crate::backend::gpu::ALIGNMENT;
use crate::backend::gpu::ir::KernelOptions;
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::loops::{Loop, LoopCopy, LoopStep};
use crate::backend::lower::{
    Argument, CARRY_SLOT_COUNT, IoLayouts, LoopBindings, LoopBody, LoopOperands, OperandBinding,
    select_row,
};
use crate::backend::pipeline::{allocate_plan, lower_graph};
use crate::ir::{Body, LoopKind, NodeId, Op};
use crate::plan::{BufferSource, BufferView};

/// An unrolled iteration saves a few microseconds in each run, but each of its launches takes about
/// ten to capture. A launch computes several ops.
const MAX_UNROLLED_OPS: usize = 1 << 15;
/// The ops that even the smallest body counts as, because it takes a launch.
const MIN_OPS_PER_ITERATION: usize = 16;

/// Returns the number of ops in the unrolled loop, or `None` if it is not to be unrolled.
fn count_unrolled_ops(body: &Body) -> Option<usize> {
    let count = |node: &crate::ir::Node| match &node.op {
        Op::Scan(inner) => count_unrolled_ops(inner).unwrap_or(inner.graph.nodes.len()),
        op => usize::from(!op.is_view() && !node.operands.is_empty()),
    };
    let per_iteration =
        body.graph.nodes.iter().map(count).sum::<usize>().max(MIN_OPS_PER_ITERATION);
    let total = per_iteration.saturating_mul(body.length.as_concrete());
    (body.kind == LoopKind::Scan && total <= MAX_UNROLLED_OPS).then_some(total)
}

impl<B: GpuBackend> Lowering<'_, B> {
    pub(super) fn lower_loop(&mut self, id: NodeId, body: &Body) -> Result<()> {
        let is_unrolled = count_unrolled_ops(body).is_some();
        if B::SUPPORTS_PERSISTENT_LOOPS && self.try_lower_persistent_loop(id, body, is_unrolled)? {
            return Ok(());
        }
        if !is_unrolled && body.length.as_concrete() > 1 {
            self.make_rows_contiguous(id, body)?;
        }
        let step = self.extract_loop_body(id, body, is_unrolled);
        let mut operands = self.collect_loop_operands(id, body, &step, |_| CARRY_SLOT_COUNT)?;

        let argument = |view: &BufferView| Argument {
            layout: view.layout.clone(),
            is_invariant: false,
            innermost: None,
        };
        let arguments: Vec<_> = operands.arguments.iter().map(argument).collect();
        let targets: Vec<_> = operands.results.iter().map(|view| view.layout.clone()).collect();
        let io_layouts = IoLayouts {
            storage: &StorageOptions::default(),
            arguments: &arguments,
            targets: &targets,
        };
        let mut graph = step.graph.clone();
        let vector_bytes = self.compute_row_alignment(body, &step, &operands)?;
        let options = KernelOptions { vector_bytes, ..self.backend.options() };
        let backend = self.backend.with_options(options);
        let (mut plan, _) = lower_graph(&mut graph, &io_layouts, backend)?;
        let mut bindings =
            self.bind_loop_operands(body, &step, &mut operands, [&mut plan].into_iter(), |_| true)?;
        let mut allocated = allocate_plan::<B>(plan, graph, None)?;

        let mut workspace_bytes = allocated.arena_bytes;
        let loop_step = (!is_unrolled)
            .then(|| redirect_rows_to_workspace(&mut bindings, &operands, &mut workspace_bytes));
        let LoopBindings { reads, writes, control } = bindings;
        let binding = |&buffer: &usize| match allocated.buffers[buffer].source {
            BufferSource::Argument { position: index, .. } => reads[index],
            BufferSource::Output(index) => writes[index],
            _ => OperandBinding::default(),
        };
        let bindings = allocated.external_buffers.iter().map(binding).collect();
        for (index, carry) in control.carries.iter().enumerate() {
            if carry.current == carry.next {
                allocated.merge_external_buffers(targets.len() + index, index);
            }
        }
        let is_fallible = allocated.instructions.iter().any(|inner| inner.fallible);
        let kernel =
            Kernel::Loop(Arc::new(Loop { body: allocated, bindings, control, step: loop_step }));
        self.emit_loop(
            (id, body, &step),
            kernel,
            &operands,
            Layout::contiguous([workspace_bytes]),
            is_fallible,
        )
    }

    /// Returns the alignment in bytes of all rows that the body of a loop reads or writes.
    fn compute_row_alignment(
        &mut self,
        body: &Body,
        step: &LoopBody,
        operands: &LoopOperands,
    ) -> Result<usize> {
        let mut bits = self.backend.options().vector_bytes;
        let sequences = &operands.inputs[body.carry_count..][..body.sequence_count];
        for BufferView { dtype, layout, .. } in sequences.iter().chain(&operands.outputs) {
            // No vector loads a single element.
            if layout.len() > layout.shape()[0] {
                bits |= (layout.offset() | layout.strides()[0].unsigned_abs()) * dtype.size();
            }
        }
        // A carry may move to the location of its final value.
        for &reader in step.carries.iter().filter_map(|readers| readers.last.first()) {
            let destination = self.find_preferred_destination(reader)?;
            bits |= destination.map_or(0, |view| view.layout.offset() * view.dtype.size());
        }
        Ok(1 << bits.trailing_zeros())
    }

    /// Copies the sequences of loop `id` whose rows the step kernel cannot copy.
    fn make_rows_contiguous(&mut self, id: NodeId, body: &Body) -> Result<()> {
        for &node in &self.nodes[id].operands[body.carry_count..][..body.sequence_count] {
            let rows = self.resolve_value(node)?;
            if rows.layout.strides()[0] != 0 && !select_row(&rows, 0)?.layout.is_contiguous() {
                self.values[node] = Some(self.resolve_contiguous_view(node)?);
            }
        }
        Ok(())
    }
}

/// Gives each row that the body accesses a fixed address, by extending the workspace. Returns the
/// copies that then advance the loop.
fn redirect_rows_to_workspace(
    LoopBindings { reads, writes, control }: &mut LoopBindings,
    operands: &LoopOperands,
    workspace_bytes: &mut usize,
) -> LoopStep {
    let mut allocate = |bytes: usize| {
        let offset = workspace_bytes.next_multiple_of(ALIGNMENT);
        *workspace_bytes = offset.saturating_add(bytes);
        offset
    };
    let workspace = operands.inputs.len() + operands.outputs.len();
    let swapped = control.carries.iter().filter(|carry| carry.current != carry.next);
    let mut copies: Vec<_> = swapped
        .map(|carry| LoopCopy {
            source: carry.next,
            destination: carry.current,
            bytes: carry.bytes,
        })
        .collect();
    for (bindings, views, is_read) in
        [(reads, &operands.arguments, true), (writes, &operands.results, false)]
    {
        for (binding, view) in bindings.iter_mut().zip(views) {
            if binding.row_stride == 0 || control.trip_count <= 1 {
                continue;
            }
            let bytes = view.layout.len() * view.dtype.size();
            let rows = OperandBinding { start: 0, ..*binding };
            let slot = OperandBinding {
                operand: workspace,
                start: allocate(bytes) as isize,
                ..OperandBinding::default()
            };
            let [source, destination] = if is_read { [rows, slot] } else { [slot, rows] };
            copies.push(LoopCopy { source, destination, bytes });
            *binding = OperandBinding { start: slot.start + binding.start, ..slot };
        }
    }
    let counter_count = copies.iter().map(LoopCopy::block_count).sum::<usize>().max(1);
    LoopStep {
        copies,
        state_offset: allocate((1 + counter_count) * size_of::<u64>()),
        counter_count,
    }
}
