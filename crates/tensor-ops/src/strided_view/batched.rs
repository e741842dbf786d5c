//! Batches of fixed-rank views, and the partitioning of an output among threads.

#![expect(unsafe_code, reason = "gives threads disjoint partitions of an output")]

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::view::{StridedView, StridedViewBase, StridedViewMut};
use crate::prepared::partition_range;
use crate::threads::parallel_for_with_threads;

/// A view of any rank. The trailing axes form one item, and the leading axes are row-major batch
/// axes.
#[derive(Clone, Copy)]
pub(crate) struct BatchedView<'a, T> {
    ptr: *mut T,
    shape: &'a [usize],
    strides: &'a [isize],
}

// SAFETY: the view is read-only, and each partition of a mutable one is written by one thread.
unsafe impl<T: Send + Sync> Sync for BatchedView<'_, T> {}

pub(crate) struct BatchedViewMut<'a, T>(BatchedView<'a, T>, PhantomData<&'a mut T>);

impl<'a, T> BatchedView<'a, T> {
    /// # Safety
    /// The arguments must satisfy the invariant of a [`StridedView`].
    #[inline(always)]
    pub(crate) unsafe fn from_raw_parts(
        ptr: *mut T,
        shape: &'a [usize],
        strides: &'a [isize],
    ) -> Self {
        Self { ptr, shape, strides }
    }

    #[inline(always)]
    pub(crate) fn batch_item<const N: usize>(self, batch_index: usize) -> StridedView<'a, T, N> {
        // SAFETY: the elements are borrowed immutably for `'a`.
        unsafe { self.batch_item_unchecked(batch_index) }
    }

    /// Returns the first item, which is the whole view if its rank is `N`.
    // Kernels call this once per operand, and are instantiated for each ISA.
    #[inline(never)]
    pub(crate) fn first_item<const N: usize>(self) -> StridedView<'a, T, N> {
        self.batch_item(0)
    }

    /// # Safety
    /// The caller must be entitled to borrow the item's elements as `Borrow`.
    #[inline(always)]
    unsafe fn batch_item_unchecked<Borrow, const N: usize>(
        &self,
        mut batch_index: usize,
    ) -> StridedViewBase<T, Borrow, N> {
        let (batch_shape, shape) =
            self.shape.split_last_chunk::<N>().expect("the rank must be at least `N`");
        let mut ptr = self.ptr;
        for (len, stride) in batch_shape.iter().zip(self.strides).rev() {
            ptr = ptr.wrapping_offset((batch_index % len) as isize * stride);
            batch_index /= len;
        }
        assert!(batch_index == 0, "`batch_index` must be less than the batch size");
        // An axis of size 1 counts as contiguous.
        let strides =
            from_fn(|i| if shape[i] > 1 { self.strides[batch_shape.len() + i] } else { 1 });
        // SAFETY: `batch_index` is in bounds, and the caller guarantees the borrow.
        unsafe { StridedViewBase::from_raw_parts(ptr, *shape, strides) }
    }
}

impl<'a, T> BatchedViewMut<'a, T> {
    /// # Safety
    /// The arguments must satisfy the invariant of a [`StridedViewMut`].
    #[inline(always)]
    pub(crate) unsafe fn from_raw_parts(
        ptr: *mut T,
        shape: &'a [usize],
        strides: &'a [isize],
    ) -> Self {
        Self(BatchedView { ptr, shape, strides }, PhantomData)
    }

    #[inline(always)]
    pub(crate) fn batch_item<const N: usize>(
        &mut self,
        batch_index: usize,
    ) -> StridedViewMut<'_, T, N> {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.0.batch_item_unchecked(batch_index) }
    }

    /// Returns the first item, as [`BatchedView::first_item`] does.
    #[inline(never)]
    pub(crate) fn first_item<const N: usize>(&mut self) -> StridedViewMut<'_, T, N> {
        self.batch_item(0)
    }

    /// Partitions each item along its axes, according to `splits`.
    pub(crate) fn partition<const N: usize>(
        self,
        splits: [AxisSplit; N],
    ) -> PartitionedOutput<'a, T, N> {
        let batch_shape = &self.0.shape[..self.0.shape.len() - N];
        let mut factors = batch_shape.iter().chain(splits.iter().map(|split| &split.parts));
        let count = factors.try_fold(1, |count, &factor| usize::checked_mul(count, factor));
        PartitionedOutput {
            output: self,
            splits,
            count: count.expect("the partition count must fit in `usize`"),
        }
    }
}

