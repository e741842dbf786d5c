//! Tensor shapes.

use std::{fmt, ops::Deref, ops::DerefMut, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::{DType, Error, Result};

/// One value per axis, stored inline up to rank 6.
pub(crate) type PerAxis<T> = SmallVec<T, 6>;

/// The size of each axis, outermost first. It dereferences to `[usize]`.
///
/// ```
/// use tensor_core::Shape;
///
/// let shape: Shape = "2x3".parse()?;
/// assert_eq!(shape.prepend(4).to_string(), "(4,2,3)");
/// assert_eq!(shape.element_count()?, 6);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Shape(pub(crate) PerAxis<usize>);

impl Shape {
    /// Returns the number of axes.
    #[doc(alias = "ndim")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// Returns the number of elements, which is 1 at rank 0.
    ///
    /// # Errors
    /// Fails if the product of the nonzero dimensions exceeds `isize::MAX`.
    #[doc(alias = "numel")]
    #[inline]
    pub fn element_count(&self) -> Result<usize> {
        self.checked_size(1)
    }

    /// Returns the size in bytes of a contiguous tensor of this shape.
    ///
    /// # Errors
    /// Fails if the size, ignoring empty axes, exceeds `isize::MAX`.
    #[doc(alias = "nbytes")]
    #[inline]
    pub fn byte_count(&self, dtype: DType) -> Result<usize> {
        self.checked_size(dtype.size())
    }

    // Overflow is an error even with an empty axis, because the other axes still need strides.
    #[inline]
    fn checked_size(&self, element_size: usize) -> Result<usize> {
        match self.iter().try_fold(element_size, |product, &len| product.checked_mul(len.max(1))) {
            Some(product) if isize::try_from(product).is_ok() => {
                Ok(if self.contains(&0) { 0 } else { product })
            }
            _ => Err(Error::Overflow { shape: Box::new(self.clone()) }),
        }
    }

    /// Returns this shape with a new leading axis of size `len`.
    #[must_use]
    pub fn prepend(&self, len: usize) -> Self {
        std::iter::once(len).chain(self.iter().copied()).collect()
    }

    /// Returns this shape without its first `count` axes, or rank 0 if `count` exceeds the rank.
    #[must_use]
    pub fn skip(&self, count: usize) -> Self {
        self.iter().copied().skip(count).collect()
    }

    /// Returns the broadcast shape of `self` and `other`, by NumPy's rule.
    ///
    /// # Errors
    /// Fails if two dimensions, aligned from the last axis, differ and neither is 1.
    #[doc(alias = "broadcast_shapes")]
    pub fn broadcast(&self, other: &[usize]) -> Result<Self> {
        let (long, short) =
            if self.rank() >= other.len() { (&self[..], other) } else { (other, &self[..]) };
        let mut common = Self::from(long);
        for (common, &len) in common.iter_mut().rev().zip(short.iter().rev()) {
            if *common == 1 {
                *common = len;
            } else if len != 1 && len != *common {
                return Err(Error::shape(
                    "broadcast",
                    "dimensions must be equal or 1",
                    &[self, other],
                ));
            }
        }
        Ok(common)
    }

    /// Fills in a template from this shape: a positive entry stays, 0 copies the same axis, and
    /// `-k` copies axis `k`. Against `(8,3,5)`, `[0, -2, 7]` gives `(8,5,7)`.
    ///
    /// # Errors
    /// Fails if an entry copies an axis that does not exist.
    pub fn fill_template(&self, template: &[isize]) -> Result<Self> {
        let copy =
            |axis: usize| crate::Position::axis(axis, "template", self.rank()).map(|a| self[a]);
        let fill = |(axis, &entry): (usize, &isize)| match entry {
            1.. => Ok(entry.unsigned_abs()),
            0 => copy(axis),
            _ => copy(entry.unsigned_abs()),
        };
        template.iter().enumerate().map(fill).collect()
    }

    /// Resolves `dims` to a shape with the same element count. One entry may be -1, and is
    /// inferred.
    ///
    /// # Errors
    /// Fails if no such shape exists, or more than one.
    pub fn infer(&self, dims: &[isize]) -> Result<Self> {
        let count = self.element_count()?;
        let mut shape: Self = dims.iter().map(|len| len.unsigned_abs()).collect();
        let known = shape.element_count()?;
        let mut negative = (0..dims.len()).filter(|&axis| dims[axis] < 0);
        match (negative.next(), negative.next()) {
            (None, _) if known == count => {}
            (Some(axis), None) if dims[axis] == -1 && count.checked_rem(known) == Some(0) => {
                shape[axis] = count / known;
            }
            _ => {
                return Err(Error::shape(
                    "reshape",
                    format!(
                        "cannot infer {dims:?}: it must have {count} elements and at most one -1 \
                         to match the source shape"
                    ),
                    &[self],
                ));
            }
        }
        Ok(shape)
    }
}

// The derived `Clone` would copy element by element.
impl Clone for Shape {
    #[inline]
    fn clone(&self) -> Self {
        self[..].into()
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl DerefMut for Shape {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.0
    }
}

impl AsRef<[usize]> for Shape {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        self
    }
}

macro_rules! impl_from_dim_lists {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<$($generics)*> From<$list> for Shape {
            #[inline]
            fn from(dims: $list) -> Self {
                Self(PerAxis::from(&dims[..]))
            }
        }

        impl<$($generics)*> PartialEq<$list> for Shape {
            #[inline]
            fn eq(&self, dims: &$list) -> bool {
                self[..] == dims[..]
            }
        }
    )*};
}

impl_from_dim_lists!(
    [const N: usize] [usize; N], [const N: usize] &[usize; N],
    [] &[usize], [] Vec<usize>, [] &Vec<usize>
);

impl From<&Self> for Shape {
    #[inline]
    fn from(shape: &Self) -> Self {
        shape.clone()
    }
}

impl PartialEq<[usize]> for Shape {
    #[inline]
    fn eq(&self, dims: &[usize]) -> bool {
        self[..] == *dims
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(dims: I) -> Self {
        Self(dims.into_iter().collect())
    }
}

impl<'a> IntoIterator for &'a Shape {
    type Item = &'a usize;
    type IntoIter = std::slice::Iter<'a, usize>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.iter().map(usize::to_string).collect();
        f.pad(&format!("({})", dims.join(",")))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

/// Parses `(2,3)`, `[2, 3]`, `2x3`, `(3,)` and `()`.
impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let strip_brackets = |open, close| text.trim().strip_prefix(open)?.strip_suffix(close);
        let dims: Result<Self, _> = match strip_brackets('(', ')')
            .or_else(|| strip_brackets('[', ']'))
        {
            Some(list) => list.trim().split_terminator(',').map(|len| len.trim().parse()).collect(),
            None => text.split('x').map(|len| len.trim().parse()).collect(),
        };
        dims.map_err(|_| {
            Error::invalid("parse", format!("{text:?} is not a shape like (2,3), [2, 3] or 2x3"))
        })
    }
}

impl Serialize for Shape {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self[..].serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from)
    }
}
