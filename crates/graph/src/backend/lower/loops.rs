//! Lowers a loop to one instruction, with its body as a nested plan.
//!
//! Each iteration reads its input rows and writes its output rows in place. A stacked carry is
//! stored in its stacked output. Any other carry is updated in place or double-buffered.
//!
//! A backend calls [`Lowering::collect_loop_operands`], lowers the body for their layouts, and then
//! calls [`Lowering::bind_loop_operands`] and [`Lowering::emit_loop`].

use tensor_core::{DType, Layout, Shape};

use super::{Backend, LoopBody, Lowering, select_row};
use crate::Result;
use crate::backend::byte_count;
use crate::ir::{Body, LoopKind, NodeId};
use crate::plan::{BufferSource, BufferView, UnallocatedPlan};

/// The slots of a double-buffered carry.
pub(crate) const CARRY_SLOT_COUNT: usize = 2;

/// Locates a nested plan's buffer among the parent instruction's operands. Offsets are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OperandBinding {
    pub(crate) operand: usize,
    /// The offset of the buffer from the operand's first element.
    pub(crate) start: isize,
    pub(crate) row_stride: isize,
    /// Added on odd iterations.
    pub(crate) swap_offset: isize,
}

/// One iteration of a loop, as its bindings see it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Iteration {
    row: usize,
    is_odd: bool,
}

impl OperandBinding {
    /// Binds the buffer of `view`, which starts where operand `operand` does.
    pub(crate) fn new(operand: usize, view: &BufferView) -> Self {
        let start = -((view.layout.offset() * view.dtype.size()) as isize);
        Self { operand, start, ..Self::default() }
    }

    #[inline]
    pub(crate) fn compute_offset(&self, iteration: Iteration) -> isize {
        let swap_offset = if iteration.is_odd { self.swap_offset } else { 0 };
        self.start + iteration.row as isize * self.row_stride + swap_offset
    }
}

/// Where an iteration reads a carry, and where it writes the next value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Carry {
    pub(crate) current: OperandBinding,
    #[cfg_attr(
        not(any(feature = "cuda", feature = "wgpu")),
        expect(dead_code, reason = "only GPU backends read it")
    )]
    pub(crate) next: OperandBinding,
    pub(crate) bytes: usize,
    /// Whether its operand holds one value, which may alias the initial value.
    is_single_slot: bool,
}

impl Carry {
    /// Returns whether the value is in the second slot after `iteration_count` iterations. It must
    /// then be copied to the first.
    pub(crate) fn is_swapped_after(&self, iteration_count: usize) -> bool {
        self.current.swap_offset != 0 && iteration_count % 2 == 1
    }
}

/// How a loop instruction iterates. Its last operand is the workspace of its body.
#[derive(Debug)]
pub(crate) struct LoopControl {
    pub(crate) kind: LoopKind,
    /// The maximum number of iterations.
    pub(crate) trip_count: usize,
    pub(crate) reverse: bool,
    /// The operand that holds the trip count of a counted loop.
    pub(crate) count_operand: usize,
    /// Carry `i` is initialized from operand `i`.
    pub(crate) carries: Vec<Carry>,
    /// The operands whose rows are zero for skipped iterations, each with its row size in bytes.
    pub(crate) zero_filled: Vec<(usize, usize)>,
}

impl LoopControl {
    /// Returns iteration `index` of a run that has `count` iterations.
    #[inline]
    pub(crate) fn locate_iteration(&self, index: usize, count: usize) -> Iteration {
        let row = if self.reverse { count.wrapping_sub(1 + index) } else { index };
        Iteration { row, is_odd: index % 2 == 1 }
    }

    /// See [`crate::plan::Kernel::can_overwrite`].
    pub(crate) fn can_overwrite(&self, output: usize, input: usize) -> bool {
        let carry = self.carries.get(input);
        carry.is_some_and(|carry| carry.is_single_slot && carry.current.operand == output)
    }
}

/// The operands of a loop instruction. The carries come first in each list.
#[derive(Default)]
pub(crate) struct LoopOperands {
    pub(crate) inputs: Vec<BufferView>,
    /// That of a carry has one row for each slot.
    pub(crate) outputs: Vec<BufferView>,
    /// The part of each input that the first iteration reads.
    pub(crate) arguments: Vec<BufferView>,
    /// The part of each output that the first iteration writes.
    pub(crate) results: Vec<BufferView>,
}

/// The binding of each argument and of each result of a loop body.
pub(crate) struct LoopBindings {
    pub(crate) reads: Vec<OperandBinding>,
    pub(crate) writes: Vec<OperandBinding>,
    pub(crate) control: LoopControl,
}

