//! Literals, views, outputs, masks, threads and error messages.

use tensor_core::{DType, Init, Result, Rng, Tensor, TensorView, TensorViewMut};
use tensor_ops::{Padding, ScatterMode, TensorOps, concat, keep, mask};

use crate::support::{
    assert_close, assert_error_contains, run_random_cases, to_f64_vec, vector_tensor,
    with_thread_count,
};

#[test]
fn methods_dispatch_to_expected_ops() -> Result<()> {
    let (x, n) = (vector_tensor(&[-3.0, 2.0, 5.0]), vector_tensor(&[-3, 2, 5]));
    let table = [
        (x.rem(2), [-1, 0, 1]),
        (x.modulo(2), [1, 0, 1]),
        (n.div(2), [-1, 1, 2]),
        (n.cube(), [-27, 8, 125]),
        (n.xor(1), [-4, 3, 4]),
        (x.add_scaled(2.0, &x), [-9, 6, 15]),
        (x.less(2), [1, 0, 0]),
        (x.less_equal(2), [1, 1, 0]),
        (x.greater(2), [0, 0, 1]),
        (x.greater_equal(2), [0, 1, 1]),
        (x.not_equal(2), [1, 0, 1]),
        (x.equal(2)?.select(7, &n), [-3, 7, 5]),
        (x.sqrt()?.is_nan(), [1, 0, 0]),
        (x.sub(2)?.recip()?.is_finite(), [1, 0, 1]),
        (n.map(|n: i32| n.unsigned_abs()), [3, 2, 5]),
        (x.normalize(f64::INFINITY, 0, 0.0)?.mul(10), [-6, 4, 10]),
        (x.normalize(2.0, 0, 8.0)?.mul(8), [-3, 2, 5]),
        (n.outer(vector_tensor(&[1, -2]))?.max_abs(1..), [6, 4, 10]),
        (n.sub(2)?.outer(vector_tensor(&[0, 1]))?.any(-1), [1, 0, 1]),
    ];
    for (actual, expected) in table {
        assert_eq!(to_f64_vec(&actual?), expected.map(f64::from));
    }
    assert!(x.all_finite()? && !x.log()?.all_finite()?);
    Ok(())
}

#[test]
fn write_to_scales_and_accumulates_into_borrowed_output() -> Result<()> {
    let (values, mut memory) = ([1.0_f32, 2.0, 3.0, 4.0], [f32::NAN, 7.0, f32::NAN, 7.0]);
    let x = TensorView::from_slice(&values, [2, 2])?;
    let mut column = TensorViewMut::from_slice(&mut memory, [2, 2])?.index(1, 0)?;
    x.write_to(&mut column).scaled(2.0, 0.0).sum(1)?;
    x.write_to(&mut column).scaled(10.0, 0.5).sum(0)?;
    column.in_place().add_scaled(-1.0, x.index(0, 0)?)?;
    assert_eq!(memory, [42.0, 7.0, 65.0, 7.0]);
    Ok(())
}

#[test]
fn in_place_ops_preserve_clones_and_read_old_values() -> Result<()> {
    let original = Tensor::from_vec(vec![1, 2, 3, 4], [2, 2])?;
    let mut x = original.clone();
    x.in_place().matmul(&original)?;
    x.in_place().sort_descending(1)?;
    assert_eq!(
        (x.to_vec::<i32>()?, original.to_vec::<i32>()?),
        (vec![10, 7, 22, 15], vec![1, 2, 3, 4])
    );

    let before = x.to_tensor()?;
    assert_error_contains(x.in_place().div(vector_tensor(&[1, 0])), "division by zero");
    assert_error_contains(x.in_place().scatter(0, &original, 0, ScatterMode::Add), "index 2");
    assert_eq!(x, before);
    Ok(())
}

