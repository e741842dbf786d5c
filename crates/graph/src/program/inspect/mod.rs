//! Exports a graph to other tools.

mod dot;
pub mod petgraph_0_8;
