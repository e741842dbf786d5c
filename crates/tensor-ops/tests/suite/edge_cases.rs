//! Edge cases that have caused bugs in other libraries.

use tensor_core::{DType, Result, Tensor, f16};
use tensor_ops::{TensorOps, concat, stack};

use crate::support::{assert_close, assert_error_contains, to_f64_vec, vector_tensor};

#[test]
fn pow_handles_zero_and_negative_bases() -> Result<()> {
    assert_eq!(vector_tensor(&[0.0_f32, 2.0]).pow(0)?, vector_tensor(&[1.0_f32; 2]));
    assert_eq!(
        vector_tensor(&[-3.0_f32]).pow(vector_tensor(&[2.0_f32]))?,
        vector_tensor(&[9.0_f32])
    );
    Ok(())
}

#[test]
fn large_arguments_do_not_overflow() -> Result<()> {
    assert_eq!(
        vector_tensor(&[-200.0_f32, 0.0, 200.0]).sigmoid()?,
        vector_tensor(&[0.0_f32, 0.5, 1.0])
    );
    assert_close(
        &vector_tensor(&[200.0_f32, 0.0]).softplus()?,
        &vector_tensor(&[200.0, 2_f32.ln()]),
        1e-6,
    );
    let logits = vector_tensor(&[1000.0_f32, 0.0, -1000.0]);
    assert_eq!(logits.sub(logits.logsumexp(..)?)?, vector_tensor(&[0.0_f32, -1000.0, -2000.0]));
    assert_eq!(
        vector_tensor(&[f32::NEG_INFINITY; 2]).logsumexp(..)?.item::<f32>()?,
        f32::NEG_INFINITY
    );
    for scale in [1e30_f32, 1e-30] {
        let norm: f32 = vector_tensor(&[3.0 * scale, 4.0 * scale]).norm(2.0, ..)?.item()?;
        assert!((norm / scale - 5.0).abs() < 1e-5, "{norm}");
    }
    Ok(())
}

#[test]
fn long_sums_keep_their_precision() -> Result<()> {
    let tenths = Tensor::full(DType::F32, [10_000_000, 2], 0.1)?;
    let contiguous = tenths.reshape_at(0, [10_000_000])?;
    let repeated = Tensor::scalar(0.1_f32).broadcast_to([10_000_000])?;
    for sums in [contiguous.sum(0), tenths.sum(0), tenths.index(1, 0)?.sum(0), repeated.sum(0)] {
        let sums = to_f64_vec(&sums?);
        assert!(sums.iter().all(|sum| (sum / 1e6 - 1.0).abs() < 1e-6), "{sums:?}");
    }

    let squares = to_f64_vec(&contiguous.dot(&contiguous)?)[0];
    assert!((squares / 1e5 - 1.0).abs() < 1e-6, "{squares}");

    let ones = Tensor::ones(DType::F16, [3000])?;
    for sum in [ones.sum(0), ones.dot(&ones), ones.cumsum(0)?.index(0, -1)] {
        assert_eq!(sum?.item::<f16>()?, f16::from_f32(3000.0));
    }
    Ok(())
}

#[test]
fn nan_propagates() -> Result<()> {
    for len in [3, 1000] {
        let x = Tensor::from_fn([len], |i| if i == 1 { f32::NAN } else { 0.5 })?;
        assert_close(&x.relu()?, &x, 0.0);
        assert_close(&x.clamp(0, 1)?, &x, 0.0);
        assert!(x.min(..)?.item::<f32>()?.is_nan());
    }
    let x = vector_tensor(&[4.0, f64::NAN, 9.0]);
    assert!(x.max(..)?.item::<f64>()?.is_nan());
    assert_eq!(x.argmax(..)?.item::<i64>()?, 1);
    Ok(())
}

#[test]
fn erf_and_sigmoid_approximations_are_accurate() -> Result<()> {
    assert!((vector_tensor(&[0.5]).erf()?.item::<f64>()? - 0.520_499_877_813_046_5).abs() <= 1e-15);
    let tail = Tensor::from_fn([4001], |i| -20.0 + i as f32 / 1000.0)?.sigmoid()?;
    assert!(tail.min(..)?.item::<f32>()? > 0.0);
    Ok(())
}

#[test]
fn integer_ops_wrap_and_reject_zero_divisors() -> Result<()> {
    assert_eq!(vector_tensor(&[i64::MIN]).rem(-1)?, vector_tensor(&[0_i64]));
    assert_eq!(vector_tensor(&[i64::MIN]).div(-1)?, vector_tensor(&[i64::MIN]));
    assert_eq!(vector_tensor(&[i32::MAX]).add(1)?, vector_tensor(&[i32::MIN]));
    assert_error_contains(vector_tensor(&[1]).div(0), "div: integer division by zero");
    Ok(())
}

#[test]
fn matmul_handles_broadcast_batch_axis() -> Result<()> {
    let a = Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 4.0], [2, 2])?;
    let b = Tensor::from_vec(vec![1.0_f32, 0.0, 0.0, 1.0, 2.0, 0.0, 0.0, 2.0], [2, 2, 2])?;
    assert_eq!(a.broadcast_to([2, 2, 2])?.matmul(&b)?, stack(&[&a, &a.mul(2)?], 0)?);
    Ok(())
}

#[test]
fn ops_accept_empty_tensors() -> Result<()> {
    assert_eq!(vector_tensor::<f64>(&[]).mul(vector_tensor(&[2.0]))?.sum(..)?.item::<f64>()?, 0.0);
    let [empty, full] = [0, 3].map(|columns| Tensor::ones(DType::F32, [2, columns]));
    assert_eq!(concat(&[empty?, full.clone()?], 1)?, full?);
    Ok(())
}

#[test]
fn long_argmin_argmax_return_first_match_or_first_nan() -> Result<()> {
    let mut x = Tensor::from_fn([200_001], |index| (index % 1000) as f32)?;
    x.set([70_000], 2000)?;
    x.set([200_000], 2000)?;
    assert_eq!([x.argmax(0)?.item::<i64>()?, x.argmin(0)?.item()?], [70_000, 0]);
    assert_eq!(x.flip(0)?.argmin(0)?.item::<i64>()?, 1000);
    x.set([140_000], f32::NAN)?;
    x.set([199_000], f32::NAN)?;
    assert_eq!([x.argmax(0)?.item::<i64>()?, x.argmin(0)?.item()?], [140_000; 2]);
    Ok(())
}
