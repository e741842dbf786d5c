//! Specializes an `IrGraph` for concrete dimension values, and decomposes its composite ops.
//!
//! The nodes are rebuilt in a new graph, so each is validated with its concrete shape, and nodes
//! that become equal or trivial are deduplicated or eliminated.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::Shape;

use crate::error::ensure;
use crate::expr::{decompose, decompose_results};
use crate::ir::{Body, IrGraph, Node, NodeId, Op, Type};
use crate::{Dim, Dims, Error, Expr, Graph, Result};

/// Specializes `ir_graph` for `dim_values`. The result, including its loop bodies, has only
/// concrete `Dim`s and no `Size`, `StopGradient`, `Variable` or composite op. Unless
/// `keep_assignments` is set, the assignments and the nodes that only they use are dropped.
///
/// # Errors
/// If `dim_values` make the operands of an op invalid.
pub(crate) fn specialize_dims(
    ir_graph: &IrGraph,
    dim_values: &[(&str, usize)],
    keep_assignments: bool,
) -> Result<IrGraph<Shape>> {
    let graph = Graph::new_without_gradient_support(ir_graph.nodes.len());
    let specializer = DimSpecializer { graph: &graph, dim_values };
    let exprs = specializer
        .specialize_nodes(&ir_graph.nodes)
        .map_err(|error| append_dim_values_to_error(error, dim_values))?;
    let assigned = if keep_assignments { &ir_graph.assignments[..] } else { &[] };
    let roots = ir_graph.roots().take(ir_graph.outputs.len() + assigned.len());
    let roots = roots.map(|root| exprs[root].id()).collect::<Result<Vec<_>>>()?;
    let specialized = graph.extract_subgraph(
        &graph.collect_dependencies(&roots, |_| false),
        &roots,
        |_, node| node.to_concrete(),
    );
    Ok(specialized.with_assignments(assigned.iter().map(|(name, _)| name.clone())))
}

/// Appends `dim_values` to the message of a build error.
pub(crate) fn append_dim_values_to_error(mut error: Error, dim_values: &[(&str, usize)]) -> Error {
    if let (Error::Build { reason, .. }, [_, ..]) = (&mut error, dim_values) {
        let values: Vec<_> =
            dim_values.iter().map(|(name, len)| format!("{name} = {len}")).collect();
        *reason += &format!(", with {}", values.join(", "));
    }
    error
}

struct DimSpecializer<'g, 'a> {
    graph: &'g Graph,
    dim_values: &'a [(&'a str, usize)],
}

impl<'g> DimSpecializer<'g, '_> {
    fn specialize_dim(&self, dim: Dim) -> Dim {
        let value_of =
            |name: &str| Some(self.dim_values.iter().find(|(n, _)| *n == name)?.1 as i64);
        dim.evaluate(&value_of).map_or_else(Dim::undefined, Dim::from)
    }

    fn specialize_type(&self, node: &Node) -> Type {
        Type::new(
            node.dtype,
            node.shape.iter().map(|&len| self.specialize_dim(len)).collect::<Dims>(),
        )
    }

    fn specialize_nodes(&self, nodes: &[Node]) -> Result<Vec<Expr<'g>>> {
        let (g, mut position) = (self.graph, 0);
        let mut results = FxHashMap::<NodeId, Vec<Expr<'g>>>::default();
        g.replay_nodes(nodes, |node, operands| {
            position += 1;
            Ok(Some(match &node.op {
                Op::Output(index) => results[&node.operands[0]][*index],
                op if op.has_multiple_results() => {
                    results.insert(position - 1, self.specialize_results(op, operands)?);
                    g.scalar(node.dtype, 0)
                }
                op => match decompose(&node.op, operands) {
                    Some(expanded) => expanded,
                    None => g.add_op(
                        op.map_dims(|dim| self.specialize_dim(dim)),
                        operands,
                        Some(self.specialize_type(node)),
                    )?,
                },
            }))
        })
    }

    fn specialize_results(&self, op: &Op, operands: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
        match op {
            Op::Scan(body) => self.graph.add_scan(Arc::new(self.specialize_body(body)?), operands),
            op if op.is_composite() => decompose_results(op, operands, false),
            op => self.graph.add_results(op.clone(), operands),
        }
    }

    fn specialize_trip_count(&self, body: &Body) -> Result<Dim> {
        let length = self.specialize_dim(body.length);
        ensure!(
            length.fixed().is_some_and(|n| n >= 0),
            "`length` must be non-negative, got {length}"
        );
        Ok(length)
    }

    /// Specializes `body` in a separate graph, so that it shares no node with the enclosing one.
    fn specialize_body(&self, body: &Body) -> Result<Body> {
        let (length, graph) = (
            self.specialize_trip_count(body)?,
            &Graph::new_without_gradient_support(body.graph.nodes.len()),
        );
        let inner = DimSpecializer { graph, dim_values: self.dim_values };
        let exprs = inner.specialize_nodes(&body.graph.nodes)?;
        let roots = body.graph.roots().map(|root| exprs[root].id()).collect::<Result<Vec<_>>>()?;
        let step = graph.extract_subgraph(
            &graph.collect_dependencies(&roots, |_| false),
            &roots,
            |_, node| node.clone(),
        );
        Ok(Body { graph: step, length, ..*body })
    }
}
