//! Partitions a kernel's operands into blocks of three coalesced axes, and blocks into tasks.

use std::ops::Range;

use smallvec::SmallVec;
use tensor_core::Layout;

/// The axes of a block, outermost first.
pub(super) const LAYERS: usize = 0;
pub(super) const ROWS: usize = 1;
pub(super) const COLUMNS: usize = 2;

/// The minimum number of elements per parallel task.
pub(super) const GRAIN_SIZE: usize = 1 << 15;
const MAX_TASKS: usize = 64;
/// The minimum distance between task starts, in elements. Closer tasks disrupt prefetching.
const MIN_TASK_DISTANCE: usize = 256;

/// Three inputs and the output.
const MAX_OPERANDS: usize = 4;

/// Selects the axes that become a block's layers and rows. Its columns are always the innermost
/// axis that all operands share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Partition {
    /// The operands have one shape. Rows are a second shared axis.
    Elementwise,
    /// Rows span this whole axis, whose size may differ between the operands.
    AlongAxis(usize),
    /// Like `AlongAxis`, but only the first input must span the whole axis.
    Gather(usize),
    /// Layers and rows are the axes that are reduced to size 1 in the output.
    Reduction,
}

/// An axis with its stride in each operand. The output is the last operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) strides: [isize; MAX_OPERANDS],
}

const UNIT_AXIS: Axis = Axis { len: 1, strides: [1; MAX_OPERANDS] };

type Axes = SmallVec<Axis, 6>;

/// Returns the selected axes, innermost first in operand `lead`, and coalesced where possible.
fn coalesce_axes(layouts: &[&Layout], lead: usize, is_selected: impl Fn(usize) -> bool) -> Axes {
    let mut axes = Axes::new();
    for (axis, &len) in layouts[lead].shape().iter().enumerate().rev() {
        if len > 1 && is_selected(axis) {
            let stride = |i| layouts.get(i).map_or(0, |layout: &&Layout| layout.strides()[axis]);
            axes.push(Axis { len, strides: std::array::from_fn(stride) });
        }
    }
    // The wrapping subtraction sorts broadcast axes (stride 0) outermost.
    axes.sort_unstable_by_key(|axis| axis.strides[lead].unsigned_abs().wrapping_sub(1));
    axes.dedup_by(|outer, inner| {
        let continues = inner.strides.map(|s| s.wrapping_mul(inner.len as isize)) == outer.strides;
        inner.len *= if continues { outer.len } else { 1 };
        continues
    });
    axes
}

fn reduced_axes(x: &Layout, out: &Layout) -> Axes {
    coalesce_axes(&[x], 0, |axis| out.shape()[axis] == 1)
}

/// Returns whether the reduced axes coalesce into a block's layers and rows.
pub(super) fn reduction_fits_in_block(x: &Layout, out: &Layout) -> bool {
    x.rank() <= 2 || reduced_axes(x, out).len() <= 2
}

/// The blocks of one kernel call, and their division into chunks and tasks. It is independent of
/// the thread count.
#[derive(Debug)]
pub(super) struct PartitionPlan {
    /// The layers, rows and columns, with the sizes of the first operand.
    pub(super) block: [Axis; 3],
    /// The axes that enumerate the blocks, innermost first.
    outer: Axes,
    /// The axis along which each block is split, and the chunk length.
    pub(super) split: (usize, usize),
    chunks_per_block: usize,
    chunk_count: usize,
    pub(super) task_count: usize,
}

