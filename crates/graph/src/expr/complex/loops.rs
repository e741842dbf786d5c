//! Decomposes a loop over complex values into a loop over their real and imaginary components.

use std::sync::Arc;

use crate::ir::{Body, Op, Type};
use crate::{Expr, Graph, Result};

/// Replaces each complex value with its real and imaginary components.
pub(crate) fn split_complex_values<'g>(values: &[Expr<'g>]) -> Vec<Expr<'g>> {
    let parts = |&x: &Expr<'g>| if x.is_complex() { vec![x.real(), x.imag()] } else { vec![x] };
    values.iter().flat_map(parts).collect()
}

impl Graph {
    /// Builds the outputs of a valid loop from an equivalent loop with real operands and outputs.
    pub(in crate::expr) fn decompose_complex_scan<'g>(
        &'g self,
        body: &Body,
        operands: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let real_index =
            |index: usize| index + operands[..index].iter().filter(|x| x.is_complex()).count();
        let inner = Graph::new();
        inner.set_stabilize(false);
        let exprs = inner.replay_nodes(&body.graph.nodes, |node, _| {
            let Op::Argument(index) = node.op else { return Ok(None) };
            let ty = || Some(Type::new(node.dtype.real(), &node.shape));
            let part = |part| inner.add_op(Op::Argument(real_index(index) + part), &[], ty());
            Ok(Some(if node.dtype.is_complex() { part(0)?.complex(part(1)?) } else { part(0)? }))
        })?;
        let body_outputs: Vec<_> = body.graph.roots().map(|root| exprs[root]).collect();
        let roots = inner.resolve_ids(&split_complex_values(&body_outputs))?;
        let step = inner.extract_subgraph(
            &inner.collect_dependencies(&roots, |_| false),
            &roots,
            |_, node| node.clone(),
        );

        let carries = real_index(body.carry_count);
        let sequences = real_index(body.carry_count + body.sequence_count) - carries;
        let real = Arc::new(Body {
            graph: step,
            carry_count: carries,
            sequence_count: sequences,
            ..*body
        });
        let mut outputs = self.add_scan(real, &split_complex_values(operands))?.into_iter();
        let join_components = |template: &Expr<'_>| {
            let first = outputs.next()?;
            if template.is_complex() { Some(first.complex(outputs.next()?)) } else { Some(first) }
        };
        Ok(body_outputs.iter().filter_map(join_components).collect())
    }
}
