//! Resizing and grid sampling.

use tensor_core::DType::{Bool, F32, F64, I64, U8};
use tensor_ops::kernel::Tap;

use super::interpolation::InterpolationKernel;
use crate::error::{bail, ensure};
use crate::{Border, Dim, Dims, Expr, Graph, Interpolation, Result, keep, shape};

const FIXED_POINT_ONE: f64 = (1 << Tap::FRACTION_BITS) as f64;

/// The input elements (taps) that contribute to each sample point, along a new last axis.
struct Taps<'g> {
    indices: Expr<'g>,
    weights: Expr<'g>,
    /// Which taps contribute. An excluded tap may be NaN, so a zero weight would not mask it.
    in_bounds: Expr<'g>,
}

impl<'g> Taps<'g> {
    /// Builds taps for float `coordinates` on an axis of size `len`. The kernel is widened by
    /// `scale_numerator / scale_denominator`.
    fn new(
        coordinates: Expr<'g>,
        len: Dim,
        [scale_numerator, scale_denominator]: [Dim; 2],
        interpolation: Interpolation,
        border: Border,
    ) -> Result<Self> {
        let (g, kernel, coordinates) =
            (coordinates.graph, interpolation.resolve_kernel(), coordinates.unsqueeze(-1));
        let map_coordinate =
            |coordinate| border.map_coordinate(coordinate, len, interpolation.align_corners);
        let (indices, mut weights) = match kernel {
            InterpolationKernel::Nearest if border == Border::Reflect => {
                (map_coordinate(coordinates).round(), coordinates.full_like(1))
            }
            InterpolationKernel::Nearest => (coordinates.round(), coordinates.full_like(1)),
            _ => {
                let radius =
                    (scale_numerator * kernel.support_radius()).div_ceil(scale_denominator);
                let offsets = g.arange(coordinates.dtype()?, radius * 2) - (radius - 1);
                let distances = offsets - (coordinates - coordinates.floor());
                (
                    coordinates.floor() + offsets,
                    kernel.compute_weight(distances * scale_denominator / scale_numerator),
                )
            }
        };
        let in_bounds = match border {
            Border::Zeros | Border::Excluded => indices.greater_equal(0.0) & indices.less(len),
            _ => indices.full_like(1).cast(Bool),
        };
        if border == Border::Excluded {
            weights = in_bounds.select(weights, 0.0);
        }
        if border == Border::Excluded || scale_numerator != scale_denominator {
            weights /= weights.sum(keep(-1));
        }
        Ok(Self { indices: map_coordinate(indices).cast(I64), weights, in_bounds })
    }

    /// Builds taps for `coordinates` that are `step[0] / step[1]` apart.
    fn for_resampling(
        coordinates: Expr<'g>,
        len: Dim,
        step: [Dim; 2],
        interpolation: Interpolation,
    ) -> Result<Self> {
        let (kernel_scale, border) = match (interpolation.antialias, step[1].max(1)) {
            (true, scale_denominator) => {
                ([step[0].max(scale_denominator), scale_denominator], Border::Excluded)
            }
            (false, _) => ([Dim::ONE; 2], Border::Edge),
        };
        let border = interpolation.border.unwrap_or(border);
        Self::new(coordinates, len, kernel_scale, interpolation, border)
    }

    /// Returns the Cartesian product with the taps of the `next` axis, which has size `len`.
    fn combine_with_next_axis(self, next: Self, len: Dim) -> Self {
        let pairs = |a: Expr<'g>, b: Expr<'g>, join: &dyn Fn(Expr<'g>, Expr<'g>) -> Expr<'g>| {
            join(a.unsqueeze(-1), b.unsqueeze(-2)).merge_axes(-2)
        };
        Self {
            indices: pairs(self.indices, next.indices, &|a, b| a * len + b),
            weights: pairs(self.weights, next.weights, &|a, b| a * b),
            in_bounds: pairs(self.in_bounds, next.in_bounds, &|a, b| a & b),
        }
    }

    /// Computes the weighted sum of taps, whose sample axes replace `axis` of `x`. `apply_weight`
    /// multiplies values by weights.
    fn interpolate(
        self,
        x: Expr<'g>,
        axis: usize,
        apply_weight: fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
    ) -> Result<Expr<'g>> {
        let values = |indices, in_bounds: Expr<'g>| match in_bounds.as_splat() {
            Some(_) => x.take(axis, indices),
            None => in_bounds.align_to_axis(x, axis).select(x.take(axis, indices), 0),
        };
        let value = |tap| values(self.indices.index(-1, tap), self.in_bounds.index(-1, tap));
        let count = self.indices.dim(-1).fixed();
        if count == Some(1) {
            return Ok(value(0));
        }
        let weights = self.weights.cast(x.require_float_dtype()?);
        Ok(match count {
            // Unrolling so few taps is cheaper than a reduction.
            Some(count @ 2..=4) => {
                let term =
                    |tap| apply_weight(value(tap), weights.index(-1, tap).align_to_axis(x, axis));
                (1..count).fold(term(0), |sum, tap| sum + term(tap))
            }
            _ => {
                let terms = apply_weight(
                    values(self.indices, self.in_bounds),
                    weights.align_to_axis(x, axis),
                );
                terms.sum(axis + weights.rank()? - 1)
            }
        })
    }
}

