//! Arena allocation: assigns offsets so that simultaneously live temporaries do not overlap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tensor_core::Shape;

use super::in_place::compute_live_ranges;
use super::instruction::{Address, BufferId, UnallocatedPlan};
use super::{AllocatedPlan, BufferSource, Kernel};
use crate::Result;
use crate::error::ensure;
use crate::ir::IrGraph;

/// In instructions.
const MAX_REUSE_DELAY: usize = 64;
/// Each attempt to improve an allocation compares all pairs of blocks. These limit that cost.
const MAX_BLOCK_PAIRS: usize = 1 << 23;
const MAX_ALLOCATION_ATTEMPTS: usize = 32;

#[derive(Clone, Copy)]
struct Block {
    buffer: BufferId,
    bytes: usize,
    first: usize,
    last: usize,
}

pub(super) struct ArenaAllocation {
    /// The start address of each buffer that is not an alias.
    starts: Vec<Address>,
    external_buffers: Vec<BufferId>,
    pub(super) arena_bytes: usize,
    live_bytes: usize,
}

impl ArenaAllocation {
    pub(super) fn new<K: Kernel>(plan: &UnallocatedPlan<K>) -> Result<Self> {
        let live_ranges = compute_live_ranges(plan);
        let (mut blocks, mut external_buffers) = (Vec::new(), Vec::new());
        let mut starts = vec![Address { base: 0, offset: 0 }; plan.buffers.len()];
        for (id, buffer) in plan.buffers.iter().enumerate() {
            match (&buffer.source, &live_ranges[id]) {
                (BufferSource::Alias(_), _) | (BufferSource::Temporary, None) => {}
                (BufferSource::Temporary, Some(live_range)) => {
                    let bytes = buffer.bytes.max(1).next_multiple_of(K::ALIGNMENT);
                    blocks.push(Block {
                        buffer: id,
                        bytes,
                        first: *live_range.start(),
                        last: *live_range.end(),
                    });
                }
                _ => {
                    external_buffers.push(id);
                    starts[id].base = external_buffers.len() as u32;
                }
            }
        }
        let total =
            blocks.iter().try_fold(0_isize, |total, block| total.checked_add_unsigned(block.bytes));
        ensure!(
            total.is_some(),
            "the total size of the program's tensors overflows the address space"
        );

        let live_bytes = compute_peak_live_bytes(&blocks);
        for block in &mut blocks {
            block.last += MAX_REUSE_DELAY.min(plan.reuse_delay / block.bytes);
        }
        let end = |offsets: &[usize]| {
            blocks
                .iter()
                .zip(offsets)
                .map(|(block, offset)| offset + block.bytes)
                .max()
                .unwrap_or(0)
        };
        let mut offsets = allocate_best_fit(&blocks);
        allocate_by_size_with_retries(&mut offsets, &blocks, live_bytes);
        blocks
            .iter()
            .zip(&offsets)
            .for_each(|(block, &offset)| starts[block.buffer].offset = offset);
        Ok(Self { starts, external_buffers, arena_bytes: end(&offsets), live_bytes })
    }
}

pub(crate) fn assign_addresses<K: Kernel>(
    plan: UnallocatedPlan<K>,
    ir_graph: IrGraph<Shape>,
) -> Result<AllocatedPlan<K>> {
    let ArenaAllocation { starts, external_buffers, arena_bytes, live_bytes } =
        ArenaAllocation::new(&plan)?;
    let operands = plan.instructions.iter().flat_map(|instruction| &instruction.operands);
    let addresses = operands.map(|operand| {
        let start = starts[plan.resolve_alias(operand.buffer)];
        Address {
            offset: start
                .offset
                .wrapping_add(operand.layout.offset().wrapping_mul(operand.dtype.size())),
            ..start
        }
    });
    let addresses = addresses.collect();
    let UnallocatedPlan { buffers, instructions, .. } = plan;
    let firsts = instructions.iter().scan(0, |next, instruction| {
        Some(std::mem::replace(next, *next + instruction.operands.len()))
    });
    let first_operands = firsts.collect();
    let IrGraph { nodes, outputs, .. } = ir_graph;
    Ok(AllocatedPlan {
        nodes,
        outputs,
        buffers,
        external_buffers,
        instructions,
        addresses,
        first_operands,
        arena_bytes,
        live_bytes,
    })
}

