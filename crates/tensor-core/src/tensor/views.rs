//! Zero-copy views: indexing, slicing, permuting and reshaping.

use std::ops::Bound;

use super::{Tensor, TensorBase, TensorView, TensorViewMut};
use crate::{Data, Error, Layout, Position, PositionRange, Result, Shape};

/// Defines the view methods of every tensor type. They borrow `self` if given `&`, and otherwise
/// consume it, as a mutable view must.
macro_rules! view_methods {
    ($($borrow:tt)?) => {
        /// Selects one index of an axis, and drops that axis.
        ///
        /// # Errors
        /// Fails if the axis or the index is out of range.
        #[doc(alias = "select")]
        pub fn index($($borrow)? self, axis: impl Position, index: impl Position) -> Result<Self> {
            let axis = axis.axis("index", self.rank())?;
            let layout = self.layout.index(axis, index.index("index", self.shape()[axis])?)?;
            Ok(self.with_layout(layout))
        }

        /// Selects a range of an axis. As in NumPy, a negative bound counts from the end, and the
        /// range is clamped to the axis.
        ///
        /// # Errors
        /// Fails if the axis does not exist.
        pub fn slice($($borrow)? self, axis: impl Position, range: impl PositionRange) -> Result<Self> {
            self.slice_step(axis, range, 1)
        }

        /// Slices like [`slice`](Self::slice), keeping every `step`-th index. A negative step
        /// traverses the same range from its end.
        ///
        /// # Errors
        /// Fails if the axis does not exist, or `step` is 0.
        pub fn slice_step(
            $($borrow)? self,
            axis: impl Position,
            range: impl PositionRange,
            step: isize,
        ) -> Result<Self> {
            let axis = axis.axis("slice", self.rank())?;
            let (start, span) = clamp_range(&range, self.shape()[axis]);
            let stride = step.unsigned_abs();
            let whole = self.layout.slice(axis, start, span, 1)?;
            let whole = if step < 0 { whole.flip(axis)? } else { whole };
            Ok(self.with_layout(whole.slice(axis, 0, span.div_ceil(stride.max(1)), stride)?))
        }

        /// Keeps exactly `len` indices of an axis, from `start`.
        ///
        /// # Errors
        /// Fails if the axis or an index is out of range.
        pub fn narrow($($borrow)? self, axis: impl Position, start: usize, len: usize) -> Result<Self> {
            let layout = self.layout.slice(axis.axis("narrow", self.rank())?, start, len, 1)?;
            Ok(self.with_layout(layout))
        }

        /// Permutes the axes: axis `i` of the result is axis `axes[i]` of this tensor.
        ///
        /// # Errors
        /// Fails unless `axes` contains every axis exactly once.
        pub fn permute($($borrow)? self, axes: impl AsRef<[usize]>) -> Result<Self> {
            let layout = self.layout.permute(axes.as_ref())?;
            Ok(self.with_layout(layout))
        }

        /// Permutes the axes after the first, which `order` numbers from 0: `"0:2:1"` swaps the
        /// last two of four.
        ///
        /// # Errors
        /// Fails unless `order` lists each of those axes exactly once.
        pub fn permute_after_batch($($borrow)? self, order: &str) -> Result<Self> {
            let axes = Layout::parse_non_batch_permutation(order, self.rank())?;
            self.permute(axes)
        }

        /// Swaps two axes.
        ///
        /// # Errors
        /// Fails if either does not exist.
        #[doc(alias = "swapaxes")]
        pub fn transpose($($borrow)? self, a: impl Position, b: impl Position) -> Result<Self> {
            let (a, b) = (a.axis("transpose", self.rank())?, b.axis("transpose", self.rank())?);
            let layout = self.layout.transpose(a, b)?;
            Ok(self.with_layout(layout))
        }

        /// Moves axis `from` to index `to`, keeping the order of the other axes.
        ///
        /// # Errors
        /// Fails if either does not exist.
        #[doc(alias = "moveaxis", alias = "movedim")]
        pub fn move_axis($($borrow)? self, from: impl Position, to: impl Position) -> Result<Self> {
            let mut axes: Vec<_> = (0..self.rank()).collect();
            let moved = axes.remove(from.axis("move_axis", self.rank())?);
            axes.insert(to.axis("move_axis", self.rank())?, moved);
            self.permute(axes)
        }

        /// Swaps the last two axes, if there are two.
        #[doc(alias = "mT", alias = "matrix_transpose")]
        #[must_use]
        pub fn t($($borrow)? self) -> Self {
            let batch = self.rank().saturating_sub(2);
            let layout = self.layout.select_axes((0..batch).chain((batch..self.rank()).rev()));
            self.with_layout(layout)
        }

        /// Reverses the order of the axes, like NumPy's `.T`.
        #[must_use]
        pub fn reverse_axes($($borrow)? self) -> Self {
            let layout = self.layout.reverse_axes();
            self.with_layout(layout)
        }

        /// Reverses an axis.
        ///
        /// # Errors
        /// Fails if it does not exist.
        pub fn flip($($borrow)? self, axis: impl Position) -> Result<Self> {
            let layout = self.layout.flip(axis.axis("flip", self.rank())?)?;
            Ok(self.with_layout(layout))
        }

        /// Drops an axis of size 1.
        ///
        /// # Errors
        /// Fails if the axis does not exist, or its size is not 1.
        pub fn squeeze($($borrow)? self, axis: impl Position) -> Result<Self> {
            let axis = axis.axis("squeeze", self.rank())?;
            if self.shape()[axis] != 1 {
                let reason = format!("axis {axis} must have size 1");
                return Err(Error::shape("squeeze", reason, &[self.shape()]));
            }
            self.index(axis, 0)
        }

        /// Drops every axis of size 1.
        #[must_use]
        pub fn squeeze_all($($borrow)? self) -> Self {
            let axes = (0..self.rank()).filter(|&axis| self.shape()[axis] != 1);
            let layout = self.layout.select_axes(axes);
            self.with_layout(layout)
        }

        /// Inserts an axis of size 1, which is `axis` of the result.
        ///
        /// # Errors
        /// Fails if the result has no such axis.
        #[doc(alias = "expand_dims")]
        pub fn unsqueeze($($borrow)? self, axis: impl Position) -> Result<Self> {
            let mut shape = self.shape().clone();
            shape.0.insert(axis.axis("unsqueeze", self.rank() + 1)?, 1);
            self.reshape(shape)
        }

        /// Merges `axis` with the next one, by [`reshape`](Self::reshape).
        ///
        /// # Errors
        /// Fails if either axis does not exist, or as for `reshape`.
        pub fn merge_axes($($borrow)? self, axis: impl Position) -> Result<Self> {
            let axis = axis.axis("merge_axes", self.rank())?;
            let mut shape = self.shape().clone();
            shape[axis] *= shape.0.remove((axis + 1).axis("merge_axes", self.rank())?);
            self.reshape(shape)
        }

        /// Merges `axis` and all that follow it into one, by [`reshape`](Self::reshape).
        ///
        /// # Errors
        /// Fails if the axis does not exist, or as for `reshape`.
        pub fn flatten($($borrow)? self, axis: impl Position) -> Result<Self> {
            let (kept, merged) = self.shape().split_at(axis.axis("flatten", self.rank().max(1))?);
            let shape: Shape = kept.iter().copied().chain([merged.iter().product()]).collect();
            self.reshape(shape)
        }

        /// Reshapes, keeping the logical element order. If strides cannot express the result, a
        /// [`Tensor`] is copied and a borrowed view fails. [`Shape::infer`] resolves a -1.
        ///
        /// # Errors
        /// Fails if the number of elements differs, or a copy is needed and cannot be made.
        pub fn reshape($($borrow)? self, shape: impl Into<Shape>) -> Result<Self> {
            let shape = shape.into();
            match self.layout.reshape(&shape) {
                Some(layout) => Ok(self.with_layout(layout)),
                None if shape.element_count()? == self.len() => self.reshape_by_copy(shape),
                None => {
                    let reason = "element counts must be equal";
                    Err(Error::shape("reshape", reason, &[self.shape(), &shape]))
                }
            }
        }

        /// Views the elements of a contiguous tensor from `offset` on with `shape`.
        ///
        /// # Errors
        /// Fails if the tensor is not contiguous, or the view extends past its end.
        pub fn reshape_at($($borrow)? self, offset: usize, shape: impl Into<Shape>) -> Result<Self> {
            self.require_contiguous("reshape_at")?;
            let (len, shape) = (self.len(), shape.into());
            self.reshape([len])?.narrow(0, offset, shape.element_count()?)?.reshape(shape)
        }
    };
}

