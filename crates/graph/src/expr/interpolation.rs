//! Interpolation options for resizing and grid sampling.

use crate::{Dim, Expr};

/// The padding mode: how interpolation treats coordinates outside an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "PaddingMode")]
pub enum Border {
    /// Pads with zeros.
    Zeros,
    /// Repeats the outermost element.
    Edge,
    /// Reflects at the ends of the axis, as `align_corners` defines them.
    Reflect,
    /// Ignores elements outside the axis, and renormalizes the remaining weights to sum to 1.
    Excluded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum InterpolationKernel {
    Nearest,
    Linear,
    /// Keys's cubic kernel with this coefficient `a`, its derivative at distance 1.
    Cubic(f64),
}

/// Interpolation options, such as `Interpolation::cubic().antialias(true)`. The defaults match
/// PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Interpolation {
    kernel: InterpolationKernel,
    /// Overrides the default coefficient of the cubic kernel.
    cubic_coefficient: Option<f64>,
    pub(super) align_corners: bool,
    pub(super) antialias: bool,
    pub(super) border: Option<Border>,
}

impl Interpolation {
    const fn from_kernel(kernel: InterpolationKernel) -> Self {
        Self {
            kernel,
            cubic_coefficient: None,
            align_corners: false,
            antialias: false,
            border: None,
        }
    }

    /// Selects nearest-neighbor interpolation.
    pub const fn nearest() -> Self {
        Self::from_kernel(InterpolationKernel::Nearest)
    }

    /// Selects linear interpolation between two neighbors along each axis.
    #[doc(alias = "bilinear", alias = "trilinear")]
    pub const fn linear() -> Self {
        Self::from_kernel(InterpolationKernel::Linear)
    }

    /// Selects Keys's cubic interpolation over four neighbors along each axis.
    #[doc(alias = "bicubic")]
    pub const fn cubic() -> Self {
        Self::from_kernel(InterpolationKernel::Cubic(-0.75))
    }

    /// Sets the cubic coefficient `a`. The default is -0.75, or -0.5 with antialiasing.
    pub const fn coefficient(self, a: f64) -> Self {
        Self { cubic_coefficient: Some(a), ..self }
    }

    /// Sets whether an axis ends at the centers of its outermost elements instead of their edges.
    pub const fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Sets whether downsampling widens the kernel, so that every input element contributes.
    pub const fn antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }

    /// Sets the padding mode. The default is [`Border::Zeros`] for grid sampling. For resizing it
    /// is [`Border::Edge`], or [`Border::Excluded`] with antialiasing.
    #[doc(alias = "padding_mode")]
    pub const fn border(self, border: Border) -> Self {
        Self { border: Some(border), ..self }
    }

    pub(crate) fn is_nearest(self) -> bool {
        self.kernel == InterpolationKernel::Nearest
    }

    pub(super) fn resolve_kernel(self) -> InterpolationKernel {
        match (self.kernel, self.cubic_coefficient) {
            (InterpolationKernel::Cubic(_), Some(cubic_coefficient)) => {
                InterpolationKernel::Cubic(cubic_coefficient)
            }
            (InterpolationKernel::Cubic(_), None) if self.antialias => {
                InterpolationKernel::Cubic(-0.5)
            }
            (curve, _) => curve,
        }
    }
}

impl InterpolationKernel {
    /// Returns the number of taps on each side of a sample point.
    pub(super) fn support_radius(self) -> usize {
        if matches!(self, Self::Cubic(_)) { 2 } else { 1 }
    }

    /// Computes the weight of an element at `offset` from the sample point. At offset 0 the
    /// gradient is the right derivative, as for every other element.
    pub(super) fn compute_weight(self, offset: Expr<'_>) -> Expr<'_> {
        let d = offset.greater(0.0).select(offset, -offset);
        let weight = match self {
            Self::Nearest | Self::Linear => 1.0 - d,
            Self::Cubic(a) => {
                let near = (d * (a + 2.0) - (a + 3.0)) * d.square() + 1.0;
                d.less_equal(1.0).select(near, (((d - 5.0) * d + 8.0) * d - 4.0) * a)
            }
        };
        d.greater(self.support_radius()).select(0.0, weight)
    }
}

impl Border {
    /// Maps `coordinate` into an axis of size `len`, according to the padding mode.
    pub(super) fn map_coordinate(
        self,
        coordinate: Expr<'_>,
        len: Dim,
        align_corners: bool,
    ) -> Expr<'_> {
        let inside = match self {
            Self::Reflect => {
                let (margin, span) =
                    if align_corners { (0.0, (len - 1).max(1)) } else { (0.5, len) };
                -((coordinate + margin).modulo(span * 2) - span).abs() + span - margin
            }
            _ => coordinate,
        };
        inside.clamp(0.0, len - 1)
    }
}
