//! Indexing, concatenation, padding and windows against reference implementations.

use tensor_core::{DType, Result, Scalar, Tensor};
use tensor_ops::kernel::{self, Window};
use tensor_ops::{Padding, ScatterMode, TensorOps, concat, stack};

use crate::support::{
    all_indices, assert_close, build_reference, check_op, get_element, reference_sum,
    replace_at_axis, run_random_cases, vector_tensor,
};

/// Writes each value at its index of `base` in order, or adds it if `add` is set.
fn reference_scatter(
    base: &Tensor,
    add: bool,
    values: impl Iterator<Item = (Vec<usize>, Scalar)>,
) -> Tensor {
    let mut updated = std::collections::HashMap::new();
    for (index, value) in values {
        let slot = updated.entry(index.clone()).or_insert_with(|| get_element(base, &index));
        *slot = if add { reference_sum(base.dtype(), [*slot, value].into_iter()) } else { value };
    }
    build_reference(base.dtype(), base.shape(), |i| {
        updated.get(i).copied().unwrap_or_else(|| get_element(base, i))
    })
}

#[test]
fn take_and_index_add_match_reference() {
    run_random_cases(50, |case| {
        let (dtype, shape) =
            (case.random_dtype(|dtype| dtype != DType::Bool), case.random_shape(1));
        let (axis, len) = (case.random_below(shape.len()), 1 + case.random_below(6));
        let x = case.random_small_integers(dtype, &replace_at_axis(&shape, axis, len))?;
        let indices = case.random_indices(&[shape[axis]], len)?;
        let source = |index: &[usize]| {
            replace_at_axis(index, axis, get_element(&indices, &[index[axis]]).to::<u64>() as _)
        };
        check_op!(
            case,
            x.take(axis, &indices),
            build_reference(dtype, &shape, |index| get_element(&x, &source(index)))
        );

        let values = case.random_small_integers(dtype, &shape)?;
        let sums = reference_scatter(
            &x.zeros_like()?,
            true,
            all_indices(&shape).map(|i| (source(&i), get_element(&values, &i))),
        );
        let mut out = case.poisoned_output(&sums)?;
        kernel::index_add(
            &values.view(),
            axis,
            &indices.cast(DType::I64)?.view(),
            &mut out.view_mut()?,
        )?;
        assert_close(&out, &sums, 0.0);
        Ok(())
    });
}

#[test]
fn gather_and_scatter_match_reference() {
    run_random_cases(50, |case| {
        let (dtype, shape) = (case.random_dtype(|_| true), case.random_shape(1));
        let (axis, len) = (case.random_below(shape.len()), 1 + case.random_below(6));
        let wider: Vec<_> = shape.iter().map(|len| len + case.choose(&[0, 0, 0, 1])).collect();
        let (x, indices) = (
            case.random_small_integers(dtype, &replace_at_axis(&wider, axis, len))?,
            case.random_indices(&shape, len)?,
        );
        let source = |index: &[usize]| {
            replace_at_axis(index, axis, get_element(&indices, index).to::<u64>() as _)
        };
        check_op!(
            case,
            x.gather(axis, &indices),
            build_reference(dtype, &shape, |index| get_element(&x, &source(index)))
        );

        let (values, add) = (
            case.random_small_integers(dtype, &shape)?,
            dtype != DType::Bool && case.random_below(2) == 0,
        );
        let mode = if add { ScatterMode::Add } else { ScatterMode::Replace };
        let expected = reference_scatter(
            &x,
            add,
            all_indices(&shape).map(|i| (source(&i), get_element(&values, &i))),
        );
        let mut updated = case.with_random_layout(&x)?;
        updated.in_place().scatter(axis, &indices, &values, mode)?;
        assert_close(&updated, &expected, 0.0);
        check_op!(case, x.scatter(axis, &indices, &values, mode), expected);
        Ok(())
    });
}

#[test]
fn concat_split_and_repeat_match_reference() {
    run_random_cases(15, |case| {
        let (dtype, shape) = (case.random_dtype(|_| true), case.random_shape(1));
        let (x, axis) =
            (case.random_small_integers(dtype, &shape)?, case.random_below(shape.len()));
        let (len, split_index) = (shape[axis], case.random_below(shape[axis] + 1));
        let along = |new_len, source: &dyn Fn(usize) -> usize| {
            build_reference(dtype, &replace_at_axis(&shape, axis, new_len), |i| {
                get_element(&x, &replace_at_axis(i, axis, source(i[axis])))
            })
        };
        let parts = x.split(axis, &[split_index, len - split_index])?;
        assert_eq!(
            parts,
            [along(split_index, &|i| i), along(len - split_index, &|i| i + split_index)]
        );
        assert_eq!(
            concat(&[&parts[1], &parts[0]], axis)?,
            along(len, &|i| (i + split_index) % len)
        );
        check_op!(case, x.repeat(axis, 2), along(2 * len, &|i| i / 2));
        check_op!(case, x.tile(axis, 2), along(2 * len, &|i| i % len));
        Ok(())
    });
}

