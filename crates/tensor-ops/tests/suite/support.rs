//! Seeded random tensors in arbitrary layouts, and naive element-by-element references.

use tensor_core::{DType, Element, Result, Rng, Scalar, Tensor, with_element};
use tensor_ops::kernel::SimdIsa;

/// The random number generator of one test case.
pub(crate) struct TestCase(pub(crate) Rng);

/// Runs `count` seeded cases on each available SIMD instruction set, with different cases for each.
pub(crate) fn run_random_cases(count: u64, check: impl Fn(&mut TestCase) -> Result<()>) {
    for (isa, seed) in SimdIsa::available().flat_map(|l| (0..count).map(move |seed| (l, seed))) {
        println!("seed {seed} at {isa:?}");
        isa.with_override(|| check(&mut TestCase(Rng::with_stream(seed, isa as u64)))).unwrap();
    }
}

impl TestCase {
    pub(crate) fn random_below(&mut self, bound: usize) -> usize {
        self.0.below(bound)
    }

    pub(crate) fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random_below(choices.len())]
    }

    /// Samples a real dtype that satisfies `is_allowed`, and `f32` more often than the others.
    pub(crate) fn random_dtype(&mut self, is_allowed: impl Fn(DType) -> bool) -> DType {
        let all =
            DType::ALL.iter().copied().filter(|dtype| !dtype.is_complex()).chain([DType::F32; 3]);
        self.choose(&all.filter(|&dtype| is_allowed(dtype)).collect::<Vec<_>>())
    }

    /// Samples a shape of rank `min_rank` to 5. It may be empty, and one axis may exceed tile
    /// sizes.
    pub(crate) fn random_shape(&mut self, min_rank: usize) -> Vec<usize> {
        let rank = min_rank + self.random_below(6 - min_rank);
        let mut shape: Vec<_> = (0..rank).map(|_| self.choose(&[1, 2, 2, 3, 3, 5])).collect();
        for sizes in [&[0, 4, 7, 16, 17, 33, 64, 70, 130, 300, 1100][..], &[9, 20, 70]] {
            let len = self.choose(sizes);
            if rank > 0 && len * shape.iter().product::<usize>() <= 6000 {
                shape[self.random_below(rank)] = len;
            }
        }
        shape
    }

    /// Samples a shape that broadcasts to `shape`.
    pub(crate) fn random_broadcastable_shape(&mut self, shape: &[usize]) -> Vec<usize> {
        let skipped = self.random_below(3 * shape.len() + 1).saturating_sub(2 * shape.len());
        shape[skipped..].iter().map(|&len| self.choose(&[len, len, len, 1])).collect()
    }

    /// Copies `values` to a random layout, which is often permuted, flipped or strided.
    pub(crate) fn with_random_layout(&mut self, values: &Tensor) -> Result<Tensor> {
        let (rank, is_contiguous) = (values.rank(), self.random_below(3) == 0);
        let mut order: Vec<_> = (0..rank).collect();
        let mut steps = vec![1; rank];
        if !is_contiguous {
            self.0.shuffle(&mut order);
            steps.fill_with(|| self.choose(&[1, 1, 1, 2]));
        }
        let stored: Vec<_> = order.iter().map(|&axis| values.shape()[axis] * steps[axis]).collect();
        let mut tensor = Tensor::ones(values.dtype(), stored)?;
        let mut inverse: Vec<_> = (0..rank).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        tensor = tensor.permute(&inverse)?;
        for (axis, step) in steps.into_iter().enumerate() {
            tensor = tensor.slice_step(axis, .., step as isize)?;
            if !is_contiguous && self.random_below(4) == 0 {
                tensor = tensor.flip(axis)?;
            }
        }
        tensor.view_mut()?.assign(values)?;
        Ok(tensor)
    }

    /// Creates a tensor of values from `sample` in a random layout, which may be broadcast.
    pub(crate) fn random_tensor<T: Element>(
        &mut self,
        dtype: DType,
        shape: &[usize],
        sample: impl Fn(&mut Self) -> T,
    ) -> Result<Tensor> {
        let stored = if self.random_below(5) == 0 {
            self.random_broadcastable_shape(shape)
        } else {
            shape.to_vec()
        };
        let values = Tensor::from_fn(stored, |_| sample(self))?.cast(dtype)?;
        self.with_random_layout(&values)?.broadcast_to(shape)
    }

    /// Samples small integers, whose sums and products are independent of the evaluation order.
    pub(crate) fn random_small_integers(
        &mut self,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor> {
        self.random_tensor(dtype, shape, |case| case.random_below(9) as i64 - 4)
    }

    /// Samples indices below `len`, in a random integer dtype.
    pub(crate) fn random_indices(&mut self, shape: &[usize], len: usize) -> Result<Tensor> {
        let dtype = self.choose(&[DType::I64, DType::I64, DType::U16]);
        self.random_tensor(dtype, shape, |case| case.random_below(len.max(1)) as i64)
    }

    /// Creates an output with the dtype and shape of `expected` in a random layout, filled with NaN
    /// cast to that dtype.
    pub(crate) fn poisoned_output(&mut self, expected: &Tensor) -> Result<Tensor> {
        let poison = Scalar::from(f64::NAN).cast(expected.dtype());
        self.with_random_layout(&Tensor::full(expected.dtype(), expected.shape(), poison)?)
    }
}

