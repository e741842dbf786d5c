//! Order statistics: quantiles, binary search, 1-D interpolation and histograms.

use tensor_core::DType::{F32, F64, I64};
use tensor_core::Tensor;

use super::LoopControl;
use crate::error::ensure;
use crate::ir::Op;
use crate::ir::ValueCheck;
use crate::{Axes, Dim, Expr, Padding, Result};

/// A symbolic dimension is assumed to fit in this many bits.
const SYMBOLIC_DIM_BITS: u32 = 40;

/// Order statistics, and searches in sorted vectors.
impl Expr<'_> {
    /// Computes the median of floats, averaging the two middle values of an even count. NaN
    /// propagates.
    #[track_caller]
    pub fn median(self, axes: impl Into<Axes>) -> Self {
        self.graph.define("median", || Ok(self.quantile(0.5, axes)))
    }

    /// Computes the `q`-quantile of floats, with linear interpolation. The result is NaN if any
    /// element is NaN, or if there are no elements.
    #[track_caller]
    #[doc(alias = "percentile")]
    pub fn quantile(self, q: f64, axes: impl Into<Axes>) -> Self {
        self.define_reduction("quantile", axes.into(), |axes| {
            ensure!((0.0..=1.0).contains(&q), "`q` must be in [0, 1], got {q}");
            let kept = axes.iter().fold(self.shape()?, |shape, &axis| shape.with_dim(axis, 1));
            self.merge_axes_to_end(axes)?.0.with_f32_upcast(|rows| {
                let (len, last) = (rows.dim(-1), (rows.dim(-1) - 1).max(0));
                let sorted = rows.sort(-1).pad(-1, 0, last + 1 - len, Padding::Constant(f64::NAN));
                let fractional_index = self.graph.scalar(F64, last) * q;
                let [below, above] = [fractional_index.floor(), fractional_index.ceil()]
                    .map(|index| sorted.take(-1, index.cast(I64)));
                let between = below
                    .lerp(above, (fractional_index - fractional_index.floor()).cast(rows.dtype()?));
                let greatest = sorted.index(-1, last);
                Ok(greatest.is_nan().select(greatest, between).reshape(kept))
            })
        })
    }

    /// Returns the leftmost insertion index of each of `values` in this sorted vector, as i64: the
    /// number of smaller elements. NaN is largest.
    #[track_caller]
    #[doc(alias = "bucketize")]
    pub fn searchsorted(self, values: Self) -> Self {
        self.graph.define("searchsorted", || self.apply_search_sorted(values, false))
    }

    /// Searches like [`searchsorted`](Self::searchsorted), but returns the rightmost insertion
    /// index.
    #[track_caller]
    pub fn searchsorted_right(self, values: Self) -> Self {
        self.graph.define("searchsorted_right", || self.apply_search_sorted(values, true))
    }

    /// Evaluates at `self` the piecewise linear function through `(xs, ys)`, where `xs` is
    /// increasing. The function is constant outside the range of `xs`.
    #[track_caller]
    pub fn interp(self, xs: Self, ys: Self) -> Self {
        self.graph.define("interp", || {
            let (shape, other) = (xs.shape()?, ys.shape()?);
            ensure!(
                shape.len() == 1 && shape[0].fixed() != Some(0),
                "`xs` must be a non-empty vector, got shape {shape}"
            );
            ensure!(shape == other, "`ys` must have the shape of `xs`, {shape}, got {other}");
            self.require_float_dtype()?;
            let after = xs.searchsorted_right(self);
            let [left, right] = [after - 1, after].map(|index| index.clamp(0, shape[0] - 1));
            let ([x0, x1], [y0, y1]) = (
                [left, right].map(|index| xs.take(0, index).upcast_half()),
                [left, right].map(|index| ys.take(0, index).upcast_half()),
            );
            let is_flat = left.equal(right);
            let fraction =
                is_flat.select(0.0, self.upcast_half() - x0) / is_flat.select(1.0, x1 - x0);
            Ok(self.is_nan().select(self, y0.lerp(y1, fraction).cast(ys.dtype()?)))
        })
    }

    /// Counts the occurrences of each of `0..len` in these integers, as i64. Any other value fails
    /// the run. For weighted counts, see [`segment_sum`](Self::segment_sum).
    #[track_caller]
    pub fn bincount(self, len: impl Into<Dim>) -> Self {
        let (g, bins) = (self.graph, self.flatten(0));
        g.define("bincount", || Ok(g.ones(I64, bins.shape()?).segment_sum(bins, len)))
    }

    /// Counts the elements in each bin between the increasing `edges`, as i64. Only the last bin
    /// includes its upper edge. Elements outside the edges are not counted. Unsorted `edges` fail
    /// the run.
    #[track_caller]
    pub fn histogram(self, edges: Self) -> Self {
        self.graph.define("histogram", || {
            let (count, values) = (edges.dim(0), self.flatten(0));
            ensure!(
                !(count - 2).is_negative(),
                "`edges` must have at least 2 elements, got {count}"
            );
            let bins = values
                .equal(edges.index(0, -1))
                .select(count - 1, edges.searchsorted_right(values));
            let [lower, upper] = [0, 1].map(|start| edges.narrow(0, start, count - 1));
            let zero = (!lower.less_equal(upper).all(..)).fail_if_true(ValueCheck::Edges);
            Ok(bins.bincount(count + 1).narrow(0, 1, count - 1) + zero)
        })
    }

    /// Interpolates linearly toward `other` by `fraction`. It is exact at both ends and between
    /// equal values, and an end with zero weight may be infinite.
    fn lerp(self, other: Self, fraction: Self) -> Self {
        let is_finite = (other - self).is_finite();
        let (difference, complement) = (is_finite.select(other - self, 0.0), 1.0 - fraction);
        let from_nearest_end = fraction
            .less(0.5)
            .select(self + difference * fraction, other - difference * complement);
        is_finite
            .select(from_nearest_end, self.mul_or_zero(complement) + other.mul_or_zero(fraction))
    }

    fn sorts_before(self, other: Self) -> Self {
        self.less(other) | (other.is_nan() & !self.is_nan())
    }

    fn apply_search_sorted(self, values: Self, is_right: bool) -> Result<Self> {
        let shape = self.shape()?;
        ensure!(
            shape.len() == 1,
            "the sequence to search (`self`) must have rank 1, got shape {shape}"
        );
        let [sequence, row] = [self, values].map(|x| x.stop_gradient().flatten(0).unsqueeze(0));
        Ok(sequence.apply_op(Op::SearchSorted { is_right }, &[row])?.reshape(values.shape()?))
    }

    /// Expands [`Op::SearchSorted`] into a loop, whose iterations each determine one bit of the
    /// result.
    pub(super) fn decompose_search_sorted(self, values: Self, is_right: bool) -> Result<Self> {
        let (g, len) = (self.graph, self.dim(1));
        let bits = len.fixed().map_or(SYMBOLIC_DIM_BITS, |len| i64::BITS - len.leading_zeros());
        // Counts are floats, so that an iteration fuses. They are exact in this dtype.
        let dtype = if bits < f32::MANTISSA_DIGITS && values.dtype()? != F64 { F32 } else { F64 };
        let strides = g.constant(&Tensor::from_fn([bits as usize], |bit| 1_i64 << bit)?);
        let padded = self.pad(1, 1, 0, Padding::Constant(0.0));
        let control = match len.fixed() {
            Some(_) => LoopControl::Scan,
            None => LoopControl::Counted(strides.less_equal(len).sum(0)),
        };
        let scan = g.scan([g.zeros(dtype, values.shape()?)]).over([strides.cast(dtype)]);
        let (counts, _) = scan.reverse(true).with_control(control).run(|count, stride| {
            let candidate = (count[0] + stride[0]).minimum(len);
            let element = padded.gather(1, candidate.cast(I64));
            let precedes =
                if is_right { !values.sorts_before(element) } else { element.sorts_before(values) };
            ([precedes.select(candidate, count[0])], [])
        })?;
        Ok(counts[0].cast(I64))
    }
}