#[test]
fn pad_stack_and_one_hot_match_numpy() -> Result<()> {
    let x = vector_tensor(&[1, 2, 3]);
    for (padding, expected) in [
        (Padding::Constant(9.0), [9, 9, 9, 9, 1, 2, 3, 9]),
        (Padding::Edge, [1, 1, 1, 1, 1, 2, 3, 3]),
        (Padding::Reflect, [1, 2, 3, 2, 1, 2, 3, 2]),
        (Padding::Wrap, [3, 1, 2, 3, 1, 2, 3, 1]),
    ] {
        assert_eq!(x.pad(0, 4, 1, padding)?, vector_tensor(&expected));
    }
    assert_eq!(stack(&[&x, &x.flip(0)?], -1)?, Tensor::from_vec(vec![1, 3, 2, 2, 3, 1], [3, 2])?);
    let hot = Tensor::from_vec(vec![0.0, 0.0, 1.0, 1.0, 0.0, 0.0], [2, 3])?;
    assert_eq!(vector_tensor(&[2_u8, 0]).one_hot(DType::F64, 3)?, hot);
    assert_eq!(
        x.take(0, Tensor::from_vec(vec![2, 0], [2, 1])?)?,
        Tensor::from_vec(vec![3, 1], [2, 1])?
    );
    Ok(())
}

#[test]
fn unfold_and_fold_match_reference() {
    run_random_cases(20, |case| {
        let dtype = case.random_dtype(|dtype| dtype != DType::Bool);
        let mut pair = |min, choices| [(); 2].map(|()| min + case.random_below(choices));
        let (size, stride, dilation, pad_before) = (pair(1, 3), pair(1, 3), pair(1, 2), pair(0, 3));
        let (planes, pixels, counts) = (pair(1, 2), pair(1, 8), pair(1, 5));
        let window = Window { size, stride, dilation, pad_before };
        let pixel = |i: &[usize]| {
            let along = |a: usize| {
                let coordinate =
                    (i[4 + a] * stride[a] + i[2 + a] * dilation[a]).checked_sub(pad_before[a]);
                coordinate.filter(|&coordinate| coordinate < pixels[a])
            };
            Some(vec![i[0], i[1], along(0)?, along(1)?])
        };
        let (image, shape) = (
            case.random_small_integers(dtype, &[planes, pixels].concat())?,
            [planes, size, counts].concat(),
        );
        let expected = build_reference(dtype, &shape, |i| {
            pixel(i).map_or(0.into(), |i| get_element(&image, &i))
        });
        let mut windows = case.poisoned_output(&expected)?;
        kernel::unfold(&window, &image.view(), &mut windows.view_mut()?)?;
        assert_close(&windows, &expected, 0.0);

        let updates =
            all_indices(&shape).filter_map(|i| Some((pixel(&i)?, get_element(&windows, &i))));
        let sums = reference_scatter(&image.zeros_like()?, true, updates);
        let mut out = case.poisoned_output(&sums)?;
        kernel::fold(&window, &windows.view(), &mut out.view_mut()?)?;
        assert_close(&out, &sums, 0.0);
        Ok(())
    });
}

#[test]
fn parallel_scatter_of_whole_rows_applies_updates_in_order() -> Result<()> {
    const WIDTH: usize = 32;
    let (update_count, row_count, mut rng) = (3200, 101, tensor_core::Rng::seeded(4));
    // Runs of equal indices exercise the skipping of overwritten rows.
    let rows: Vec<_> = (0..update_count / 2).flat_map(|_| [rng.below(row_count); 2]).collect();
    let updates: Vec<_> = (0..update_count * WIDTH).map(|_| rng.normal() as f32).collect();
    let indices = Tensor::from_fn([update_count, 1], |index| rows[index] as i64)?;
    let indices = indices.broadcast_to([update_count, WIDTH])?;
    let values = Tensor::from_vec(updates.clone(), [update_count, WIDTH])?;
    for mode in [ScatterMode::Replace, ScatterMode::Add, ScatterMode::Max] {
        let mut expected = vec![0_f32; row_count * WIDTH];
        for (index, &update) in updates.iter().enumerate() {
            let element = &mut expected[rows[index / WIDTH] * WIDTH + index % WIDTH];
            *element = match mode {
                ScatterMode::Replace => update,
                ScatterMode::Add => *element + update,
                _ => element.max(update),
            };
        }
        let base = Tensor::zeros(DType::F32, [row_count, WIDTH])?;
        let actual =
            crate::support::with_thread_count(3, || base.scatter(0, &indices, &values, mode))?;
        assert_eq!(actual.to_vec::<f32>()?, expected, "{mode:?}");
    }
    Ok(())
}
