//! The error type of tensor operations.

use std::{fmt, io};

use crate::{DType, Shape};

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of a tensor operation. `op` is the name of that operation.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message shows what the fields mean")]
pub enum Error {
    /// The operand shapes are invalid for the operation, or incompatible with each other.
    #[error("{op}: {reason}, got {}", format_shapes(shapes))]
    #[non_exhaustive]
    Shape { op: &'static str, reason: Box<str>, shapes: Box<[Shape]> },
    /// The operation does not support a dtype.
    #[error("{op} is not defined for {dtype}; `cast` to a dtype that it supports")]
    UnsupportedDType { op: &'static str, dtype: DType },
    /// An operand has the wrong dtype. There is no implicit type promotion.
    #[error("{op}: expected dtype {expected}, got {found}")]
    DTypeMismatch { op: &'static str, expected: DType, found: DType },
    /// An axis is out of range.
    #[error("{op}: axis {axis} is out of range for rank {rank}")]
    Axis { op: &'static str, axis: i64, rank: usize },
    /// An index is out of range for its axis.
    #[error("{op}: index {index} is out of range for length {len}")]
    Index { op: &'static str, index: i64, len: usize },
    /// An integer was divided by zero.
    #[error("{op}: integer division by zero")]
    DivisionByZero { op: &'static str },
    /// Any other invalid argument.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    InvalidArgument { op: &'static str, reason: Box<str> },
    /// A shape's element count or byte size exceeds `isize::MAX`.
    #[error("the size of shape {shape} overflows")]
    #[non_exhaustive]
    Overflow { shape: Box<Shape> },
    /// A memory allocation failed.
    #[error("cannot allocate {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize },
    /// A file could not be opened or mapped.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    File { path: Box<std::path::Path>, kind: io::ErrorKind, reason: Box<str> },
}

// `main` and `unwrap` print errors with `Debug`, so it forwards to the readable `Display` form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn format_shapes(shapes: &[Shape]) -> String {
    shapes.iter().map(Shape::to_string).collect::<Vec<_>>().join(" and ")
}

impl Error {
    /// Creates an [`Error::Shape`], displayed as "`op`: `reason`, got `shapes`".
    #[cold]
    pub fn shape(op: &'static str, reason: impl Into<Box<str>>, shapes: &[&[usize]]) -> Self {
        Self::Shape {
            op,
            reason: reason.into(),
            shapes: shapes.iter().map(|&s| s.into()).collect(),
        }
    }

    /// Creates an [`Error::InvalidArgument`], displayed as "`op`: `reason`".
    #[cold]
    pub fn invalid(op: &'static str, reason: impl Into<Box<str>>) -> Self {
        Self::InvalidArgument { op, reason: reason.into() }
    }

    /// Creates the error of an integer power with a negative `exponent`, for every back end.
    #[doc(hidden)]
    #[cold]
    pub fn negative_exponent(exponent: i64) -> Self {
        let hint = "cast the operands to a float dtype";
        let reason = format!("an integer exponent cannot be negative, got {exponent}; {hint}");
        Self::invalid("pow", reason)
    }

    #[doc(hidden)]
    pub fn out_of_memory(bytes: usize) -> Self {
        Self::OutOfMemory { bytes }
    }
}

impl DType {
    /// Returns [`Error::DTypeMismatch`] for `op` unless this dtype is `expected`.
    #[doc(hidden)]
    #[inline]
    pub fn require_dtype(self, op: &'static str, expected: Self) -> Result<()> {
        if self == expected {
            Ok(())
        } else {
            Err(Error::DTypeMismatch { op, expected, found: self })
        }
    }
}
