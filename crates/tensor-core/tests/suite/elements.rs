use std::f64::consts::LN_2;

use tensor_core::{DType, Result, Scalar, Tensor, bf16, f16};

use crate::{arange_tensor, assert_error};

#[test]
fn dtype_properties_match_rust_types() {
    for &dtype in DType::ALL {
        let (size, name) =
            tensor_core::with_element!(dtype, T => (size_of::<T>(), std::any::type_name::<T>()));
        assert_eq!(dtype.size(), size);
        assert!(dtype.is_complex() || name.rsplit("::").next() == Some(dtype.name()), "{name}");
        assert_eq!(dtype.name().parse(), Ok(dtype));
        assert_eq!(dtype.real().is_float(), Scalar::from(0.5).cast(dtype).to::<f64>() == 0.5);
        assert_eq!(dtype.is_signed(), Scalar::from(-1).cast(dtype).to::<f64>() == -1.0);
    }
    assert_eq!(DType::ALL.iter().filter(|dtype| dtype.is_complex()).count(), 2);
    assert_error("float".parse::<DType>(), "\"float\" is not a dtype");
}

#[test]
fn casts_truncate_saturate_and_wrap() -> Result<()> {
    let cases: [(Scalar, Scalar); 13] = [
        ((-2.9).into(), (-2).into()),
        (300.0.into(), 255_u8.into()),
        (f32::NAN.into(), 0_i64.into()),
        (300.into(), 44_u8.into()),
        ((-1_i8).into(), u64::MAX.into()),
        (i64::MAX.into(), (i64::MAX as u64).into()),
        (1e-300.into(), true.into()),
        (f16::NAN.into(), true.into()),
        ((-0.0).into(), false.into()),
        (true.into(), bf16::ONE.into()),
        (1e6.into(), f16::INFINITY.into()),
        (LN_2.into(), f16::LN_2.into()),
        (LN_2.into(), bf16::LN_2.into()),
    ];
    for (from, to) in cases {
        assert_eq!(from.cast(to.dtype()), to);
        assert_eq!(Tensor::scalar(from).cast(to.dtype())?.to_scalar()?, to);
    }
    Ok(())
}

#[test]
fn small_integers_round_trip_through_all_dtype_pairs() -> Result<()> {
    let numbers = arange_tensor([3, 5]).t();
    let numeric = || DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool);
    for (&first, &second) in
        numeric().flat_map(|first| numeric().map(move |second| (first, second)))
    {
        let cast = numbers.cast(first)?.flip(0)?.cast(second)?.flip(0)?;
        assert_eq!((cast.dtype(), &cast.cast(DType::I32)?), (second, &numbers));
    }
    Ok(())
}

#[test]
fn to_bits_distinguishes_signed_zeros() {
    assert_eq!([0.0_f32, -0.0].map(|x| Scalar::from(x).to_bits()), [0, 1 << 31]);
    assert_eq!(Scalar::from(-1_i8).to_bits(), 255);
}

#[test]
fn tensor_for_overwrite_holds_valid_bools_in_reused_memory() -> Result<()> {
    for len in [1, 100, 10_000] {
        drop(Tensor::full(DType::U8, [len], 0xAB)?);
        let bools = Tensor::for_overwrite(DType::Bool, [len])?;
        assert!(bools.as_bytes()?.iter().all(|&byte| byte <= 1));
    }
    Ok(())
}