impl PartitionPlan {
    /// Plans for non-empty `layouts`, with the output last. Returns `None` if the reduced axes do
    /// not fit in a block.
    pub(super) fn new(partition: Partition, layouts: &[&Layout]) -> Option<Self> {
        let last = layouts.len() - 1;
        let (first, out) = (layouts[0], layouts[last]);
        let lead = if matches!(partition, Partition::Elementwise | Partition::Gather(_)) {
            last
        } else {
            0
        };
        let shared = |axis| match partition {
            Partition::Elementwise => true,
            Partition::AlongAxis(op_axis) | Partition::Gather(op_axis) => axis != op_axis,
            Partition::Reduction => out.shape()[axis] != 1,
        };
        let mut outer = coalesce_axes(layouts, lead, shared);
        let mut block = [UNIT_AXIS; 3];
        if !outer.is_empty() {
            block[COLUMNS] = outer.remove(0);
        }
        match partition {
            Partition::Elementwise if !outer.is_empty() => {
                // A transposed input's innermost axis joins the block, so that it can be tiled.
                let is_contiguous = |axis: &Axis| axis.strides[..last].iter().any(|s| s.abs() == 1);
                block[ROWS] = outer.remove(outer.iter().position(is_contiguous).unwrap_or(0));
            }
            Partition::Elementwise => {}
            Partition::AlongAxis(axis) | Partition::Gather(axis) => {
                block[ROWS].len = layouts[lead].shape()[axis];
                for (stride, layout) in block[ROWS].strides.iter_mut().zip(layouts) {
                    *stride = layout.strides()[axis];
                }
            }
            Partition::Reduction => {
                let mut reduced = reduced_axes(first, out).into_iter();
                block[ROWS] = reduced.next().unwrap_or(UNIT_AXIS);
                block[LAYERS] = reduced.next().unwrap_or(UNIT_AXIS);
                reduced.next().is_none().then_some(())?;
            }
        }

        let blocks: usize = outer.iter().map(|axis| axis.len).product();
        let task_count = 1 << (layouts[lead].len() / GRAIN_SIZE).clamp(1, MAX_TASKS).ilog2();
        let (mut split, mut chunks_per_block) = ((COLUMNS, block[COLUMNS].len), 1);
        if task_count > blocks {
            let target_chunks = task_count.div_ceil(blocks);
            let by_rows = matches!(partition, Partition::Elementwise | Partition::Gather(_))
                && block[ROWS].len >= target_chunks.min(block[COLUMNS].len);
            let split_axis = if by_rows { ROWS } else { COLUMNS };
            let Axis { len, strides } = block[split_axis];
            let unit = (MIN_TASK_DISTANCE / strides[lead].unsigned_abs().max(1)).max(1);
            split = (split_axis, len.div_ceil(target_chunks).next_multiple_of(unit));
            chunks_per_block = len.div_ceil(split.1);
        }
        let chunk_count = blocks * chunks_per_block;
        Some(Self {
            block,
            outer,
            split,
            chunks_per_block,
            chunk_count,
            task_count: task_count.min(chunk_count),
        })
    }

    /// Returns the chunk indices of `task`.
    pub(super) fn task_chunk_range(&self, task: usize) -> Range<usize> {
        let chunks_per_task = self.chunk_count.div_ceil(self.task_count);
        task * chunks_per_task..self.chunk_count.min((task + 1) * chunks_per_task)
    }

    /// Returns the offset of the chunk's block in each operand, and the chunk's start in that
    /// block.
    pub(super) fn locate_chunk(&self, chunk: usize) -> ([isize; MAX_OPERANDS], usize) {
        let mut offsets = [0; MAX_OPERANDS];
        let mut remaining = chunk / self.chunks_per_block;
        for axis in &self.outer {
            let index = (remaining % axis.len) as isize;
            offsets = std::array::from_fn(|i| offsets[i] + index * axis.strides[i]);
            remaining /= axis.len;
        }
        (offsets, chunk % self.chunks_per_block * self.split.1)
    }
}

/// Returns whether the shapes match on every axis that `partition` shares. The output is last.
pub(super) fn are_shapes_compatible(partition: Partition, layouts: &[&Layout]) -> bool {
    let out = layouts[layouts.len() - 1].shape();
    layouts.iter().enumerate().all(|(operand, layout)| {
        let free = |axis| match partition {
            Partition::Elementwise => false,
            Partition::AlongAxis(op_axis) => axis == op_axis,
            Partition::Gather(op_axis) => axis == op_axis && operand == 0,
            Partition::Reduction => out[axis] == 1,
        };
        let agrees = |(axis, &len): (usize, &usize)| len == out[axis] || free(axis);
        layout.rank() == out.rank() && layout.shape().iter().enumerate().all(agrees)
    })
}
