//! Complex tensors, and their Fourier transforms.

use tensor_core::DType::{Bool, C64, C128, F32, F64};
use tensor_core::{Init, Result, Rng, Tensor, c128};
use tensor_ops::kernel::{self, BinaryOp, UnaryOp};
use tensor_ops::{Padding, ScatterMode, TensorOps, concat, einsum};

use crate::support::{assert_error_contains, run_random_cases, vector_tensor};

type Linear<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

fn random_complex_tensor(shape: &[usize], seed: u64) -> Tensor {
    Init::Normal { mean: 0.0, std: 1.0 }.tensor(C128, shape, &mut Rng::seeded(seed)).unwrap()
}

#[track_caller]
fn assert_near(actual: &Tensor, expected: &Tensor) {
    let tolerance = if actual.dtype().real() == F32 { 2e-4 } else { 1e-11 };
    assert!(actual.all_close(expected, tolerance, tolerance), "{actual:?} is not {expected:?}");
}

#[test]
fn complex_edge_cases_match_numpy() -> Result<()> {
    let z = |re, im| Tensor::scalar(c128::new(re, im));
    assert_eq!(z(-4.0, 0.0).sqrt()?, z(0.0, 2.0));
    assert_eq!(z(-4.0, -0.0).sqrt()?, z(0.0, -2.0));
    assert_eq!(z(3e300, 4e300).div(z(3e300, -4e300))?.abs()?.round()?.item::<f64>()?, 1.0);
    assert_eq!(z(3e-300, 4e-300).abs()?.item::<f64>()?, 5e-300);
    assert_eq!(z(1000.0, 1.0).tanh()?, z(1.0, 0.0));
    assert_eq!(z(0.0, 0.0).pow(0)?, z(1.0, 0.0));
    assert_eq!(z(0.0, 0.0).pow(0.5)?, z(0.0, 0.0));
    assert_eq!(z(1.0, 2.0).pow(2)?.conj()?, z(-3.0, -4.0));
    assert_eq!(z(-1.0, 0.0).angle()?.item::<f64>()?, std::f64::consts::PI);
    assert!(z(0.0, 1.0).cast(Bool)?.item::<bool>()? && !z(0.0, f64::INFINITY).all_finite()?);
    assert_error_contains(
        Tensor::ones(F64, [2])?.mul(c128::new(0.0, 1.0)),
        "f64 cannot hold the number 0+1i",
    );
    Ok(())
}

#[test]
fn linear_ops_apply_to_real_and_imag_in_any_layout() {
    run_random_cases(6, |case| {
        let dtype = case.choose(&[C64, C128]);
        let z = case.with_random_layout(&random_complex_tensor(&[70, 90], 1).cast(dtype)?)?;
        let (indices, matrix) =
            (vector_tensor(&[3, 0, 3]), random_complex_tensor(&[90, 2], 2).real()?);
        let ops: [Linear; 9] = [
            &|x| x.t().to_tensor(),
            &|x| x.sum(0),
            &|x| x.mean(..),
            &|x| x.cumsum(1),
            &|x| x.take(1, &indices)?.pad(0, 1, 2, Padding::Reflect),
            &|x| {
                x.scatter(
                    0,
                    indices.unsqueeze(1)?,
                    x.slice(0, ..3)?.slice(1, ..1)?,
                    ScatterMode::Add,
                )
            },
            &|x| z.real()?.greater(0)?.select(x, x.flip(0)?),
            &|x| concat(&[x.add_scaled(0.5, x)?, x.neg()?], 1)?.trace(),
            &|x| x.matmul(matrix.cast(x.dtype())?),
        ];
        for op in ops {
            assert_near(&op(&z)?, &op(&z.real()?)?.complex(op(&z.imag()?)?)?);
        }
        Ok(())
    });
}

