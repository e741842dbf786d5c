//! Data movement ops.

use std::ops::Bound;

use tensor_core::{DType, Layout, Position, PositionRange};

use super::handle::{resolve_axis, strip_op_name};
use crate::error::{bail, ensure};
use crate::ir::{AxisList, Op};
use crate::{Dim, Dims, Expr, Graph, Padding, Result};

/// Views, which are zero-copy unless a reshape requires a copy, and ops that concatenate or repeat.
impl<'g> Expr<'g> {
    /// Reshapes to `shape` in row-major order. One dimension may be -1, and is then inferred. If
    /// the element counts are not provably equal, they are checked on each run.
    #[track_caller]
    #[doc(alias = "view")]
    pub fn reshape(self, shape: impl Into<Dims>) -> Self {
        let mut shape = shape.into();
        self.graph.define("reshape", || {
            if let Some(inferred_axis) = shape.iter().position(|len| len.fixed() == Some(-1)) {
                let (from, known) =
                    (self.shape()?, shape.splice(inferred_axis..inferred_axis + 1, &[]));
                let (mut numerator, mut denominator) = (from.clone(), known.clone());
                // Cancel equal dimensions first, to keep sums such as `n + 1` out of the division.
                for len in denominator.iter_mut().filter(|len| len.fixed().is_none()) {
                    if let Some(matching) = numerator.iter_mut().find(|matching| *matching == len) {
                        (*matching, *len) = (Dim::ONE, Dim::ONE);
                    }
                }
                let len = numerator.count() / denominator.count();
                let is_valid =
                    !len.is_undefined() && !(len * known.count()).is_provably_unequal(from.count());
                ensure!(
                    is_valid,
                    "cannot reshape {from} to {shape}: the element count must be a multiple of \
                     the product of the sizes other than -1"
                );
                shape[inferred_axis] = len;
            }
            self.apply_op_with_shape(Op::Reshape, &[], shape)
        })
    }

    /// Returns the elements from the row-major `offset` on, as many as fill `shape`, in that shape.
    #[track_caller]
    pub fn reshape_at(self, offset: impl Into<Dim>, shape: impl Into<Dims>) -> Self {
        let shape = shape.into();
        let part = || Ok(self.flatten(0).narrow(0, offset, shape.count()).reshape(&shape));
        self.graph.define("reshape_at", part)
    }

    /// Merges `axis` and all that follow it into one.
    #[track_caller]
    pub fn flatten(self, axis: impl Position) -> Self {
        self.define_reshape_op("flatten", |shape| {
            let axis = resolve_axis(shape, axis, shape.len().max(1))?;
            Ok(shape.splice(axis..shape.len(), &[Dims::from(&shape[axis..]).count()]))
        })
    }

    /// Merges `axis` with the next.
    #[track_caller]
    pub fn merge_axes(self, axis: impl Position) -> Self {
        self.define_reshape_op("merge_axes", |shape| {
            let axis = resolve_axis(shape, axis, shape.len())?;
            ensure!(
                axis + 1 < shape.len(),
                "`axis` must not be the last axis, got {axis} for shape {shape}"
            );
            Ok(shape.splice(axis..axis + 2, &[shape[axis] * shape[axis + 1]]))
        })
    }

    /// Removes `axis`, which must have size 1.
    #[track_caller]
    pub fn squeeze(self, axis: impl Position) -> Self {
        self.define_reshape_op("squeeze", |shape| {
            let axis = resolve_axis(shape, axis, shape.len())?;
            ensure!(
                !shape[axis].is_provably_unequal(Dim::ONE),
                "axis {axis} must have size 1, got shape {shape}"
            );
            Ok(shape.splice(axis..axis + 1, &[]))
        })
    }

    /// Inserts an axis of size 1, which becomes `axis` of the result.
    #[track_caller]
    #[doc(alias = "expand_dims")]
    pub fn unsqueeze(self, axis: impl Position) -> Self {
        self.define_reshape_op("unsqueeze", |shape| {
            let axis = resolve_axis(shape, axis, shape.len() + 1)?;
            Ok(shape.splice(axis..axis, &[Dim::ONE]))
        })
    }

