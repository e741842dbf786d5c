//! Partial reads and updates of a large tensor make no pass over all of it.

use tensor_graph::ScatterMode::{Add, Max, Replace};
use tensor_graph::prelude::*;
use tensor_graph::{GradientCheck, Plan, Result};

use crate::support::{run_and_cross_check, test_tensor, to_f64_vec};

const TABLE_SHAPE: [usize; 2] = [1000, 8];
const TABLE_BYTES: usize = 1000 * 8 * size_of::<f64>();
const STEP_COUNT: usize = 12;

/// Maps a table and a rank-0 index to the next table.
type Step = for<'g> fn(Expr<'g>, Expr<'g>) -> Result<Expr<'g>>;

fn write_row<'g>(table: Expr<'g>, index: Expr<'g>, row: Expr<'g>) -> Expr<'g> {
    table.scatter_nd(index.unsqueeze(0), row, Replace)
}

const DIFFERENTIABLE_STEPS: [(&str, Step); 7] = [
    ("row", |table, index| Ok(write_row(table, index, table.take(0, index + 1).sin()))),
    ("swap", |table, index| {
        let [first, second] = [index, index + 2].map(|index| table.take(0, index));
        Ok(write_row(write_row(table, index, second.sin()), index + 2, first * second))
    }),
    ("read after the update", |table, index| {
        let updated = write_row(table, index, table.index(0, 1).cos());
        let row = table.take(0, index) * updated.take(0, index + 1) * table.index(0, 2);
        Ok(write_row(updated, index + 1, row))
    }),
    ("duplicate indices", |table, index| {
        let indices = index + index.graph().arange(I64, 5) % 3;
        let rows = table.take(0, indices + index.graph().arange(I64, 5)).sin();
        Ok(table.scatter_nd(indices.unsqueeze(1), rows, Replace))
    }),
    ("add", |table, index| {
        Ok(table.scatter_nd(index.unsqueeze(0), table.take(0, index + 1).sin(), Add))
    }),
    ("block", |table, index| {
        let block = table.dynamic_slice([index + 1, index % 3], [3, 4]).sin();
        Ok(table.dynamic_update_slice(block, [index, index % 2]))
    }),
    ("nested loop", |table, index| {
        let indices = index + index.graph().arange(I64, 9);
        let scan = table.graph().scan([table]).over([indices]);
        Ok(scan.run(|x, i| ([write_row(x[0], i[0], x[0].take(0, i[0] + 1) * 0.5)], []))?.0[0])
    }),
];

const OTHER_STEPS: [(&str, Step); 4] = [
    ("max", |table, index| Ok(table.scatter_nd(index.unsqueeze(0), table.take(0, index + 1), Max))),
    ("update if true", |table, index| {
        let update = || Ok([write_row(table, index, table.take(0, index + 1).sin())]);
        Ok(table.graph().cond(index.less(3), update, || Ok([table]))?[0])
    }),
    ("update if false", |table, index| {
        let update = || Ok([write_row(table, index, table.take(0, index + 1).sin())]);
        Ok(table.graph().cond(index.less(3), || Ok([table]), update)?[0])
    }),
    ("update in both branches", |table, index| {
        let update = |offset| Ok([write_row(table, index, table.take(0, index + offset).sin())]);
        Ok(table.graph().cond(index.less(3), || update(1), || update(2))?[0])
    }),
];

/// Returns `index`, through an op that keeps its loop from becoming scalar code unless `is_scalar`.
fn select_lowering(index: Expr<'_>, is_scalar: bool) -> Expr<'_> {
    if is_scalar { index } else { index.graph().stack([index + 1, index], 0).sort(0).index(0, 0) }
}

fn apply_in_scan<'g, const IS_SCALAR: bool>(table: Expr<'g>, step: Step) -> Result<Expr<'g>> {
    let g = table.graph();
    let scan = g.scan([table]).over([g.arange(I64, STEP_COUNT) % 5]);
    Ok(scan
        .try_run(|table, index| Ok(([step(table[0], select_lowering(index[0], IS_SCALAR))?], [])))?
        .0[0])
}

fn apply_in_while_loop<'g, const IS_SCALAR: bool>(table: Expr<'g>, step: Step) -> Result<Expr<'g>> {
    let g = table.graph();
    let looped = g.while_loop([table, g.scalar(I64, 0)]).at_most(STEP_COUNT + 3);
    Ok(looped.run(
        |x| x[1].less(STEP_COUNT as i64),
        |x| Ok([step(x[0], select_lowering(x[1] % 5, IS_SCALAR))?, x[1] + 1]),
    )?[0])
}

type Loop = for<'g> fn(Expr<'g>, Step) -> Result<Expr<'g>>;

const LOOPS: [Loop; 4] = [
    apply_in_scan::<false>,
    apply_in_scan::<true>,
    apply_in_while_loop::<false>,
    apply_in_while_loop::<true>,
];

