//! Execution of a prepared region: its passes, their tasks, and each task's tiles.

#![expect(
    unsafe_code,
    reason = "interprets steps over raw pointers, since a step's operand may alias its result"
)]

mod indirect;
mod loops;
mod reduce;
mod transfer;

use std::ops::Range;

use smallvec::SmallVec;
use tensor_core::DType;

use self::loops::LoopArgs;
pub(super) use self::loops::TilePtr;
use super::jit::ChainFn;
use super::partitioned_scatter::{IndexList, PartitionedScatter, UPDATES_PER_BLOCK};
use super::program::{
    FIRST_INDUCTION_POINTER, Instruction, LITERALS_POINTER, MAX_SLOTS, Pass, TASK_START_AXIS,
};
use super::step::StepKind;
use super::{AxisSet, ElementwiseOp, PreparedRegion};
use crate::prepared::{PreparedKernel, partition_range};
use crate::simd::{Vector, with_vector};
use crate::threads::{choose_thread_count, parallel_for, with_scratch_ptr};

type PerAxis = SmallVec<usize, 8>;

/// Scattered elements that amortize one thread's scan of the indices.
const MIN_SCATTER_WORK_PER_TASK: usize = 1 << 16;

/// The base addresses of a region's operands, followed by its temporaries and its index lists.
#[derive(Clone, Copy)]
struct OperandTable<'a> {
    addresses: &'a [*mut u8],
    temporaries: *mut u8,
    temporary_offsets: &'a [usize],
    /// The operand index of the first list of a partitioned scatter, and its address.
    lists: (usize, *mut i64),
}

// SAFETY: the table only computes addresses. Dereferencing them is `unsafe`.
unsafe impl Sync for OperandTable<'_> {}

impl OperandTable<'_> {
    #[inline]
    fn get_address(&self, operand: usize) -> *mut u8 {
        if let Some(&address) = self.addresses.get(operand) {
            address
        } else if let Some(list) = operand.checked_sub(self.lists.0) {
            self.lists.1.wrapping_add(list * UPDATES_PER_BLOCK).cast()
        } else {
            self.temporaries.wrapping_add(self.temporary_offsets[operand - self.addresses.len()])
        }
    }
}

impl PreparedKernel for PreparedRegion {
    unsafe fn run(&self, addresses: &[*mut u8]) {
        assert_eq!(addresses.len(), self.operand_count);
        let run_passes = |temporaries: *mut u8| {
            let (temporary_offsets, lists) =
                (&self.temporary_offsets, (usize::MAX, std::ptr::null_mut()));
            let operands = OperandTable { addresses, temporaries, temporary_offsets, lists };
            // SAFETY: the caller guarantees valid `addresses`, and `temporaries` has its planned size.
            unsafe {
                self.passes.iter().for_each(|pass| pass.run(&operands));
                if let Some(scatter) = &self.partitioned_scatter {
                    scatter.run(&operands);
                }
            }
        };
        match self.temporary_offsets[self.temporary_offsets.len() - 1] {
            0 => run_passes(std::ptr::null_mut()),
            bytes => with_scratch_ptr(bytes, run_passes),
        }
    }
}

impl PartitionedScatter {
    /// Runs one task per thread, which applies the updates to its own rows.
    unsafe fn run(&self, operands: &OperandTable<'_>) {
        let thread_count = choose_thread_count(self.work, MIN_SCATTER_WORK_PER_TASK);
        parallel_for(thread_count, |task| {
            let rows = partition_range(self.rows, thread_count, task);
            // The scratch holds the update indices, followed by the lists.
            let scratch_len = (1 + self.lists.len()) * UPDATES_PER_BLOCK;
            // SAFETY: `scratch` is sized for the lists, the caller guarantees valid operands, and
            // each task writes only its own rows.
            with_scratch_ptr(scratch_len, |scratch| unsafe {
                self.scatter_into_rows(rows, scratch, *operands)
            });
        });
    }