impl<T, const N: usize> StridedView<'_, T, N> {
    pub(crate) fn as_batched(&self) -> BatchedView<'_, T> {
        BatchedView { ptr: self.base_ptr(), shape: self.shape(), strides: self.strides() }
    }
}

impl<T, const N: usize> StridedViewMut<'_, T, N> {
    pub(crate) fn as_batched_mut(&mut self) -> BatchedViewMut<'_, T> {
        // SAFETY: the result covers the elements of `self`, which is borrowed exclusively.
        unsafe { BatchedViewMut::from_raw_parts(self.base_ptr(), self.shape(), self.strides()) }
    }
}

/// How an axis is split: into `parts` nearly equal ranges, some of which may be empty.
#[derive(Clone, Copy)]
pub(crate) struct AxisSplit {
    parts: usize,
    alignment: usize,
}

impl AxisSplit {
    pub(crate) const NONE: Self = Self::new(1);

    pub(crate) const fn new(parts: usize) -> Self {
        Self { parts, alignment: 1 }
    }

    /// Makes each part start at a multiple of `alignment`.
    pub(crate) const fn with_alignment(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    #[inline]
    fn part_range(self, len: usize, part: usize) -> Range<usize> {
        if self.parts == 1 {
            return 0..len;
        }
        let units = checked_partition_range(len.div_ceil(self.alignment), self.parts, part);
        let [start, end] =
            [units.start, units.end].map(|units| len.min(units.saturating_mul(self.alignment)));
        start..end
    }
}

/// Returns [`partition_range`], and panics on overflow, which could make parts overlap.
#[inline]
fn checked_partition_range(len: usize, parts: usize, part: usize) -> Range<usize> {
    assert!(
        len.checked_mul(parts).is_some(),
        "`len * parts` must fit in `usize`, got {len} * {parts}"
    );
    partition_range(len, parts, part)
}

/// An output that is split into disjoint partitions.
pub(crate) struct PartitionedOutput<'a, T, const N: usize> {
    output: BatchedViewMut<'a, T>,
    splits: [AxisSplit; N],
    count: usize,
}

pub(crate) struct Partition<'a, T, const N: usize> {
    /// The item that contains this partition. `ranges` are relative to that item.
    pub(crate) batch_index: usize,
    pub(crate) ranges: [Range<usize>; N],
    pub(crate) view: StridedViewMut<'a, T, N>,
}

impl<T: Send + Sync, const N: usize> PartitionedOutput<'_, T, N> {
    /// Calls [`parallel_for_each_partition`] on this output alone.
    #[inline]
    pub(crate) fn parallel_for_each(
        self,
        thread_count: usize,
        tasks: usize,
        body: impl Fn(Partition<'_, T, N>) + Sync,
    ) {
        parallel_for_each_partition([self], thread_count, tasks, |[part]| body(part));
    }

    /// # Safety
    /// No other partition with this `index` may be in use.
    #[inline]
    unsafe fn partition_unchecked(&self, mut index: usize) -> Partition<'_, T, N> {
        let shape = self.output.0.shape.last_chunk::<N>().expect("the rank must be at least `N`");
        let mut ranges = from_fn(|_| 0..0);
        for (axis, split) in self.splits.iter().enumerate().rev() {
            ranges[axis] = split.part_range(shape[axis], index % split.parts);
            index /= split.parts;
        }
        // SAFETY: the view is immediately sliced to `ranges`, which no other `index` overlaps.
        let mut view: StridedViewMut<'_, T, N> =
            unsafe { self.output.0.batch_item_unchecked(index) };
        for (axis, range) in ranges.iter().enumerate() {
            view = view.slice_axis(axis, range.clone());
        }
        Partition { batch_index: index, ranges, view }
    }
}

/// Calls `body` with the corresponding partitions of all `outputs`. Consecutive partitions are
/// grouped into at most `tasks` tasks, which run on at most `thread_count` threads.
#[inline]
pub(crate) fn parallel_for_each_partition<T: Send + Sync, const N: usize, const K: usize>(
    outputs: [PartitionedOutput<'_, T, N>; K],
    thread_count: usize,
    tasks: usize,
    body: impl Fn([Partition<'_, T, N>; K]) + Sync,
) {
    let count = outputs[0].count;
    assert!(
        outputs.iter().all(|output| output.count == count),
        "all `outputs` must have {count} partitions"
    );
    let tasks = tasks.max(1).min(count);
    parallel_for_with_threads(thread_count, tasks, |task| {
        for index in checked_partition_range(count, tasks, task) {
            // SAFETY: each task runs once, and the tasks' index ranges are disjoint.
            body(from_fn(|output| unsafe { outputs[output].partition_unchecked(index) }));
        }
    });
}
