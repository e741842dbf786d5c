//! IR nodes and graphs.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use tensor_core::{DType, Shape};

use super::Op;
use crate::error::bail;
use crate::{Dim, Dims, Origin, Param, Result};

/// A node's index in its graph. Operands come before their users.
pub type NodeId = usize;

/// A node's operands, in order.
pub type Operands = SmallVec<NodeId, 3>;

/// One value of a graph. `S` is [`Dims`], or `Shape` after symbolic dimensions are specialized.
#[derive(Clone, Debug)]
pub struct Node<S = Dims> {
    /// The operation.
    pub op: Op,
    /// The operand nodes.
    pub operands: Operands,
    /// The result's dtype.
    pub dtype: DType,
    /// The result's shape.
    pub shape: S,
    /// The call that created the node.
    pub origin: Origin,
}

impl<S> Node<S>
where
    for<'a> &'a S: Into<Dims>,
{
    /// Returns the result types of a node that has multiple results. Its operands are in `nodes`.
    pub(crate) fn infer_result_types(
        &self,
        nodes: &(impl Index<NodeId, Output = Self> + ?Sized),
    ) -> Result<Vec<Type>> {
        let types = self.operands.iter().map(|&x| Type::new(nodes[x].dtype, &nodes[x].shape));
        self.op.infer_result_types(&types.collect::<Vec<_>>())
    }
}

impl Node {
    /// Converts the shape to a concrete one. No dimension may be symbolic.
    pub(crate) fn to_concrete(&self) -> Node<Shape> {
        let Self { op, operands, dtype, shape, origin } = self.clone();
        Node { op, operands, dtype, shape: shape.to_concrete(), origin }
    }

    /// Returns the result's dtype and shape.
    pub fn ty(&self) -> Type {
        Type { dtype: self.dtype, shape: self.shape.clone() }
    }

    /// Calls `visit` with each dimension of the shape and the attributes, including a loop's body.
    pub(crate) fn visit_dims(&self, visit: &mut dyn FnMut(Dim)) {
        self.shape.iter().for_each(|&dim| visit(dim));
        match &self.op {
            Op::Size(dim) | Op::Slice { start: dim, .. } | Op::Pad { start: dim, .. } => {
                visit(*dim)
            }
            Op::Scan(body) => {
                visit(body.length);
                body.graph.nodes.iter().for_each(|node| node.visit_dims(visit));
            }
            _ => {}
        }
    }

    /// Returns the named dimensions that `nodes` use, sorted.
    pub(crate) fn collect_dim_names<'a>(
        nodes: impl IntoIterator<Item = &'a Self>,
    ) -> Vec<Arc<str>> {
        let mut dims = FxHashSet::default();
        for node in nodes {
            node.visit_dims(&mut |dim| dims.extend(dim.fixed().is_none().then_some(dim)));
        }
        let mut names: Vec<_> = dims.into_iter().flat_map(Dim::names).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Returns a parameter with `name` and this node's type. The shape must be concrete.
    pub(crate) fn to_param(&self, name: &str) -> Param {
        Param::new(name, self.dtype, self.shape.to_concrete())
    }
}

/// The dtype and shape of an expression. It prints as `f32(batch,64)`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Dims,
}

impl Type {
    /// Creates a type from `dtype` and `shape`.
    pub fn new(dtype: DType, shape: impl Into<Dims>) -> Self {
        Self { dtype, shape: shape.into() }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

/// A closed, topologically ordered list of nodes, with no dead nodes.
#[derive(Clone, Debug)]
pub struct IrGraph<S = Dims> {
    /// The nodes, in creation order.
    pub nodes: Vec<Node<S>>,
    /// The nodes whose values are returned.
    pub outputs: Vec<NodeId>,
    /// Parameters with their new values, all computed from the old ones.
    pub assignments: Vec<(Arc<str>, NodeId)>,
}

impl<S> IrGraph<S> {
    pub(crate) fn has_random_nodes(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Random { .. }))
    }

    /// Returns the outputs, then the new values of the assignments.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.assignments.iter().map(|(_, value)| *value))
    }

    /// Estimates the memory that a cached graph or its plan retains: its nodes, and the folded
    /// constants that only it references.
    pub(crate) fn estimate_retained_bytes(&self) -> usize {
        /// The approximate size of a node, including its portion of a plan's instructions.
        const NODE_BYTES: usize = 640;
        let extra_bytes = |op: &Op| match op {
            Op::Scan(body) => body.graph.estimate_retained_bytes(),
            Op::Constant(value) if Arc::strong_count(value) == 1 => {
                value.len() * value.dtype().size()
            }
            _ => 0,
        };
        self.nodes.iter().map(|node| NODE_BYTES + extra_bytes(&node.op)).sum()
    }

    /// Converts the last outputs into assignments to the parameters `names`.
    pub(crate) fn with_assignments(
        mut self,
        names: impl ExactSizeIterator<Item = Arc<str>>,
    ) -> Self {
        let values = self.outputs.split_off(self.outputs.len() - names.len());
        self.assignments = names.zip(values).collect();
        self
    }
}

impl IrGraph {
    /// Converts all shapes to concrete ones, as in a specialized loop body. None may be symbolic.
    pub(crate) fn to_concrete(&self) -> IrGraph<Shape> {
        let (outputs, assignments) = (self.outputs.clone(), self.assignments.clone());
        IrGraph { nodes: self.nodes.iter().map(Node::to_concrete).collect(), outputs, assignments }
    }

    /// Returns the symbolic dimensions that the nodes use, sorted.
    pub fn dim_names(&self) -> Vec<Arc<str>> {
        Node::collect_dim_names(&self.nodes)
    }

    pub(crate) fn check_no_free_arguments(&self) -> Result<()> {
        match self.nodes.iter().find(|node| matches!(node.op, Op::Argument(_))) {
            Some(node) => bail!(
                "a value from inside the {} is used outside it; return it from the body instead",
                node.origin
            ),
            None => Ok(()),
        }
    }
}
