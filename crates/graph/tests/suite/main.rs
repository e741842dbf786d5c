//! The integration tests of `tensor-graph`.

mod attention;
mod budget;
mod compiled;
mod control;
mod derivatives;
mod devices;
mod dimensions;
#[cfg(feature = "mpi")]
mod distributed;
mod dynamic_shape;
mod dynamic_slice;
mod edge_cases;
mod extreme_values;
mod half_precision;
mod heap;
mod inspection;
mod integer_sums;
mod language;
mod loop_partition;
mod mixed_precision;
mod models;
mod non_finite;
mod normalization;
mod ops;
mod partial_updates;
mod programs;
mod quantized;
mod random;
mod random_graphs;
mod regions;
mod scaling;
mod science;
mod support;
mod tensors;
mod training;
