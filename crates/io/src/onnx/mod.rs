//! ONNX models: a [`Model`] becomes ordinary expressions, and an [`Export`] saves a program.
//!
//! ```no_run
//! use tensor_graph::prelude::*;
//! use tensor_io::onnx::Model;
//!
//! let model = Model::load("resnet.onnx")?;
//! let g = Graph::new();
//! let program = g.program(model.build(&g)?.outputs()).compile()?;
//!
//! let images = Tensor::zeros(F32, [8, 3, 224, 224])?;
//! let outputs = program.runner().run(&model.params(), [("images", &images)])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

/// Returns an error, which the caller attributes to the current node.
macro_rules! bail {
    ($($message:tt)*) => { return Err(tensor_graph::Error::Invalid(format!($($message)*))) };
}

/// Calls `bail!` unless the condition is true.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            bail!($($message)*);
        }
    }};
}

mod elimination;
mod export;
mod import;
mod proto;
mod tensors;
#[cfg(test)]
mod tests;
mod window_axis;

pub use export::Export;
pub use import::{Model, Values};
