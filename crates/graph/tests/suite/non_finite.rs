//! Rewrites and fast kernels propagate an infinity or a NaN no further than the formula does.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close_in_all_modes, make_tensor, max_relative_error};
use crate::support::{run_in_all_modes, test_tensor, to_f64_vec};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

fn with_element<const N: usize>(x: &Tensor, index: [usize; N], value: f64) -> Result<Tensor> {
    let mut x = x.cast(F64)?.to_tensor()?;
    x.set(index, value)?;
    Ok(x.cast(F32)?)
}

#[test]
fn unused_embedding_rows_are_isolated_from_gradients() -> Result<()> {
    let indices = Tensor::from_fn([64], |index| (index % 2) as i64)?;
    let finite_table = make_tensor(&[1.0, 2.0, 3.0, 4.0, 0.0, 0.0], [3, 2]).cast(F32)?;
    let finite_weights = Tensor::ones(F32, [2, 2])?;
    fn build_gradients<'g>(x: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
        x[0].take(0, x[2]).matmul(x[1].t()).sum(..).grads(&x[..2])
    }
    for value in [NAN, INF] {
        let weight_gradient = [128.0, 192.0, 128.0, 192.0];
        assert_close_in_all_modes(
            &[&with_element(&finite_table, [2, 1], value)?, &finite_weights, &indices],
            build_gradients,
            &[&[64.0, 64.0, 64.0, 64.0, 0.0, 0.0], &weight_gradient],
            0.0,
        );
        assert_close_in_all_modes(
            &[&finite_table, &with_element(&finite_weights, [0, 1], value)?, &indices],
            build_gradients,
            &[&[64.0, value, 64.0, value, 0.0, 0.0], &weight_gradient],
            0.0,
        );
    }
    Ok(())
}

#[test]
fn infinite_pixel_reaches_only_its_convolution_windows() -> Result<()> {
    let image = with_element(&Tensor::zeros(F32, [1, 16, 16, 16])?, [0, 3, 5, 6], INF)?;
    let is_in_window =
        |index: usize| (4..=6).contains(&(index / 16 % 16)) && (5..=7).contains(&(index % 16));
    let expected: Vec<_> =
        (0..image.len()).map(|index| if is_in_window(index) { INF } else { 0.0 }).collect();
    assert_close_in_all_modes(
        &[&image, &Tensor::ones(F32, [16, 16, 3, 3])?],
        |x| {
            let options = Sliding::new().padding(1);
            Ok(vec![x[0].conv(x[1], options), x[0].conv_transpose(x[1], options)])
        },
        &[&expected, &expected],
        0.0,
    );
    Ok(())
}

#[test]
fn winograd_matches_direct_convolution_on_non_finite_operands() -> Result<()> {
    // Odd sizes make the last tiles extend past the output, and 85 channels leave a partial vector.
    let shapes = [[2, 16, 11, 13], [85, 16, 3, 3], [2, 85, 9, 11]];
    for (operand, value) in [(0, INF), (0, NAN), (1, -INF), (2, INF)] {
        let mut inputs = Vec::new();
        for shape in shapes {
            inputs.push(test_tensor(&shape, inputs.len()).abs()?.add(0.1)?.cast(F32)?);
        }
        let [batch, channels, height, width] = shapes[operand];
        let index = [batch - 1, channels - 1, height - 2, width - 1];
        inputs[operand] = with_element(&inputs[operand], index, value)?;
        let [optimized, reference, _] = run_in_all_modes(&Vec::from_iter(&inputs), |x| {
            let y = x[0].conv(x[1], Sliding::new());
            let fused = (x[0].conv(x[1], Sliding::new().padding(1)) - 40.0).relu();
            let gradients = (y * x[2]).sum(..).grads(&x[..2])?;
            // In the input gradient, an infinite tap times the zero padding is unspecified.
            Ok([&[y, fused], &gradients[usize::from(operand == 1)..]].concat())
        })?;
        assert!(to_f64_vec(&optimized[0]).iter().any(|y| y.is_finite()));
        for (index, (actual, expected)) in optimized.iter().zip(&reference).enumerate() {
            let error = max_relative_error(actual, expected);
            assert!(error < 1e-5, "output {index} with {value} in operand {operand}: {error}");
        }
    }
    Ok(())
}

#[test]
fn masked_keys_and_values_have_no_effect() -> Result<()> {
    let (len, last) = (37, 36);
    let [q, k, v] = [0, 1, 2].map(|phase| test_tensor(&[2, len, 5], phase).cast(F32).unwrap());
    let padding_mask = Tensor::from_fn([len], |key| key != last)?;
    let pair_mask = Tensor::from_fn([len, len], |pair| pair % len != last && pair % 5 != 0)?;
    let compute_results = |k: &Tensor, v: &Tensor| {
        run_in_all_modes(&[&q, k, v, &padding_mask, &pair_mask], |x| {
            let causal =
                x[0].attention(x[1], x[2], Attention::new().causal(true)).narrow(1, 0, last);
            let mut results = vec![causal, causal.sum(..).grad(x[0])?.narrow(1, 0, last)];
            for options in [Attention::new().mask(x[3]), Attention::new().mask(x[4]).causal(true)] {
                let masked = x[0].attention(x[1], x[2], options);
                let gradients = masked.square().sum(..).grads(&x[..3])?;
                let penalty = gradients[0].sin() + gradients[1].sin() + gradients[2].sin();
                results.push(masked);
                results.extend(gradients);
                results.extend(penalty.sum(..).grads(&x[..3])?);
            }
            Ok(results)
        })
    };
    let [_, expected, _] = compute_results(&k, &v)?;
    for value in [NAN, INF, f32::MAX.into()] {
        let [extreme_k, extreme_v] =
            [&k, &v].map(|x| with_element(x, [1, last, 2], value).unwrap());
        for actual in compute_results(&extreme_k, &extreme_v)? {
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                let error = max_relative_error(actual, expected);
                assert!(error < 1e-4, "output {index} with {value}: {actual}");
            }
        }
    }
    Ok(())
}

#[test]
fn unmasked_non_finite_values_propagate_through_attention() -> Result<()> {
    let zeros = Tensor::zeros(F64, [2, 1])?;
    let rows = make_tensor(&[INF, 1.0, INF, INF, NAN, -INF], [2, 3]);
    let lower_triangle = Tensor::from_vec(vec![true, false, true, true], [2, 2])?;
    let first_key = Tensor::from_vec(vec![true, false], [2])?;
    let (output, value_gradient) =
        ([INF, 1.0, INF, INF, NAN, NAN], [INF, NAN, NAN, INF, NAN, -INF]);
    assert_close_in_all_modes(
        &[&zeros, &rows, &lower_triangle, &first_key],
        |x| {
            let mut results = Vec::new();
            for options in [
                Attention::new().causal(true),
                Attention::new().mask(x[2]),
                Attention::new().mask(x[3]),
            ] {
                let y = x[0].attention(x[0], x[1], options);
                results.extend([y, (y * x[1].stop_gradient()).sum(..).grad(x[1])?]);
            }
            Ok(results)
        },
        &[
            &output,
            &value_gradient,
            &output,
            &value_gradient,
            &[INF, 1.0, INF, INF, 1.0, INF],
            &[INF, NAN, NAN, 0.0, 0.0, 0.0],
        ],
        0.0,
    );
    Ok(())
}
