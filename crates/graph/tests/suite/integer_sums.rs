//! Sums and products of bools and narrow integers are promoted, and do not wrap.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::run_in_all_modes;

fn to_i64_vecs(tensors: &[Tensor]) -> Result<Vec<Vec<i64>>> {
    tensors.iter().map(|tensor| Ok(tensor.to_vec()?)).collect()
}

#[test]
fn sums_and_products_of_narrow_integers_are_promoted() -> Result<()> {
    let cases: [(DType, [i64; 2]); 7] = [
        (DType::U8, [200, 100]),
        (DType::I8, [-128, -100]),
        (DType::I16, [30_000, 20_000]),
        (DType::U16, [60_000, 50_000]),
        (I32, [2_000_000_000, 1_000_000_000]),
        (DType::U32, [2_200_000_000, 2_100_000_000]),
        (DType::Bool, [1, 1]),
    ];
    let ids = Tensor::zeros(I64, [2])?;
    for (dtype, [a, b]) in cases {
        let x = Tensor::from_vec(vec![a, b], [2])?.cast(dtype)?;
        let y = Tensor::from_vec(vec![b, 1], [2])?.cast(dtype)?;
        let expected = [
            vec![a + b],
            vec![a * b],
            vec![a, a + b],
            vec![a, a * b],
            vec![a * b + b],
            vec![a + b],
            vec![a + b],
        ];
        let tensors = [
            x.sum(..)?,
            x.prod(..)?,
            x.cumsum(0)?,
            x.cumprod(0)?,
            x.dot(&y)?,
            x.broadcast_to([2, 2])?.trace()?,
            x.segment_sum(&ids, 1)?,
        ];
        assert_eq!(to_i64_vecs(&tensors)?, expected, "{dtype}");
        let modes = run_in_all_modes(&[&x, &y, &ids], |inputs| {
            let (x, y, ids) = (inputs[0], inputs[1], inputs[2]);
            Ok(vec![
                x.sum(..),
                x.prod(..),
                x.cumsum(0),
                x.cumprod(0),
                x.dot(y),
                x.broadcast_to([2, 2]).trace(),
                x.segment_sum(ids, 1),
            ])
        })?;
        for actual in modes {
            assert_eq!(to_i64_vecs(&actual)?, expected, "{dtype}");
        }
    }
    Ok(())
}

#[test]
fn long_integer_sums_are_promoted_along_either_axis() -> Result<()> {
    let x = Tensor::full(I32, [300, 200], i32::MAX)?;
    assert_eq!(x.sum(0)?.to_vec::<i64>()?, [300 * i64::from(i32::MAX); 200]);
    assert_eq!(x.sum(1)?.to_vec::<i64>()?, [200 * i64::from(i32::MAX); 300]);
    let unsigned = Tensor::from_vec(vec![1_u64 << 63, 1], [2])?;
    assert_eq!(unsigned.sum(..)?.item::<u64>()?, (1 << 63) + 1);
    Ok(())
}