/// Checks an operation against its reference, both to a new tensor and into an output of any
/// layout.
macro_rules! check_op {
    ($case:ident, $x:ident . $method:ident $arguments:tt, $expected:expr $(, $tolerance:expr)?) => {{
        let (expected, tolerance) = ($expected, 0.0 $(+ $tolerance)?);
        let mut out = $case.poisoned_output(&expected)?;
        $x.write_to(&mut out).$method $arguments?;
        for actual in [$x.$method $arguments?, out] {
            $crate::support::assert_close(&actual, &expected, tolerance);
        }
    }};
}
pub(crate) use check_op;

/// Returns every index of `shape`, in logical order.
pub(crate) fn all_indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let shape = shape.to_vec();
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = shape.clone();
        for len in index.iter_mut().rev() {
            (flat, *len) = (flat / *len, flat % *len);
        }
        index
    })
}

/// Returns `index` with the entry for `axis` replaced by `value`.
pub(crate) fn replace_at_axis(index: &[usize], axis: usize, value: usize) -> Vec<usize> {
    [&index[..axis], &[value], &index[axis + 1..]].concat()
}

/// Returns the element at `index`, broadcasting `x` as needed.
pub(crate) fn get_element(x: &Tensor, index: &[usize]) -> Scalar {
    let source_index = index[index.len() - x.rank()..].iter().zip(x.shape());
    let source_index: Vec<_> =
        source_index.map(|(&i, &len)| if len == 1 { 0 } else { i as isize }).collect();
    with_element!(x.dtype(), T => x.get::<T>(&source_index).unwrap().into())
}

/// Builds the tensor that has `element(index)`, cast to `dtype`, at each index.
pub(crate) fn build_reference(
    dtype: DType,
    shape: &[usize],
    element: impl Fn(&[usize]) -> Scalar,
) -> Tensor {
    let values: Vec<_> = all_indices(shape).map(|index| element(&index)).collect();
    with_element!(dtype, T => Tensor::from_fn(shape, |flat| values[flat].to::<T>())).unwrap()
}

/// Sums values of `dtype`: floats in `f64`, and integers with wrapping.
pub(crate) fn reference_sum(dtype: DType, values: impl Iterator<Item = Scalar>) -> Scalar {
    if dtype.is_float() {
        values.map(Scalar::to::<f64>).sum::<f64>().into()
    } else {
        values.map(Scalar::to).fold(0, i64::wrapping_add).into()
    }
}

/// Returns a tolerance of a few roundings in `dtype`, relative to `max(|value|, 1)`.
pub(crate) fn get_tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-13,
        DType::F32 => 3e-6,
        DType::F16 => 2e-3,
        _ => 2e-2,
    }
}

/// Asserts that the tensors are close. NaN matches NaN, and `tolerance` applies only to floats.
#[track_caller]
pub(crate) fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()));
    if !actual.dtype().is_float() {
        return assert_eq!(actual, expected);
    }
    let [actual_values, values] = [actual, expected].map(to_f64_vec);
    for (flat, (a, b)) in actual_values.into_iter().zip(values).enumerate() {
        let is_close = b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0);
        let (dtype, shape) = (actual.dtype(), actual.shape());
        assert!(
            a == b || is_close || (a.is_nan() && b.is_nan()),
            "expected {b}, got {a} at flat index {flat} of {dtype} {shape}"
        );
    }
}

pub(crate) fn to_f64_vec(x: &Tensor) -> Vec<f64> {
    x.cast(DType::F64).and_then(|x| x.to_vec()).unwrap()
}

pub(crate) fn vector_tensor<T: Element>(values: &[T]) -> Tensor {
    Tensor::from_slice(values, [values.len()]).unwrap()
}

#[track_caller]
pub(crate) fn assert_error_contains<T: std::fmt::Debug>(result: Result<T>, message: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(message), "expected {message:?} in the error {error:?}");
}

/// Runs `work` with `count` threads. The count is global, so a mutex serializes the callers.
pub(crate) fn with_thread_count<T>(count: usize, work: impl FnOnce() -> T) -> T {
    static THREAD_COUNT_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _guard = THREAD_COUNT_LOCK.lock().unwrap();
    tensor_ops::set_threads(count);
    let result = work();
    tensor_ops::set_threads(0);
    result
}