/// Defines the view methods of the tensor types whose elements may be shared.
macro_rules! shared_view_methods {
    () => {
        view_methods!(&);

        /// Broadcasts to `shape` as NumPy does: expands axes of size 1, and adds leading axes.
        ///
        /// # Errors
        /// Fails if the tensor does not broadcast to `shape`, or the size overflows.
        #[doc(alias = "expand")]
        pub fn broadcast_to(&self, shape: impl Into<Shape>) -> Result<Self> {
            Ok(self.with_layout(self.layout.broadcast_to(shape)?))
        }

        #[inline]
        fn with_layout(&self, layout: Layout) -> Self {
            Self { data: Clone::clone(&self.data), dtype: self.dtype, layout }
        }
    };
}

impl Tensor {
    shared_view_methods!();

    /// Returns a mutable view of one index of an axis, like [`index`](Self::index).
    ///
    /// # Errors
    /// Fails if `index` or [`view_mut`](Self::view_mut) fails.
    pub fn index_mut(
        &mut self,
        axis: impl Position,
        index: impl Position,
    ) -> Result<TensorViewMut<'_>> {
        self.view_mut()?.index(axis, index)
    }

    /// Returns a mutable view of a range of an axis, like [`slice`](Self::slice).
    ///
    /// # Errors
    /// Fails if `slice` or [`view_mut`](Self::view_mut) fails.
    pub fn slice_mut(
        &mut self,
        axis: impl Position,
        range: impl PositionRange,
    ) -> Result<TensorViewMut<'_>> {
        self.view_mut()?.slice(axis, range)
    }

    fn reshape_by_copy(&self, shape: Shape) -> Result<Self> {
        Ok(Self { layout: Layout::contiguous(shape), ..self.to_tensor()? })
    }
}

