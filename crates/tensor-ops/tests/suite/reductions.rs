//! Reductions, statistics and sorting against reference implementations.

use tensor_core::{DType, Scalar, Tensor};
use tensor_ops::{TensorOps, keep};

use crate::support::{
    TestCase, all_indices, build_reference, check_op, get_element, get_tolerance, reference_sum,
    replace_at_axis, run_random_cases,
};

fn random_axes(case: &mut TestCase, shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).filter(|_| case.random_below(2) == 0).collect()
}

/// Applies `reduce` to the elements along `axes`, in logical order, and keeps the reduced axes.
fn reference_reduce(
    x: &Tensor,
    axes: &[usize],
    dtype: DType,
    reduce: impl Fn(Vec<Scalar>) -> Scalar,
) -> Tensor {
    let kept =
        axes.iter().fold(x.shape().to_vec(), |shape, &axis| replace_at_axis(&shape, axis, 1));
    let covered: Vec<_> = axes.iter().map(|&axis| x.shape()[axis]).collect();
    build_reference(dtype, &kept, |index| {
        let source_index = |inner: Vec<_>| {
            axes.iter()
                .zip(inner)
                .fold(index.to_vec(), |index, (&axis, i)| replace_at_axis(&index, axis, i))
        };
        reduce(all_indices(&covered).map(|inner| get_element(x, &source_index(inner))).collect())
    })
}

/// Orders small values, with NaN last.
fn compare_nan_last(a: &Scalar, b: &Scalar) -> std::cmp::Ordering {
    let key = |x: &Scalar| (x.to::<f64>().is_nan(), x.to::<f64>().min(f64::MAX), x.to::<i64>());
    key(a).partial_cmp(&key(b)).unwrap()
}

/// Samples integer values with ties. Float tensors also contain an occasional NaN.
fn random_tensor_with_ties(
    case: &mut TestCase,
    dtype: DType,
    shape: &[usize],
) -> tensor_core::Result<Tensor> {
    if !dtype.is_float() {
        return case.random_small_integers(dtype, shape);
    }
    let sample = |case: &mut TestCase| {
        if case.random_below(150) == 0 { f64::NAN } else { case.random_below(99) as f64 - 50.0 }
    };
    case.random_tensor(dtype, shape, sample)
}

#[test]
fn sum_and_prod_match_reference() {
    run_random_cases(100, |case| {
        let (dtype, shape) =
            (case.random_dtype(|dtype| dtype != DType::Bool), case.random_shape(0));
        let (x, axes) = (case.random_small_integers(dtype, &shape)?, random_axes(case, &shape));
        let sums = reference_reduce(&x, &axes, dtype.sum_dtype(), |elements| {
            reference_sum(dtype, elements.into_iter())
        });
        check_op!(case, x.sum(keep(&axes[..])), sums);

        let x = case.random_tensor(dtype, &shape, |case| case.choose(&[1, 1, 1, 1, -1, -1, 2]))?;
        let products =
            reference_reduce(&x, &axes, dtype.sum_dtype(), |elements| match dtype.is_float() {
                true => elements.into_iter().map(Scalar::to::<f64>).product::<f64>().into(),
                false => elements.into_iter().map(Scalar::to).fold(1, i64::wrapping_mul).into(),
            });
        check_op!(case, x.prod(keep(&axes[..])), products);
        Ok(())
    });
}

#[test]
fn min_max_argmin_argmax_match_reference() {
    run_random_cases(60, |case| {
        let (dtype, shape) = (case.random_dtype(|_| true), case.random_shape(0));
        let x = random_tensor_with_ties(case, dtype, &shape)?;
        let mut axes = random_axes(case, &shape);
        axes.retain(|&axis| shape[axis] > 0);
        let find = |elements: &[Scalar], is_max: bool| {
            let better = |&a: &usize, &b: &usize| match is_max {
                true => compare_nan_last(&elements[b], &elements[a]),
                false => compare_nan_last(&elements[a], &elements[b]),
            };
            let nan = elements.iter().position(|element| element.to::<f64>().is_nan());
            nan.or((0..elements.len()).min_by(better)).unwrap()
        };
        let value = |is_max| {
            reference_reduce(&x, &axes, dtype, |elements| elements[find(&elements, is_max)])
        };
        let best_index =
            |is_max| reference_reduce(&x, &axes, DType::I64, |t| (find(&t, is_max) as i64).into());
        check_op!(case, x.min(keep(&axes[..])), value(false));
        check_op!(case, x.max(keep(&axes[..])), value(true));
        check_op!(case, x.argmin(keep(&axes[..])), best_index(false));
        check_op!(case, x.argmax(keep(&axes[..])), best_index(true));
        Ok(())
    });
}

