//! Layers, with PyTorch's formulas, defaults and parameter names.
//!
//! A layer's constructor adds its parameters to [`Params`](crate::Params) and keeps only their
//! handles, so one layer can be used in many graphs. Options that determine the parameters go to
//! the constructor, mostly in a [`Spec`]. Other options are builder methods of the layer.
//!
//! ```
//! use tensor_graph::prelude::*;
//!
//! let mut params = Params::seeded(7);
//! let model = Sequential::new()
//!     .then(Linear::new(&mut params, "hidden", 64, 128)?)
//!     .map(|x| x.relu())
//!     .then(Linear::new(&mut params, Spec::new("head").bias(false), 128, 10)?);
//!
//! let g = Graph::new();
//! let logits = model.forward(g.input("x", F32, shape!["batch", 64]));
//! assert_eq!(logits.shape()?, shape!["batch", 10]);
//! # Ok::<(), tensor_graph::Error>(())
//! ```

mod activation;
mod attention;
mod compose;
mod conv;
mod dropout;
mod kv_cache;
mod layer_config;
mod linear;
mod lora;
mod moe;
mod norm;
mod recurrent;
mod sampler;
mod summary;

pub use attention::MultiheadAttention;
pub use compose::{Residual, Sequential};
pub use conv::{Conv, Conv1d, Conv2d, Conv3d};
pub use dropout::Dropout;
pub use kv_cache::KeyValueCache;
pub use layer_config::Spec;
pub use linear::{Embedding, Linear};
pub use lora::Lora;
pub use moe::{MixtureOfExperts, Routing, load_balancing_loss};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm, Recurrent, Rnn};
pub use sampler::Sampler;
#[cfg(feature = "pretrained")]
pub(crate) use sampler::validate_sampling;
pub use summary::summary;

use crate::error::ensure;
pub use crate::expr::Mode;
use crate::{Dim, Expr, Graph, Result};

/// A model component that maps one expression to another.
#[doc(alias = "Module")]
pub trait Layer {
    /// Adds the layer's nodes to the graph of `x`. An `x` of the wrong type poisons the result.
    #[track_caller]
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g>;
}

macro_rules! impl_layer_for_pointers {
    ($($pointer:ty),*) => {$(
        impl<L: Layer + ?Sized> Layer for $pointer {
            fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
                (**self).forward(x)
            }
        }
    )*};
}

impl_layer_for_pointers!(&L, Box<L>, std::sync::Arc<L>);

impl Graph {
    /// Builds a layer in the group `name`, which errors, DOT output and summaries show.
    #[track_caller]
    fn try_build_layer<T>(
        &self,
        op: &'static str,
        name: &str,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.try_define(op, || {
            self.group(name, || build().map_err(|error| self.attach_origin(error)))
        })
    }

    #[track_caller]
    fn build_layer<'g>(
        &'g self,
        op: &'static str,
        name: &str,
        build: impl FnOnce() -> Result<Expr<'g>>,
    ) -> Expr<'g> {
        self.try_build_layer(op, name, build)
            .unwrap_or_else(|error| self.create_poisoned_expr(error))
    }
}

/// Checks that `axis` has size `len`, where broadcasting would hide a mismatch.
fn check_axis_size(x: Expr<'_>, axis: isize, len: usize) -> Result<()> {
    let (shape, index) = x.shape_and_axis(axis)?;
    ensure!(
        shape[index] == Dim::from(len),
        "input `x`: axis {axis} of shape {shape} must have size {len}, got {}",
        shape[index]
    );
    Ok(())
}

/// Swaps the first two axes if `swap`, to convert between batch-first and time-first.
fn swap_batch_and_time_if(x: Expr<'_>, swap: bool) -> Expr<'_> {
    if swap { x.transpose(0, 1) } else { x }
}
