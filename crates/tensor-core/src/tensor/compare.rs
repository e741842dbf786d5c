//! Exact and approximate equality.

use super::{TensorBase, TensorView};
use crate::{Data, Element, c128, with_element};

/// Tensors are equal if their dtypes, shapes and elements are equal, regardless of layout. NaN is
/// unequal to every value.
impl<D: Data, E: Data> PartialEq<TensorBase<E>> for TensorBase<D> {
    fn eq(&self, other: &TensorBase<E>) -> bool {
        self.view().equals_within_tolerance(&other.view(), None)
    }
}

impl<D: Data> TensorBase<D> {
    /// Returns whether dtypes and shapes are equal, and each element is equal to its counterpart
    /// `b` in `other` or, if both are finite, within `absolute + relative * |b|` of it, as in
    /// NumPy.
    #[doc(alias = "allclose")]
    pub fn all_close(&self, other: &TensorBase<impl Data>, relative: f64, absolute: f64) -> bool {
        self.view().equals_within_tolerance(&other.view(), Some((relative, absolute)))
    }
}

impl TensorView<'_> {
    fn equals_within_tolerance(&self, other: &TensorView, tolerance: Option<(f64, f64)>) -> bool {
        self.shape() == other.shape()
            && with_element!(self.dtype, T => match (self.iter::<T>(), other.iter::<T>()) {
                (Ok(a), Ok(b)) => a.zip(b).all(|(a, b)| a == b || tolerance.is_some_and(|t| is_close(a, b, t))),
                _ => false,
            })
    }
}

fn is_close<T: Element>(a: T, b: T, (relative, absolute): (f64, f64)) -> bool {
    let (a, b) = (a.to_scalar().to::<c128>(), b.to_scalar().to::<c128>());
    [a.re, a.im, b.re, b.im].iter().all(|part| part.is_finite())
        && (a.re - b.re).hypot(a.im - b.im) <= absolute + relative * b.re.hypot(b.im)
}
