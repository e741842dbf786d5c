//! Strided memory layouts, and the address arithmetic of views.

use crate::{Error, Position, Result, Shape, shape::PerAxis};

/// A shape with a signed stride per axis and an offset, both in elements: element `index` is at
/// `offset + index · strides`.
// Address arithmetic wraps. It is exact for the layout of any real tensor, and a layout that is
// too large to allocate must not panic.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Shape,
    strides: PerAxis<isize>,
    offset: usize,
}

impl Clone for Layout {
    fn clone(&self) -> Self {
        let strides = PerAxis::from(&self.strides[..]);
        Self { shape: self.shape.clone(), strides, offset: self.offset }
    }
}

impl Layout {
    /// Creates a contiguous row-major layout at offset 0.
    pub fn contiguous(shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        let mut strides: PerAxis<isize> = std::iter::repeat_n(1_isize, shape.rank()).collect();
        for axis in (1..shape.rank()).rev() {
            strides[axis - 1] = strides[axis].wrapping_mul(shape[axis].max(1) as isize);
        }
        Self { shape, strides, offset: 0 }
    }

    /// Creates a layout with arbitrary strides and offset.
    ///
    /// # Errors
    /// Fails unless there is one stride per axis, or if the shape's size overflows.
    pub fn new(shape: impl Into<Shape>, strides: &[isize], offset: usize) -> Result<Self> {
        let shape = shape.into();
        if strides.len() != shape.rank() {
            let reason =
                format!("expected a shape of rank {} for `strides` {strides:?}", strides.len());
            return Err(Error::shape("layout", reason, &[&shape]));
        }
        shape.element_count()?;
        Ok(Self { shape, strides: PerAxis::from(strides), offset })
    }

