use tensor_core::{DType, Error, ImageFormat, Layout, Order, Result, Shape, Tensor};

use crate::{arange_tensor, assert_error};

#[test]
fn shapes_parse_and_print() {
    let spellings = [
        ("(2,3)", "(2,3)"),
        (" [2, 3] ", "(2,3)"),
        ("2x3", "(2,3)"),
        ("2 x 0 x 3", "(2,0,3)"),
        ("(3,)", "(3)"),
        ("(3)", "(3)"),
        ("3", "(3)"),
        ("()", "()"),
        ("[ ]", "()"),
    ];
    for (text, printed) in spellings {
        assert_eq!(text.parse::<Shape>().unwrap().to_string(), printed);
    }
    for text in ["", "(,)", "(2,,3)", "(2,3]", "2x", "(-1)", "2.5", "99999999999999999999"] {
        assert_error(text.parse::<Shape>(), &format!("{text:?} is not a shape"));
    }
}

#[test]
fn shapes_and_dtypes_round_trip_through_json() {
    let pair = (Shape::from([1, 2, 3, 4, 5, 6, 7]), DType::BF16);
    let json = serde_json::to_string(&pair).unwrap();
    assert_eq!(json, r#"[[1,2,3,4,5,6,7],"bf16"]"#);
    assert_eq!(serde_json::from_str::<(Shape, DType)>(&json).unwrap(), pair);
}

#[test]
fn axes_are_added_skipped_and_counted() -> Result<()> {
    let shape = Shape::from([2, 3]).prepend(4);
    assert_eq!((shape.element_count()?, shape.byte_count(DType::F16)?), (24, 48));
    assert_eq!((shape.skip(1), shape.skip(9)), ([2, 3].into(), [].into()));
    assert_eq!((Shape::from([]).element_count()?, Shape::from([5, 0]).element_count()?), (1, 0));
    Ok(())
}

#[test]
fn size_overflow_returns_error() {
    let huge = usize::MAX / 4;
    for shape in [[huge, huge, 1], [0, huge, huge], [huge, 1, 1]] {
        let result = Tensor::zeros(DType::F32, shape);
        assert!(matches!(result, Err(Error::Overflow { shape: named, .. }) if *named == shape));
    }
    assert_error(arange_tensor([1]).broadcast_to([huge, huge]), "overflows");
    assert_error(arange_tensor([0]).reshape([0, huge, huge]), "overflows");
    assert_error(Tensor::from_vec(Vec::<u8>::new(), [1 << (usize::BITS - 1), 2]), "overflows");
}

#[test]
#[cfg(target_pointer_width = "64")]
fn failed_allocations_return_errors() -> Result<()> {
    let broadcast = Tensor::scalar(1.0_f32).broadcast_to([1 << 60])?;
    let expected = Some(Error::out_of_memory(1 << 62));
    assert_eq!(broadcast.zeros_like().err(), expected);
    assert_eq!(broadcast.contiguous().err(), expected);
    assert_eq!(broadcast.to_vec::<f32>().err(), expected);
    assert_eq!(broadcast.clone().view_mut().err(), expected);
    assert_error(Tensor::zeros(DType::U8, [isize::MAX as usize]), "cannot allocate");
    Ok(())
}

#[test]
fn fill_template_copies_reference_dims() -> Result<()> {
    let reference = Shape::from([8, 3, 5]);
    assert_eq!(reference.fill_template(&[0, -2, 7, -1])?, [8, 5, 7, 3]);
    assert_error(reference.fill_template(&[1, 1, 1, 0]), "axis 3 is out of range for rank 3");
    assert_error(reference.fill_template(&[isize::MIN]), "out of range");
    Ok(())
}

#[test]
fn infer_resolves_one_unknown_dim() -> Result<()> {
    assert_eq!(Shape::from([2, 6]).infer(&[3, -1])?, [3, 4]);
    assert_eq!(Shape::from([0, 6]).infer(&[-1, 2])?, [0, 2]);
    for dims in [&[-1, -1][..], &[5, -1], &[-2, 6], &[3, 3], &[0, -1]] {
        assert_error(Shape::from([2, 6]).infer(dims), "cannot infer");
    }
    Ok(())
}

#[test]
fn shapes_broadcast_both_ways() -> Result<()> {
    assert_eq!(Shape::from([3, 1]).broadcast(&[2, 1, 4])?, [2, 3, 4]);
    assert_eq!(Shape::from([0]).broadcast(&[1])?, [0]);
    assert_error(Shape::from([2, 3]).broadcast(&[2]), "got (2,3) and (2)");
    Ok(())
}

#[test]
fn image_formats_get_dims_and_permute_axes() -> Result<()> {
    for (format, shape) in [(ImageFormat::Nchw, [2, 3, 4, 5]), (ImageFormat::Nhwc, [2, 4, 5, 3])] {
        assert_eq!(format.shape(2, 3, 4, 5), shape);
        let getters =
            [ImageFormat::batch, ImageFormat::channels, ImageFormat::height, ImageFormat::width];
        assert_eq!(getters.map(|get| get(format, &shape).unwrap()), [2, 3, 4, 5]);
    }
    assert_error(ImageFormat::Nchw.width(&[2, 3]), "must have rank 4, got (2,3)");

    let planes = arange_tensor([1, 2, 1, 3]);
    let pixels = planes.to_format(ImageFormat::Nchw, ImageFormat::Nhwc)?;
    assert_eq!(pixels.as_slice::<i32>()?, [0, 3, 1, 4, 2, 5]);
    assert_eq!(pixels.to_format(ImageFormat::Nhwc, ImageFormat::Nchw)?, planes);
    Ok(())
}

#[test]
fn to_order_preserves_logical_values() -> Result<()> {
    let rows = arange_tensor([2, 3]);
    let columns = rows.to_order(Order::ColumnMajor)?;
    assert_eq!(columns.t().as_slice::<i32>()?, [0, 3, 1, 4, 2, 5]);
    assert!(columns.is_in_order(Order::ColumnMajor) && !columns.is_in_order(Order::RowMajor));
    assert_eq!(columns, rows);
    assert_eq!(Tensor::from_strided(vec![0, 3, 1, 4, 2, 5], Layout::column_major([2, 3]))?, rows);
    Ok(())
}