/// Checks `outputs` against the interpreter, and returns their plan.
fn check_and_plan(outputs: &[Expr<'_>]) -> Result<Plan> {
    run_and_cross_check(outputs, &[("table", &test_tensor(&TABLE_SHAPE, 0))]);
    outputs[0].graph().program(outputs).device(Device::CPU).compile()?.plan(&[])
}

/// Returns the instructions that write a whole table, other than those that can work in place.
fn list_table_passes(plan: &Plan) -> Vec<String> {
    let is_table_pass = |line: &&str| {
        let Some((outputs, call)) = line.split_once(" = ") else { return false };
        let is_update = ["scatter(", "in_", "if(", "while("].iter().any(|x| call.starts_with(x));
        !is_update && ["1000,8)", "(8000"].iter().any(|shape| outputs.contains(shape))
    };
    plan.to_string().lines().filter(is_table_pass).map(str::to_owned).collect()
}

#[track_caller]
fn assert_no_table_pass_in_loops(name: &str, plan: &Plan) {
    assert!(!list_table_passes(plan).iter().any(|line| line.starts_with(' ')), "{name}:\n{plan}");
}

#[test]
fn loop_updates_its_carry_in_place() -> Result<()> {
    for (name, step) in DIFFERENTIABLE_STEPS.into_iter().chain(OTHER_STEPS) {
        for apply in LOOPS {
            let g = Graph::new();
            let plan = check_and_plan(&[apply(g.input("table", F64, TABLE_SHAPE), step)?])?;
            assert_no_table_pass_in_loops(name, &plan);
            // The carry's only copy is the output.
            assert!(plan.arena_bytes() < TABLE_BYTES, "{name}:\n{plan}");
        }
    }
    Ok(())
}

#[test]
fn gradient_of_loop_updates_its_carry_in_place() -> Result<()> {
    for (name, step) in DIFFERENTIABLE_STEPS {
        for apply in LOOPS {
            let g = Graph::new();
            let table = g.input("table", F64, TABLE_SHAPE);
            let plan = check_and_plan(&[apply(table, step)?.square().sum(..).grad(table)?])?;
            assert_no_table_pass_in_loops(name, &plan);
            assert!(plan.arena_bytes() < 3 * TABLE_BYTES, "{name}:\n{plan}");
        }
    }
    Ok(())
}

#[test]
fn derivatives_of_partial_updates_match_finite_differences() -> Result<()> {
    for (_, step) in DIFFERENTIABLE_STEPS.into_iter().chain(OTHER_STEPS).filter(|x| x.0 != "max") {
        let table = test_tensor(&[600, 8], 0);
        GradientCheck::new().order(2).run(&[table], |x| {
            x[0].graph().define("steps", || Ok(apply_in_scan::<true>(x[0], step)?.narrow(0, 0, 16)))
        })?;
    }
    Ok(())
}

#[test]
fn branch_that_updates_a_value_leaves_the_original_unchanged() -> Result<()> {
    // Rows 2 and 4 take the true and the false branch. Each entry is the row that is copied.
    for ((name, step), sources) in
        OTHER_STEPS[1..].iter().zip([[Some(3), None], [None, Some(5)], [Some(3), Some(6)]])
    {
        for (row, source) in [2, 4].into_iter().zip(sources) {
            let (g, table) = (Graph::new(), test_tensor(&TABLE_SHAPE, 0));
            let negated = -g.input("table", F64, TABLE_SHAPE);
            let updated = step(negated, g.input("row", I64, shape![]))?;
            let inputs = [("table", &table), ("row", &Tensor::scalar(row as i64))];
            let difference = to_f64_vec(&run_and_cross_check(&[updated - negated], &inputs)[0]);
            let table = to_f64_vec(&table);
            for (index, actual) in difference.into_iter().enumerate() {
                let expected = source.filter(|_| index / 8 == row).map_or(0.0, |source: usize| {
                    table[index] - table[source * 8 + index % 8].sin()
                });
                assert!((actual - expected).abs() < 1e-12, "{name}, row {row}, element {index}");
            }
        }
    }
    Ok(())
}

#[test]
fn gradient_of_many_partial_reads_makes_few_passes() -> Result<()> {
    let g = Graph::new();
    let table = g.input("table", F64, TABLE_SHAPE);
    let rows = table.index(0, 0).abs().cast(I64);
    let loss = (0..20).fold(g.scalar(F64, 1.0), |state, step| {
        let window = table.narrow(0, step, 3) * table.take(0, rows.index(0, 0) + step);
        (window.sum(..) + state).sin()
    });
    let plan = check_and_plan(&[loss.grad(table)?])?;
    assert!(list_table_passes(&plan).len() <= 1, "{plan}");
    Ok(())
}
