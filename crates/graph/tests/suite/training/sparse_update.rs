//! Sparse updates of large embedding tables, whose cost depends only on the rows used.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, assert_error_contains, make_tensor, max_relative_error};

const ROWS: usize = 20_000;

type UpdateRule = for<'g> fn(Gradients<'g>, &mut Params) -> Result<Update<'g>>;

/// Builds a model that gathers from a table twice, and once more in each loop iteration.
fn build_embedding_model(
    dtype: DType,
    update_rule: UpdateRule,
    optimize: bool,
) -> Result<(Program, Params)> {
    let (g, mut params) = (Graph::new(), Params::seeded(4));
    let table = g.parameter(&params.add(
        "table",
        dtype,
        [ROWS, 2, 5],
        Init::Uniform { low: -1.0, high: 1.0 },
    )?);
    let (first, second) = (g.input("first", I64, shape!["n"]), g.input("second", I64, [9, 2]));
    let rows = |indices| table.take(0, indices).cast(F32);
    let (last, _) = g
        .scan([g.zeros(F32, [2, 2, 5])])
        .over([second])
        .run(|h, x| ([(h[0] + rows(x[0])).tanh()], []))?;
    let loss = rows(first).sin().sum(..) * last[0].mean(..) + rows(second).square().mean(..);
    let update = update_rule(Gradients::of(loss, &params)?, &mut params)?;
    Ok((g.program([loss]).with(update).optimize(optimize).compile()?, params))
}

fn run_train_step(program: &Program, params: &mut Params, first: &[i64]) -> Result<Vec<Tensor>> {
    let second: Vec<_> =
        (0..18).map(|index| index * index % 7 * 3000 + first.len() as i64 % 2).collect();
    let [first, second] =
        [Tensor::from_slice(first, [first.len()])?, Tensor::from_vec(second, [9, 2])?];
    program.runner().step(params, [("first", &first), ("second", &second)])
}

#[test]
fn sparse_updates_do_not_materialize_dense_gradient() -> Result<()> {
    let update_rules: [(DType, bool, UpdateRule); 8] = [
        (F32, true, |gradients, params| Sgd::new(0.5).apply(gradients, params)),
        (BF16, true, |gradients, params| Sgd::new(0.5).apply(gradients, params)),
        (F32, true, |gradients, params| AdaGrad::new(0.5).apply(gradients.clip_norm(0.1), params)),
        (F64, true, |gradients, params| AdaGrad::new(0.5).row_wise(true).apply(gradients, params)),
        (F32, true, |gradients, params| {
            Adam::new(0.1).lazy(true).decoupled_decay(0.1).apply(gradients, params)
        }),
        (F32, false, |gradients, params| Adam::new(0.1).apply(gradients, params)),
        (F32, false, |gradients, params| Sgd::new(0.5).apply(gradients.l2(0.1), params)),
        (F32, false, |gradients, params| RmsProp::new(0.01).apply(gradients, params)),
    ];
    for (case, (dtype, is_sparse, update_rule)) in update_rules.into_iter().enumerate() {
        let [mut optimized, mut reference] = [
            build_embedding_model(dtype, update_rule, true)?,
            build_embedding_model(dtype, update_rule, false)?,
        ];
        let plan = optimized.0.on(Device::CPU)?.plan(&[("n", 5)])?;
        assert_eq!(plan.arena_bytes() < ROWS * 10, is_sparse, "case {case}:\n{plan}");
        for first in [&[5, 0, 5, 19_999, 3000][..], &[], &[7, 8, 7, 9, 10]] {
            for (program, params) in [&mut optimized, &mut reference] {
                run_train_step(program, params, first)?;
            }
        }
        let before = optimized.1.clone();
        assert_error_contains(
            run_train_step(&optimized.0, &mut optimized.1, &[1, 2, 3, 4, ROWS as i64]),
            &["index 20000"],
        );
        assert_eq!(optimized.1.values()?, before.values()?);
        for ((name, actual), (_, expected)) in
            optimized.1.values()?.iter().zip(reference.1.values()?)
        {
            assert!(
                max_relative_error(actual, &expected) < if dtype == BF16 { 1e-2 } else { 1e-4 },
                "case {case}: {name}"
            );
        }
    }
    Ok(())
}

#[test]
fn lazy_adam_and_row_wise_adagrad_follow_their_formulas() -> Result<()> {
    let train = |update_rule: UpdateRule| -> Result<Tensor> {
        let (g, mut params) = (Graph::new(), Params::new());
        let w = g.parameter(&params.add("w", F64, [2, 2], Init::Zeros)?);
        let loss = (w * g.input("slopes", F64, [2, 2])).sum(..);
        let update = update_rule(Gradients::of(loss, &params)?, &mut params)?;
        let mut runner = g.program([loss]).with(update).compile()?.runner();
        for gradient_values in [[1.0, 7.0, 0.0, 0.0], [0.0, 0.0, 0.0, 2.0]] {
            runner.step(&mut params, [("slopes", &make_tensor(&gradient_values, [2, 2]))])?;
        }
        params.value("w")
    };
    // The second row receives its first gradient with the bias corrections of step 2.
    let late = 0.1 / 0.19 / (0.001_f64 / 0.001_999).sqrt();
    assert_close(
        &train(|gradients, params| Adam::new(1.0).lazy(true).apply(gradients, params))?,
        &[-1.0, -1.0, 0.0, -late],
        1e-6,
    );
    let by_rows =
        train(|gradients, params| AdaGrad::new(1.0).row_wise(true).apply(gradients, params))?;
    assert_close(&by_rows, &[-0.2, -1.4, 0.0, -std::f64::consts::SQRT_2], 1e-9);
    Ok(())
}

#[test]
fn lazy_adam_adds_eps_before_bias_correction_like_sparse_adam() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let loss = g.parameter(&params.add("w", F64, [1, 1], Init::Zeros)?).sum(..) * 1e-7;
    let update = Adam::new(1.0).lazy(true).minimize(loss, &mut params)?;
    g.program([]).with(update).compile()?.runner().step(&mut params, NO_INPUTS)?;
    let root_mean_square = 1e-7 * 0.001_f64.sqrt();
    assert_close(&params.value("w")?, &[-root_mean_square / (root_mean_square + 1e-8)], 1e-9);
    Ok(())
}
