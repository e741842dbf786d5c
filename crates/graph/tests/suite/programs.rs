//! Graph construction, node interning, runs and training steps.

use std::sync::Arc;

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::derivatives::Cube;
use crate::support::{
    assert_close, assert_error_contains, make_vector, run_and_cross_check, test_tensor, to_f64_vec,
};

#[test]
fn only_equal_nodes_are_interned() {
    let g = Graph::new();
    let (a, b) = (g.input("a", F64, [2]), g.input("b", F64, [2]));
    assert!((a * b + 1.0).is(a * b + 1.0) && a.is(g.input("a", F64, [2])));
    assert!(!a.softmax(0).is(a.log_softmax(0)) && !g.uniform(F64, [2]).is(g.uniform(F64, [2])));
    assert!(!g.scalar(F64, 0.0).is(g.scalar(F64, -0.0)));
    let mut long = vec![0.0; 1000];
    let first = g.constant(&make_vector(&long));
    assert!(first.is(g.constant(&make_vector(&long))));
    long[999] = 1.0;
    assert!(!first.is(g.constant(&make_vector(&long))));
    let actual = run_and_cross_check(
        &[a * b],
        &[("a", &make_vector(&[1.0, 2.0])), ("b", &make_vector(&[3.0, 4.0]))],
    );
    assert_eq!(actual, [make_vector(&[3.0, 8.0])]);
}

