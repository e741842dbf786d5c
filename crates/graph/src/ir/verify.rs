//! The IR verifier, which checks the result of each compiler pass in debug builds.

use super::{IrGraph, Node, NodeId, Op, infer_node_type};
use crate::error::ensure;
use crate::{Dims, Error, Result};

/// Checks that operands precede their users, that each node has its inferred type, and that each
/// loop body is valid and matches its loop's operands.
pub(crate) fn verify_graph<S>(graph: &IrGraph<S>) -> Result<()>
where
    for<'a> &'a S: Into<Dims>,
{
    let to_symbolic = |Node { op, operands, dtype, shape, origin }: &Node<S>| Node {
        op: op.clone(),
        operands: operands.clone(),
        dtype: *dtype,
        shape: shape.into(),
        origin: origin.clone(),
    };
    verify_nodes(&Vec::from_iter(graph.nodes.iter().map(to_symbolic)), graph.roots())
}

fn verify_nodes(nodes: &[Node], roots: impl Iterator<Item = NodeId>) -> Result<()> {
    for (id, node) in nodes.iter().enumerate() {
        verify_node(node, &nodes[..id])
            .map_err(|error| Error::Invalid(format!("%{id} = {node}: {error}")))?;
    }
    for root in roots {
        ensure!(root < nodes.len(), "root %{root} is out of range for {} nodes", nodes.len());
        let op = &nodes[root].op;
        ensure!(!op.has_multiple_results(), "root %{root} is a {}, not its output", op.name());
    }
    Ok(())
}

fn verify_node(node: &Node, predecessors: &[Node]) -> Result<()> {
    for &operand in &node.operands {
        ensure!(operand < predecessors.len(), "operand %{operand} does not precede its user");
    }
    if let Op::Scan(body) = &node.op {
        verify_nodes(&body.graph.nodes, body.graph.roots())?;
    }
    infer_node_type(&node.op, &node.operands, predecessors, Some(&node.ty())).map(drop)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::ir::{BitwiseEq, Body};
    use crate::prelude::*;

    const SCAN: NodeId = 2;

    /// Returns `%0 = input, %1 = sin(%0), %2 = scan(%1), %3 = output(%2)`.
    fn build_valid_graph() -> IrGraph {
        let g = Graph::new();
        let scan = g.scan([g.input("x", F32, [3]).sin()]).length(5);
        let (last, _) = scan.run(|carries, _| ([carries[0].cos()], [])).unwrap();
        g.export(&last, &[]).unwrap()
    }

    fn get_body_mut(graph: &mut IrGraph) -> &mut Body {
        let Op::Scan(BitwiseEq(body)) = &mut graph.nodes[SCAN].op else {
            panic!("expected a scan")
        };
        Arc::make_mut(body)
    }

    #[track_caller]
    fn assert_rejected(corrupt: impl FnOnce(&mut IrGraph), expected: &str) {
        let mut graph = build_valid_graph();
        corrupt(&mut graph);
        for result in [verify_graph(&graph), verify_graph(&graph.to_concrete())] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(expected), "expected `{expected}` in `{message}`");
        }
    }

    #[test]
    fn valid_graph_is_accepted() -> Result<()> {
        verify_graph(&build_valid_graph())?;
        verify_graph(&build_valid_graph().to_concrete())
    }

    #[test]
    fn operand_after_its_user_is_rejected() {
        assert_rejected(|graph| graph.nodes[1].operands[0] = 1, "operand %1 does not precede");
        assert_rejected(|graph| graph.nodes[1].operands[0] = 9, "operand %9 does not precede");
    }

    #[test]
    fn type_that_differs_from_inferred_type_is_rejected() {
        assert_rejected(|graph| graph.nodes[1].dtype = F64, "[f32(3)] with result type f64(3)");
        assert_rejected(|graph| graph.nodes[1].shape = shape![4], "with result type f32(4)");
    }

    #[test]
    fn invalid_root_is_rejected() {
        assert_rejected(|graph| graph.outputs[0] = 4, "root %4 is out of range");
        assert_rejected(|graph| graph.assignments.push(("w".into(), SCAN)), "root %2 is a scan");
    }

    #[test]
    fn invalid_loop_body_is_rejected() {
        assert_rejected(|graph| get_body_mut(graph).graph.nodes[1].dtype = F64, "%1 = cos(%0)");
        assert_rejected(
            |graph| get_body_mut(graph).graph.nodes[0].op = Op::Argument(1),
            "the loop body does not match the operands",
        );
    }
}
