//! Checkpoints and file formats for tensors and graphs.
//!
//! An [`Archive`] holds named tensors, and loads and saves every [`Format`]. [`load_tensor`] and
//! [`save_tensor`] are shortcuts for a single tensor, and [`Csv`] reads tables with options.
//! [`MappedArchive`] memory-maps a file and loads tensors lazily, and [`Raw`] reads headerless
//! data.
//!
//! With the default feature `graph`, an archive also holds the parameters and the program of a
//! model, and restores parameters by name. The feature `sparse` adds `load_sparse` and
//! `save_sparse`.
//!
//! The module `datasets` reads training data, and [`SummaryWriter`] logs to TensorBoard.
//!
//! Every save is atomic. A truncated, corrupt or malicious file produces an [`Error`] that names
//! the file and the cause.
//!
//! ```
//! use tensor_io::{Archive, Csv};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("people.npz");
//! let table = Csv::new().columns(["height"]).parse("name,height\nAda,1.65\nAlan,1.78\n")?;
//! Archive::from_iter([("height", table.column("height")?)]).save(&path)?;
//! assert_eq!(Archive::load(&path)?.tensor("height")?.to_vec::<f64>()?, [1.65, 1.78]);
//! # Ok::<(), tensor_io::Error>(())
//! ```

mod archive;
mod atomic;
mod binary;
mod conversion;
mod csv;
#[cfg(feature = "graph")]
pub mod datasets;
mod detect;
mod error;
mod format;
mod mapped;
#[cfg(feature = "graph")]
mod model;
#[cfg(feature = "onnx")]
pub mod onnx;
#[cfg(feature = "pretrained-local")]
pub mod pretrained;
mod raw;
mod shards;
#[cfg(feature = "sparse")]
mod sparse;
mod tensorboard;
mod text;
mod unreadable;

pub use self::archive::{Archive, Value, load_tensor, save_tensor};
pub use self::csv::{Csv, DecimalMark, Table};
pub use self::error::{Error, ErrorKind, Result};
pub use self::format::Format;
pub use self::mapped::MappedArchive;
#[cfg(feature = "graph")]
pub use self::model::{Mismatch, StoredProgram};
pub use self::raw::Raw;
#[cfg(feature = "sparse")]
pub use self::sparse::{load_sparse, save_sparse};
pub use self::tensorboard::SummaryWriter;

pub use tensor_core;
