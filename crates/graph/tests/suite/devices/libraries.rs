//! Ops at the sizes and in the layouts that a GPU passes to its vendor's libraries.

use tensor_graph::Precision;
use tensor_graph::prelude::*;

use super::{GraphFixture, get_test_device};
use crate::support::max_relative_error;

impl GraphFixture {
    /// Adds an f32 input of small integers, whose products and sums are exact on tensor cores too.
    fn add_integer_valued_input(&self, shape: &[usize]) -> Expr<'_> {
        let mut rng = Rng::seeded(self.inputs.borrow().len() as u64);
        let values = Init::Uniform { low: -4.0, high: 4.0 }.tensor(F32, shape, &mut rng).unwrap();
        self.add_input(values.round().unwrap())
    }

    /// Compares the outputs in TF32, where small ops use libraries too, with the interpreter's.
    #[track_caller]
    fn assert_tf32_matches_interpreter(&self, outputs: &[Expr<'_>]) {
        let device = get_test_device().precision(Precision::Tf32);
        let actual = self.run_program(self.g.program(outputs).device(device)).unwrap();
        let expected = self.run_program(self.g.program(outputs).optimize(false)).unwrap();
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let error = max_relative_error(actual, expected);
            assert!(error < 1e-5, "output {index}: expected {expected}, got {actual}");
        }
    }

    /// Returns how many launches of the plan for `device` call `library`.
    #[cfg(feature = "cuda")]
    fn count_library_calls(&self, outputs: &[Expr<'_>], device: &str, library: &str) -> usize {
        let program = self.g.program(outputs).device(device.parse().unwrap()).compile().unwrap();
        program.plan(&[]).unwrap().to_string().matches(&format!(". {library}, ")).count()
    }
}

#[test]
fn library_matmuls_apply_addends_and_write_strided_outputs() {
    let t = GraphFixture::new();
    let input = |shape: &[usize]| t.add_integer_valued_input(shape);
    // 197 and 171 are not multiples of the row alignment.
    let (x, w, dy) = (input(&[197, 160]), input(&[171, 160]), input(&[197, 171]));
    let (batch, batch_weights) = (input(&[3, 110, 120]), input(&[3, 120, 130]));
    let accumulated = input(&[197, 160]).matmul(input(&[160, 160])) + x.matmul(input(&[160, 160]));
    let outputs = [
        x.matmul(w.t()) + input(&[171]),
        (x.matmul(input(&[160, 176])) + input(&[176])).relu(),
        dy.matmul(w) + x,
        dy.t().matmul(x) + input(&[160, 171]).t(),
        accumulated.abs(),
        batch.matmul(batch_weights) + input(&[130]),
        batch.matmul(input(&[3, 120, 130])) + input(&[110, 130]),
        t.g.concat([x, x.matmul(input(&[160, 140]))], 1),
        // The address of the first operand is not aligned.
        input(&[400, 128]).slice(1, 1..).matmul(input(&[127, 100])),
    ];
    t.assert_tf32_matches_interpreter(&outputs);
    #[cfg(feature = "cuda")]
    assert_eq!(t.count_library_calls(&outputs, "cuda:tf32", "cuBLASLt"), 10);
}

#[test]
fn relu_after_library_matmul_propagates_nan() {
    let t = GraphFixture::new();
    let x = t.add_input(Tensor::from_fn([170, 170], |index| 0.0 / index as f32).unwrap());
    let (w, bias) = (t.add_integer_valued_input(&[170, 176]), t.add_integer_valued_input(&[176]));
    t.assert_tf32_matches_interpreter(&[(x.matmul(w) + bias).relu()]);
}

#[test]
fn library_convolutions_and_their_gradients_match_interpreter() {
    let t = GraphFixture::new();
    let (mut outputs, sliding) = (Vec::new(), Sliding::new());
    for (image, filters, options) in [
        ([2, 24, 21, 20], [24, 24, 3, 3], sliding.padding(1)),
        ([2, 32, 41, 30], [36, 16, 3, 3], sliding.groups(2).dilation([2, 1]).stride([1, 2])),
        ([3, 24, 30, 30], [32, 24, 3, 3], sliding.stride(2).uneven_padding(0, 1)),
        ([2, 24, 20, 20], [24, 24, 3, 3], sliding.uneven_padding([4, 1], [0, 2])),
        // A stem, whose channels are padded.
        ([2, 3, 45, 42], [32, 3, 7, 7], sliding.stride(2).padding(3)),
        ([4, 5, 24, 24], [44, 5, 3, 3], sliding.padding(1)),
        // These two are matmuls, except for the input gradient of the second.
        ([3, 72, 17, 16], [80, 72, 1, 1], sliding),
        ([4, 3, 64, 48], [120, 3, 8, 8], sliding.stride(8)),
    ] {
        let (x, w) = (t.add_integer_valued_input(&image), t.add_integer_valued_input(&filters));
        let y = x.conv(w, options);
        let loss = (y * t.add_integer_valued_input(&y.shape().unwrap().fixed().unwrap())).sum(..);
        outputs.extend([y.relu(), loss.grad(x).unwrap(), loss.grad(w).unwrap()]);
    }
    t.assert_tf32_matches_interpreter(&outputs);
    #[cfg(feature = "cuda")]
    for (library, expected) in [("cuDNN", 19), ("cuBLASLt", 5)] {
        assert_eq!(t.count_library_calls(&outputs, "cuda:tf32", library), expected, "{library}");
    }
}

