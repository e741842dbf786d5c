//! Ties, NaN, zeros and empty axes in cumulative, sort and segment ops, compared with NumPy.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, make_vector, run_and_cross_check, run_in_all_modes,
    test_tensor, to_f64_vec,
};

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

#[test]
fn cumulative_ops_propagate_nan_and_have_gradients_at_zeros() -> Result<()> {
    assert_close(
        &make_vector(&[1.0, 3.0, 2.0, NAN, 9.0]).cummax(0)?,
        &[1.0, 3.0, 3.0, NAN, NAN],
        0.0,
    );
    assert_eq!(
        Tensor::from_vec(vec![16_u8, 15, 2], [3])?.cumprod(0)?.to_vec::<i64>()?,
        [16, 240, 480]
    );
    GradientCheck::new()
        .order(3)
        .run(&[make_vector(&[2.0, 0.0, 3.0, 0.0, 0.5])], |x| x[0].cumprod(0))
}

#[test]
fn quantile_handles_empty_nan_and_infinite_data() -> Result<()> {
    for (values, median) in
        [(&[][..], NAN), (&[1.0, NAN, 2.0], NAN), (&[1.0, INF, INF], INF), (&[1.0, 2.0, INF], 2.0)]
    {
        assert_close(&make_vector(values).median(0)?, &[median], 0.0);
    }
    assert_error_contains(make_vector(&[1.0]).quantile(50.0, 0), &["in [0, 1], got 50"]);
    Ok(())
}

#[test]
fn searchsorted_counts_preceding_elements_at_every_length() -> Result<()> {
    let g = Graph::new();
    let (sorted, values) = (g.input("sorted", F64, shape!["n"]), [-INF, 1.0, 1.5, 2.0, 7.0, NAN]);
    let actual = [Expr::searchsorted, Expr::searchsorted_right]
        .map(|search| search(sorted, g.constant(&make_vector(&values))));
    let all = [0.0, 1.0, 1.0, 1.0, 2.0, 5.0, INF, NAN, NAN];
    for sorted in (0..=all.len()).map(|len| &all[..len]) {
        let counts = |max_ordering| {
            values.map(|x| {
                sorted.iter().filter(|element| element.total_cmp(&x) as i8 <= max_ordering).count()
                    as f64
            })
        };
        let results = run_and_cross_check(&actual, &[("sorted", &make_vector(sorted))]);
        assert_eq!([to_f64_vec(&results[0]), to_f64_vec(&results[1])], [counts(-1), counts(0)]);
        assert_eq!(make_vector(sorted).searchsorted(&make_vector(&values))?, results[0]);
    }
    Ok(())
}

#[test]
fn interp_and_histogram_handle_boundary_values() -> Result<()> {
    let (x, edges) =
        (make_vector(&[-INF, 0.0, 1.0, 2.0, 3.0, 3.5, NAN]), make_vector(&[0.0, 1.0, 3.0]));
    assert_close(
        &x.interp(&edges, &make_vector(&[5.0, 7.0, 1.0]))?,
        &[5.0, 5.0, 7.0, 4.0, 1.0, 1.0, NAN],
        0.0,
    );
    assert_eq!(x.histogram(&edges)?.to_vec::<i64>()?, [1, 3]);
    assert_error_contains(x.histogram(&edges.flip(0)?), &["`edges` must be in increasing order"]);
    assert_error_contains(edges.cast(U8)?.bincount(3), &["index 3 is out of range for length 3"]);
    assert!(make_vector(&[]).roll(0, 3)?.diff(0)?.is_empty());
    Ok(())
}

#[test]
fn invalid_sparse_indices_fail_at_run_time() -> Result<()> {
    let g = Graph::new();
    let ints = |values: &[i32]| g.constant(&Tensor::from_slice(values, [values.len()]).unwrap());
    let csr =
        |starts, columns| Sparse::from_csr([3, 2], ints(starts), ints(columns), g.ones(F64, [2]));
    assert_close(
        &csr(&[0, 0, 2, 2], &[1, 1]).to_dense().value()?,
        &[0.0, 0.0, 0.0, 2.0, 0.0, 0.0],
        0.0,
    );
    assert_error_contains(
        csr(&[0, 2, 1, 2], &[0, 1]).to_dense().value(),
        &["sparse matrix", "out of range"],
    );
    assert_error_contains(
        csr(&[0, 1, 1, 2], &[0, 2]).matmul(g.ones(F64, [2])).value(),
        &["index 2"],
    );
    Ok(())
}

#[test]
fn interpolation_between_equal_values_is_exact() -> Result<()> {
    for dtype in [F32, F64, BF16] {
        let ys = Tensor::full(dtype, [7], 0.1)?;
        let xs = Tensor::from_fn([7], |i| i as f64)?.cast(dtype)?;
        let points = Tensor::from_fn([50], |i| i as f64 * 0.123)?.cast(dtype)?;
        let expected = Tensor::full(dtype, [50], 0.1)?;
        assert_eq!(points.interp(&xs, &ys)?, expected);
        for actual in run_in_all_modes(&[&points, &xs, &ys], |x| {
            let quantiles: Vec<_> =
                (0..50).map(|i| x[2].quantile(f64::from(i) / 49.0, 0)).collect();
            Ok(vec![x[0].interp(x[1], x[2]), x[0].graph().stack(quantiles, 0)])
        })? {
            assert_eq!(actual, [expected.clone(), expected.clone()]);
        }
    }
    assert_eq!(Tensor::from_vec(vec![-3e38_f32, 3e38], [2])?.median(0)?.item::<f32>()?, 0.0);
    Ok(())
}

#[test]
fn searchsorted_matches_interpreter_in_batches_and_scalar_loops() -> Result<()> {
    let g = Graph::new();
    let (tables, values) = (g.input("tables", F64, [3, 11]), g.input("values", F64, [3, 1500]));
    // Rounding creates ties, and the square root creates NaN.
    let [tables, values] = [tables, values].map(|x| (x * 4.0 + 3.0).round().sqrt());
    let (tables, mut outputs) = (tables.sort(1), Vec::new());
    for search in [Expr::searchsorted, Expr::searchsorted_right] {
        let table = tables.index(0, 0);
        outputs.extend(g.vmap([tables, values]).run(|row| {
            let as_integers = search(row[0].is_nan().cast(I32), row[1].is_nan().cast(I32));
            Ok([search(row[0], row[1]), search(table, row[1]), as_integers])
        })?);
        let scan = g.scan_typed(g.scalar(F64, 0.0)).over(values.index(0, 1).slice(0, ..40));
        let (_, counts) = scan.run(|previous, value| {
            let count = search(table, value + previous);
            Ok(((count % 2).cast(F64), count))
        })?;
        outputs.push(counts);
    }
    let inputs = [("tables", &test_tensor(&[3, 11], 0)), ("values", &test_tensor(&[3, 1500], 1))];
    run_and_cross_check(&outputs, &inputs);
    Ok(())
}