#[test]
fn invalid_op_poisons_dependents_and_reports_source_location() {
    let (g, other) = (Graph::new(), Graph::new());
    let (x, n) = (g.input("x", F32, shape!["n", 3]), g.input("n", I64, [2]));
    let (invalid, line) = (x.matmul(x), line!());
    let location = format!("matmul at {}:{line}", file!());
    assert_error_contains((invalid.relu() + x).sum(..).grad(x), &[&location, "(n,3) and (n,3)"]);
    assert_error_contains(g.program([x, invalid.t()]).compile(), &[&location]);

    let image = g.zeros(F32, [1, 2, 3, 3]);
    let invalid_cases: &[(Expr<'_>, &[&str])] = &[
        (x + g.zeros(F32, [2, 3]), &["add", "(n,3) and (2,3)"]),
        (x * x.cast(F64), &["mul", "f32 and f64"]),
        (n * 0.5, &["i64", "0.5"]),
        (n.cast(U8) + 256, &["u8", "256"]),
        (n.exp(), &["exp", "i64"]),
        (n.mean(0), &["mean", "i64"]),
        (x.sum(2), &["sum", "axis 2", "(n,3)"]),
        (x.sum([1, -1]), &["must be distinct"]),
        (n.reshape([3]), &["(2) to (3)"]),
        (n.reshape([-1, -1]), &["reshape"]),
        (n.reshape([-1, 0]), &["reshape"]),
        (x.permute([0, 0]), &["[0, 0]"]),
        (x.narrow(1, 2, 2), &["2..4", "(n,3)"]),
        (x.slice_step(1, .., 0), &["`step` must be nonzero"]),
        (x.chunks::<2>(1)[0], &["split", "must sum"]),
        (x.take(0, x), &["take", "integers"]),
        (g.concat([x, x.t()], 0), &["f32(n,3), f32(3,n)"]),
        (g.concat([], 0), &["must not be empty"]),
        (image.conv(g.zeros(F32, [1, 3, 1, 1]), Sliding::new()), &["conv", "channels"]),
        (image.max_pool(4, Sliding::new()), &["exceeds the padded input"]),
        (image.max_pool(2, Sliding::new().stride(0)), &["positive"]),
        (image.max_pool(2, Sliding::new().padding(usize::MAX)), &["max_pool"]),
        (g.zeros(F32, [1_i64 << 40, 1 << 40]), &["too many elements"]),
        (g.zeros(F32, [x.dim(5)]), &["undefined"]),
        (g.bernoulli(F32, [1], 1.5), &["1.5"]),
        (g.input("x", F64, [1]), &["already declared", "f32(n,3)"]),
        (x + other.input("x", F32, shape!["n", 3]), &["different graphs"]),
        (n.take(0, other.zeros(I64, [1])), &["different graphs"]),
        (g.custom(Arc::new(Cube), [x]), &["custom", "one f64 tensor"]),
        (g.group("head", || x.squeeze(1)), &["squeeze in `head`"]),
    ];
    for (expr, fragments) in invalid_cases {
        assert_error_contains(expr.shape(), &[fragments, &[file!()][..]].concat());
    }
}

#[test]
fn outputs_are_not_overwritten_by_later_runs() -> Result<()> {
    let g = Graph::new();
    let a = g.input("a", F64, [2]);
    let mut runner = g.program([a * a, a * a + 10.0, a]).compile()?.runner();
    let first = runner.run(&Params::new(), [("a", &make_vector(&[2.0, 3.0]))])?;
    runner.run(&Params::new(), [("a", TensorView::from_slice(&[5.0, 6.0], [2])?)])?;
    assert_eq!(first, [[4.0, 9.0], [14.0, 19.0], [2.0, 3.0]].map(|values| make_vector(&values)));
    Ok(())
}

#[test]
fn step_reads_pre_update_values_and_is_atomic_on_failure() -> Result<()> {
    for optimize in [true, false] {
        let (g, mut params) = (Graph::new(), Params::new());
        let a = g.parameter(&params.add("a", F64, [2], Init::Ones)?);
        let b = g.parameter(&params.add("b", F64, [2], Init::Zeros)?);
        let labels = g.input("labels", I64, shape!["n"]);
        let (picked, line) = ((a + 2.0).take(0, labels), line!());
        let swap = Update::new().assign(a, b).assign(b, a + picked.sum(..));
        let mut runner = g.program([a]).with(swap).optimize(optimize).compile()?.runner();
        let [valid, invalid] = [1_i64, 7].map(|label| Tensor::from_slice(&[label], [1]).unwrap());

        assert_eq!(runner.step(&mut params, [("labels", &valid)])?, [make_vector(&[1.0, 1.0])]);
        let location = format!("take at {}:{line}", file!());
        assert_error_contains(
            runner.step(&mut params, [("labels", &invalid)]),
            &[&location, "7", "`labels`"],
        );
        assert_error_contains(
            runner.step(&mut params, NO_INPUTS),
            &["`labels` is missing", "i64(n)"],
        );
        assert_error_contains(
            runner.step(&mut params, [("label", &valid)]),
            &["`label` is unknown", "`labels`"],
        );
        assert_error_contains(runner.step(&mut params, [("labels", &valid); 2]), &["twice"]);
        assert_error_contains(
            runner.step(&mut params, [("labels", &make_vector(&[1.0]))]),
            &["i64(n), got f64(1)"],
        );
        params.freeze(|name| name == "b");
        assert_error_contains(runner.step(&mut params, [("labels", &valid)]), &["`b` is frozen"]);
        runner.run(&params, [("labels", &valid)])?;
        let values: Vec<_> =
            params.values().unwrap().iter().flat_map(|(_, value)| to_f64_vec(value)).collect();
        assert_eq!((values, params.steps()), (vec![0.0, 0.0, 4.0, 4.0], 1));

        let mut others = Params::new();
        assert_error_contains(runner.run(&others, [("labels", &valid)]), &["`a` is missing"]);
        others.add("a", F32, [2], Init::Ones)?;
        assert_error_contains(
            runner.run(&others, [("labels", &valid)]),
            &["`a` must be f64(2), got f32(2)"],
        );
    }
    Ok(())
}

#[test]
fn invalid_assignments_are_rejected() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", F64, [2], Init::Ones)?);
    let compile = |update| g.program([]).with(update).compile();
    assert_error_contains(
        compile(Update::new().assign(w, w.sum(0))),
        &["`w` has type f64(2)", "f64()"],
    );
    assert_error_contains(
        compile(Update::new().assign(w.sin(), w)),
        &["must be a parameter", "sin"],
    );
    assert_error_contains(compile(Update::new().assign(w, -w).assign(w, w)), &["two values"]);
    assert_error_contains(params.add("w", F64, [2], Init::Ones), &["`w` already exists"]);
    assert_error_contains(params.set("w", make_vector(&[1.0])), &["f64(2), got f64(1)"]);

    g.assign(w, w + 1.0);
    g.assign(w, g.assigned(w) * 3.0);
    let before = params.clone();
    compile(g.assignments())?.runner().step(&mut params, NO_INPUTS)?;
    assert_eq!(
        [before.value("w").unwrap(), params.value("w").unwrap()],
        [make_vector(&[1.0; 2]), make_vector(&[6.0; 2])]
    );
    Ok(())
}

