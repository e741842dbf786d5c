//! Data-dependent shapes: `to_dim`, `nonzero`, `masked_select` and `unique`.

use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, make_tensor, make_vector, max_relative_error,
    run_and_cross_check, test_tensor, to_f64_vec,
};

#[test]
fn nonzero_masked_select_and_unique_match_numpy() {
    let x = make_tensor(&[2.0, 0.0, f64::NAN, -0.0, 2.0, f64::NAN], [2, 3]);
    let rows = Tensor::from_vec(vec![false, true], [2]).unwrap();
    let expected = [
        make_tensor(&[0.0, 0.0, 0.0, 2.0, 1.0, 1.0, 1.0, 2.0], [4, 2]),
        make_tensor(&[0.0, 2.0, f64::NAN], [1, 3]),
        make_vector(&[0.0, 2.0, f64::NAN]),
        make_vector(&[2.0, 2.0, 2.0]),
        make_tensor(&[1.0, 0.0, 2.0, 0.0, 1.0, 2.0], [2, 3]),
    ];
    fn build_selection_ops<'g>(x: Expr<'g>, rows: Expr<'g>) -> [Expr<'g>; 5] {
        [x.nonzero(), x.masked_select(rows), x.unique(), x.unique_counts().1, x.unique_inverse().1]
    }
    let (g, plain, eager) = (Graph::new(), Graph::new(), Graph::eager(&Params::new()));
    let symbolic = build_selection_ops(
        g.input("x", F64, shape!["n", "m"]),
        g.input("rows", Bool, shape!["n"]),
    );
    let evaluate_constants = |g: &Graph| {
        build_selection_ops(g.constant(&x), g.constant(&rows)).map(|y| y.value().unwrap())
    };
    let direct = [
        x.nonzero().unwrap(),
        x.masked_select(&rows).unwrap(),
        x.unique().unwrap(),
        x.unique_counts().unwrap().1,
        x.unique_inverse().unwrap().1,
    ];
    let compiled = run_and_cross_check(&symbolic, &[("x", &x), ("rows", &rows)]);
    for actual in [&compiled[..], &evaluate_constants(&plain), &evaluate_constants(&eager), &direct]
    {
        for (actual, expected) in actual.iter().zip(&expected) {
            assert_eq!(
                max_relative_error(actual, expected),
                0.0,
                "expected {expected}, got {actual}"
            );
        }
    }
}

#[test]
fn selection_shapes_are_correct_for_empty_and_scalar_inputs() {
    for (shape, value, count) in [(&[0, 2][..], 1, 0), (&[3, 2], 0, 0), (&[], 1, 1), (&[], 0, 0)] {
        let (x, g) = (Tensor::full(F32, shape, value).unwrap(), Graph::new());
        let input = g.input("x", F32, shape);
        let actual = run_and_cross_check(&[input.nonzero(), input.unique()], &[("x", &x)]);
        assert_eq!(actual, [x.nonzero().unwrap(), x.unique().unwrap()]);
        assert_eq!(actual[0].shape()[..], [count, shape.len()]);
        assert_eq!(actual[1].len(), x.len().min(1));
    }
}

#[test]
fn chained_selections_match_reference_with_one_runner() {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let sums = g.scan([g.scalar(F64, 0.0)]).over([x]).run(|s, x| ([s[0] + x[0]], [s[0] + x[0]]));
    let (total, sums) = sums.unwrap();
    let positive = sums[0].masked_select(x.greater(0.0));
    let above = positive.masked_select(positive.greater(positive.mean(..)));
    let mut runner = g.program([above + total[0], sums[0]]).compile().unwrap().runner();
    for len in [7, 0, 1, 40, 7, 300] {
        let x = test_tensor(&[len], len);
        let mut sum = 0.0;
        let pairs: Vec<_> = to_f64_vec(&x)
            .into_iter()
            .map(|x| {
                (
                    {
                        sum += x;
                        sum
                    },
                    x,
                )
            })
            .collect();
        let positive: Vec<_> =
            pairs.iter().filter(|pair| pair.1 > 0.0).map(|pair| pair.0).collect();
        let mean = positive.iter().sum::<f64>() / positive.len() as f64;
        let above: Vec<_> = positive.iter().filter(|&&y| y > mean).map(|y| y + sum).collect();
        let actual = runner.run(&Params::new(), [("x", &x)]).unwrap();
        assert_close(&actual[0], &above, 1e-12);
        assert_eq!(actual[1].len(), len);
    }
}

