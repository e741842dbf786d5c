//! The complex element types.

use std::cmp::Ordering;
use std::fmt;

/// A complex number with the memory layout of C and NumPy. Arithmetic is defined only on tensors.
///
/// ```
/// use tensor_core::{Tensor, c128};
///
/// let z = Tensor::from_vec(vec![c128::new(1.0, -2.0), c128::new(0.5, 4.0)], [2])?;
/// assert_eq!(z.to_string(), "[1.0-2.0i 0.5+4.0i]");
/// assert_eq!(z.imag()?.to_vec::<f64>()?, [-2.0, 4.0]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

/// The element type of [`DType::C64`](crate::DType::C64).
#[expect(non_camel_case_types, reason = "named like the other elements")]
pub type c64 = Complex<f32>;

/// The element type of [`DType::C128`](crate::DType::C128).
#[expect(non_camel_case_types, reason = "named like the other elements")]
pub type c128 = Complex<f64>;

impl<T> Complex<T> {
    /// Creates the complex number `re + im * i`.
    pub const fn new(re: T, im: T) -> Self {
        Self { re, im }
    }
}

// SAFETY: two `repr(C)` fields of one `Pod` type have no padding, and every bit pattern is valid.
#[doc(hidden)]
unsafe impl<T: bytemuck::Pod> bytemuck::Pod for Complex<T> {}
// SAFETY: both fields are `Pod`, so the all-zero bit pattern is valid.
#[doc(hidden)]
unsafe impl<T: bytemuck::Pod> bytemuck::Zeroable for Complex<T> {}

/// Unequal complex numbers are unordered, like NaN.
impl<T: PartialEq> PartialOrd for Complex<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

/// Formats as `1.5-2i`.
impl<T: fmt::Display> fmt::Display for Complex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { re, im } = self;
        let [re, im] = [re, im].map(|part| match f.precision() {
            Some(decimals) => format!("{part:.decimals$}"),
            None => part.to_string(),
        });
        write!(f, "{re}{}{im}i", if im.starts_with('-') { "" } else { "+" })
    }
}