#[test]
fn threads_share_one_program_and_one_set_of_parameters() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", F64, [3, 3], Init::Constant(2.0))?);
    let program = g.program([g.input("x", F64, shape!["n", 3]).matmul(w).sum(..)]).compile()?;
    drop(g);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (program, params) = (&program, &params);
            scope.spawn(move || {
                let mut runner = program.runner();
                for n in thread..thread + 20 {
                    let actual = runner.run(params, [("x", &Tensor::ones(F64, [n, 3]).unwrap())]);
                    assert_close(&actual.unwrap()[0], &[18.0 * n as f64], 0.0);
                }
            });
        }
    });
    Ok(())
}

#[test]
fn random_ops_match_distributions_and_depend_on_seed_and_step() -> Result<()> {
    const COUNT: usize = 50_000;
    let g = Graph::new();
    let distributions = [
        (g.uniform(F32, [COUNT]), 0.5, 1.0 / 12.0),
        (g.uniform(F64, [COUNT]), 0.5, 1.0 / 12.0),
        (g.normal(F32, [COUNT]), 0.0, 1.0),
        (g.bernoulli(Bool, [COUNT], 0.2), 0.2, 0.16),
    ];
    let mut runner =
        g.program(distributions.map(|distribution| distribution.0)).compile()?.runner();
    let mut params = Params::seeded(1);
    let (first, second) =
        (runner.step(&mut params, NO_INPUTS)?, runner.step(&mut params, NO_INPUTS)?);
    assert_eq!(first, runner.run_seeded(&Params::new(), 1, NO_INPUTS)?);
    let reseeded = runner.run(&Params::seeded(2), NO_INPUTS)?;
    for (i, (_, mean, variance)) in distributions.into_iter().enumerate() {
        let standard =
            |x: &Tensor| to_f64_vec(x).iter().map(|x| (x - mean) / f64::sqrt(variance)).collect();
        let [x, later, other]: [Vec<f64>; 3] = [&first[i], &second[i], &reseeded[i]].map(standard);
        let moment =
            |other: &[f64]| x.iter().zip(other).map(|(a, b)| a * b).sum::<f64>() / COUNT as f64;
        let zeros = [&vec![1.0; COUNT], &x[1..], &x[4096..], &later, &other].map(moment);
        // Five standard errors.
        assert_close(&make_vector(&zeros), &[0.0; 5], 5.0 / (COUNT as f64).sqrt());
        assert!((moment(&x) - 1.0).abs() < 0.035);
    }
    let g = Graph::eager(&params);
    let (bf16_samples, always_one) = (g.uniform(BF16, [COUNT]), g.bernoulli(F32, [COUNT], 1.0));
    assert_eq!(to_f64_vec(&bf16_samples.max(0).value()?), [255.0 / 256.0]);
    assert_eq!(to_f64_vec(&always_one.min(0).value()?), [1.0]);
    Ok(())
}

#[test]
fn scan_resamples_each_iteration_and_gradient_reuses_samples() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [3]);
    let (last, factors) = g.scan([x]).length(2).run(|state, _| {
        let factor = g.uniform(F64, [3]);
        ([state[0] * factor], [factor])
    })?;
    let actual = run_and_cross_check(
        &[factors[0], last[0].sum(..).grad(x)?],
        &[("x", &test_tensor(&[3], 0))],
    );
    let samples = to_f64_vec(&actual[0]);
    assert_ne!(samples[..3], samples[3..]);
    assert_close(&actual[1], &[0, 1, 2].map(|i| samples[i] * samples[i + 3]), 1e-15);
    Ok(())
}