impl TensorView<'_> {
    shared_view_methods!();

    fn reshape_by_copy(&self, shape: Shape) -> Result<Self> {
        Err(self.make_copy_required_error(&shape))
    }
}

impl TensorViewMut<'_> {
    view_methods!();

    #[inline]
    fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    fn reshape_by_copy(&self, shape: Shape) -> Result<Self> {
        Err(self.make_copy_required_error(&shape))
    }
}

impl<D: Data> TensorBase<D> {
    fn make_copy_required_error(&self, shape: &Shape) -> Error {
        let reason = format!(
            "a borrowed view with strides {:?} would need a copy; call `to_tensor` first",
            self.strides()
        );
        Error::shape("reshape", reason, &[self.shape(), shape])
    }
}

/// Returns the start and length of `range`, clamped to an axis of size `len`.
fn clamp_range(range: &impl PositionRange, len: usize) -> (usize, usize) {
    let resolve_bound = |bound: i64, after: i64| {
        let index = if bound < 0 { bound + len as i64 } else { bound };
        index.saturating_add(after).clamp(0, len as i64) as usize
    };
    let [start, end] = range.bounds();
    let start = match start {
        Bound::Included(bound) => resolve_bound(bound, 0),
        Bound::Excluded(bound) => resolve_bound(bound, 1),
        Bound::Unbounded => 0,
    };
    let end = match end {
        Bound::Included(bound) => resolve_bound(bound, 1),
        Bound::Excluded(bound) => resolve_bound(bound, 0),
        Bound::Unbounded => len,
    };
    (start, end.saturating_sub(start))
}
