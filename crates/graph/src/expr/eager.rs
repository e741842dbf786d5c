//! The state of an eager graph. Evaluation needs higher layers, so they inject it as a callback.

use std::cell::RefCell;

use tensor_core::Tensor;

use crate::ir::NodeId;
use crate::{Graph, Params, Result};

#[derive(Clone)]
pub(crate) struct EagerState {
    pub(crate) params: Params,
    /// Indexed by node id. `None` for nodes in a loop body, or that need a parameter added later.
    pub(crate) values: RefCell<Vec<Option<Tensor>>>,
    /// Called with each new node, and once more with all outputs of a loop together.
    pub(crate) compute: fn(&Graph, &[NodeId]) -> Result<()>,
}