#[test]
fn errors_name_the_op_and_the_cause() -> Result<()> {
    let (x, bytes) = (Tensor::zeros(DType::F32, [2, 3])?, vector_tensor(&[1_u8]));
    let table = [
        (
            x.add(x.t()),
            "add: dimensions must be equal or 1, aligned from the last axis, got (2,3) and (3,2)",
        ),
        (x.add(&bytes), "add: expected dtype f32, got u8"),
        (bytes.add(300), "u8 cannot hold the number 300"),
        (bytes.mul(0.5), "u8 cannot hold the number 0.5"),
        (bytes.exp(), "exp is not defined for u8"),
        (bytes.mean(..), "mean is not defined for u8"),
        (x.xor(&x), "xor is not defined for f32"),
        (vector_tensor(&[2]).pow(-1), "exponent cannot be negative, got -1"),
        (x.sum(2), "sum: axis 2 is out of range for rank 2"),
        (x.sum([1, -1]), "`axes` must be distinct, got [1, -1]"),
        (x.narrow(0, 0, 0)?.max(0), "max: the reduced axes must not be empty"),
        (x.matmul(&x), "got (2,3) and (2,3)"),
        (x.take(1, vector_tensor(&[3])), "take: index 3 is out of range for length 3"),
        (x.take(1, -1), "take: index -1 is out of range"),
        (x.gather(0, &x), "gather: expected dtype i64, got f32"),
        (bytes.one_hot(DType::F32, 1), "one_hot: index 1 is out of range"),
        (x.norm(0.0, ..), "`p` must be positive, got 0"),
        (x.repeat(0, usize::MAX), "overflows"),
        (x.pad(0, usize::MAX, 1, Padding::Edge), "overflows"),
        (concat(&[&x, &x.t()], 0), "may differ only along axis 0"),
    ];
    table.into_iter().for_each(|(result, message)| assert_error_contains(result, message));
    assert_error_contains(x.write_to(&mut x.clone()).sum(0), "sum: the result and the output");
    assert_error_contains(x.top_k(0, 3), "axis 0 must have at least 3 elements");
    assert_error_contains(x.split(1, &[1, 1]), "must sum to the size of axis 1");
    Ok(())
}

#[test]
fn masks_have_expected_values_and_rates() -> Result<()> {
    let rng = &mut Rng::seeded(1);
    let dropout = to_f64_vec(&mask::dropout(DType::F32, [10_000], 0.2, rng)?);
    let zeros = dropout.iter().filter(|&&value| value == 0.0).count();
    assert!((1850..2150).contains(&zeros) && dropout.iter().all(|v| [0.0, 1.25].contains(v)));
    assert_eq!(mask::dropout(DType::F64, [3], 0.0, rng)?, vector_tensor(&[1.0; 3]));
    assert_eq!(mask::dropout(DType::F64, [3], 1.0, rng)?, vector_tensor(&[0.0; 3]));
    assert_error_contains(
        mask::dropout(DType::F32, [1], 1.5, rng),
        "`p` must be in [0, 1], got 1.5",
    );

    let [new, old] = mask::zoneout(DType::I32, [10_000], 0.2, rng)?;
    assert_eq!(new.add(&old)?, vector_tensor(&[1; 10_000]));
    assert!((1850..2150).contains(&old.sum(..)?.item::<i64>()?));

    let lengths = vector_tensor(&[2, 0]);
    assert_eq!(mask::length(DType::U8, &lengths, 3)?.to_vec::<u8>()?, [1, 1, 0, 0, 0, 0]);
    assert_eq!(mask::padding(DType::U8, &lengths, 3)?.to_vec::<u8>()?, [0, 0, 1, 1, 1, 1]);
    assert_error_contains(
        mask::length(DType::U8, &lengths, 1),
        "`lengths` must be in 0..=1, got 2",
    );
    Ok(())
}

/// Returns the reference for a multithreaded call is the same call on slices that are too small to
/// split.
#[test]
fn parallel_ops_match_serial_ops_on_slices() {
    type Op = fn(&Tensor) -> Result<Tensor>;
    let ops: [Op; 8] = [
        |x| x.copy_as(DType::I16),
        |x| x.sub(x.flip(1)?),
        |x| x.sum(keep(1)),
        |x| x.sum(keep([1, 2])),
        |x| x.argmax(keep(2)),
        |x| x.cumsum(1),
        |x| x.take(1, Tensor::from_fn([x.shape()[1]], |i| (i / 2) as i64)?),
        |x| x.scatter(1, x.abs()?.cast(DType::I64)?, x, ScatterMode::Add),
    ];
    run_random_cases(2, |case| {
        let shape = case.choose(&[[3, 9, 3001], [3, 3001, 9], [900, 5, 17]]);
        let dtype = case.choose(&[DType::F32, DType::I32]);
        let (x, slice_len) = (case.random_small_integers(dtype, &shape)?, shape[0] / 3);
        for op in ops {
            let slices: Vec<_> = (0..3)
                .map(|i| op(&x.narrow(0, i * slice_len, slice_len)?))
                .collect::<Result<_>>()?;
            assert_close(&op(&x)?, &concat(&slices, 0)?, 0.0);
        }
        Ok(())
    });
}

#[test]
fn sums_are_bit_identical_across_thread_counts() -> Result<()> {
    let x = Init::Normal { mean: 0.0, std: 1.0 }.tensor(
        DType::F32,
        [20, 30, 500],
        &mut Rng::seeded(2),
    )?;
    let sums = || [&[0, 1, 2][..], &[0, 1], &[0, 2], &[2]].map(|axes| x.sum(axes));
    assert_eq!(with_thread_count(1, sums), with_thread_count(3, sums));
    Ok(())
}
