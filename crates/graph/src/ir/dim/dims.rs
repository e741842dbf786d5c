//! The shape of an expression.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;
use tensor_core::Shape;

use super::Dim;
use crate::Result;
use crate::error::ensure;

/// Makes [`Dims`] from numbers, names and [`Dim`]s: `shape!["batch", 64]`.
#[macro_export]
macro_rules! shape {
    () => { $crate::Dims::default() };
    ($($dim:expr),+ $(,)?) => { $crate::Dims::from([$($crate::Dim::from($dim)),+]) };
}

/// The shape of an expression: a [`Dim`] for each axis. See [`shape!`].
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Dims(SmallVec<Dim, 4>);

impl Dims {
    /// Converts dimensions of which none is symbolic.
    pub(crate) fn to_concrete(&self) -> Shape {
        self.iter().map(|len| len.as_concrete()).collect()
    }

    /// Returns the number of elements.
    #[doc(alias = "numel")]
    pub fn count(&self) -> Dim {
        self.iter().copied().reduce(|count, dim| count * dim).unwrap_or(Dim::ONE)
    }

    /// Returns the concrete shape, or `None` if a dimension is symbolic.
    pub fn fixed(&self) -> Option<Shape> {
        let sizes = self.iter().map(|dim| usize::try_from(dim.fixed()?).ok());
        Some(Shape::from(&sizes.collect::<Option<SmallVec<usize, 6>>>()?[..]))
    }

    /// Returns a copy with the size of `axis` set to `len`.
    #[doc(hidden)]
    pub fn with_dim(&self, axis: usize, len: impl Into<Dim>) -> Self {
        let mut dims = self.clone();
        dims[axis] = len.into();
        dims
    }

    /// Returns a copy with the range `axes` replaced by `dims`.
    #[doc(hidden)]
    pub fn splice(&self, axes: std::ops::Range<usize>, dims: &[Dim]) -> Self {
        self[..axes.start].iter().chain(dims).chain(&self[axes.end..]).collect()
    }

    /// Returns the shape that both broadcast to. A symbolic dimension is never broadcast.
    pub(crate) fn broadcast(&self, other: &Self) -> Result<Self> {
        let (long, short) = if self.len() >= other.len() { (self, other) } else { (other, self) };
        let mut dims = long.clone();
        for (dim, &len) in dims.iter_mut().rev().zip(short.iter().rev()) {
            if *dim == Dim::ONE {
                *dim = len;
            }
            ensure!(
                len == *dim || len == Dim::ONE,
                "shapes {self} and {other} do not broadcast: sizes must be equal or 1, aligned \
                 from the last axis"
            );
        }
        Ok(dims)
    }
}

impl Clone for Dims {
    fn clone(&self) -> Self {
        Self(SmallVec::from(&self[..]))
    }
}

impl Deref for Dims {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl DerefMut for Dims {
    fn deref_mut(&mut self) -> &mut [Dim] {
        &mut self.0
    }
}

impl<D: Into<Dim>> FromIterator<D> for Dims {
    fn from_iter<I: IntoIterator<Item = D>>(dims: I) -> Self {
        Self(dims.into_iter().map(Into::into).collect())
    }
}

impl<D: Into<Dim>, const N: usize> From<[D; N]> for Dims {
    fn from(dims: [D; N]) -> Self {
        dims.into_iter().collect()
    }
}

impl<D: Into<Dim>> From<Vec<D>> for Dims {
    fn from(dims: Vec<D>) -> Self {
        dims.into_iter().collect()
    }
}

impl<D: Into<Dim> + Copy> From<&[D]> for Dims {
    fn from(dims: &[D]) -> Self {
        dims.iter().copied().collect()
    }
}

impl From<&Shape> for Dims {
    fn from(shape: &Shape) -> Self {
        shape[..].into()
    }
}

impl From<&Dims> for Dims {
    fn from(dims: &Dims) -> Self {
        dims.clone()
    }
}

impl fmt::Display for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", self.iter().map(Dim::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
