//! Fused regions: loop nests over any number of axes, with an elementwise body on floats.
//!
//! A [`Region`] is a device-neutral description. This module lowers it to passes, each of which
//! runs every step on a tile of a few kilobytes before it starts the next tile. Intermediate values
//! thus stay in the L1 cache, and the cost of dispatching a step is amortized over thousands of
//! elements. On x86-64, consecutive cheap steps are compiled to one loop.

#![allow(missing_docs, reason = "the IR's fields are public only for the backends")]

mod access;
mod axes;
mod builder;
mod eager;
mod jit;
mod merge;
mod partitioned_scatter;
mod passes;
mod program;
mod run;
mod scatter;
mod step;
mod tiling;

pub use access::{Access, AffineMap};
pub use axes::AxisSet;
pub use builder::Region;
pub(crate) use eager::{RegionValue, apply_elementwise, evaluate_formula, run_elementwise_region};
pub use passes::PreparedRegion;
pub use step::{ElementwiseOp, StepKind, Value};