#[test]
fn invalid_scans_are_rejected() -> Result<()> {
    let g = Graph::new();
    let (x, y) = (g.input("x", F64, shape!["n"]), g.input("y", F64, shape!["m"]));
    assert_error_contains(g.scan([x]).run(|x, _| ([x[0]], [])), &["scan", "length", file!()]);
    assert_error_contains(g.scan([]).over([x, y]).run(|_, _| ([], [])), &["(m)", "n rows"]);
    assert_error_contains(
        g.scan([x]).length(2).run(|x, _| ([x[0].sum(0)], [])),
        &["f64(n)", "f64()"],
    );
    assert_error_contains(g.scan([x]).length(2).run(|_, _| ([], [])), &["1 carries, got 0"]);
    let mut escaped = x;
    let (last, _) = g.scan([x]).length(1_i64 << 40).run(|x, _| {
        escaped = x[0].sin();
        ([escaped], [])
    })?;
    assert_error_contains(g.program([escaped]).compile(), &["used outside"]);
    assert!(
        g.program(last)
            .device(Device::CPU)
            .compile()?
            .plan(&[("n", 100)])?
            .to_string()
            .lines()
            .count()
            < 9
    );
    Ok(())
}

#[test]
fn eager_gradients_accumulate_until_reset() -> Result<()> {
    let mut params = Params::new();
    let w = params.add("w", F64, [2], Init::Range { start: 1.0, step: 1.0 })?;
    let frozen = params.insert("frozen", make_vector(&[3.0, 3.0]), ParamKind::Frozen)?;
    for expected in [[6.0, 12.0], [12.0, 24.0]] {
        let g = Graph::eager(&params);
        (g.parameter(&w).square() * g.parameter(&frozen)).sum(..).backward(&mut params)?;
        assert_eq!(params.gradient("w")?, make_vector(&expected));
    }
    assert_error_contains(params.gradient("frozen"), &["`frozen` has no gradient"]);
    params.reset_gradients();
    assert_error_contains(params.gradient("w"), &["`w` has no gradient"]);

    let g = Graph::eager(&params);
    assert_error_contains(g.input("x", F64, [1]).value(), &["eager", "constant"]);
    assert_error_contains(
        (g.parameter(&w).take(0, g.scalar(I64, 2)) + 1.0).shape(),
        &["take", "2", file!()],
    );
    let late = g.parameter(&params.add("late", F64, [2], Init::Ones)?);
    Update::new().assign(late, late + g.parameter(&w)).apply(&mut params)?;
    assert_eq!(params.value("late").unwrap(), make_vector(&[2.0, 3.0]));
    Ok(())
}

#[test]
fn each_eager_pass_resamples_dropout_and_updates_running_statistics() -> Result<()> {
    let mut params = Params::seeded(1);
    let w = params.add("w", F32, [200], Init::Ones)?;
    let norm = BatchNorm::new(&mut params, "norm", 1)?;
    for _ in 0..2 {
        let g = Graph::eager(&params);
        g.set_mode(Mode::Train);
        let normed = norm.forward(g.ones(F32, [2, 1])).sum(..);
        (Dropout::new(0.5).forward(g.parameter(&w)).sum(..) + normed).backward(&mut params)?;
    }
    // If both passes used the same mask, each weight would be kept twice or never.
    assert!(to_f64_vec(&params.gradient("w")?).contains(&2.0));
    assert_close(&params.value("norm.running_mean")?, &[0.19], 1e-6);
    Ok(())
}

#[test]
fn half_precision_sums_do_not_overflow() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F16, [3000]);
    let wide = x.slice(0, ..2) * g.constant(&make_vector(&[-3.0, 3.0])).cast(F16);
    let outputs = [
        x.mean(0),
        x.norm(2.0, 0),
        x.softmax(0).sum(0),
        wide.std(0, 0),
        wide.dot(wide.abs()),
        wide.softmax(0).log().index(0, 0),
        (x - x).normalize(2.0, 0, 1e-12).sum(0),
    ];
    let actual = run_and_cross_check(&outputs, &[("x", &Tensor::full(F16, [3000], 100.0)?)]);
    for (actual, expected) in
        actual.iter().zip([100.0, 100.0 * 3000_f64.sqrt(), 1.0, 300.0, 0.0, -600.0, 0.0])
    {
        assert_close(actual, &[expected], 1e-3);
    }
    Ok(())
}
