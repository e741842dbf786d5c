use tensor_core::{Result, Rng, Shape, Tensor};

use crate::{all_indices, arange_tensor, assert_error, random_view};

#[test]
#[expect(clippy::reversed_empty_ranges, reason = "negative bounds count from the end")]
fn views_match_numpy() -> Result<()> {
    let (line, grid) = (arange_tensor([6]), arange_tensor([2, 3]));
    let cases: [(Tensor, &[usize], &[i32]); 23] = [
        (line.slice(0, 1..-1)?, &[4], &[1, 2, 3, 4]),
        (line.slice(0, -2..99)?, &[2], &[4, 5]),
        (line.slice(0, -99..=-5)?, &[2], &[0, 1]),
        (line.slice(0, 4..=-1)?, &[2], &[4, 5]),
        (line.slice_step(0, 1.., 2)?, &[3], &[1, 3, 5]),
        (line.slice_step(0, 2.., isize::MAX)?, &[1], &[2]),
        (line.slice_step(0, 1..line.len(), -2)?, &[3], &[5, 3, 1]),
        (line.reshape([2, 1, 3])?.t(), &[2, 3, 1], &[0, 1, 2, 3, 4, 5]),
        (line.reshape([2, 1, 3])?.reverse_axes(), &[3, 1, 2], &[0, 3, 1, 4, 2, 5]),
        (line.reshape([2, 1, 3])?.move_axis(-1, 0)?, &[3, 2, 1], &[0, 3, 1, 4, 2, 5]),
        (line.reshape([2, 1, 3])?.flatten(1)?, &[2, 3], &[0, 1, 2, 3, 4, 5]),
        (line.flip(0)?.slice_step(0, .., 4)?, &[2], &[5, 1]),
        (line.reshape_at(1, [2, 2])?, &[2, 2], &[1, 2, 3, 4]),
        (grid.index(-1, -1)?, &[2], &[2, 5]),
        (grid.index(0, 1)?.index(0, 0)?, &[], &[3]),
        (grid.narrow(1, 1, 2)?, &[2, 2], &[1, 2, 4, 5]),
        (grid.t(), &[3, 2], &[0, 3, 1, 4, 2, 5]),
        (grid.flip(1)?, &[2, 3], &[2, 1, 0, 5, 4, 3]),
        (grid.unsqueeze(-1)?.unsqueeze(0)?.squeeze(3)?, &[1, 2, 3], &[0, 1, 2, 3, 4, 5]),
        (grid.narrow(0, 1, 1)?.squeeze_all(), &[3], &[3, 4, 5]),
        (grid.narrow(1, 0, 1)?.broadcast_to([1, 2, 2])?, &[1, 2, 2], &[0, 0, 3, 3]),
        (grid.flip(0)?.flip(1)?.merge_axes(0)?, &[6], &[5, 4, 3, 2, 1, 0]),
        (
            grid.reshape([1, 1, 2, 3])?.permute_after_batch("0:2:1")?,
            &[1, 1, 3, 2],
            &[0, 3, 1, 4, 2, 5],
        ),
    ];
    for (view, shape, values) in cases {
        assert_eq!(view, Tensor::from_slice(values, shape)?);
        assert!(
            [line.base_ptr(), grid.base_ptr()].contains(&view.base_ptr()),
            "{view:?} was copied"
        );
    }
    assert_eq!(*line.slice(0, 4..2)?.shape(), [0]);
    Ok(())
}

#[test]
fn permute_takes_source_axis_for_each_output_axis() -> Result<()> {
    let cube = arange_tensor([2, 3, 4]);
    let permuted = cube.permute([2, 0, 1])?;
    assert_eq!((permuted.shape(), permuted.get::<i32>([3, 1, 0])?), (&[4, 2, 3].into(), 15));
    Ok(())
}

#[test]
fn invalid_views_return_errors() {
    let grid = arange_tensor([2, 3]);
    assert_error(grid.index(2, 0), "index: axis 2 is out of range for rank 2");
    assert_error(grid.index(0, -3), "index -3 is out of range for length 2");
    assert_error(grid.narrow(1, 2, 2), "index 3 is out of range for length 3");
    assert_error(grid.narrow(1, usize::MAX, usize::MAX), "out of range");
    assert_error(grid.slice_step(0, .., 0), "step");
    assert_error(grid.permute([0, 0]), "[0, 0] must contain every axis exactly once, got (2,3)");
    assert_error(grid.permute_after_batch("0:x"), "\"0:x\"");
    assert_error(grid.squeeze(0), "axis 0 must have size 1");
    assert_error(grid.merge_axes(-1), "axis 2 is out of range");
    assert_error(grid.broadcast_to([3]), "got (2,3) and (3)");
    assert_error(grid.reshape([4]), "reshape: element counts must be equal, got (2,3) and (4)");
    assert_error(grid.view().t().reshape([6]), "would need a copy");
    assert_error(grid.reshape_at(3, [2, 2]), "index 6 is out of range for length 6");
    assert_error(grid.t().reshape_at(0, [1]), "contiguous");
}

/// Returns a random shape of `count` elements.
fn random_shape_with_size(mut count: usize, rng: &mut Rng) -> Shape {
    let mut dims = vec![];
    for _ in 0..rng.below(4) {
        let divisors: Vec<_> = (1..=count.max(3)).filter(|&d| count.is_multiple_of(d)).collect();
        dims.push(divisors[rng.below(divisors.len())]);
        count /= dims[dims.len() - 1];
    }
    dims.into_iter().chain([count]).collect()
}

#[test]
fn reshape_preserves_order_and_copies_only_when_required() -> Result<()> {
    let mut rng = Rng::seeded(3);
    let mut copies = 0;
    for round in 0..600 {
        let mut tensor = random_view(&mut rng);
        if round % 4 == 0 {
            tensor = tensor.broadcast_to(tensor.shape().prepend(2))?;
        }
        let reshaped = tensor.reshape(random_shape_with_size(tensor.len(), &mut rng))?;
        assert_eq!(reshaped.to_vec::<i32>()?, tensor.to_vec::<i32>()?);

        // Each value equals its offset, so a view exists exactly if values are affine in the index.
        let value_at = |index: &[isize]| reshaped.get::<i32>(index).unwrap_or(0) as isize;
        let rank = reshaped.rank();
        let origin = value_at(&vec![0; rank]);
        let steps: Vec<_> = (0..rank)
            .map(|axis| value_at(&Vec::from_iter((0..rank).map(|a| (a == axis).into()))) - origin)
            .collect();
        let predicted = |index: &[isize]| {
            origin + index.iter().zip(&steps).map(|(i, step)| i * step).sum::<isize>()
        };
        let is_affine =
            all_indices(reshaped.shape()).iter().all(|index| value_at(index) == predicted(index));
        assert_eq!(
            reshaped.base_ptr() == tensor.base_ptr(),
            is_affine,
            "{:?} to {}",
            tensor.layout(),
            reshaped.shape()
        );
        copies += usize::from(!is_affine);
    }
    assert!(copies > 50);
    Ok(())
}