    unsafe fn scatter_into_rows(
        &self,
        rows: Range<usize>,
        update_indices: *mut i64,
        mut operands: OperandTable<'_>,
    ) {
        let list =
            |list_index: usize| update_indices.wrapping_add((1 + list_index) * UPDATES_PER_BLOCK);
        operands.lists = (self.first_list, list(0));
        let entry = |index_list: IndexList| {
            let indices = match index_list {
                IndexList::OperandIndex { operand, start, stride } => Some((
                    operands.get_address(operand).cast::<i64>().wrapping_offset(start),
                    stride,
                )),
                IndexList::UpdateIndex => None,
            };
            move |update: i64| {
                // SAFETY: the index operand has an element for each update.
                indices.map_or(update, |(first, stride)| unsafe {
                    *first.offset(update as isize * stride)
                })
            }
        };
        let (row_of, mut update) = (entry(self.lists[0]), 0);
        while update < self.update_count {
            let mut kept = 0;
            // SAFETY: each written entry is at an index below `UPDATES_PER_BLOCK`.
            unsafe {
                while update < self.update_count && kept < UPDATES_PER_BLOCK {
                    // Branchless, because the condition is unpredictable.
                    update_indices.add(kept).write(update as i64);
                    kept += usize::from(
                        (row_of(update as i64) as usize).wrapping_sub(rows.start) < rows.len(),
                    );
                    update += 1;
                }
                for (list_index, entry) in
                    self.lists.iter().map(|&index_list| entry(index_list)).enumerate()
                {
                    (0..kept).for_each(|nth| {
                        list(list_index).add(nth).write(entry(*update_indices.add(nth)))
                    });
                }
                for task in (0..self.pass.tiling.task_count()).filter(|_| kept > 0) {
                    self.pass.run_task(task, Some((self.axis, kept)), &operands);
                }
            }
        }
    }
}

impl Pass {
    unsafe fn run(&self, operands: &OperandTable<'_>) {
        // SAFETY: the caller guarantees valid operands, and tasks write disjoint parts of them.
        let run_task = |index| unsafe { self.run_task(index, None, operands) };
        match self.tiling.task_count() {
            1 => run_task(0),
            tasks => parallel_for(tasks, run_task),
        }
    }

    /// Runs task `index`. `limit` is an axis, tiled but not split among tasks, and its shortened
    /// size.
    #[inline(always)]
    unsafe fn run_task(
        &self,
        index: usize,
        limit: Option<(usize, usize)>,
        operands: &OperandTable<'_>,
    ) {
        let bytes = self.register_bytes
            + (self.pointers.len() + FIRST_INDUCTION_POINTER) * size_of::<*mut u8>();
        with_scratch_ptr(bytes, |registers: *mut u8| {
            let pointers = registers.wrapping_add(self.register_bytes).cast::<*mut u8>();
            // SAFETY: the scratch is sized for the pointer table, and the caller guarantees valid
            // operands.
            unsafe {
                pointers.write(registers);
                pointers.add(LITERALS_POINTER).write(self.literals.as_ptr().cast_mut().cast());
                self.run_tiles(index, limit, pointers, operands);
            }
        });
    }

    /// Runs the tiles of task `index`.
    ///
    /// # Safety
    /// `pointers` must be the pass's pointer table, with its first entries set, and `operands` valid.
    unsafe fn run_tiles(
        &self,
        index: usize,
        limit: Option<(usize, usize)>,
        pointers: *mut *mut u8,
        operands: &OperandTable<'_>,
    ) {
        let tiling = &self.tiling;
        // Only the steps depend on the vector type, so the loops around them are compiled once.
        let (lanes, run_slice) = with_vector!(self.simd_isa, if self.dtype == DType::F64, V => {
            (V::LANES, run_2d_slice::<V> as RunSliceFn)
        });
        let executor = TileExecutor {
            pass: self,
            pointers,
            extents: &tiling.extents,
            started_axes: AxisSet::EMPTY,
            span: LoopArgs::EMPTY,
            lanes,
            run_slice,
        };
        if tiling.loop_order.is_empty() {
            let mut executor = executor;
            // SAFETY: the caller guarantees the table, whose pointers then address the only tile.
            unsafe {
                self.write_induction_pointers(pointers, operands, AxisSet::EMPTY, |_, _| 0);
                self.instructions
                    .iter()
                    .for_each(|instruction| executor.run_instruction(instruction));
            }
            return;
        }

        let [part, first, mut end] = self.locate_task(index);
        limit.into_iter().for_each(|(axis, len)| end[axis] = len);
        let (mut tile_origin, mut extents) = (first.clone(), PerAxis::from(&tiling.extents[..]));
        let (tile_origin, extents) = (&mut tile_origin[..], &mut extents[..]);
        let mut changed = tiling.tiled_axes | AxisSet::from_axis(TASK_START_AXIS);
        loop {
            let loop_axes = || tiling.loop_order.iter().copied();
            for axis in loop_axes() {
                extents[axis] = tiling.extents[axis].min(end[axis] - tile_origin[axis]);
            }
            let moved = loop_axes().filter(|&axis| tile_origin[axis] > 0).collect();
            let started_axes =
                loop_axes().filter(|&axis| tile_origin[axis] > first[axis]).collect();
            let mut executor =
                TileExecutor { extents, started_axes, span: LoopArgs::EMPTY, ..executor };
            let get_coordinate =
                |axis, is_per_task| if is_per_task { part[axis] } else { tile_origin[axis] };
            // SAFETY: the caller guarantees the table, whose pointers then address this tile, which is
            // within each tensor.
            unsafe {
                self.write_induction_pointers(pointers, operands, moved, get_coordinate);
                for instruction in &self.instructions {
                    if instruction.rerun_axes.intersects(changed)
                        && !instruction.run_once_axes.intersects(moved)
                    {
                        executor.run_instruction(instruction);
                    }
                }
            }
            match self.advance_tile(tile_origin, [&first, &end]) {
                Some(axes) => changed = axes,
                None => return,
            }
        }
    }

