//! Divides the batch of a persistent loop among blocks, and locates the operands of each.

use tensor_core::{Layout, Shape};
use tensor_ops::kernel::MemoryFormat;

use crate::Result;
use crate::backend::gpu::kernels::MULTIPROCESSOR_COUNT;
use crate::backend::gpu::kernels::persistent_loop::{Location, LoopOperand};
use crate::backend::lower::{Backend, LoopBody, Lowering, select_row};
use crate::backend::{Node, byte_count};
use crate::ir::{Body, IrGraph, NodeId};
use crate::optimize::{GraphSharding, Sharding, iter_shardings};
use crate::plan::BufferView;

/// The size of the largest vector access.
const SLOT_ALIGNMENT: usize = 16;

/// Equal shards of a loop's batch, which all run at once.
pub(super) struct Shards {
    pub(super) count: usize,
    /// The body of one shard.
    pub(super) graph: IrGraph<Shape>,
    sharding: GraphSharding,
}

/// The part of a loop operand that the first shard accesses in the first row, and its location.
#[derive(Clone)]
pub(super) struct ShardOperand {
    pub(super) view: BufferView,
    pub(super) location: Location,
}

#[derive(Default)]
pub(super) struct ShardOperands {
    /// The arguments and the results of the body. The carries come first.
    pub(super) arguments: Vec<ShardOperand>,
    pub(super) results: Vec<ShardOperand>,
    /// The source and the destination of each copy of a carry.
    pub(super) initial_copies: Vec<[ShardOperand; 2]>,
    pub(super) final_copies: Vec<[ShardOperand; 2]>,
    /// The shared memory of the carries, which have two slots each.
    pub(super) carry_bytes: usize,
    /// The outputs of the whole loop.
    pub(super) outputs: Vec<BufferView>,
}

impl Shards {
    /// Selects the batch axis that gives the most shards. Without one, there is a single shard.
    pub(super) fn new(step: &IrGraph<Shape>, carry_count: usize) -> Self {
        let largest = step.outputs.iter().copied().max_by_key(|&id| byte_count(&step.nodes[id]));
        // Each block has its own copy of a replicated carry, but not of a stacked output.
        let is_valid = |(_, sharding): &(usize, GraphSharding)| {
            sharding.are_all_sharded(&step.outputs[carry_count..])
                && !sharding.nodes.contains(&Sharding::Partial)
        };
        let count_shards = |batch_size: usize| {
            (1..=MULTIPROCESSOR_COUNT).rfind(|&count| batch_size.is_multiple_of(count)).unwrap_or(1)
        };
        let candidates = largest.into_iter().flat_map(|id| iter_shardings(step, carry_count, id));
        let best = candidates.filter(is_valid).max_by_key(|&(size, _)| count_shards(size));
        let replicated = || GraphSharding::new(vec![Sharding::Replicated; step.nodes.len()]);
        let (batch_size, sharding) = best.unwrap_or_else(|| (1, replicated()));
        let count = count_shards(batch_size);
        Self {
            count,
            graph: sharding.build_shard_graph(step, batch_size / count, batch_size),
            sharding,
        }
    }