impl<B: Backend> Lowering<'_, B> {
    /// Resolves the inputs of loop `id`, and allocates its outputs. `count_slots` returns the rows to
    /// allocate for the carry with a given index, unless it is stacked.
    pub(crate) fn collect_loop_operands(
        &mut self,
        id: NodeId,
        body: &Body,
        step: &LoopBody,
        count_slots: impl Fn(usize) -> usize,
    ) -> Result<LoopOperands> {
        let (operands, mut collected) = (&self.nodes[id].operands, LoopOperands::default());
        for (index, (&initial, readers)) in operands.iter().zip(&step.carries).enumerate() {
            collected.inputs.push(self.resolve_contiguous_view(initial)?);
            let node = &self.nodes[initial];
            let row_count = if readers.is_stacked() {
                body.length.as_concrete() + 1
            } else {
                count_slots(index)
            };
            let shape: Shape =
                std::iter::once(row_count).chain(node.shape.iter().copied()).collect();
            let rows = self.allocate_buffer(
                BufferSource::Temporary,
                node.dtype,
                Layout::contiguous(shape),
            )?;
            collected.arguments.push(select_row(&rows, 0)?);
            collected.results.push(select_row(&rows, 0)?);
            collected.outputs.push(rows);
        }
        for (index, &node) in operands.iter().enumerate().skip(body.carry_count) {
            let input = collected.inputs.push_mut(self.resolve_value(node)?);
            let is_sequence = index < body.carry_count + body.sequence_count;
            collected.arguments.push(if is_sequence {
                select_row(input, 0)?
            } else {
                input.clone()
            });
        }
        for &node in &step.stacked_outputs {
            let stack = collected.outputs.push_mut(self.allocate_row_major_output(node)?);
            collected.results.push(select_row(stack, 0)?);
        }
        Ok(collected)
    }

    /// Binds the buffers of a body that was lowered to `plans`, and selects the carries that all of
    /// them can update in place. Such a carry is moved to the location of its final value, if
    /// `is_movable` accepts its index.
    pub(crate) fn bind_loop_operands<'p>(
        &mut self,
        body: &Body,
        step: &LoopBody,
        operands: &mut LoopOperands,
        plans: impl Iterator<Item = &'p mut UnallocatedPlan<B::Kernel>>,
        is_movable: impl Fn(usize) -> bool,
    ) -> Result<LoopBindings>
    where
        B::Kernel: 'p,
    {
        let LoopOperands { inputs, outputs, arguments, results } = operands;
        let bind_all = |views: &[BufferView], first: usize| -> Vec<_> {
            views
                .iter()
                .zip(first..)
                .map(|(view, index)| OperandBinding::new(index, view))
                .collect()
        };
        let (mut reads, mut writes) = (bind_all(arguments, 0), bind_all(results, inputs.len()));
        let row_stride = |rows: &BufferView| rows.layout.strides()[0] * rows.dtype.size() as isize;
        for index in body.carry_count..body.carry_count + body.sequence_count {
            reads[index].row_stride = row_stride(&inputs[index]);
        }
        let stacks = body.carry_count..results.len();
        stacks.clone().for_each(|index| writes[index].row_stride = row_stride(&outputs[index]));

        let mut is_in_place = vec![true; body.carry_count];
        for plan in plans {
            plan.alias_update_chains();
            let pairs = (0..body.carry_count).map(|index| [results.len() + index, index]);
            is_in_place
                .iter_mut()
                .zip(plan.can_share_buffers(pairs))
                .for_each(|(all, own)| *all &= own);
        }
        let result_bytes = |index: usize| byte_count(&step.graph.nodes[step.graph.outputs[index]]);
        let mut carries = Vec::new();
        for (index, readers) in step.carries.iter().enumerate() {
            let (first, size) = (writes[index], result_bytes(index) as isize);
            let [lower, upper] =
                [0, size].map(|start| OperandBinding { start, row_stride: size, ..first });
            let [current, next] = match readers.is_stacked() {
                true if body.reverse => [upper, lower],
                true => [lower, upper],
                false if is_in_place[index] => [first; 2],
                false => [
                    OperandBinding { swap_offset: size, ..first },
                    OperandBinding { start: size, swap_offset: -size, ..first },
                ],
            };
            let can_move = is_in_place[index] && !readers.is_stacked() && is_movable(index);
            let final_reader = readers.last.first().filter(|_| can_move);
            if let Some(&reader) = final_reader {
                let value = self.allocate_row_major_output(reader)?;
                let shape = outputs[index].layout.slice(0, 0, 1, 1)?.shape().clone();
                let layout = Layout::contiguous(shape).with_offset(value.layout.offset());
                outputs[index] = BufferView { layout, ..value };
            }
            [reads[index], writes[index]] = [current, next];
            carries.push(Carry {
                current,
                next,
                bytes: size as usize,
                is_single_slot: final_reader.is_some(),
            });
        }
        let skippable = stacks.filter(|_| body.kind != LoopKind::Scan);
        let control = LoopControl {
            kind: body.kind,
            trip_count: body.length.as_concrete(),
            reverse: body.reverse,
            count_operand: arguments.len().saturating_sub(1),
            carries,
            zero_filled: skippable
                .map(|index| (writes[index].operand, result_bytes(index)))
                .collect(),
        };
        Ok(LoopBindings { reads, writes, control })
    }

    /// Emits the instruction of loop `id` with a `workspace` of bytes, and binds the readers of its
    /// carries. `is_body_fallible` is whether an instruction of its body can fail.
    pub(crate) fn emit_loop(
        &mut self,
        (id, body, step): (NodeId, &Body, &LoopBody),
        kernel: B::Kernel,
        operands: &LoopOperands,
        workspace: Layout,
        is_body_fallible: bool,
    ) -> Result<()> {
        let mut outputs = operands.outputs.clone();
        outputs.push(self.allocate_buffer(BufferSource::Temporary, DType::U8, workspace)?);
        self.emit_instruction(kernel, &[id], operands.inputs.clone(), &outputs).fallible =
            is_body_fallible || body.kind == LoopKind::While;
        for (readers, rows) in step.carries.iter().zip(&outputs) {
            self.bind_stacked_outputs(readers, rows, body.reverse)?;
            let is_last_row = readers.is_stacked() && !body.reverse;
            let last = select_row(rows, if is_last_row { body.length.as_concrete() } else { 0 })?;
            readers.last.iter().for_each(|&reader| self.values[reader] = Some(last.clone()));
        }
        Ok(())
    }
}