    /// Returns the shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Returns the stride of each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// Returns the offset of the first logical element, in elements.
    #[doc(alias = "storage_offset")]
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Returns the number of axes.
    #[doc(alias = "ndim")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.rank()
    }

    /// Returns the number of elements.
    #[doc(alias = "numel")]
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().fold(1, |count, &len| count.saturating_mul(len))
    }

    /// Returns whether any axis has size 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Iterates over the size and stride of each axis.
    #[inline]
    pub(crate) fn iter_dims_and_strides(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Returns whether the elements are contiguous in row-major order, at any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let extend_contiguous = |size: isize, (len, stride)| {
            (len == 1 || stride == size).then(|| size.wrapping_mul(len as isize))
        };
        self.iter_dims_and_strides().rev().try_fold(1, extend_contiguous).is_some()
            || self.is_empty()
    }

    /// Returns whether two indices might address the same element, as after a broadcast. No other
    /// view of a contiguous layout overlaps.
    pub fn may_overlap(&self) -> bool {
        let long_axes = self.iter_dims_and_strides().filter(|&(len, _)| len > 1);
        let mut axes: PerAxis<_> =
            long_axes.map(|(len, step)| (step.unsigned_abs(), len)).collect();
        axes.sort_unstable();
        let extend_disjoint = |max_offset: usize, &(stride, len): &(usize, usize)| {
            (stride > max_offset).then(|| max_offset.saturating_add(stride.saturating_mul(len - 1)))
        };
        axes.iter().try_fold(0, extend_disjoint).is_none() && !self.is_empty()
    }

    /// Returns whether every element offset is in `0..capacity`.
    pub(crate) fn fits_in_capacity(&self, capacity: usize) -> bool {
        if self.is_empty() {
            return true;
        }
        let max_offsets =
            || self.iter_dims_and_strides().map(|(len, stride)| (len - 1) as i128 * stride as i128);
        let low = max_offsets().filter(|&offset| offset < 0).sum::<i128>() + self.offset as i128;
        let high = max_offsets().filter(|&offset| offset > 0).sum::<i128>() + self.offset as i128;
        low >= 0 && high < capacity as i128
    }

    /// Returns the offset of the element at `index`.
    ///
    /// # Errors
    /// Fails unless `index` has one in-range entry per axis.
    pub fn locate(&self, index: &[impl Position]) -> Result<usize> {
        if index.len() != self.rank() {
            let reason = format!("expected a shape of rank {} for `index`", index.len());
            return Err(Error::shape("index", reason, &[&self.shape]));
        }
        self.iter_dims_and_strides().zip(index).try_fold(
            self.offset,
            |offset, ((len, stride), position)| {
                Ok(advance_offset(offset, position.index("index", len)?, stride))
            },
        )
    }

    /// Returns this layout with its offset replaced by `offset`.
    #[must_use]
    #[doc(hidden)]
    pub fn with_offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Permutes the axes: axis `i` of the result is axis `axes[i]` of this layout.
    ///
    /// # Errors
    /// Fails unless `axes` contains every axis exactly once.
    #[doc(hidden)]
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        if !is_permutation(axes, self.rank()) {
            let reason = format!("`axes` {axes:?} must contain every axis exactly once");
            return Err(Error::shape("permute", reason, &[&self.shape]));
        }
        Ok(self.select_axes(axes.iter().copied()))
    }

    /// Parses an order of the non-batch axes, such as `"0:2:1"`, into a permutation of `rank` axes.
    #[doc(hidden)]
    pub fn parse_non_batch_permutation(order: &str, rank: usize) -> Result<Vec<usize>> {
        let after = order.split(':').map(|axis| axis.trim().parse::<usize>().ok()?.checked_add(1));
        let axes: Option<Vec<_>> = std::iter::once(Some(0)).chain(after).collect();
        axes.filter(|axes| is_permutation(axes, rank)).ok_or_else(|| {
            let reason = format!(
                "`order` must list each non-batch axis exactly once for rank {rank}, got {order:?}"
            );
            Error::invalid("permute", reason)
        })
    }

    /// Keeps the given axes, in that order, and index 0 of the others.
    pub(crate) fn select_axes(&self, axes: impl Iterator<Item = usize>) -> Self {
        let (shape, strides) = axes.map(|axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape: Shape(shape), strides, offset: self.offset }
    }

    /// Reverses the order of the axes.
    pub(crate) fn reverse_axes(&self) -> Self {
        self.select_axes((0..self.rank()).rev())
    }

    /// Returns the axes in memory order, outermost first.
    pub(crate) fn list_axes_in_memory_order(&self) -> PerAxis<usize> {
        let mut axes: PerAxis<_> = (0..self.rank()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        axes
    }

    /// Swaps two axes.
    ///
    /// # Errors
    /// Fails if either does not exist.
    #[doc(hidden)]
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        let (a, b) = (a.axis("transpose", self.rank())?, b.axis("transpose", self.rank())?);
        let mut swapped = self.clone();
        swapped.shape.swap(a, b);
        swapped.strides.swap(a, b);
        Ok(swapped)
    }

    /// Keeps `len` indices of an axis: `start`, `start + step` and so on.
    ///
    /// # Errors
    /// Fails if the axis does not exist, `step` is 0, or an index is out of range.
    #[doc(hidden)]
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Result<Self> {
        let axis = axis.axis("slice", self.rank())?;
        if step == 0 {
            return Err(Error::invalid("slice", "`step` must be nonzero, got 0"));
        }
        let mut sliced = self.clone();
        sliced.shape[axis] = len;
        if len > 0 {
            start.saturating_add(step.saturating_mul(len - 1)).index("slice", self.shape[axis])?;
            sliced.offset = advance_offset(self.offset, start, self.strides[axis]);
        }
        if len > 1 {
            sliced.strides[axis] = self.strides[axis].wrapping_mul(step as isize);
        }
        Ok(sliced)
    }

    /// Keeps one index of an axis, and drops that axis.
    ///
    /// # Errors
    /// Fails if the axis or the index is out of range.
    #[doc(hidden)]
    pub fn index(&self, axis: usize, index: usize) -> Result<Self> {
        let one = self.slice(axis, index, 1, 1)?;
        Ok(one.select_axes((0..self.rank()).filter(|&other| other != axis)))
    }

    /// Reverses an axis.
    ///
    /// # Errors
    /// Fails if it does not exist.
    #[doc(hidden)]
    pub fn flip(&self, axis: usize) -> Result<Self> {
        let axis = axis.axis("flip", self.rank())?;
        let mut flipped = self.clone();
        flipped.offset =
            advance_offset(self.offset, self.shape[axis].saturating_sub(1), self.strides[axis]);
        flipped.strides[axis] = self.strides[axis].wrapping_neg();
        Ok(flipped)
    }

    /// Broadcasts to `shape`: expands axes of size 1 and adds leading axes, with stride 0.
    ///
    /// # Errors
    /// Fails if the layout does not broadcast to `shape`, or the size overflows.
    #[doc(hidden)]
    pub fn broadcast_to(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        let mismatch = || {
            let reason = "the source shape must broadcast to the target shape";
            Error::shape("broadcast", reason, &[&self.shape, &shape])
        };
        let added = shape.rank().checked_sub(self.rank()).ok_or_else(mismatch)?;
        let mut strides: PerAxis<isize> = std::iter::repeat_n(0, shape.rank()).collect();
        for (axis, (len, stride)) in (added..).zip(self.iter_dims_and_strides()) {
            if len == shape[axis] {
                strides[axis] = stride;
            } else if len != 1 {
                return Err(mismatch());
            }
        }
        shape.element_count()?;
        Ok(Self { shape, strides, offset: self.offset })
    }

    /// Reshapes without changing the logical element order. Returns `None` if that requires a copy,
    /// or the element counts differ.
    #[doc(hidden)]
    pub fn reshape(&self, shape: impl Into<Shape>) -> Option<Self> {
        let mut new = Self::contiguous(shape).with_offset(self.offset);
        if new.shape.element_count().ok()? != self.len() {
            return None;
        }
        if self.is_contiguous() {
            return Some(new);
        }
        // From the innermost axis outwards, split each new axis off an evenly strided segment. The
        // segment absorbs whole old axes as long as their strides continue it.
        let mut old = self.iter_dims_and_strides().rev().filter(|&(len, _)| len != 1);
        let (mut segment_len, mut step) = (1_usize, 1_isize);
        for (&len, stride) in new.shape.iter().zip(&mut new.strides).rev() {
            while !segment_len.is_multiple_of(len) {
                let (old_len, old_stride) = old.next()?;
                if segment_len == 1 {
                    step = old_stride;
                } else if old_stride != step.wrapping_mul(segment_len as isize) {
                    return None;
                }
                segment_len *= old_len;
            }
            *stride = step;
            segment_len /= len;
            step = step.wrapping_mul(len as isize);
        }
        Some(new)
    }
}

fn is_permutation(axes: &[usize], rank: usize) -> bool {
    axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis))
}

#[inline]
fn advance_offset(offset: usize, count: usize, stride: isize) -> usize {
    offset.wrapping_add_signed(stride.wrapping_mul(count as isize))
}
