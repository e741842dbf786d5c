use tensor_core::{DType, Error, Layout, Result, Rng, Tensor, TensorView, TensorViewMut};

use crate::{all_indices, arange_tensor, assert_error, random_view};

#[test]
fn tensors_are_send_sync_and_errors_are_small() {
    fn assert_send_sync<T: Send + Sync>() {}
    assert_send_sync::<(Tensor, TensorView, TensorViewMut, Error)>();
    assert!(size_of::<Error>() <= 56);
}

#[test]
fn allocations_are_aligned_and_from_vec_is_zero_copy() -> Result<()> {
    for len in 0..40 {
        assert_eq!(Tensor::zeros(DType::U8, [len])?.as_bytes()?.as_ptr().addr() % 64, 0);
    }
    let values = vec![1.0, 2.0];
    let address = values.as_ptr();
    assert_eq!(Tensor::from_vec(values, [2, 1])?.as_slice::<f64>()?.as_ptr(), address);
    Ok(())
}

#[test]
fn writes_copy_only_shared_storage() -> Result<()> {
    let original = arange_tensor([4]);
    let mut copy = original.clone();
    assert_eq!(copy.as_ptr(), original.as_ptr());
    assert_ne!(original.to_tensor()?.as_ptr(), original.as_ptr());

    copy.set([-1], 9.0)?;
    let address = copy.as_ptr();
    *copy.get_mut::<i32>([1])? += 5;
    assert_eq!((copy.as_ptr(), copy.to_vec::<i32>()?), (address, vec![0, 6, 2, 9]));
    assert_eq!(original.to_vec::<i32>()?, [0, 1, 2, 3]);
    Ok(())
}

#[test]
fn write_to_broadcast_tensor_changes_one_element() -> Result<()> {
    let mut rows = arange_tensor([2]).broadcast_to([2, 2])?;
    rows.set([0, 0], 7)?;
    assert_eq!(rows.to_vec::<i32>()?, [7, 1, 0, 1]);
    Ok(())
}

#[test]
fn mutable_views_write_through() -> Result<()> {
    let mut tensor = Tensor::zeros(DType::F32, [3, 4])?;
    let mut whole = tensor.view_mut()?;
    whole.reborrow().slice(0, 1..)?.slice_step(1, .., 2)?.flip(1)?.assign(&arange_tensor([2]))?;
    whole.index(1, -1)?.fill(true)?;
    let expected = [0., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1.];
    assert_eq!(tensor.as_slice::<f32>()?, expected);
    assert_error(tensor.view_mut()?.assign(&arange_tensor([3])), "got (3) and (3,4)");
    assert_error(arange_tensor([2]).set([0], 0.5), "i32 cannot hold the number 0.5");
    assert_error(arange_tensor([2]).slice_mut(0, 1_usize..)?.fill(u32::MAX), "i32 cannot hold");
    assert_eq!(Tensor::eye(DType::I32, 2)?.to_vec::<i32>()?, [1, 0, 0, 1]);
    tensor.view_mut()?.fill(0)?;
    assert_eq!(tensor, tensor.zeros_like()?);
    Ok(())
}

#[test]
fn iteration_and_copies_follow_logical_order() -> Result<()> {
    let mut rng = Rng::seeded(1);
    for _ in 0..300 {
        let tensor = random_view(&mut rng);
        let one_by_one =
            all_indices(tensor.shape()).into_iter().map(|index| tensor.get::<i32>(&index));
        let expected = one_by_one.collect::<Result<Vec<_>>>()?;
        assert_eq!(tensor.iter::<i32>()?.collect::<Vec<_>>(), expected);
        assert_eq!(tensor.to_vec::<i32>()?, expected);
        assert_eq!(tensor.clone().as_slice_mut::<i32>()?, expected);
    }
    Ok(())
}

