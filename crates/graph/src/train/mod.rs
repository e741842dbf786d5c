//! Layers, losses, optimizers, data loading and metrics, built as ordinary functions over the primitives.

pub mod data;
#[cfg(feature = "mpi")]
mod distributed;
pub mod loss;
pub mod metrics;
pub mod nn;
#[doc(alias = "optim")]
pub mod optimizer;

#[cfg(feature = "mpi")]
pub use distributed::World;
