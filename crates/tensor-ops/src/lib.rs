//! Vectorised, threaded arithmetic on the tensors of `tensor-core`.
//!
//! Import [`TensorOps`], and every tensor and view has elementwise arithmetic, reductions, matmul
//! and indexing:
//!
//! ```
//! use tensor_core::Tensor;
//! use tensor_ops::{TensorOps, keep};
//!
//! let x = Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 6.0], [2, 2])?;
//! let mut centred = x.sub(x.mean(keep(0))?)?;
//! centred.in_place().mul(0.5)?;
//! assert_eq!(centred.t().matmul(&centred)?.to_vec::<f32>()?, [0.5, 1.0, 1.0, 2.0]);
//! # Ok::<(), tensor_core::Error>(())
//! ```
//!
//! - Every operation accepts any layout, and every dtype for which it is defined. Invalid input
//!   returns an error that names the operation, and never panics.
//! - A [`Writer`] runs the same operations in place, or writes into an existing tensor.
//! - [`concat()`], [`stack`] and [`einsum()`] take several tensors, and [`mask`] makes masks.
//! - The feature `linalg` adds solvers and decompositions, in the module of that name, and `fft`
//!   enables the Fourier transforms.
//! - The instruction set is chosen at run time. Large operations use [`threads()`] threads, and
//!   their results are bit-identical at any thread count.

#![deny(unsafe_code)]

mod api;
mod attention;
mod conv;
mod einsum;
mod environment;
mod formula;
mod fourier;
mod gemm;
#[doc(hidden)]
pub mod kernel;
#[cfg(feature = "linalg")]
pub mod linalg;
pub mod mask;
mod math;
mod op;
mod prepared;
mod quantized;
mod region;
mod simd;
mod sparse;
mod special;
mod strided_view;
mod threads;

pub use api::{Axes, Operand, Padding, TensorOps, Writable, Writer, concat, einsum, keep, stack};
pub use kernel::ScatterMode;
pub use quantized::QuantizedOps;
#[cfg(feature = "linalg")]
pub use sparse::SparseFactorization;
pub use sparse::SparseMatrix;
pub use tensor_core;
pub use threads::{set_threads, threads};