    /// Returns the index of task `index` along each axis, and the start and the end of its elements.
    #[inline(always)]
    fn locate_task(&self, mut index: usize) -> [PerAxis; 3] {
        let tiling = &self.tiling;
        let zeros = || -> PerAxis { std::iter::repeat_n(0, tiling.dims.len()).collect() };
        let (mut part, mut first, mut end) = (zeros(), zeros(), zeros());
        for axis in (0..tiling.dims.len()).rev() {
            (part[axis], index) = (index % tiling.parts[axis], index / tiling.parts[axis]);
            let tiles = partition_range(tiling.tile_count(axis), tiling.parts[axis], part[axis]);
            first[axis] = tiles.start * tiling.extents[axis];
            end[axis] = tiling.dims[axis].min(tiles.end * tiling.extents[axis]);
        }
        [part, first, end]
    }

    /// Moves `origin` to the task's next tile, if there is one, and returns the axes that changed.
    #[inline(always)]
    fn advance_tile(&self, origin: &mut [usize], [first, end]: [&[usize]; 2]) -> Option<AxisSet> {
        let mut changed = AxisSet::EMPTY;
        for &axis in &self.tiling.loop_order {
            let next = origin[axis] + self.tiling.extents[axis];
            if next < end[axis] {
                origin[axis] = next;
                return Some(changed | AxisSet::from_axis(axis));
            } else if origin[axis] != first[axis] {
                (origin[axis], changed) = (first[axis], changed | AxisSet::from_axis(axis));
            }
        }
        None
    }

    /// Points the induction pointers at a tile that is at the origin except along the `moved` axes.
    /// `get_coordinate` receives an axis, and whether the pointer advances along it once for each task.
    ///
    /// # Safety
    /// `pointers` must have an entry for each induction pointer.
    #[inline(always)]
    unsafe fn write_induction_pointers(
        &self,
        pointers: *mut *mut u8,
        operands: &OperandTable<'_>,
        moved: AxisSet,
        get_coordinate: impl Fn(usize, bool) -> usize,
    ) {
        for (index, pointer) in self.pointers.iter().enumerate() {
            let offsets = moved.iter().map(|axis| {
                let coordinate = get_coordinate(axis, pointer.per_task_axes.contains(axis));
                coordinate as isize * pointer.map.strides[axis]
            });
            let base = pointer.operand.map_or(std::ptr::null_mut(), |x| operands.get_address(x));
            let address = base.wrapping_offset(pointer.map.start + offsets.sum::<isize>());
            // SAFETY: the caller guarantees the entry.
            unsafe { pointers.add(index + FIRST_INDUCTION_POINTER).write(address) };
        }
    }
}

/// Executes the instructions of one tile.
struct TileExecutor<'a> {
    pass: &'a Pass,
    /// The pointer table: the registers, the literals, and then each induction pointer.
    pointers: *const *mut u8,
    extents: &'a [usize],
    /// The axes along which the task has already processed a tile.
    started_axes: AxisSet,
    span: LoopArgs,
    lanes: usize,
    run_slice: RunSliceFn,
}

