//! Symbolic dimensions: their algebra, and how runs resolve them.

use tensor_core::Rng;
use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, make_vector, run_and_cross_check, test_tensor, to_f64_vec,
};

const NAMES: [&str; 2] = ["n", "a \"long\" name, + 1"];

/// Returns a random expression and its value in plain arithmetic, or `None` on division by zero.
fn generate_random_dim(rng: &mut Rng, values: [i64; 2], depth: usize) -> (Dim, Option<i64>) {
    if depth == 0 {
        let choice = rng.below(9);
        let number = choice as i64 - 4;
        return NAMES.get(choice / 2).map_or((number.into(), Some(number)), |&name| {
            (name.into(), Some(values[choice / 2]))
        });
    }
    let [(a, x), (b, y)] =
        [depth - 1, rng.below(depth)].map(|depth| generate_random_dim(rng, values, depth));
    let both = x.zip(y);
    match rng.below(6) {
        0 => (a + b, both.map(|(x, y)| x + y)),
        1 => (a - b, both.map(|(x, y)| x - y)),
        2 => (a * b, both.map(|(x, y)| x * y)),
        3 => (
            a / b,
            both.filter(|&(_, y)| y != 0).map(|(x, y)| (x as f64 / y as f64).floor() as i64),
        ),
        4 => (a.min(b), both.map(|(x, y)| x.min(y))),
        _ => (a.max(b), both.map(|(x, y)| x.max(y))),
    }
}

#[test]
fn dim_simplification_preserves_value_and_round_trips_through_text() {
    let mut rng = Rng::seeded(1);
    for _ in 0..3000 {
        let values = [rng.below(7) as i64, rng.below(20) as i64];
        let (dim, Some(expected)) = generate_random_dim(&mut rng, values, 3) else { continue };
        let value_of = |name: &str| Some(values[NAMES.iter().position(|&known| known == name)?]);
        assert_eq!(dim.evaluate(&value_of), Some(expected), "{dim} at {values:?}");
        assert_eq!(dim.to_string().parse::<Dim>().unwrap(), dim);
    }
}

#[test]
fn equal_dims_are_canonical_and_overflowing_dims_are_undefined() {
    let (n, m) = (Dim::from("n"), Dim::from("m"));
    assert_eq!((n + 1) * (n - 1), n * n - 1);
    assert_eq!((n * m * 6 + m * 2) / (m * 2), n * 3 + 1);
    assert_eq!((n + 5) / 2, (n + 1) / 2 + 2);
    assert_eq!((n.min(m), n.min(i64::MAX), n.max(n - 1)), (m.min(n), n, n));
    let doubling = (0..100).fold(n, |len, _| len.min(m) + len.max(7));
    for undefined in [n / 0, Dim::from(i64::MAX) + 1, doubling] {
        assert_eq!(undefined.evaluate(&|_| Some(1)), None);
    }
    for text in ["", "n +", "min(n)", "\"n", "n m", &"min(".repeat(10_000)] {
        assert_error_contains(text.parse::<Dim>(), &["as a dimension"]);
    }
}

#[test]
fn one_runner_handles_any_symbolic_dim_value() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n", 2, 3]);
    let (_, sums) = g
        .scan([g.zeros(F64, [2, 3])])
        .over([x])
        .run(|sum, row| ([sum[0] + row[0]], [sum[0] + row[0]]))?;
    let rows = x.reshape([-1, 3]);
    assert_eq!(rows.shape()?, shape![Dim::from("n") * 2, 3]);
    let mut runner = g.program([rows, x.mean(0).sum(..), sums[0], x.cumsum(0)]).compile()?.runner();
    for n in [1, 4, 1, 0] {
        let point = test_tensor(&[n, 2, 3], 0);
        let actual = runner.run(&Params::new(), [("x", &point)])?;
        assert_eq!(actual[0], point.reshape([2 * n, 3])?);
        assert_close(&actual[1], &[to_f64_vec(&point).iter().sum::<f64>() / n as f64], 1e-14);
        assert_close(&actual[2], &to_f64_vec(&actual[3]), 1e-14);
    }
    Ok(())
}

#[test]
fn one_shape_bucket_handles_empty_and_unit_axes() {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n", 3]);
    let (inner, count) = (x.slice(0, 4..), x.dim(0) - 4);
    let weights = g.arange(F64, count).unsqueeze(1).exp() / count;
    let padded = (inner * weights).pad(0, count, 1, Padding::Constant(0.0));
    let square = inner.matmul(inner.t()).softmax(1).sum(0);
    let (last, _) =
        g.scan([x.sum(0)]).over([inner]).run(|s, row| ([(s[0] * row[0]).sin()], [])).unwrap();
    let loss = padded.sin().sum(..) + square.square().sum(..) + last[0].sum(..);
    for n in [4, 5, 6, 15] {
        run_and_cross_check(
            &[padded, square, loss.grad(x).unwrap()],
            &[("x", &test_tensor(&[n, 3], 0))],
        );
    }
}