    /// Permutes the axes: axis `i` of the result is axis `axes[i]` of `self`.
    #[track_caller]
    pub fn permute(self, axes: impl AsRef<[usize]>) -> Self {
        self.graph.define("permute", || self.apply_op(Op::Permute(axes.as_ref().into()), &[]))
    }

    /// Permutes the axes after the first, which `order` numbers from 0: `"0:2:1"` swaps the last
    /// two of four.
    #[track_caller]
    pub fn permute_after_batch(self, order: &str) -> Self {
        self.graph.define("permute", || {
            let axes =
                Layout::parse_non_batch_permutation(order, self.rank()?).map_err(strip_op_name)?;
            Ok(self.permute(axes))
        })
    }

    /// Swaps two axes.
    #[track_caller]
    #[doc(alias = "swapaxes")]
    pub fn transpose(self, a: impl Position, b: impl Position) -> Self {
        self.graph.define("transpose", || {
            let mut axes: AxisList = (0..self.rank()?).collect();
            axes.swap(self.shape_and_axis(a)?.1, self.shape_and_axis(b)?.1);
            self.apply_op(Op::Permute(axes), &[])
        })
    }

    /// Swaps the last two axes, if there are two.
    #[track_caller]
    pub fn t(self) -> Self {
        if self.rank().is_ok_and(|rank| rank >= 2) { self.transpose(-2, -1) } else { self }
    }

    /// Moves axis `from` to index `to`, keeping the order of the other axes.
    #[track_caller]
    #[doc(alias = "moveaxis", alias = "movedim")]
    pub fn move_axis(self, from: impl Position, to: impl Position) -> Self {
        self.graph.define("move_axis", || {
            let mut axes: AxisList = (0..self.rank()?).collect();
            let moved = axes.remove(self.shape_and_axis(from)?.1);
            axes.insert(self.shape_and_axis(to)?.1, moved);
            self.apply_op(Op::Permute(axes), &[])
        })
    }

    /// Reverses an axis.
    #[track_caller]
    pub fn flip(self, axis: impl Position) -> Self {
        self.graph
            .define("flip", || self.apply_op(Op::Flip { axis: self.shape_and_axis(axis)?.1 }, &[]))
    }

    /// Broadcasts to `shape`, by repeating axes of size 1 and adding leading axes.
    #[track_caller]
    #[doc(alias = "expand")]
    pub fn broadcast_to(self, shape: impl Into<Dims>) -> Self {
        self.graph.define("broadcast_to", || self.try_broadcast(&shape.into()))
    }

    /// Slices `axis` to `range`. Negative bounds count from the end, and out-of-range bounds are
    /// clamped. If clamping depends on a symbolic dimension, the bounds must be in range on each
    /// run. For bounds that are symbolic themselves, use [`narrow`](Self::narrow).
    #[track_caller]
    pub fn slice(self, axis: impl Position, range: impl PositionRange) -> Self {
        self.slice_step(axis, range, 1)
    }

