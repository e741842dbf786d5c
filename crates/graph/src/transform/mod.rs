//! Graph-to-graph transforms: differentiation, `vmap`, and dimension specialization.

mod differentiate;
mod special;
mod specialize;
pub(crate) mod vmap;

pub(crate) use specialize::{append_dim_values_to_error, specialize_dims};
pub use vmap::Vmap;