#[test]
fn complex_matmul_matches_multiply_and_sum() -> Result<()> {
    let (a, b, mut out) = (
        random_complex_tensor(&[2, 3, 4], 1),
        random_complex_tensor(&[4, 5], 2),
        random_complex_tensor(&[2, 3, 5], 3),
    );
    let expected = a.unsqueeze(-1)?.mul(&b)?.sum(-2)?;
    assert_near(&einsum("bij,jk->bik", &[&a, &b])?, &expected);
    let accumulated = expected.add_scaled(0.5, &out)?;
    a.write_to(&mut out).scaled(1.0, 0.5).matmul(&b)?;
    assert_near(&out, &accumulated);
    Ok(())
}

#[test]
fn ordering_ops_reject_complex_dtypes() -> Result<()> {
    let (z, mut out) = (random_complex_tensor(&[2, 2], 1), random_complex_tensor(&[2, 2], 2));
    let rejected = [z.sort(0), z.argmax(0), z.max(0), z.less(&z), z.clamp(0, 1), z.softmax(0)];
    let more = [z.prod(0), z.var(0, 0), z.top_k(0, 1).map(|(top, _)| top), z.take(0, &z)];
    rejected.into_iter().chain(more).for_each(|result| assert_error_contains(result, "c128"));
    for &op in UnaryOp::ALL {
        assert_eq!(kernel::unary(op, &z.view(), &mut out.view_mut()?).is_ok(), op.supports(C128));
    }
    for &op in BinaryOp::ALL {
        let result = kernel::binary(op, &z.view(), &z.view(), &mut out.view_mut()?);
        assert_eq!(result.is_ok(), op.supports(C128));
    }
    Ok(())
}

#[cfg(feature = "fft")]
mod fourier {
    use super::*;

    /// Computes the DFT by its definition, as a matmul with the roots of unity.
    fn reference_dft(z: &Tensor, axis: usize) -> Result<Tensor> {
        let len = z.shape()[axis];
        let angle =
            |i: usize| -std::f64::consts::TAU * (i / len * (i % len) % len) as f64 / len as f64;
        let roots = Tensor::from_fn([len, len], |i| c128::new(angle(i).cos(), angle(i).sin()))?;
        z.cast(C128)?.transpose(axis, -1)?.matmul(roots)?.transpose(axis, -1)
    }

    #[test]
    fn fft_matches_reference_dft_for_any_length_and_layout() {
        run_random_cases(25, |case| {
            let mut shape: Vec<_> =
                (0..=case.random_below(3)).map(|_| case.choose(&[1, 2, 3, 19])).collect();
            let (axis, dtype) = (case.random_below(shape.len()), case.choose(&[C64, C128]));
            shape[axis] = case.choose(&[1, 2, 3, 8, 15, 64, 97, 210]);
            let z = case.with_random_layout(&random_complex_tensor(&shape, 4).cast(dtype)?)?;
            assert_near(&z.fft(axis)?, &reference_dft(&z, axis)?.cast(dtype)?);
            assert_near(&z.fft(..)?.ifft(..)?, &z);

            let (x, len) = (z.real()?, shape[axis]);
            let half = reference_dft(&x, axis)?.narrow(axis, 0, len / 2 + 1)?.cast(dtype)?;
            assert_near(&x.rfft(axis)?, &half);
            assert_near(&x.rfft(..)?.irfft(.., shape[shape.len() - 1])?, &x);
            Ok(())
        });
    }

    #[test]
    fn fft_rejects_invalid_lengths_and_dtypes() -> Result<()> {
        assert_error_contains(
            random_complex_tensor(&[3], 1).irfft(0, 7),
            "`len` 7 requires 4 frequencies",
        );
        assert_error_contains(random_complex_tensor(&[2, 0], 1).fft(1), "axis 1 must not be empty");
        assert_error_contains(
            random_complex_tensor(&[3], 1).rfft(0),
            "rfft is not defined for c128",
        );
        assert_error_contains(vector_tensor(&[1, 2]).fft(0), "fft is not defined for i32");
        assert_eq!(random_complex_tensor(&[0, 4], 1).fft(1)?.shape()[..], [0, 4]);
        Ok(())
    }
}