impl Graph {
    /// Returns the input coordinates that resize an axis, and their spacing as a fraction.
    fn build_resize_coordinates(
        &self,
        [from, to]: [Dim; 2],
        interpolation: Interpolation,
    ) -> (Expr<'_>, [Dim; 2]) {
        let target = self.arange(F64, to);
        match interpolation.align_corners {
            true => (target * (from - 1) / (to - 1).max(1), [from - 1, to - 1]),
            false => ((target + 0.5) * from / to - 0.5, [from, to]),
        }
    }

    /// Returns the indices and the weights, both `[to, taps]`, that resize an axis of u8. The
    /// weights are those of a [`Tap`], as f64.
    pub(crate) fn build_fixed_point_taps(
        &self,
        sizes @ [from, _]: [Dim; 2],
        interpolation: Interpolation,
    ) -> Result<[Expr<'_>; 2]> {
        let (coordinates, step) = self.build_resize_coordinates(sizes, interpolation);
        let taps = Taps::for_resampling(coordinates, from, step, interpolation)?;
        let weights = (taps.weights * FIXED_POINT_ONE).round();
        Ok([taps.indices, taps.in_bounds.select(weights, 0.0)])
    }
}

/// Resizing and interpolation.
impl<'g> Expr<'g> {
    /// Resizes the last axes to `size`, as PyTorch's `interpolate` does. [`Interpolation::nearest`]
    /// is its `nearest-exact`.
    ///
    /// A u8 image is resized in fixed point, with rounding after each axis. With antialiasing, the
    /// result is that of Pillow's `BILINEAR` or `BICUBIC`.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let images = g.input("images", F32, shape!["batch", 3, "height", "width"]);
    /// let small = images.resize([224, 224], Interpolation::cubic().antialias(true));
    /// assert_eq!(small.shape()?, shape!["batch", 3, 224, 224]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "interpolate")]
    pub fn resize(self, size: impl Into<Dims>, interpolation: Interpolation) -> Self {
        self.define_resize_op("resize", &size.into(), |x, axis, from, to| {
            let is_nearest = interpolation.is_nearest();
            if x.dtype()? == U8 && !is_nearest {
                let [indices, weights] =
                    x.graph.build_fixed_point_taps([from, to], interpolation)?;
                let terms = x.cast(F64).take(axis, indices) * weights.align_to_axis(x, axis);
                let rounded = (terms.sum(axis + 1) / FIXED_POINT_ONE + 0.5).floor();
                return Ok(rounded.clamp(0.0, 255.0).cast(U8));
            }
            let (coordinates, step) = x.graph.build_resize_coordinates([from, to], interpolation);
            x.resample_axis(
                axis,
                if is_nearest { (coordinates + 0.5).floor() } else { coordinates },
                step,
                interpolation,
            )
        })
    }

    /// Resizes the last axes to `size` by repeating or dropping elements.
    #[track_caller]
    pub fn upsample_nearest(self, size: impl Into<Dims>) -> Self {
        self.define_resize_op("upsample_nearest", &size.into(), |x, axis, from, to| {
            Ok(match (to / from).fixed() {
                Some(times) if from * times == to => x.repeat(axis, times),
                _ => x.take(axis, x.graph.arange(I64, to) * from / to),
            })
        })
    }

    /// Resizes the last axes to `size` by linear interpolation, which for two axes is bilinear.
    /// The outer edges of the input and output align (`align_corners = false`).
    #[track_caller]
    pub fn upsample_linear(self, size: impl Into<Dims>) -> Self {
        self.graph.define("upsample_linear", || Ok(self.resize(size, Interpolation::linear())))
    }

    /// Resizes like [`upsample_linear`](Self::upsample_linear), but aligns the centers of the
    /// outermost elements.
    #[track_caller]
    #[doc(alias = "align_corners")]
    pub fn upsample_linear_aligned(self, size: impl Into<Dims>) -> Self {
        let interpolation = Interpolation::linear().align_corners(true);
        self.graph.define("upsample_linear", || Ok(self.resize(size, interpolation)))
    }

