//! Nodes with multiple results, which [`Op::Output`] nodes read.

use crate::ir::Op;
use crate::{Expr, Graph, Result};

impl Graph {
    /// Adds an `op` that [has multiple results](Op::has_multiple_results), and returns them all.
    pub(crate) fn add_results<'g>(
        &'g self,
        op: Op,
        operands: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        match op {
            Op::Scan(body) => self.add_scan(body.0, operands),
            op => self.add_op(op, operands, None)?.read_results(),
        }
    }
}

impl<'g> Expr<'g> {
    /// Returns all results of this node, which has multiple results.
    pub(crate) fn read_results(self) -> Result<Vec<Self>> {
        let g = self.graph;
        let results = (0..self.count_results()?).map(|index| self.apply_op(Op::Output(index), &[]));
        let results = results.collect::<Result<Vec<_>>>()?;
        if let Some(eager) = &g.eager {
            (eager.compute)(g, &g.resolve_ids(&results)?)?;
        }
        Ok(results)
    }

    /// Returns the result count of this node, which has multiple results.
    pub(crate) fn count_results(self) -> Result<usize> {
        let (id, store) = (self.id()?, self.graph.store());
        match &store[id].op {
            Op::Scan(body) => Ok(body.graph.outputs.len()),
            _ => Ok(store[id].infer_result_types(&*store)?.len()),
        }
    }
}
