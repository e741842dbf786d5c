//! Tests of prepared kernels against naive references, over seeded random shapes and layouts.

mod attention;
mod conv;
mod matmul;
mod region;
mod region_chains;

use tensor_core::{DType, Rng, Shape, Tensor};

use super::{Kernel, run_on_tensors};
use crate::simd::SimdIsa;
use crate::threads::set_threads;

/// Generates the random inputs of one test case.
struct TestCase {
    rng: Rng,
    dtype: DType,
    name: String,
}

/// Runs `count` cases for each SIMD ISA, alternating between `f32` and `f64`.
fn for_each_case(count: u64, check: impl Fn(&mut TestCase)) {
    for (simd_isa, seed) in
        SimdIsa::available().flat_map(|simd_isa| (0..count).map(move |seed| (simd_isa, seed)))
    {
        let dtype = [DType::F32, DType::F64][seed as usize % 2];
        let name = format!("seed {seed}, {dtype}, {simd_isa:?}");
        simd_isa.with_override(|| check(&mut TestCase { rng: Rng::seeded(seed), dtype, name }));
    }
}

impl TestCase {
    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len())]
    }

    fn random_bool(&mut self) -> bool {
        self.choose(&[false, true])
    }

    fn random_contiguous_tensor(&mut self, shape: &[usize]) -> Tensor {
        let values = (0..shape.iter().product()).map(|_| self.rng.uniform() * 2.0 - 1.0);
        Tensor::from_vec(values.collect(), shape).unwrap().cast(self.dtype).unwrap()
    }

    /// Returns random values, with the axes in a random memory order.
    fn random_permuted_tensor(&mut self, shape: &[usize]) -> Tensor {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        self.rng.shuffle(&mut order);
        let mut stored = shape.to_vec();
        order.iter().zip(shape).for_each(|(&axis, &len)| stored[axis] = len);
        self.random_contiguous_tensor(&stored).permute(&order).unwrap()
    }

    /// Returns random values in contiguous rows, possibly with padding between rows.
    fn random_row_padded_tensor(&mut self, shape: &[usize]) -> Tensor {
        let (mut padded, last) = (Shape::from(shape), shape.len() - 1);
        padded[last] += self.choose(&[0, 0, 3]);
        self.random_contiguous_tensor(&padded).narrow(last, 0, shape[last]).unwrap()
    }

    fn assert_close(&self, label: &str, actual: &Tensor, expected: &[f64]) {
        let tolerance = if self.dtype == DType::F32 { 2e-5 } else { 1e-12 };
        self.assert_within(tolerance, label, actual, expected);
    }

    fn assert_within(&self, tolerance: f64, label: &str, actual: &Tensor, expected: &[f64]) {
        let scale = expected.iter().fold(1.0, |scale, x| x.abs().max(scale));
        assert_eq!(actual.len(), expected.len());
        for (i, (a, b)) in to_f64_vec(actual).into_iter().zip(expected).enumerate() {
            let close = a == *b || (a - b).abs() <= tolerance * scale.min(1e4);
            assert!(close, "{label}{}[{i}] is {a}, expected {b} ({})", actual.shape(), self.name);
        }
    }
}

fn to_f64_vec(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).unwrap().to_vec().unwrap()
}

/// Makes the elements exact in bf16, so that a kernel's rounding must not change its result.
fn round_to_eighths(tensor: &mut Tensor) {
    let eighths = to_f64_vec(tensor).iter().map(|x| (x * 8.0).round() / 8.0).collect();
    let eighths = Tensor::from_vec(eighths, tensor.shape()).unwrap();
    tensor.view_mut().unwrap().assign(&eighths).unwrap();
}

/// Runs `kernel` at several thread counts, and asserts bit-identical results.
fn run_at_all_thread_counts(kernel: &impl Kernel, inputs: &[&Tensor], outputs: &mut [Tensor]) {
    let inputs: Vec<_> = inputs.iter().map(|input| input.view()).collect();
    assert_thread_count_invariant(|| {
        let views = outputs.iter_mut().map(|output| output.view_mut().unwrap());
        run_on_tensors(kernel, &inputs, &mut views.collect::<Vec<_>>());
        outputs.iter().flat_map(to_f64_vec).collect()
    });
}

fn assert_thread_count_invariant(mut compute: impl FnMut() -> Vec<f64>) {
    static THREAD_COUNT_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _guard = THREAD_COUNT_LOCK.lock();
    let [one, two, four] = [1, 2, 4].map(|threads| {
        set_threads(threads);
        compute().into_iter().map(f64::to_bits).collect::<Vec<_>>()
    });
    assert!(one == two && one == four, "results must be bit-identical with 1, 2 and 4 threads");
}

/// Returns every index of `shape`, in row-major order.
fn iter_indices<const N: usize>(shape: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = [0; N];
        for axis in (0..N).rev() {
            (index[axis], flat) = (flat % shape[axis], flat / shape[axis]);
        }
        index
    })
}

fn flatten_index<const N: usize>(shape: [usize; N], index: [usize; N]) -> usize {
    shape.iter().zip(index).fold(0, |flat, (len, i)| flat * len + i)
}
