//! Shapes, dtypes and strided tensors.
//!
//! A [`Tensor`] has a run-time [`DType`] and [`Shape`], and shares its elements with its clones and
//! views until one of them is written. [`TensorView`] and [`TensorViewMut`] borrow elements
//! instead, from a tensor, a slice or an [ndarray array](ndarray_0_17). Tensors can also be
//! randomly initialized ([`Init`]), lazily allocated ([`LazyTensor`]), memory-mapped
//! ([`MappedFile`], [`FileTensor`]) or quantized ([`QuantizedTensor`]). Arithmetic is in the
//! `tensor-ops` crate.
//!
//! ```
//! use tensor_core::{DType, Tensor};
//!
//! let mut grid = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], [2, 3])?;
//! let last_column = grid.index(1, -1)?;
//! grid.slice_mut(1, 1..)?.fill(0)?;
//! assert_eq!(grid.to_string(), "[[1 0 0]\n [4 0 0]]");
//! assert_eq!(last_column.cast(DType::F64)?.to_vec::<f64>()?, [3.0, 6.0]);
//! # Ok::<(), tensor_core::Error>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!(
    "only little-endian targets are supported: tensors have one byte order in memory and in files"
);

mod complex;
mod dtype;
#[allow(clippy::missing_errors_doc, reason = "internal to this workspace")]
mod encoded;
mod error;
mod format;
mod index;
mod init;
mod layout;
mod lazy;
mod mapped;
pub mod ndarray_0_17;
mod quantized;
mod rng;
mod scalar;
mod shape;
mod storage;
mod strided_segments;
mod suggestion;
mod tensor;

pub use complex::{Complex, c64, c128};
pub use dtype::DType;
#[doc(hidden)]
pub use encoded::{EncodedTensor, Encoding, Panel};
pub use error::{Error, Result};
pub use format::{ImageFormat, Order};
pub use half::{bf16, f16};
pub use index::{Coordinates, Position, PositionRange};
pub use init::Init;
pub use layout::Layout;
pub use lazy::LazyTensor;
pub use mapped::{FileTensor, MappedFile};
#[doc(hidden)]
pub use quantized::QuantizedRows;
pub use quantized::{Code, QuantizedTensor, Scheme};
pub use rng::Rng;
pub use scalar::{Element, Scalar};
pub use shape::Shape;
pub use storage::{Borrowed, BorrowedMut, Data, Shared};
#[doc(hidden)]
pub use strided_segments::StridedSegments;
#[doc(hidden)]
pub use suggestion::find_closest_name;
pub use tensor::{Tensor, TensorBase, TensorView, TensorViewMut};