#[test]
fn large_copies_between_any_layouts_keep_every_element() -> Result<()> {
    let mut rng = Rng::seeded(2);
    let mut with_random_layout = |shape: [usize; 3], dtype| {
        let mut axes = [0, 1, 2];
        rng.shuffle(&mut axes);
        let mut stored = [0; 3];
        (0..3).for_each(|axis| stored[axes[axis]] = shape[axis]);
        arange_tensor(stored).cast(dtype)?.permute(axes)?.flip(rng.below(3))
    };
    for round in 0..36 {
        let shape = [[67, 1, 130], [3, 41, 37], [70, 66, 2]][round % 3];
        let dtype = [DType::I32, DType::F64, DType::I16][round / 3 % 3];
        let mut source = with_random_layout(shape, DType::I32)?;
        if round >= 27 {
            source = source.narrow(round / 3 % 3, 0, 1)?.broadcast_to(shape)?;
        }
        let mut target = with_random_layout(shape, dtype)?;
        target.view_mut()?.assign(&source)?;
        tensor_core::with_element!(dtype, T => {
            assert!(target.iter::<T>()?.map(|x| tensor_core::Scalar::from(x).to::<i32>()).eq(source.iter::<i32>()?));
        });
    }
    Ok(())
}

#[test]
fn borrowed_slices_are_validated_against_layout() -> Result<()> {
    let mut memory = [0, 1, 2, 3];
    let windows = Layout::new([3, 2], &[1, 1], 0)?;
    assert_eq!(
        TensorView::from_strided(&memory, windows.clone())?.to_vec::<i32>()?,
        [0, 1, 1, 2, 2, 3]
    );
    assert_error(TensorViewMut::from_strided(&mut memory, windows), "overlap");
    for (stride, offset) in [(1, 2), (-1, 1), (isize::MAX, 0), (isize::MIN, 3), (1, usize::MAX)] {
        assert_error(
            TensorView::from_strided(&memory, Layout::new([3], &[stride], offset)?),
            "out of bounds for 4 values",
        );
    }
    assert_error(TensorView::from_slice(&memory, [3]), "4 values");
    assert_error(Layout::new([3], &[], 0), "rank");
    Ok(())
}

#[test]
fn bytes_are_little_endian_and_checked() -> Result<()> {
    let bytes = [9, 1, 0, 0, 1];
    let tensor = Tensor::from_bytes(DType::U16, [2], &bytes[1..])?;
    assert_eq!((tensor.to_vec::<u16>()?, tensor.as_bytes()?), (vec![1, 256], &bytes[1..]));
    assert_error(Tensor::from_bytes(DType::U16, [2], &bytes), "5 bytes of u16");
    assert_error(Tensor::from_bytes(DType::Bool, [3], &[0, 1, 2]), "element 2 is 2");
    assert_error(tensor.flip(0)?.as_bytes(), "contiguous");
    Ok(())
}

#[test]
fn typed_access_errors_report_the_cause() {
    let tensor = arange_tensor([2, 3]);
    assert_error(tensor.to_vec::<f32>(), "to_vec: expected dtype f32, got i32");
    assert_error(tensor.get::<i32>([0, -4]), "index -4 is out of range for length 3");
    assert_error(tensor.get::<i32>([0]), "expected a shape of rank 1 for `index`, got (2,3)");
    assert_error(tensor.item::<i32>(), "exactly one element, got (2,3)");
    assert_eq!(Tensor::scalar(2_u8).reshape([1, 1, 1]).unwrap().item(), Ok(2_u8));
}

#[test]
fn equality_is_exact_or_within_a_tolerance() -> Result<()> {
    assert_eq!(arange_tensor([2, 3]).t(), arange_tensor([2, 3]).t().to_tensor()?.view());
    assert_ne!(arange_tensor([2, 3]), arange_tensor([3, 2]));
    assert_ne!(arange_tensor([2]), arange_tensor([2]).cast(DType::I64)?);
    assert_ne!(Tensor::scalar(i64::MAX), Tensor::scalar(i64::MAX - 1));
    let (nan, inf) = (f64::NAN, f64::INFINITY);
    let cases = [
        (100.0, 101.0, true),
        (100.0, 102.0, false),
        (0.0, 0.4, true),
        (inf, inf, true),
        (1.0, inf, false),
        (nan, nan, false),
    ];
    for (a, b, close) in cases {
        assert_eq!(
            Tensor::scalar(a).all_close(&Tensor::scalar(b), 0.01, 0.5),
            close,
            "{a} and {b}"
        );
    }
    Ok(())
}

#[test]
fn tensors_for_overwrite_hold_valid_bools_in_reused_memory() -> Result<()> {
    drop(Tensor::full(DType::U8, [4096], 255)?);
    let bools = Tensor::for_overwrite(DType::Bool, [4096])?;
    assert!(bools.as_bytes()?.iter().all(|&byte| byte <= 1));
    Ok(())
}