#[test]
fn conv_supports_symbolic_batch_and_spatial_dims() -> Result<()> {
    let point = test_tensor(&[2, 1, 7, 6], 0);
    let [symbolic, fixed] = [shape!["n", 1, "h", "w"], shape![2, 1, 7, 6]].map(|shape| {
        let g = Graph::new();
        let (x, w) = (g.input("x", F64, shape), g.constant(&test_tensor(&[2, 1, 3, 3], 1)));
        let y = x.conv(w, Sliding::new().stride(2).padding(1)).conv_transpose(w, Sliding::new());
        run_and_cross_check(&[y, y.square().sum(..).grad(x).unwrap()], &[("x", &point)])
    });
    assert_eq!(symbolic, fixed);
    Ok(())
}

#[test]
fn symbolic_dims_are_solved_from_input_shapes_and_validated() -> Result<()> {
    let (g, n, params) = (Graph::new(), Dim::from("n"), Params::new());
    let edges = g.input("edges", F64, [n * 2 + 1]);
    let cells = g.input("cells", F64, [n]);
    let [one, three, four] = [1, 3, 4].map(|len| test_tensor(&[len], 0));

    let mut alone = g.program([edges.sum(0) * 0.0 + n]).compile()?.runner();
    assert_close(&alone.run(&params, [("edges", &three)])?[0], &[1.0], 0.0);
    assert_error_contains(
        alone.run(&params, [("edges", &four)]),
        &["`edges` must be f64(2*n + 1), got f64(4)"],
    );

    let mut both = g.program([edges.sum(0) + cells.sum(0)]).compile()?.runner();
    both.run(&params, [("edges", &three), ("cells", &one)])?;
    let conflict = both.run(&params, [("edges", &three), ("cells", &four)]);
    assert_error_contains(conflict, &["`edges` must be", "`n` is 4 from axis 0 of input `cells`"]);

    let mut only_length = g.program([g.arange(F64, n)]).compile()?.runner();
    assert_eq!(only_length.run(&params, [("cells", &three)])?, [make_vector(&[0.0, 1.0, 2.0])]);
    assert_error_contains(g.program([g.arange(F64, "k")]).compile(), &["dimension `k`"]);
    Ok(())
}

#[test]
fn symbolic_shape_constraints_are_checked_on_each_run() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let invalid_cases: [(Expr<'_>, &[&str]); 4] = [
        (x.reshape([-1, 2]), &["reshape", "(3) to (1,2)"]),
        (x.narrow(0, 0, 4), &["narrow", "0..4"]),
        (x.chunks::<2>(0)[0], &["split"]),
        (
            x.reshape([1, 1, -1]).max_pool(4, Sliding::new()),
            &["max_pool", "exceeds the padded input"],
        ),
    ];
    for (y, fragments) in invalid_cases {
        let mut runner = g.program([y]).compile()?.runner();
        runner.run(&Params::new(), [("x", &test_tensor(&[4], 0))])?;
        let short = runner.run(&Params::new(), [("x", &test_tensor(&[3], 0))]);
        assert_error_contains(short, &[fragments, &["n = 3", file!()]].concat());
    }
    Ok(())
}

#[test]
fn dimension_names_are_freed_unless_a_program_uses_them() -> Result<()> {
    let mut runner = {
        let g = Graph::new();
        let x = g.input("x", F32, shape![Dim::from("retained") * 2, 3]);
        g.program([x.flatten(0).slice(0, 1..).sum(..)]).compile()?.runner()
    };
    let mut check_sum = |row_count: usize| -> Result<()> {
        let sums = runner.run(&Params::new(), [("x", &Tensor::ones(F32, [row_count, 3])?)])?;
        assert_eq!(sums[0].item::<f32>()?, (3 * row_count - 1) as f32);
        Ok(())
    };
    check_sum(8)?;
    let (unused, mut names) = (Dim::from("unused"), Vec::new());
    for request in 0..40_000 {
        let dim = Dim::from(&*format!("request_{request}"));
        Graph::new().input("x", F32, [dim]).shape()?;
        names.extend(dim.name().as_ref().map(std::sync::Arc::downgrade));
    }
    let allocated_count = names.iter().filter(|name| name.strong_count() > 0).count();
    assert!((8000..20_000).contains(&allocated_count), "{allocated_count} names are allocated");
    check_sum(10)?;
    assert_error_contains(Graph::new().input("x", F32, [unused]).shape(), &["undefined"]);
    Ok(())
}
