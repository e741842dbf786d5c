//! Shape buckets: the optimizer's approximate values of the symbolic dimensions.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::graph_utils::map_graph_dims;
use crate::ir::{BinaryOp, IrGraph, Node};
use crate::{Dim, Dims, Expr};

/// All dimension values within the same power of 4, stored as one representative value per name.
/// 0 and 1 have their own buckets, since they make many ops trivial.
///
/// Representative values only select among rewrites that are valid for the whole bucket.
#[derive(Clone, Debug)]
pub(crate) struct ShapeBucket(Vec<(Box<str>, usize)>);

impl ShapeBucket {
    pub(crate) fn from_dim_values(dim_values: &[(&str, usize)]) -> Self {
        let representative =
            |len: usize| if len < 2 { len } else { 2 << (len.ilog2() & !1).min(56) };
        Self(dim_values.iter().map(|&(name, len)| (name.into(), representative(len))).collect())
    }

    /// Returns the key that distinguishes this bucket from the program's other buckets.
    pub(crate) fn cache_key(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|&(_, len)| len)
    }

    /// Returns the representative value of `dim`.
    pub(super) fn dim_size(&self, dim: Dim) -> usize {
        evaluate_dim(dim, &self.0).map_or(usize::MAX, |len| usize::try_from(len).unwrap_or(0))
    }

    /// Returns the representative element count of `shape`.
    pub(super) fn element_count(&self, shape: &Dims) -> usize {
        shape.iter().fold(1, |count, &dim| count.saturating_mul(self.dim_size(dim)))
    }

    /// Returns the representative size in bytes of a node's value.
    pub(super) fn node_bytes(&self, node: &Node) -> usize {
        self.element_count(&node.shape).saturating_mul(node.dtype.size())
    }

    pub(super) fn expr_bytes(&self, x: Expr<'_>) -> usize {
        x.id().map_or(0, |id| self.node_bytes(&x.graph.node(id)))
    }

    /// Substitutes constants for the symbolic dimensions whose bucket has only one value.
    pub(crate) fn substitute_exact_dims<'a>(&self, ir_graph: &'a IrGraph) -> Cow<'a, IrGraph> {
        if self.cache_key().all(|len| len > 1) {
            return Cow::Borrowed(ir_graph);
        }
        let mut cache = FxHashMap::default();
        let mut substitute =
            |dim| *cache.entry(dim).or_insert_with(|| self.substitute_exact_dim(dim));
        let mut ir_graph = ir_graph.clone();
        map_graph_dims(&mut ir_graph, &mut substitute);
        Cow::Owned(ir_graph)
    }

    fn substitute_exact_dim(&self, dim: Dim) -> Dim {
        let Some((op, a, b)) = dim.as_binary_op() else {
            return if dim.name().is_some() && self.dim_size(dim) < 2 {
                self.dim_size(dim).into()
            } else {
                dim
            };
        };
        let (a, b) = (self.substitute_exact_dim(a), self.substitute_exact_dim(b));
        match op {
            BinaryOp::Add => a + b,
            BinaryOp::Mul => a * b,
            BinaryOp::Div => a / b,
            BinaryOp::Min => a.min(b),
            _ => a.max(b),
        }
    }
}

/// Returns the value of `dim`, or `None` if it is undefined.
pub(super) fn evaluate_dim(dim: Dim, dim_values: &[(impl AsRef<str>, usize)]) -> Option<i64> {
    dim.evaluate(&|name| {
        Some(dim_values.iter().find(|(candidate, _)| candidate.as_ref() == name)?.1 as i64)
    })
}
