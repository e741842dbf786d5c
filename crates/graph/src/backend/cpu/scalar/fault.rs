//! Converts failed run-time checks to errors.

use std::sync::Arc;

use tensor_core::Shape;

use crate::Error;
use crate::interpret::NodeRef;
use crate::ir::{IrGraph, NodeId, create_iteration_limit_error};

/// A node and the graph that contains it.
pub(super) type Site = (Arc<IrGraph<Shape>>, NodeId);

/// The kind of a run-time check. Each variant documents the meaning of the check's detail value.
#[derive(Clone, Copy)]
pub(super) enum FaultKind {
    /// The detail is an index that is out of range for this size.
    Index(usize),
    /// The integer op with this name has a zero divisor.
    DivisionByZero(&'static str),
    NegativeExponent,
    /// The detail is the batch index of the matrix.
    Singular,
    /// The detail is the batch index of the matrix.
    NotPositiveDefinite,
    /// The detail is the iteration limit of a while loop.
    IterationLimit,
}

pub(super) struct Fault {
    /// The enclosing loops, outermost first, followed by the node.
    pub(super) sites: Vec<Site>,
    pub(super) kind: FaultKind,
}

impl Fault {
    /// Returns the node and its enclosing loops, innermost first, and the error its kernel reports.
    #[cold]
    pub(super) fn to_error(&self, detail: i64) -> (Vec<NodeRef<'_>>, Error) {
        use tensor_core::Error as Cause;
        let sites = self.sites.iter().rev();
        let node_stack: Vec<_> = sites.map(|(graph, id)| (&graph.nodes[..], *id)).collect();
        let (nodes, id) = node_stack[0];
        let matrix_error = |op, fault| Cause::invalid(op, format!("matrix {detail} {fault}"));
        let cause = match self.kind {
            FaultKind::Index(len) => Cause::Index { op: "take", index: detail, len },
            FaultKind::DivisionByZero(op) => Cause::DivisionByZero { op },
            FaultKind::NegativeExponent => Cause::negative_exponent(detail),
            FaultKind::Singular => matrix_error("solve", "is singular"),
            FaultKind::NotPositiveDefinite => matrix_error("cholesky", "is not positive definite"),
            FaultKind::IterationLimit => {
                return (
                    node_stack,
                    create_iteration_limit_error(&nodes[id].origin, detail as usize),
                );
            }
        };
        (node_stack, cause.into())
    }
}
