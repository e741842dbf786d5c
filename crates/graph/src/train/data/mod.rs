//! Datasets, data loading and image augmentation.
//!
//! [`Batches`] slices tensors that are in memory. A [`DataLoader`] loads the samples of a
//! [`Dataset`] on worker threads, and collates them. With both, a batch depends only on the seed
//! and the step index, so a resumed run sees the same batches as an uninterrupted one.

pub mod augment;
mod batch;
mod batches;
mod collate;
mod dataset;
mod loader;
mod order;
mod prefetch;

pub use batch::{Batch, BatchIter, Sample};
pub use batches::Batches;
#[doc(hidden)]
pub use dataset::check_index;
pub use dataset::{Dataset, Mapped, Subset};
pub use loader::DataLoader;
