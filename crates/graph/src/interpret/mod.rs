//! The reference interpreter, which evaluates primitives one at a time. Compiled plans must match
//! it.

mod error_location;
mod interpreter;
mod normal;
mod primitive;
mod random;
mod reference;

pub(crate) use error_location::{NodeRef, build_node_error_with_sources};
pub(crate) use interpreter::{
    ComputedNode, evaluate_op, interpret_graph, interpret_with_fast_kernels,
};
pub(crate) use primitive::{evaluate_primitive_into, evaluate_results_into};