    /// Allocates the loop's outputs, and locates what the body of the first shard accesses.
    pub(super) fn locate_operands(
        &self,
        lowering: &mut Lowering<'_, impl Backend>,
        (body, step): (&Body, &LoopBody),
        inputs: &[BufferView],
    ) -> Result<ShardOperands> {
        let mut operands = ShardOperands::default();
        let get_result_part = |index: usize| self.sharding.nodes[self.graph.outputs[index]];
        let mut allocate_output = |outputs: &mut Vec<_>, readers: &[NodeId], index: usize| {
            let output = lowering.allocate_output(readers[0], MemoryFormat::Any)?;
            readers.iter().for_each(|&reader| lowering.values[reader] = Some(output.clone()));
            let operand = (LoopOperand::Output(outputs.len()), &*outputs.push_mut(output));
            self.select_shard(operand, get_result_part(index), index >= body.carry_count)
        };
        for (index, readers) in step.carries.iter().enumerate() {
            let [current, next] =
                operands.allocate_carry(&self.graph.nodes[self.graph.outputs[index]]);
            let initial = (LoopOperand::Input(index), &inputs[index]);
            let initial = self.select_shard(initial, get_result_part(index), false)?;
            operands.initial_copies.push([initial, current.clone()]);
            if !readers.last.is_empty() {
                let last = allocate_output(&mut operands.outputs, &readers.last, index)?;
                operands.final_copies.push([current.clone(), last]);
            }
            operands.arguments.push(current);
            operands.results.push(next);
        }
        for (index, &reader) in (body.carry_count..).zip(&step.stacked_outputs) {
            operands.results.push(allocate_output(&mut operands.outputs, &[reader], index)?);
        }
        let parts = self.sharding.list_argument_shardings(&self.graph, inputs.len());
        for (index, input) in inputs.iter().enumerate().skip(body.carry_count) {
            let (operand, has_rows) = (
                (LoopOperand::Input(index), input),
                index < body.carry_count + body.sequence_count,
            );
            operands.arguments.push(self.select_shard(operand, parts[index], has_rows)?);
        }
        Ok(operands)
    }

    /// Returns the first shard of the kernel's `operand`, or of its first row if it `has_rows`.
    fn select_shard(
        &self,
        (operand, whole): (LoopOperand, &BufferView),
        part: Sharding,
        has_rows: bool,
    ) -> Result<ShardOperand> {
        let mut view = if has_rows { select_row(whole, 0)? } else { whole.clone() };
        let (mut location, element_bytes) =
            (Location::from_operand(operand), view.dtype.size() as isize);
        if has_rows {
            location.row_stride = whole.layout.strides()[0] * element_bytes;
        }
        if let Sharding::Sharded(axis) = part {
            let len = view.layout.shape()[axis] / self.count;
            location.shard_stride = view.layout.strides()[axis] * len as isize * element_bytes;
            view.layout = view.layout.slice(axis, 0, len, 1)?;
        }
        Ok(ShardOperand { view, location })
    }
}

impl ShardOperand {
    /// Returns the location from which the layout of the view counts its offset.
    pub(super) fn locate_buffer(&self) -> Location {
        self.location.add_offset(-((self.view.layout.offset() * self.view.dtype.size()) as isize))
    }
}

impl ShardOperands {
    /// Returns where an iteration reads a carry with the type of `node`, and where it writes it.
    fn allocate_carry(&mut self, node: &Node) -> [ShardOperand; 2] {
        let view =
            BufferView { buffer: 0, dtype: node.dtype, layout: Layout::contiguous(&node.shape) };
        let (first, slot_bytes) =
            (self.carry_bytes as isize, byte_count(node).next_multiple_of(SLOT_ALIGNMENT) as isize);
        self.carry_bytes += 2 * slot_bytes as usize;
        [(first, slot_bytes), (first + slot_bytes, -slot_bytes)].map(|(start, swap_offset)| {
            let location = Location { start, swap_offset, ..Location::default() };
            ShardOperand { view: view.clone(), location }
        })
    }

    /// Returns the largest power of two up to `max_bytes` that divides the strides of shards and rows.
    pub(super) fn compute_alignment(&self, max_bytes: usize) -> usize {
        let copied = self.initial_copies.iter().chain(&self.final_copies).flatten();
        let all = self.arguments.iter().chain(&self.results).chain(copied);
        // No vector accesses a single element.
        let locations = all.filter(|x| x.view.layout.len() > 1).map(|x| x.location);
        let bits =
            locations.fold(max_bytes, |bits, x| bits | (x.shard_stride | x.row_stride) as usize);
        1 << bits.trailing_zeros()
    }
}
