//! Tests of integer matmul against a naive reference, for each supported int8 dot instruction.

use tensor_core::DType::{F32, I8, I32, U8};
use tensor_core::{Rng, Tensor};

use super::run::integer_matmul_with_backend;
use crate::TensorOps;
use crate::simd::Int8Backend;

#[test]
fn integer_matmul_is_exact_for_every_dtype_shape_and_layout() {
    for (multiplier, seed) in Int8Backend::iter_available_backends()
        .flat_map(|kind| (0..36).map(move |seed| (kind, seed)))
    {
        let mut rng = Rng::seeded(seed);
        let large =
            [[100, 90, 70], [3, 700, 300], [0, 3, 2], [2, 0, 3]].get(seed as usize).copied();
        let [m, k, n] = large.unwrap_or_else(|| [15, 40, 80].map(|max| 1 + rng.below(max)));
        let mut random_tensor = |shape: &[usize], dtype| {
            // Many values clamp to the dtype's limits, which exposes saturating arithmetic.
            let values = (0..shape.iter().product()).map(|_| rng.uniform() * 900.0 - 400.0);
            Tensor::from_vec(values.collect(), shape).unwrap().cast(dtype).unwrap()
        };
        let a = random_tensor(&[m, k], [U8, I8, F32][seed as usize % 3]);
        let right = [U8, I8][seed as usize % 2];
        let b = if seed % 4 < 2 {
            random_tensor(&[k, n], right)
        } else {
            random_tensor(&[n, k], right).t()
        };
        // 7-bit values have their own kernel on AVX2, and 65 is the first that would saturate it.
        let b = match (right, seed % 5) {
            (I8, extra @ ..2) => b.clamp(-64, 64 + extra as i32).unwrap(),
            // Most sums of four such values fit in 16 bits, but not all.
            (I8, 2 | 3) => {
                let values = (0..k * n)
                    .map(|index| if index % 601 == 0 { 64_i8 } else { 32 - (index % 7 / 6) as i8 });
                Tensor::from_vec(
                    values.map(|x| if seed % 5 == 2 { x } else { -x }).collect(),
                    [k, n],
                )
                .unwrap()
            }
            _ => b,
        };
        let (a_zero, b_zero) = (random_tensor(&[m], I32), random_tensor(&[n], I32));
        let mut actual = Tensor::zeros(I32, [m, n]).unwrap();
        let operands = [&a.view(), &b.view(), &a_zero.view(), &b_zero.view()];
        integer_matmul_with_backend(multiplier, operands, &mut actual.view_mut().unwrap()).unwrap();

        let a = if a.dtype() == F32 { a.cast(U8).unwrap() } else { a };
        let [a, b, a_zero, b_zero] =
            [a, b, a_zero, b_zero].map(|x| x.cast(I32).unwrap().to_vec::<i32>().unwrap());
        let element = |index: usize| {
            let (row, column) = (index / n, index % n);
            (0..k)
                .map(|i| (a[row * k + i] - a_zero[row]) * (b[i * n + column] - b_zero[column]))
                .sum::<i32>()
        };
        assert_eq!(
            actual,
            Tensor::from_fn([m, n], element).unwrap(),
            "{multiplier:?}, seed {seed}"
        );
    }
}
