//! Axes, indices and ranges that may count from the end.

use std::ops::{self, Bound, RangeBounds};

use crate::{Error, Result};

mod sealed {
    pub trait Sealed: Copy {
        #[doc(hidden)]
        fn to_i64(self) -> i64;
    }

    pub trait SealedCoordinates {
        #[doc(hidden)]
        fn as_indices(&self) -> &[impl super::Position];
    }

    pub trait SealedRange {
        #[doc(hidden)]
        fn bounds(&self) -> [super::Bound<i64>; 2];
    }
}

/// An axis or an index: a `usize`, or an `i32`, `i64` or `isize`, where -1 is the last.
#[doc(alias = "index", alias = "dim", alias = "axis")]
pub trait Position: sealed::Sealed {
    /// Resolves this value to an axis in `0..rank`.
    #[doc(hidden)]
    #[inline]
    fn axis(self, op: &'static str, rank: usize) -> Result<usize> {
        let axis = self.to_i64();
        resolve_index(axis, rank).ok_or(Error::Axis { op, axis, rank })
    }

    /// Resolves this value to an index in `0..len`.
    #[doc(hidden)]
    #[inline]
    fn index(self, op: &'static str, len: usize) -> Result<usize> {
        let index = self.to_i64();
        resolve_index(index, len).ok_or(Error::Index { op, index, len })
    }
}

#[inline]
fn resolve_index(position: i64, len: usize) -> Option<usize> {
    let distance = usize::try_from(position.unsigned_abs()).ok()?;
    if position < 0 { len.checked_sub(distance) } else { (distance < len).then_some(distance) }
}

macro_rules! impl_position {
    ($($integer:ty),*) => {$(
        impl sealed::Sealed for $integer {
            #[inline]
            fn to_i64(self) -> i64 {
                (self as i128).min(i64::MAX.into()) as i64
            }
        }

        impl Position for $integer {}
    )*};
}

impl_position!(usize, isize, i32, i64);

/// A range of [`Position`]s: `1..3`, `..-1`, `start..=end` or `..`.
#[doc(alias = "slice")]
pub trait PositionRange: sealed::SealedRange {}

macro_rules! impl_position_range {
    ($($range:ty),*) => {$(
        impl<P: Position> sealed::SealedRange for $range {
            fn bounds(&self) -> [Bound<i64>; 2] {
                [self.start_bound(), self.end_bound()]
                    .map(|bound| bound.map(|index: &P| index.to_i64()))
            }
        }

        impl<P: Position> PositionRange for $range {}
    )*};
}

impl_position_range!(ops::Range<P>, ops::RangeFrom<P>, ops::RangeTo<P>, (Bound<P>, Bound<P>));
impl_position_range!(ops::RangeInclusive<P>, ops::RangeToInclusive<P>);

impl sealed::SealedRange for ops::RangeFull {
    fn bounds(&self) -> [Bound<i64>; 2] {
        [Bound::Unbounded; 2]
    }
}

impl PositionRange for ops::RangeFull {}

/// A multi-dimensional index: an array or slice with one [`Position`] per axis, such as `[0, -1]`.
pub trait Coordinates: sealed::SealedCoordinates {}

macro_rules! impl_coordinates {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<P: Position, $($generics)*> sealed::SealedCoordinates for $list {
            fn as_indices(&self) -> &[impl Position] {
                &self[..]
            }
        }

        impl<P: Position, $($generics)*> Coordinates for $list {}
    )*};
}

impl_coordinates!([const N: usize] [P; N], [const N: usize] &[P; N], [] &[P], [] &Vec<P>);