#[test]
fn statistics_match_their_definitions() {
    run_random_cases(20, |case| {
        let (dtype, shape) = (case.random_dtype(DType::is_float), case.random_shape(0));
        let x = case.random_tensor(dtype, &shape, |case| case.0.normal())?;
        let (axes, tolerance) = (random_axes(case, &shape), get_tolerance(dtype));
        let kept = || keep(&axes[..]);
        let reference = |formula: &dyn Fn(&[f64]) -> f64| {
            let widened =
                |elements: Vec<Scalar>| elements.into_iter().map(Scalar::to).collect::<Vec<_>>();
            reference_reduce(&x, &axes, dtype, |elements| formula(&widened(elements)).into())
        };
        let sum = |x: &[f64], f: &dyn Fn(f64) -> f64| x.iter().map(|&x| f(x)).sum::<f64>();
        let mean = |x: &[f64]| sum(x, &|x| x) / x.len() as f64;
        let squares = |x: &[f64], centre: f64| sum(x, &|x| (x - centre).powi(2));
        let variance =
            |x: &[f64], correction| squares(x, mean(x)) / x.len().saturating_sub(correction) as f64;
        check_op!(case, x.mean(kept()), reference(&mean), tolerance);
        check_op!(case, x.var(kept(), 1), reference(&|x| variance(x, 1)), tolerance);
        check_op!(case, x.std(kept(), 0), reference(&|x| variance(x, 0).sqrt()), tolerance);
        check_op!(case, x.logsumexp(kept()), reference(&|x| sum(x, &f64::exp).ln()), tolerance);
        let p = case.choose(&[1.0, 2.0, 3.0]);
        check_op!(
            case,
            x.norm(p, kept()),
            reference(&|x| sum(x, &|x| x.abs().powf(p)).powf(1.0 / p)),
            tolerance
        );
        let largest = |x: &[f64]| x.iter().fold(0.0, |largest, x| x.abs().max(largest));
        check_op!(case, x.norm(f64::INFINITY, kept()), reference(&largest));
        Ok(())
    });
}

#[test]
fn cumsum_and_sort_match_reference() {
    run_random_cases(40, |case| {
        let shape: Vec<_> = case.random_shape(1).iter().map(|&len| len.min(70)).collect();
        let (dtype, axis) =
            (case.random_dtype(|dtype| dtype != DType::Bool), case.random_below(shape.len()));
        let x = random_tensor_with_ties(case, dtype, &shape)?;
        let along =
            |index: &[usize], position| get_element(&x, &replace_at_axis(index, axis, position));
        let sums = build_reference(dtype.sum_dtype(), &shape, |i| {
            reference_sum(dtype, (0..=i[axis]).map(|j| along(i, j)))
        });
        check_op!(case, x.cumsum(axis), sums);

        let descending = case.random_below(2) == 0;
        let ranking = |descending: bool, index: &[usize]| {
            let mut ranked: Vec<_> = (0..shape[axis]).map(|j| (j, along(index, j))).collect();
            ranked.sort_by(|(_, a), (_, b)| {
                if descending { compare_nan_last(b, a) } else { compare_nan_last(a, b) }
            });
            ranked[index[axis]]
        };
        if x.len() > 600 {
            return Ok(());
        }
        let sorted_indices = |shape: &[usize], is_descending| {
            build_reference(DType::I64, shape, |i| (ranking(is_descending, i).0 as i64).into())
        };
        let sorted = |shape: &[usize], is_descending| {
            build_reference(dtype, shape, |i| ranking(is_descending, i).1)
        };
        if descending {
            check_op!(case, x.argsort_descending(axis), sorted_indices(&shape, true));
            check_op!(case, x.sort_descending(axis), sorted(&shape, true));
        } else {
            check_op!(case, x.argsort(axis), sorted_indices(&shape, false));
            check_op!(case, x.sort(axis), sorted(&shape, false));
        }
        let k = case.random_below(shape[axis] + 1);
        let (top, (values, indices)) = (replace_at_axis(&shape, axis, k), x.top_k(axis, k)?);
        crate::support::assert_close(&values, &sorted(&top, true), 0.0);
        assert_eq!(indices, sorted_indices(&top, true));
        Ok(())
    });
}

#[test]
fn top_k_on_huge_axis_returns_allocation_error() {
    let huge = Tensor::scalar(1_f32).broadcast_to([1 << 50]).unwrap();
    assert!(huge.top_k(0, 1).unwrap_err().to_string().contains("cannot allocate"));
}

#[test]
fn sort_matches_argsort_on_long_axes() {
    run_random_cases(6, |case| {
        let shape = [case.choose(&[1, 3]), case.choose(&[300, 40_000])];
        let sample: fn(&mut tensor_core::Rng) -> f64 = case.choose(&[
            |rng| rng.normal() * 1e4,
            |rng| (rng.normal() * 9.0).exp() - 1.0,
            |rng| [f64::NEG_INFINITY, -1.0, 7.0, rng.uniform()][rng.below(4)],
        ]);
        let dtype = case.choose(&[DType::F64, DType::F32, DType::I32, DType::U64]);
        let x = case.random_tensor(dtype, &shape, |case| sample(&mut case.0))?;
        assert_eq!(x.sort(1)?, x.gather(1, x.argsort(1)?)?);
        assert_eq!(x.argmax(tensor_ops::keep(1))?, x.argsort_descending(1)?.narrow(1, 0, 1)?);
        Ok(())
    });
}

#[test]
fn argsort_is_stable_and_orders_keys_that_differ_only_in_low_bits() -> tensor_core::Result<()> {
    let mut rng = tensor_core::Rng::seeded(3);
    for len in [2, 200, 3000] {
        let samples =
            (0..len).map(|_| [i64::MIN, 0, i64::MAX - 9][rng.below(3)] + rng.below(9) as i64);
        let keys: Vec<_> = samples.collect();
        let mut expected: Vec<_> = (0..len as i64).collect();
        expected.sort_by_key(|&index| keys[index as usize]);
        assert_eq!(Tensor::from_vec(keys, [len])?.argsort(0)?.to_vec::<i64>()?, expected);
    }
    Ok(())
}