    /// Slices like [`slice`](Self::slice), keeping every `step`-th index. A negative `step`
    /// traverses the same range from its end.
    #[track_caller]
    pub fn slice_step(self, axis: impl Position, range: impl PositionRange, step: isize) -> Self {
        self.graph.define("slice", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            let (len, zero) = (shape[axis], Dim::from(0));
            let clip = |x: Dim, low: Dim, high: Dim| match x {
                _ if (x - low).is_negative() => low,
                _ if (high - x).is_negative() => high,
                _ => x,
            };
            let resolve_bound = |bound: i64, offset: i64| {
                let clamped = bound.clamp(-(1 << 60), 1 << 60) + offset;
                clip(if bound < 0 { len + clamped } else { clamped.into() }, zero, len)
            };
            let [start, end] = range.bounds();
            let start = match start {
                Bound::Included(bound) => resolve_bound(bound, 0),
                Bound::Excluded(bound) => resolve_bound(bound, 1),
                Bound::Unbounded => zero,
            };
            let end = match end {
                Bound::Included(bound) => resolve_bound(bound, 1),
                Bound::Excluded(bound) => resolve_bound(bound, 0),
                Bound::Unbounded => len,
            };
            let span = clip(end - start, zero, len);
            let count = span.div_ceil(step.unsigned_abs().max(1));
            let first = if step < 0 { start + span - 1 } else { start };
            Ok(self.narrow_step(axis, first, count, step))
        })
    }

    /// Selects exactly `len` indices of `axis`, from `start`.
    #[track_caller]
    pub fn narrow(self, axis: impl Position, start: impl Into<Dim>, len: impl Into<Dim>) -> Self {
        self.narrow_step(axis, start, len, 1)
    }

    /// Selects the indices `start + i * step` of `axis`, for `i` in `0..len`. `step` may be
    /// negative.
    #[track_caller]
    pub fn narrow_step(
        self,
        axis: impl Position,
        start: impl Into<Dim>,
        len: impl Into<Dim>,
        step: isize,
    ) -> Self {
        self.graph.define("narrow", || {
            ensure!(step != 0, "`step` must be nonzero, got 0");
            let ((shape, axis), start) = (self.shape_and_axis(axis)?, start.into());
            let (x, start) =
                if step < 0 { (self.flip(axis), shape[axis] - 1 - start) } else { (self, start) };
            x.apply_op_with_shape(
                Op::Slice { axis, start, step: step.unsigned_abs() },
                &[],
                shape.with_dim(axis, len),
            )
        })
    }

    /// Selects `index` along `axis`, and removes that axis. A negative `index` counts from the end.
    #[track_caller]
    pub fn index(self, axis: impl Position, index: impl Into<Dim>) -> Self {
        let index = index.into();
        let start = if index.is_negative() { self.dim(axis) + index } else { index };
        self.graph.define("index", || Ok(self.narrow(axis, start, 1).squeeze(axis)))
    }

    /// Splits `axis` into pieces of the given `sizes`, which must sum to its size.
    #[track_caller]
    pub fn split(self, axis: impl Position, sizes: impl Into<Dims>) -> Vec<Self> {
        let sizes = sizes.into();
        let checked = self.graph.define("split", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            let total = sizes.iter().fold(Dim::from(0), |total, len| total + len);
            ensure!(
                !total.is_provably_unequal(shape[axis]),
                "`sizes` {sizes} must sum to the size of axis {axis} of shape {shape}, got {total}"
            );
            Ok(self.reshape(shape.with_dim(axis, total)))
        });
        let (mut pieces, mut start) = (Vec::new(), Dim::from(0));
        for len in sizes.iter() {
            pieces.push(checked.narrow(axis, start, len));
            start = start + len;
        }
        pieces
    }

    /// Splits `axis` into `N` equal pieces: `let [q, k, v] = qkv.chunks(-1);`.
    #[track_caller]
    #[doc(alias = "chunk")]
    pub fn chunks<const N: usize>(self, axis: impl Position) -> [Self; N] {
        let pieces = self.split(axis, [self.dim(axis) / N; N]);
        std::array::from_fn(|i| pieces[i])
    }

    /// Pads `axis` with `before` elements at the start and `after` elements at the end.
    #[track_caller]
    pub fn pad(
        self,
        axis: impl Position,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        padding: Padding,
    ) -> Self {
        let (g, before, after) = (self.graph, before.into(), after.into());
        g.define("pad", || {
            ensure!(!before.is_negative(), "`before` must be non-negative, got {before}");
            ensure!(!after.is_negative(), "`after` must be non-negative, got {after}");
            let (shape, axis) = self.shape_and_axis(axis)?;
            let (len, total) = (shape[axis], shape[axis] + before + after);
            let source = || g.arange(DType::I64, total) - before;
            let positions = match padding {
                Padding::Constant(zero @ 0.0) if zero.is_sign_positive() => {
                    let op = Op::Pad { axis, start: before, step: 1 };
                    return self.apply_op_with_shape(op, &[], shape.with_dim(axis, total));
                }
                Padding::Constant(value) => {
                    let dtype = self.dtype()?;
                    let border = |len| g.full(dtype, shape.with_dim(axis, len), value);
                    return Ok(g.concat([border(before), self, border(after)], axis));
                }
                Padding::Edge => source().clamp(0, len - 1),
                Padding::Wrap => source().modulo(len),
                Padding::Reflect => {
                    -((source().modulo((len * 2 - 2).max(1)) - (len - 1)).abs() - (len - 1))
                }
                _ => bail!(
                    "`padding` {padding:?} is not supported in graphs; expected Constant, Edge, \
                     Reflect or Wrap"
                ),
            };
            Ok(self.take(axis, positions))
        })
    }

    /// Repeats each element along an axis: `a a b b`.
    #[track_caller]
    #[doc(alias = "repeat_interleave")]
    pub fn repeat(self, axis: impl Position, times: impl Into<Dim>) -> Self {
        self.graph.define("repeat", || self.repeat_along_axis(axis, 1, times.into()))
    }

    /// Repeats a whole axis: `a b a b`.
    #[track_caller]
    pub fn tile(self, axis: impl Position, times: impl Into<Dim>) -> Self {
        self.graph.define("tile", || self.repeat_along_axis(axis, 0, times.into()))
    }

    /// Inserts an axis at `axis + offset`, broadcasts it to `times`, and merges it with `axis`.
    fn repeat_along_axis(self, axis: impl Position, offset: usize, times: Dim) -> Result<Self> {
        let (shape, axis) = self.shape_and_axis(axis)?;
        let new = axis + offset;
        Ok(self.unsqueeze(new).try_broadcast(&shape.splice(new..new, &[times]))?.merge_axes(axis))
    }

    pub(super) fn try_broadcast(self, to: &Dims) -> Result<Self> {
        let from = self.shape()?;
        if from == *to {
            return Ok(self);
        }
        ensure!(
            from.len() <= to.len(),
            "cannot broadcast {from} to {to}: the target must have at least as many axes"
        );
        let ones = std::iter::repeat_n(&Dim::ONE, to.len() - from.len());
        let aligned =
            self.apply_op_with_shape(Op::Reshape, &[], ones.chain(from.iter()).collect())?;
        aligned.apply_op_with_shape(Op::Broadcast, &[], to.clone())
    }

    #[track_caller]
    fn define_reshape_op(
        self,
        op: &'static str,
        shape: impl FnOnce(&Dims) -> Result<Dims>,
    ) -> Self {
        self.graph.define(op, || self.apply_op_with_shape(Op::Reshape, &[], shape(&self.shape()?)?))
    }
}

impl Graph {
    /// Concatenates `parts` along an existing `axis`.
    #[track_caller]
    #[doc(alias = "cat", alias = "concatenate")]
    pub fn concat<'g>(&'g self, parts: impl AsRef<[Expr<'g>]>, axis: impl Position) -> Expr<'g> {
        let parts = parts.as_ref();
        self.define("concat", || {
            ensure!(!parts.is_empty(), "`parts` must not be empty, got []");
            self.add_op(Op::Concat { axis: parts[0].shape_and_axis(axis)?.1 }, parts, None)
        })
    }

    /// Stacks `parts`, which have the same shape, along a new `axis`.
    #[track_caller]
    pub fn stack<'g>(&'g self, parts: impl AsRef<[Expr<'g>]>, axis: impl Position) -> Expr<'g> {
        let unsqueezed = parts.as_ref().iter().map(|part| part.unsqueeze(axis));
        self.define("stack", || Ok(self.concat(unsqueezed.collect::<Vec<_>>(), axis)))
    }
}
