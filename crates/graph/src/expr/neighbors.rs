//! Ops on the neighbors along an axis: `roll`, `diff` and `trapezoid`.

use tensor_core::DType::I64;
use tensor_core::Position;

use crate::error::ensure;
use crate::{Dim, Expr};

impl Expr<'_> {
    /// Shifts the elements cyclically by `shift` along `axis`.
    #[track_caller]
    pub fn roll(self, axis: impl Position, shift: impl Into<Dim>) -> Self {
        self.graph.define("roll", || {
            let ((shape, axis), shift) = (self.shape_and_axis(axis)?, shift.into());
            let len = shape[axis];
            let (Some(static_len @ 1..), Some(shift)) = (len.fixed(), shift.fixed()) else {
                return Ok(self.take(axis, (self.graph.arange(I64, len) - shift).modulo(len)));
            };
            let count = shift.rem_euclid(static_len);
            let pieces = [self.narrow(axis, len - count, count), self.narrow(axis, 0, len - count)];
            Ok(self.graph.concat(pieces, axis))
        })
    }

    /// Computes `x[i + 1] - x[i]` along `axis`, whose size shrinks by 1.
    #[track_caller]
    pub fn diff(self, axis: impl Position) -> Self {
        self.graph.define("diff", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            let len = (shape[axis] - 1).max(0);
            Ok(self.narrow(axis, shape[axis].min(1), len) - self.narrow(axis, 0, len))
        })
    }

    /// Integrates along `axis` by the trapezoidal rule. `x` holds the sample points, as a vector or
    /// in a shape that broadcasts with `self`.
    #[track_caller]
    #[doc(alias = "trapz")]
    pub fn trapezoid(self, x: Self, axis: impl Position) -> Self {
        self.graph.define("trapezoid", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            let points = if x.rank()? == 1 { x.align_to_axis(self, axis) } else { x };
            // The axis is counted from the end, as broadcasting aligns it.
            let (len, axis) = (shape[axis], axis as isize - shape.len() as isize);
            ensure!(
                points.dim(axis) == len,
                "`x` must have one point for each of the {len} samples, got shape {}",
                x.shape()?
            );
            let (y, widths) = (self.upcast_half(), points.upcast_half().diff(axis));
            y.real().require_float_dtype()?;
            let count = widths.dim(axis);
            let heights = y.narrow(axis, 0, count) + y.narrow(axis, len.min(1), count);
            Ok((0.5 * (heights * widths.cast(y.dtype()?)).sum(axis)).cast(self.dtype()?))
        })
    }
}
