//! Data-dependent dimensions, whose values are computed during a run.

use tensor_core::Tensor;

use super::{IrGraph, Node, NodeId, Op};
use crate::error::ensure;
use crate::{Error, Origin, Result};

impl Node {
    /// Returns the name of the dimension that this node binds, if it is a `BindDim`.
    pub fn bound_dim_name(&self) -> Option<&str> {
        if let Op::BindDim(name) = &self.op { Some(name) } else { None }
    }
}

impl IrGraph {
    /// Iterates over the `BindDim` nodes, each with the name of its dimension.
    pub(crate) fn dim_bindings(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.nodes.iter().enumerate().filter_map(|(id, node)| Some((id, node.bound_dim_name()?)))
    }
}

pub(crate) fn validate_dim_size(value: i64) -> Result<usize> {
    ensure!((0..=1 << 56).contains(&value), "a dimension must be in 0..=2^56, got {value}");
    usize::try_from(value).map_err(Error::other)
}

/// Reads a dimension's size from `value`, the operand of the `BindDim` node created at `origin`.
pub(crate) fn read_dim_size(value: &Tensor, origin: &Origin) -> Result<usize> {
    validate_dim_size(value.item()?).map_err(|error| Error::run_failure(origin, error.to_string()))
}
