//! Files and directories as a [`Dataset`](tensor_graph::data::Dataset), for a
//! [`DataLoader`](tensor_graph::data::DataLoader).
//!
//! `ImageDirectory` requires the feature `pretrained` or `pretrained-local`, for the image decoders.

#[cfg(feature = "pretrained-local")]
mod image_directory;
mod json_lines;
mod token_file;

#[cfg(feature = "pretrained-local")]
pub use image_directory::{ImageDirectory, LabeledImage};
pub use json_lines::JsonLines;
pub use token_file::TokenFile;