    /// Samples `[batch, channels, ..axes]` at the coordinates `grid [batch, ..any, axes]`, giving
    /// `[batch, channels, ..any]`. A coordinate lists the last axis first, and each axis spans -1
    /// to 1. Both operands are differentiable.
    #[track_caller]
    pub fn grid_sample(self, grid: Self, interpolation: Interpolation) -> Self {
        self.graph.define("grid_sample", || {
            let (shape, (grid_shape, last)) = (self.shape()?, grid.shape_and_axis(-1)?);
            let axes = shape.len().saturating_sub(2);
            let is_valid = axes > 0
                && last > 0
                && grid_shape[last] == axes.into()
                && grid_shape[0] == shape[0];
            ensure!(
                is_valid,
                "`grid` must be [batch, .., {axes}] for input shape {shape}, got {grid_shape}"
            );
            ensure!(
                !interpolation.antialias,
                "`antialias` must be false for grid sampling, got true"
            );
            let grid = grid.cast(if grid.require_float_dtype()? == F64 { F64 } else { F32 });
            let coordinates =
                grid.reshape(shape![grid_shape[0], Dims::from(&grid_shape[1..last]).count(), axes]);

            let batch_indices = self.graph.arange(I64, shape[0]).reshape(shape![shape[0], 1, 1]);
            let (weights, in_bounds) =
                (batch_indices.full_like(1).cast(grid.dtype()?), batch_indices.greater_equal(0));
            let mut taps = Taps { indices: batch_indices, weights, in_bounds };
            for (axis, &len) in shape[2..].iter().enumerate() {
                let unit = (coordinates.index(-1, axes - 1 - axis) + 1.0) * 0.5;
                let coordinates =
                    if interpolation.align_corners { unit * (len - 1) } else { unit * len - 0.5 };
                let border = interpolation.border.unwrap_or(Border::Zeros);
                taps = taps.combine_with_next_axis(
                    Taps::new(coordinates, len, [Dim::ONE; 2], interpolation, border)?,
                    len,
                );
            }
            let rows = shape![shape[0] * Dims::from(&shape[2..]).count(), shape[1]];
            let sample =
                |x: Self| taps.interpolate(x.move_axis(1, -1).reshape(rows), 0, Self::mul_or_zero);
            let sampled = if interpolation.is_nearest() {
                sample(self)
            } else {
                self.with_f32_upcast(sample)
            };
            Ok(sampled?.reshape(grid_shape.with_dim(last, shape[1])).move_axis(-1, 1))
        })
    }

    /// Builds the [`grid_sample`](Self::grid_sample) grid `[batch, ..size, axes]` by applying these
    /// affine matrices `[batch, axes, axes + 1]` to the coordinates of an output of `size`. Only
    /// the `align_corners` option of `interpolation` is used.
    #[track_caller]
    pub fn affine_grid(self, size: impl Into<Dims>, interpolation: Interpolation) -> Self {
        let (g, size, align_corners) = (self.graph, size.into(), interpolation.align_corners);
        g.define("affine_grid", || {
            let (shape, axes) = (self.shape()?, size.len());
            if shape.len() != 3 || shape[1..] != [axes.into(), (axes + 1).into()] {
                bail!(
                    "affine matrices must be [batch, {axes}, {}] for `size` {size}, got {shape}",
                    axes + 1
                );
            }
            let ones = g.ones(self.require_float_dtype()?, &size);
            let coordinate = |axis: usize| {
                let len = size[axis];
                let twice = g.arange(F64, len) * 2.0 - (len - 1);
                let coordinate = twice / if align_corners { (len - 1).max(1) } else { len };
                Ok(coordinate.cast(self.dtype()?).align_to_axis(ones, axis).broadcast_to(&size))
            };
            let columns = (0..axes).rev().map(coordinate).chain([Ok(ones)]);
            let coordinates = g.stack(columns.collect::<Result<Vec<_>>>()?, -1);
            let moved = coordinates.reshape(shape![size.count(), axes + 1]).matmul(self.t());
            Ok(moved.reshape(shape![shape[0], axes].splice(1..1, &size)))
        })
    }

    /// Samples `axis` at a vector of `coordinates`, in units of elements. Antialiasing assumes that
    /// they are `step[0] / step[1]` apart.
    ///
    /// # Errors
    /// If `self` is not a float and the interpolation is not nearest-neighbor.
    #[doc(hidden)]
    pub fn resample_axis(
        self,
        axis: usize,
        coordinates: Self,
        step: [Dim; 2],
        interpolation: Interpolation,
    ) -> Result<Self> {
        let taps = Taps::for_resampling(coordinates, self.dim(axis), step, interpolation)?;
        // These weights have no gradient, so even finite values can be dropped where they are 0.
        let apply_weight =
            |x: Self, weight: Self| weight.abs().greater(0.0).select(x, 0.0) * weight;
        match interpolation.resolve_kernel() {
            InterpolationKernel::Nearest => taps.interpolate(self, axis, apply_weight),
            _ => self.with_f32_upcast(|x| taps.interpolate(x, axis, apply_weight)),
        }
    }

    #[track_caller]
    fn define_resize_op(
        self,
        op: &'static str,
        size: &Dims,
        resize_axis: impl Fn(Self, usize, Dim, Dim) -> Result<Self>,
    ) -> Self {
        self.graph.define(op, || {
            let shape = self.shape()?;
            ensure!(
                size.len() <= shape.len(),
                "`size` {size} must not have more axes than the input shape {shape}"
            );
            let mut axes = (shape.len() - size.len()..shape.len()).zip(size.iter());
            let apply = |x, (axis, &to): (usize, &Dim)| resize_axis(x, axis, shape[axis], to);
            // The order affects the rounding of u8, which Pillow resizes from the last axis.
            if self.dtype()? == U8 {
                axes.try_rfold(self, apply)
            } else {
                axes.try_fold(self, apply)
            }
        })
    }
}
