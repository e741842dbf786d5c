//! Specializes an IR graph for concrete dimension values, without rebuilding it or running rules.

use std::sync::Arc;

use smallvec::SmallVec;
use tensor_core::{Scalar, Shape};

use super::constants::fold_constant;
use super::graph_utils::{eliminate_dead_nodes, map_graph_dims, map_node_shapes};
use super::shape_bucket::evaluate_dim;
use crate::ir::{BitwiseEq, IrGraph, Node, Op, infer_type, validate_shape};
use crate::transform::append_dim_values_to_error;
use crate::{Dim, Error, Result};

type DimValues<'a> = &'a [(&'a str, usize)];

fn to_concrete_dim(dim: Dim, dim_values: DimValues<'_>) -> Dim {
    evaluate_dim(dim, dim_values).map_or_else(Dim::undefined, Dim::from)
}

/// Checks the shape constraints that depend on symbolic dimensions. `ir_graph` must be unoptimized,
/// since the optimizer may remove the node that rejects `dim_values`.
///
/// # Errors
/// Returns the error of the first op that rejects `dim_values`.
pub(crate) fn check_dim_values(ir_graph: &IrGraph, dim_values: DimValues<'_>) -> Result<()> {
    if dim_values.is_empty() {
        return Ok(());
    }
    for node in &ir_graph.nodes {
        let checked = match &node.op {
            // These take their dimensions from an operand, so any values are valid.
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Permute(_) => Ok(()),
            Op::Scan(body) => match to_concrete_dim(body.length, dim_values) {
                length if length.fixed().is_some_and(|length| length >= 0) => {
                    check_dim_values(&body.graph, dim_values)?;
                    Ok(())
                }
                length => {
                    Err(Error::Invalid(format!("loop length must be at least 0, got {length}")))
                }
            },
            Op::Output(_) => check_node_shapes(&Op::Argument(0), node, &[], dim_values),
            op => {
                let operands: SmallVec<_, 3> =
                    node.operands.iter().map(|&x| &ir_graph.nodes[x]).collect();
                check_node_shapes(op, node, &operands, dim_values)
            }
        };
        checked.map_err(|error| attach_source_location(node, &error, dim_values))?;
    }
    Ok(())
}

fn check_node_shapes(
    op: &Op,
    node: &Node,
    operands: &[&Node],
    dim_values: DimValues<'_>,
) -> Result<()> {
    let is_symbolic = |x: &Node| x.shape.iter().any(|dim| dim.fixed().is_none());
    let concrete_op = op.map_dims(|dim| to_concrete_dim(dim, dim_values));
    if !is_symbolic(node) && !operands.iter().any(|x| is_symbolic(x)) && concrete_op == *op {
        return Ok(());
    }
    let concrete = |x: &Node| Node {
        op: Op::Argument(0),
        operands: SmallVec::new(),
        dtype: x.dtype,
        shape: x.shape.iter().map(|&dim| to_concrete_dim(dim, dim_values)).collect(),
        origin: x.origin.clone(),
    };
    let operands: SmallVec<_, 3> = operands.iter().map(|x| concrete(x)).collect();
    let operands: SmallVec<_, 3> = operands.iter().collect();
    infer_type(&concrete_op, &operands, Some(&concrete(node).ty())).map(drop)
}

fn attach_source_location(node: &Node, error: &Error, dim_values: DimValues<'_>) -> Error {
    append_dim_values_to_error(
        Error::Build { origin: node.origin.clone(), reason: error.to_string() },
        dim_values,
    )
}

/// Specializes an optimized graph for `dim_values`, which must have passed [`check_dim_values`],
/// and folds what depends only on them. The result has no `Size`, and its loops' `Dim`s are fixed.
///
/// # Errors
/// If a node that the optimizer added has too many elements.
pub(crate) fn specialize_graph(
    mut ir_graph: IrGraph,
    dim_values: DimValues<'_>,
) -> Result<IrGraph<Shape>> {
    if !dim_values.is_empty() {
        map_graph_dims(&mut ir_graph, &mut |dim| to_concrete_dim(dim, dim_values));
        fold_all_constants(&mut ir_graph, dim_values)?;
    }
    Ok(map_node_shapes(ir_graph, |shape| shape.to_concrete()))
}

fn fold_all_constants(ir_graph: &mut IrGraph, dim_values: DimValues<'_>) -> Result<()> {
    let nodes = &mut ir_graph.nodes[..];
    for id in 0..nodes.len() {
        if let Op::Scan(BitwiseEq(body)) = &mut nodes[id].op {
            fold_all_constants(&mut Arc::make_mut(body).graph, dim_values)?;
        }
        let node = &nodes[id];
        validate_shape(&node.shape)
            .map_err(|error| attach_source_location(node, &error, dim_values))?;
        let value = || {
            fold_constant(nodes, &node.op, node.operands.iter().copied(), (node.dtype, &node.shape))
        };
        nodes[id].op = match node.op {
            Op::Size(len) => {
                Op::Literal(BitwiseEq(Scalar::from(len.fixed().unwrap_or(0)).cast(node.dtype)))
            }
            _ => match value() {
                Some(value) if node.shape.is_empty() => Op::Literal(BitwiseEq(value.to_scalar()?)),
                Some(value) => Op::Constant(BitwiseEq(Arc::new(value))),
                None => continue,
            },
        };
        nodes[id].operands.clear();
    }
    eliminate_dead_nodes(ir_graph);
    Ok(())
}