/// [`run_2d_slice`] for the vector type of a pass.
type RunSliceFn = unsafe fn(&TileExecutor<'_>, &Instruction);

impl TileExecutor<'_> {
    #[inline(always)]
    unsafe fn run_instruction(&mut self, instruction: &Instruction) {
        for (tile_ptr, slot) in self.span.tile_ptrs.iter_mut().zip(&instruction.slots) {
            // SAFETY: `slot.pointer` is a valid index into the pointer table.
            tile_ptr.ptr = unsafe { *self.pointers.add(slot.pointer as usize) }
                .wrapping_add(slot.offset as usize);
            (tile_ptr.row_stride, tile_ptr.col_stride) = (slot.row_stride, slot.col_stride);
        }
        let rows = instruction.row_axis.map_or(1, |axis| self.extents[axis]);
        let cols = if instruction.has_columns {
            self.extents[self.pass.tiling.vector_axis]
        } else {
            self.lanes
        };
        let is_one_row = instruction.flatten_at_cols == Some(cols);
        (self.span.tile.rows, self.span.tile.cols) =
            if is_one_row { (1, rows * cols) } else { (rows, cols) };
        // SAFETY: the caller guarantees that the pointer table is valid for this tile.
        unsafe {
            match instruction.outer_axes.is_empty() {
                true => (self.run_slice)(self, instruction),
                false => self.run_outer_axes(instruction, &instruction.outer_axes),
            }
        }
    }

    unsafe fn run_outer_axes(
        &mut self,
        instruction: &Instruction,
        outer_axes: &[(usize, [isize; MAX_SLOTS])],
    ) {
        let ((axis, strides), inner) = (&outer_axes[0], &outer_axes[1..]);
        let shift = |span: &mut LoopArgs, count: isize| {
            for (tile_ptr, stride) in
                span.tile_ptrs.iter_mut().zip(strides).take(instruction.slots.len())
            {
                tile_ptr.ptr = tile_ptr.ptr.wrapping_offset(count * stride);
            }
        };
        for _ in 0..self.extents[*axis] {
            // SAFETY: the shifted pointers stay within the tile.
            unsafe {
                if inner.is_empty() {
                    (self.run_slice)(self, instruction)
                } else {
                    self.run_outer_axes(instruction, inner)
                }
            }
            shift(&mut self.span, 1);
        }
        shift(&mut self.span, -(self.extents[*axis] as isize));
    }

    #[inline(never)]
    unsafe fn run_transfer_or_reduction<V: Vector>(&self, instruction: &Instruction) {
        let LoopArgs { ref tile_ptrs, tile } = self.span;
        let tile_ptrs = tile_ptrs.first_chunk().expect("`MAX_SLOTS` covers those of a transfer");
        let (first, second, rows) = (tile_ptrs[0], tile_ptrs[1], tile.rows);
        let (cols, access) = (instruction.has_columns.then_some(tile.cols), |index: usize| {
            &self.pass.accesses[index]
        });
        // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for the tile.
        unsafe {
            match instruction.kind {
                StepKind::Reduce(op, axis) if axis.contains(self.pass.tiling.vector_axis) => {
                    reduce::reduce_columns::<V>(op, tile, first, second)
                }
                StepKind::Reduce(op, _) => reduce::reduce_rows::<V>(op, tile, first, second),
                StepKind::Accumulate { .. } => loops::copy_tile::<V>(tile, first, second),
                StepKind::Round(dtype) => transfer::round_tile::<V>(dtype, tile, first, second),
                StepKind::Load(index) if access(index).is_affine() => {
                    transfer::load_tile::<V>(access(index).dtype, rows, cols, first, second)
                }
                StepKind::Load(index) => {
                    indirect::gather_tile::<V>(access(index), rows, cols, *tile_ptrs)
                }
                StepKind::Store(index) => {
                    transfer::store_tile::<V>(access(index).dtype, rows, cols, second, first)
                }
                StepKind::Scatter { access: index, .. } => {
                    indirect::scatter_tile::<V>(access(index), rows, cols, *tile_ptrs)
                }
                StepKind::Apply(_) | StepKind::Merged(_) | StepKind::Literal(_) | StepKind::Nop => {
                    unreachable!("expected a transfer or a reduction, got {:?}", instruction.kind)
                }
            }
        }
    }
}

unsafe fn run_2d_slice<V: Vector>(executor: &TileExecutor<'_>, instruction: &Instruction) {
    let span = &executor.span;
    if let Some(code) = &instruction.code {
        let row_bytes = span.tile.cols * size_of::<V::Elem>();
        // SAFETY: the code has this signature, was compiled for this CPU and these slots, and the
        // caller guarantees that they are valid for the tile.
        return unsafe {
            let function = std::mem::transmute::<*const u8, ChainFn>(code.entry_point());
            function(span.tile_ptrs.as_ptr(), span.tile.rows, row_bytes)
        };
    }
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for the tile.
    unsafe {
        match instruction.kind {
            StepKind::Apply(ElementwiseOp::Unary(op)) => loops::apply_unary::<V>(op, span),
            StepKind::Apply(ElementwiseOp::Binary(op)) => loops::apply_binary::<V>(op, span),
            StepKind::Apply(ElementwiseOp::Compare(op)) => loops::apply_compare::<V>(op, span),
            StepKind::Apply(ElementwiseOp::Select) => loops::apply_select::<V>(span),
            StepKind::Merged(merged_op) => loops::apply_merged_step::<V>(merged_op, span),
            StepKind::Accumulate { op, axes, .. } if axes.intersects(executor.started_axes) => {
                loops::apply_binary::<V>(reduce::to_binary_op(op), span)
            }
            _ => executor.run_transfer_or_reduction::<V>(instruction),
        }
    }
}
