//! `dynamic_slice` and `dynamic_update_slice`.

use tensor_graph::prelude::*;
use tensor_graph::{GradientCheck, Result};

use crate::support::{assert_error_contains, run_in_all_modes, test_tensor, to_f64_vec};

const SHAPE: [usize; 3] = [4, 5, 3];

fn unstack_starts(starts: Expr<'_>) -> [Expr<'_>; 3] {
    [0, 1, 2].map(|axis| starts.index(0, axis))
}

/// Returns the row-major positions of a block in a tensor of shape [`SHAPE`].
fn list_block_positions(starts: [usize; 3], sizes: [usize; 3]) -> Vec<usize> {
    let is_inside = |position: &usize| {
        let coordinates = [position / 15, position / 3 % 5, position % 3];
        (0..3).all(|axis| (starts[axis]..starts[axis] + sizes[axis]).contains(&coordinates[axis]))
    };
    (0..60).filter(is_inside).collect()
}

#[test]
fn blocks_are_read_and_written_at_their_starts() -> Result<()> {
    let x = test_tensor(&SHAPE, 0);
    for (starts, sizes) in [
        ([1, 2, 1], [2, 3, 2]),
        ([0, 4, 0], [4, 1, 3]),
        ([2, 0, 2], [2, 5, 1]),
        ([0, 0, 0], SHAPE),
        ([4, 1, 0], [0, 2, 3]),
    ] {
        let (update, positions) = (test_tensor(&sizes, 1), list_block_positions(starts, sizes));
        let mut updated = to_f64_vec(&x);
        let block: Vec<_> = positions.iter().map(|&position| updated[position]).collect();
        positions.iter().zip(to_f64_vec(&update)).for_each(|(&index, new)| updated[index] = new);

        let starts = Tensor::from_fn([3], |axis| starts[axis] as i32)?;
        for actual in run_in_all_modes(&[&x, &update, &starts], |x| {
            let starts = unstack_starts(x[2]);
            Ok(vec![x[0].dynamic_slice(starts, sizes), x[0].dynamic_update_slice(x[1], starts)])
        })? {
            assert_eq!((&actual[0].shape()[..], &actual[1].shape()[..]), (&sizes[..], &SHAPE[..]));
            assert_eq!((&to_f64_vec(&actual[0]), &to_f64_vec(&actual[1])), (&block, &updated));
        }
    }
    Ok(())
}

#[test]
fn dynamic_slices_accept_scalars_and_symbolic_dims() -> Result<()> {
    let g = Graph::new();
    let (x, start) = (g.input("x", I64, shape!["n"]), g.input("start", I64, shape![]));
    let half = x.dynamic_slice([start], [x.dim(0) / 2]);
    let outputs = [
        x.dynamic_update_slice(-half, [start + 1]),
        start.dynamic_update_slice(start.dynamic_slice([], shape![]) + 1, []),
    ];
    let inputs = [("x", &Tensor::from_fn([6], |i| i as i64)?), ("start", &Tensor::scalar(2_i64))];
    let actual = g.program(outputs).compile()?.runner().run(&Params::new(), inputs)?;
    assert_eq!(actual[0].to_vec::<i64>()?, [0, 1, 2, -2, -3, -4]);
    assert_eq!(actual[1].item::<i64>()?, 3);
    Ok(())
}

#[test]
fn dynamic_slices_have_higher_order_derivatives() -> Result<()> {
    let starts = Tensor::from_vec(vec![1_i64, 2, 0], [3])?;
    let point = [test_tensor(&SHAPE, 0), test_tensor(&[2, 2, 3], 1), starts];
    GradientCheck::new().order(3).run(&point, |x| {
        let starts = unstack_starts(x[2]);
        let block = x[0].dynamic_slice([starts[1], starts[0], starts[2]], [2, 2, 3]);
        x[0].dynamic_update_slice((block * x[1]).sin(), starts).square()
    })
}

#[test]
fn vmap_gives_each_item_its_own_start() -> Result<()> {
    let x = Tensor::from_fn([2, 4], |i| i as f64)?;
    let starts = Tensor::from_vec(vec![2_i64, 0], [2])?;
    for actual in run_in_all_modes(&[&x, &starts], |x| {
        x[0].graph().vmap(x).run(|item| {
            let block = item[0].dynamic_slice([item[1]], [2]);
            Ok([block, x[0].index(0, 0).dynamic_update_slice(-block, [item[1]])])
        })
    })? {
        assert_eq!(to_f64_vec(&actual[0]), [2.0, 3.0, 4.0, 5.0]);
        assert_eq!(to_f64_vec(&actual[1]), [0.0, 1.0, -2.0, -3.0, -4.0, -5.0, 2.0, 3.0]);
    }
    Ok(())
}

#[test]
fn out_of_range_start_fails_the_run() -> Result<()> {
    for name in ["dynamic_slice", "dynamic_update_slice"] {
        let g = Graph::new();
        let (x, starts) = (g.ones(F32, SHAPE), unstack_starts(g.input("starts", I64, [3])));
        let y = match name {
            "dynamic_slice" => x.dynamic_slice(starts, [2, 2, 3]),
            _ => x.dynamic_update_slice(g.zeros(F32, [2, 2, 3]), starts),
        };
        for optimize in [true, false] {
            let mut runner = g.program([y]).optimize(optimize).compile()?.runner();
            // The flat indices of all but the first would be in range.
            for (starts, index) in
                [([3, 0, 0], "3"), ([0, 4, 0], "4"), ([1, -1, 0], "-1"), ([0, 0, 1], "1")]
            {
                let starts = Tensor::from_slice::<i64>(&starts, [3])?;
                let result = runner.run(&Params::new(), [("starts", &starts)]);
                assert_error_contains(result, &[name, &format!("index {index} ")]);
            }
        }
    }
    Ok(())
}

#[test]
fn invalid_dynamic_slice_arguments_are_reported() {
    let g = Graph::new();
    let (x, zero) = (g.ones(F32, [4, 5]), g.scalar(I64, 0));
    for (y, fragments) in [
        (x.dynamic_slice([zero], [1, 1]), ["`starts`", "got 1"]),
        (x.dynamic_slice([zero; 2], [1, 6]), ["`sizes`", "(1,6)"]),
        (x.dynamic_slice([zero, zero.cast(F32)], [1, 1]), ["`starts[1]`", "f32"]),
        (x.dynamic_update_slice(g.ones(F32, [2]), [zero; 2]), ["`update`", "(4,5)"]),
        (x.dynamic_update_slice(g.ones(F64, [1, 1]), [zero; 2]), ["`update`", "f64"]),
    ] {
        assert_error_contains(y.shape(), &fragments);
    }
}
