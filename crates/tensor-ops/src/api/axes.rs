//! The axes of a reduction.

use std::ops::{RangeFrom, RangeFull};

use smallvec::SmallVec;
use tensor_core::{Error, Position, Result};

/// The axes to reduce: one (`-1`), several (`[0, 2]`), all (`..`), or all from one onwards (`1..`,
/// which gives a result for each sample of a batch).
///
/// They are removed from the shape unless wrapped in [`keep`].
#[derive(Clone, Debug)]
pub struct Axes {
    selection: AxisSelection,
    keep: bool,
}

#[derive(Clone, Debug)]
enum AxisSelection {
    List(SmallVec<i64, 4>),
    From(usize),
}

/// Keeps the reduced axes with size 1, so that the result broadcasts against the operand.
#[doc(alias = "keepdims", alias = "keepdim")]
pub fn keep(axes: impl Into<Axes>) -> Axes {
    Axes { keep: true, ..axes.into() }
}

impl Axes {
    /// Returns whether the reduced axes stay in the shape with size 1.
    #[doc(hidden)]
    pub fn keeps_dims(&self) -> bool {
        self.keep
    }

    /// Resolves negative axes against `rank`, and returns the axes sorted.
    #[doc(hidden)]
    pub fn resolve_sorted(&self, op: &'static str, rank: usize) -> Result<SmallVec<usize, 4>> {
        let mut axes = self.resolve_in_order(op, rank)?;
        axes.sort_unstable();
        Ok(axes)
    }

    /// Resolves negative axes against `rank`, and returns the axes in the caller's order.
    #[doc(hidden)]
    pub fn resolve_in_order(&self, op: &'static str, rank: usize) -> Result<SmallVec<usize, 4>> {
        let selection = match self.selection {
            AxisSelection::From(first) if first <= rank => return Ok((first..rank).collect()),
            AxisSelection::From(first) => return Err(Error::Axis { op, axis: first as i64, rank }),
            AxisSelection::List(ref selection) => selection,
        };
        let axes: SmallVec<_, _> =
            selection.iter().map(|a| a.axis(op, rank)).collect::<Result<_>>()?;
        if (0..axes.len()).any(|index| axes[..index].contains(&axes[index])) {
            return Err(Error::invalid(
                op,
                format!("`axes` must be distinct, got {selection:?} for rank {rank}"),
            ));
        }
        Ok(axes)
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        (0..).into()
    }
}

impl From<RangeFrom<usize>> for Axes {
    fn from(range: RangeFrom<usize>) -> Self {
        Self { selection: AxisSelection::From(range.start), keep: false }
    }
}

impl<P: Position> From<&[P]> for Axes {
    fn from(axes: &[P]) -> Self {
        Self {
            selection: AxisSelection::List(axes.iter().map(|axis| axis.to_i64()).collect()),
            keep: false,
        }
    }
}

impl<P: Position, const N: usize> From<[P; N]> for Axes {
    fn from(axes: [P; N]) -> Self {
        axes[..].into()
    }
}

impl<P: Position> From<Vec<P>> for Axes {
    fn from(axes: Vec<P>) -> Self {
        axes[..].into()
    }
}

macro_rules! impl_from_single_axis {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Axes {
            fn from(axis: $integer) -> Self {
                [axis].into()
            }
        }
    )*};
}

impl_from_single_axis!(i32, i64, isize, usize);
