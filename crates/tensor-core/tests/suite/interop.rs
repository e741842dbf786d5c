use tensor_core::ndarray_0_17::ndarray::{
    Array2, ArrayD, ArrayView1, ArrayViewD, ArrayViewMut2, ArrayViewMutD, array, s,
};
use tensor_core::{Result, Rng, Tensor, TensorView, TensorViewMut};

use crate::{arange_tensor, assert_error, random_view};

#[test]
fn any_layout_round_trips_through_ndarray() -> Result<()> {
    let mut rng = Rng::seeded(4);
    for _ in 0..300 {
        let mut tensor = random_view(&mut rng);
        let (shape, values) = (tensor.shape().clone(), tensor.to_vec::<i32>()?);
        let expected = ArrayD::from_shape_vec(&shape[..], values).unwrap();

        let view = ArrayViewD::<i32>::try_from(tensor.view())?;
        assert_eq!(view, expected);
        let back = TensorView::from(view);
        assert!(back == tensor && (tensor.is_empty() || back.as_ptr() == tensor.as_ptr()));
        assert_eq!(ArrayViewMutD::<i32>::try_from(tensor.view_mut()?)?, expected);

        let array = ArrayD::<i32>::try_from(tensor)?;
        assert_eq!(array, expected);
        assert_eq!(Tensor::from(array), Tensor::from(expected));
    }
    Ok(())
}

#[test]
fn broadcast_views_convert_to_and_from_ndarray() -> Result<()> {
    let row = arange_tensor([2]);
    let rows = ArrayViewD::<i32>::try_from(row.view().broadcast_to([2, 2])?)?;
    assert_eq!(rows, array![[0, 1], [0, 1]].into_dyn());
    assert_eq!(TensorView::from(rows).strides(), [0, 1]);
    Ok(())
}

#[test]
fn owned_elements_move_without_a_copy() -> Result<()> {
    let tensor = arange_tensor([3, 2, 4]).slice(0, 1..)?.permute([1, 2, 0])?.flip(1)?;
    let (address, expected) = (tensor.as_ptr(), tensor.to_tensor()?);
    let array = ArrayD::<i32>::try_from(tensor)?;
    assert_eq!(array.as_ptr().cast(), address);
    let tensor = Tensor::from(array);
    assert_eq!((tensor.as_ptr(), &tensor), (address, &expected));

    let gaps = Tensor::from(array![[1, 2, 3], [4, 5, 6]].slice_move(s![..;-1, 1..]));
    assert_eq!(gaps.to_vec::<i32>()?, [5, 6, 2, 3]);
    Ok(())
}

#[test]
fn shared_elements_are_copied() -> Result<()> {
    let tensor = arange_tensor([2, 2]);
    Array2::<i32>::try_from(tensor.clone())?.fill(9);
    assert_eq!(tensor, arange_tensor([2, 2]));
    assert_eq!(ArrayD::<u8>::try_from(Tensor::scalar(3_u8))?.sum(), 3);
    Ok(())
}

#[test]
fn converted_mutable_views_write_to_source() -> Result<()> {
    let mut array = Array2::<i32>::zeros((2, 2));
    TensorViewMut::from(array.slice_mut(s![..;-1, 1])).assign(&arange_tensor([2]))?;
    assert_eq!(array, array![[0, 1], [0, 0]]);

    let mut tensor = arange_tensor([2, 2]);
    ArrayViewMut2::<i32>::try_from(tensor.view_mut()?.t())?[[0, 1]] = 9;
    assert_eq!(tensor.to_vec::<i32>()?, [0, 1, 9, 3]);
    Ok(())
}

#[test]
fn dtype_or_rank_mismatch_returns_error() {
    assert_error(Array2::<f32>::try_from(arange_tensor([2, 2])), "expected dtype f32, got i32");
    assert_error(
        ArrayView1::<i32>::try_from(arange_tensor([2, 2]).view()),
        "requires rank 1, got (2,2)",
    );
}