/// Returns each block's allocation (`false`) and free (`true`) events, in execution order.
fn live_range_events(blocks: &[Block]) -> impl Iterator<Item = (usize, bool)> {
    let both =
        |(index, block): (usize, &Block)| [(block.first, false, index), (block.last, true, index)];
    let mut live_range_events: Vec<_> = blocks.iter().enumerate().flat_map(both).collect();
    live_range_events.sort_unstable();
    live_range_events.into_iter().map(|(_, is_free_event, index)| (index, is_free_event))
}

fn compute_peak_live_bytes(blocks: &[Block]) -> usize {
    let live = live_range_events(blocks).scan(0, |live, (index, is_free_event)| {
        *live =
            if is_free_event { *live - blocks[index].bytes } else { *live + blocks[index].bytes };
        Some(*live)
    });
    live.max().unwrap_or(0)
}

/// Allocates the blocks in execution order, each in the smallest free gap that fits it.
fn allocate_best_fit(blocks: &[Block]) -> Vec<usize> {
    let unbounded = isize::MAX as usize;
    let (mut by_start, mut by_size) =
        (BTreeMap::from([(0, unbounded)]), BTreeSet::from([(unbounded, 0)]));
    let mut offsets = vec![0; blocks.len()];
    for (index, is_free_event) in live_range_events(blocks) {
        let (mut start, mut size) = (offsets[index], blocks[index].bytes);
        if is_free_event {
            let before = by_start
                .range(..start)
                .next_back()
                .filter(|(gap_start, len)| *gap_start + *len == start);
            let neighbours = [before, by_start.get_key_value(&(start + size))]
                .map(|gap| gap.map(|(&gap_start, &len)| (gap_start, len)));
            for (gap_start, len) in neighbours.into_iter().flatten() {
                by_start.remove(&gap_start);
                by_size.remove(&(len, gap_start));
                (start, size) = (start.min(gap_start), size + len);
            }
        } else {
            let (len, gap_start) =
                *by_size.range((size, 0)..).next().expect("the last gap is unbounded");
            by_start.remove(&gap_start);
            by_size.remove(&(len, gap_start));
            (offsets[index], start, size) = (gap_start, gap_start + size, len - size);
        }
        if size > 0 {
            by_start.insert(start, size);
            by_size.insert((size, start));
        }
    }
    offsets
}

/// Allocates the blocks in decreasing size. While the arena exceeds `lower_bound` by over 2%,
/// retries with the block that had the highest end offset allocated first.
fn allocate_by_size_with_retries(best: &mut Vec<usize>, blocks: &[Block], lower_bound: usize) {
    let top = |offsets: &[usize]| {
        (0..blocks.len()).map(|i| (offsets[i] + blocks[i].bytes, i)).max().unwrap_or_default()
    };
    let mut order: Vec<usize> = (0..blocks.len()).collect();
    order.sort_by_key(|&i| Reverse((blocks[i].bytes, blocks[i].last - blocks[i].first)));
    for _ in 0..MAX_ALLOCATION_ATTEMPTS.min(MAX_BLOCK_PAIRS / blocks.len().pow(2).max(1)) {
        if top(best).0 <= lower_bound + lower_bound / 50 {
            return;
        }
        let offsets = allocate_first_fit(blocks, &order);
        let (end, highest) = top(&offsets);
        order.sort_by_key(|&index| index != highest);
        if end < top(best).0 {
            *best = offsets;
        }
    }
}

/// Gives each block in `order` the lowest offset that is free throughout its live range.
fn allocate_first_fit(blocks: &[Block], order: &[usize]) -> Vec<usize> {
    let (mut offsets, mut allocated) = (vec![0; blocks.len()], Vec::<(usize, Block)>::new());
    for &index in order {
        let (block, mut offset) = (blocks[index], 0);
        for (start, other) in allocated
            .iter()
            .filter(|(_, other)| other.first <= block.last && block.first <= other.last)
        {
            if offset + block.bytes <= *start {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        allocated.insert(allocated.partition_point(|(start, _)| *start < offset), (offset, block));
        offsets[index] = offset;
    }
    offsets
}
