//! Tests of the public API, one module per topic.

mod api;
mod arrange;
mod complex;
mod edge_cases;
mod elementwise;
mod environment;
#[cfg(feature = "linalg")]
mod linalg;
mod matmul;
mod quantized;
mod reductions;
mod sparse;
mod special;
mod support;
