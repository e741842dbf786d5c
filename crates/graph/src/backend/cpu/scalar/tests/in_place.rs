//! Loops whose carries are updated in memory, and similar ones that must not be.

use super::super::in_place::InPlaceUpdates;
use super::*;
use crate::ScatterMode::{Add, Max, Replace};

/// Maps a table and a rank-0 index to the next table, and to a value to stack.
type Step = for<'g> fn(Expr<'g>, Expr<'g>) -> Result<[Expr<'g>; 2]>;

fn write_row<'g>(table: Expr<'g>, index: Expr<'g>, row: Expr<'g>) -> Expr<'g> {
    table.scatter_nd(index.unsqueeze(0), row, Replace)
}

/// Each step, after whether its carry can be updated in place.
const STEPS: [(bool, Step); 7] = [
    // A view that is defined before the update keeps the old elements.
    (true, |table, index| {
        let first = table.index(0, 0);
        let updated = write_row(table, index, table.take(0, index + 1) + 1.0);
        Ok([updated, first * updated.index(0, 0)])
    }),
    (true, |table, index| {
        let indices = index.graph().stack([index, index, index + 1], 0).unsqueeze(1);
        let rows = table.narrow(0, 0, 3).sin();
        Ok([table.scatter_nd(indices, rows, Add).scatter_nd(indices, -rows, Max), index])
    }),
    (true, |table, index| {
        let update = || Ok([write_row(table, index, table.take(0, index + 1).sin())]);
        let updated = table.graph().cond(index.less(2), update, || Ok([table]))?[0];
        Ok([updated, updated.index(0, 1)])
    }),
    (true, |table, index| {
        let inner = table.graph().scan([table]).length(3);
        let (last, _) = inner.run(|x, _| ([write_row(x[0], index, x[0].index(0, 0) * 1.5)], []))?;
        Ok([last[0], index])
    }),
    (false, |table, index| {
        let updated = write_row(table, index, table.index(0, 1).cos());
        Ok([updated, table.take(0, index) - updated.take(0, index)])
    }),
    (false, |table, index| Ok([write_row(table, index, table.index(0, 1).cos()), table])),
    // The inner loop reads the table as it was before its first iteration.
    (false, |table, index| {
        let inner = table.graph().scan([table]).over([index + table.graph().arange(I64, 3)]);
        let (last, _) = inner.run(|x, i| ([write_row(x[0], i[0] + 1, table.take(0, i[0]))], []))?;
        Ok([last[0], index])
    }),
];

#[test]
fn updated_carries_match_interpreter() -> Result<()> {
    for (seed, (is_in_place, step)) in (0..).zip(STEPS) {
        let g = &Graph::new();
        let mut case = TestCase::new(g, seed);
        let table = case.add_random_input(F64, &[7, 3]);
        let indices = case.add_input(I64, &[6], &[0.0, 1.0, 1.0, 3.0, 0.0, 2.0]);
        let scan = g.scan([table]).over([indices]);
        let (last, stacked) = scan.try_run(|x, i| step(x[0], i[0]).map(|[x, y]| ([x], [y])))?;
        let outputs = [last[0], stacked[0], table];
        case.check_against_interpreter(&outputs)?;

        let graph = case.build_ir_graph(&outputs);
        let is_updated_in_place = |node: &crate::ir::Node<Shape>| matches!(&node.op, Op::Scan(body) if InPlaceUpdates::from_body(body).is_carry_in_buffer(0));
        assert_eq!(graph.nodes.iter().any(is_updated_in_place), is_in_place, "step {seed}");
    }
    Ok(())
}