#[test]
fn masked_select_and_unique_are_differentiable() {
    let check = GradientCheck::new().order(2);
    check
        .run(&[test_tensor(&[3, 4], 0)], |x| x[0].sin().masked_select(x[0].greater(0.0)).softmax(0))
        .unwrap();
    check.run(&[test_tensor(&[5], 1)], |x| x[0].unique().cumsum(0)).unwrap();
}

#[test]
fn only_last_stage_assigns_and_stages_share_random_samples() {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.insert("w", make_vector(&[1.0, 2.0]), ParamKind::State).unwrap());
    let samples = g.uniform(F64, [100]);
    let low = samples.masked_select(samples.less(0.5));
    let len = (g.input("len", I64, shape![]) * w.index(0, 0).cast(I64)).to_dim().unwrap();
    let update = Update::new().assign(w, w + g.ones(F64, [len]).sum(..));
    let mut runner = g.program([low.max(..)]).with(update).compile().unwrap().runner();
    let mut step = |len: i64| runner.step(&mut params, [("len", &Tensor::scalar(len))]);
    assert!(step(3).unwrap()[0].item::<f64>().unwrap() < 0.5);
    assert_error_contains(step(-1), &["to_dim at", "0..=2^56, got -4"]);
    assert_close(&params.value("w").unwrap(), &[4.0, 5.0], 0.0);
}

#[test]
fn data_dependent_dim_may_be_trip_count_but_not_vary_per_iteration() {
    let g = Graph::new();
    let steps = g.input("steps", I32, [1]).to_dim().unwrap();
    let doubled = g.scan([g.ones(F64, [1])]).length(steps).run(|x, _| ([x[0] * 2.0], []));
    let five = Tensor::from_vec(vec![5], [1]).unwrap();
    assert_close(&run_and_cross_check(&doubled.unwrap().0, &[("steps", &five)])[0], &[32.0], 0.0);

    let x = g.input("x", F64, [2, 2]);
    assert_error_contains(
        g.vmap([x]).run(|x| Ok([x[0].nonzero()])),
        &["nonzero at", "or of `vmap`"],
    );
    assert_error_contains(x.to_dim(), &["a single integer, got f64(2,2)"]);
    assert_error_contains(x.masked_select(x).shape(), &["must be bools"]);
    let program = g.program([x.unique()]).compile().unwrap();
    assert_error_contains(program.plan(&[]), &["data-dependent"]);
    let y = g.input("y", F64, [steps]);
    assert_error_contains(g.program([y]).compile(), &["input `y`", "data-dependent"]);
}

#[test]
fn bit_cast_preserves_bits() {
    let g = Graph::new();
    let x = g.input("x", F32, [2]).flip(0);
    let input = Tensor::from_vec(vec![-2.0_f32, 1.0], [2]).unwrap();
    let actual =
        run_and_cross_check(&[x.bit_cast(U32), x.bit_cast(I32).bit_cast(F32)], &[("x", &input)]);
    assert_eq!(actual[0].to_vec::<u32>().unwrap(), [0x3f80_0000, 0xc000_0000]);
    assert_close(&actual[1], &[1.0, -2.0], 0.0);
    assert_error_contains(
        x.bit_cast(I64).shape(),
        &["bit_cast does not accept operands [f32(2)] with result type i64(2)"],
    );
}