#[test]
fn half_precision_library_convolutions_match_interpreter() {
    let t = GraphFixture::new();
    let outputs = [F16, BF16].map(|dtype| {
        let x = t.add_random_input(dtype, &[2, 24, 21, 20]);
        x.conv(t.add_random_input(dtype, &[24, 24, 3, 3]), Sliding::new().padding(1))
    });
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn autotuning_does_not_change_results() {
    let t = GraphFixture::new();
    let (a, b) = (t.add_random_input(F32, &[1024, 128]), t.add_random_input(F32, &[128, 1024]));
    // The first program tunes the matmul, and the second reads the cached choice.
    let [tuned, cached] = [(); 2].map(|()| t.run_program(t.g.program([a.matmul(b)])).unwrap());
    assert_eq!(tuned, cached);
    let expected = t.run_program(t.g.program([a.matmul(b)]).device(Device::CPU)).unwrap();
    assert!(max_relative_error(&tuned[0], &expected[0]) < 2e-5);
}

#[cfg(feature = "fft")]
#[test]
fn fourier_transforms_match_interpreter_on_any_axis_and_length() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for (dtype, shape) in [(F32, [3, 16, 5]), (F64, [2, 1, 131]), (F64, [4, 2, 6])] {
        let x = t.add_random_input(dtype, &shape);
        let z = x.complex(t.add_random_input(dtype, &shape));
        // `z` is not Hermitian, so `irfft` must ignore some of its imaginary parts.
        let spectra = [x.rfft(1), x.flip(0).rfft(2), z.fft([0, 2]), z.fft(1).ifft(1)];
        outputs.extend(spectra.into_iter().flat_map(|z| [z.real(), z.imag()]));
        outputs.extend([z.irfft(2, 2 * shape[2] - 2), z.irfft(1, 2 * shape[1] - 1)]);
    }
    t.assert_matches_interpreter(&outputs);
    #[cfg(feature = "cuda")]
    assert!(t.count_library_calls(&outputs, "cuda", "cuFFT") >= 20);
}

#[cfg(feature = "linalg")]
#[test]
fn factorizations_match_interpreter_for_small_and_large_matrices() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for (dtype, count, size) in [(F32, 3, 5), (F64, 1, 20), (F64, 2, 66)] {
        let noise = t.add_random_input(dtype, &[count, size, size]);
        let dominant =
            noise + t.add_input(Tensor::eye(dtype, size).unwrap()) * (size as f64).sqrt() * 3.0;
        // Reversing the rows makes elimination swap them.
        let (a, b) = (dominant.flip(1).variable(), t.add_random_input(dtype, &[count, size, 3]));
        let gradient = (a.solve(b).square().sum(..) + a.log_abs_det().sum(..)).grad(a).unwrap();
        outputs.extend([a.solve(b), gradient, a.det(), a.log_abs_det()]);
        outputs.extend([dominant.solve_lower(b), dominant.solve_upper(b), dominant.cholesky()]);
        outputs.push(noise.cholesky_or_nan());
    }
    // The signs of the vectors are unspecified, so their products are compared.
    for shape in [[2, 9, 4], [1, 3, 7]] {
        let a = t.add_random_input(F64, &shape);
        let ([q, r], [u, s, vt]) = (a.qr(), a.svd());
        let [values, vectors] = a.matmul(a.t()).eigh();
        outputs.extend([q.matmul(r), r.abs(), s, (u * s.unsqueeze(1)).matmul(vt), u.abs(), values]);
        outputs.push((vectors * values.unsqueeze(1)).matmul(vectors.t()));
    }
    t.assert_matches_interpreter(&outputs);
    #[cfg(feature = "cuda")]
    assert_eq!(t.count_library_calls(&outputs, "cuda", "on the host"), 0);
}

#[cfg(feature = "linalg")]
#[test]
fn failed_factorizations_name_the_matrix() {
    use crate::support::assert_error_contains;
    for size in [3, 70] {
        let t = GraphFixture::new();
        let scales = t.add_input(Tensor::from_slice(&[1.0_f64, 0.0, 2.0], [3, 1, 1]).unwrap());
        let a = scales * t.add_input(Tensor::eye(F64, size).unwrap());
        assert_error_contains(
            t.run_program(t.g.program([a.cholesky()])),
            &["matrix 1 is not positive definite"],
        );
        assert_error_contains(
            t.run_program(t.g.program([a.solve(a + 1.0)])),
            &["matrix 1 is singular"],
        );
    }
}
