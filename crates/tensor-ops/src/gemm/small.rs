//! Matmuls of tiny matrices, for which setting up the GEMM kernel would dominate the cost.

#![expect(unsafe_code, reason = "reads strided operands, and a bias that may alias the output")]

use std::array::from_fn;
use std::ops::Range;

use tensor_core::{DType, Layout, TensorView, TensorViewMut};

use crate::prepared::PreparedKernel;
use crate::simd::Real;
use crate::threads::parallel_for;

const MAX_COLUMNS: usize = 8;
const MAX_DEPTH: usize = 16;
/// Up to this size, code for the baseline instruction set is faster than the GEMM kernel.
const MAX_MULTIPLY_ADDS: usize = 512;
const MULTIPLY_ADDS_PER_TASK: usize = 1 << 15;

/// The first element of an operand, and its batch, row and column strides.
#[derive(Clone, Copy)]
struct Matrices(*mut u8, [isize; 3]);

// SAFETY: tasks write disjoint matrices of the output.
unsafe impl Sync for Matrices {}

impl Matrices {
    #[inline(always)]
    fn locate_element<T>(self, [index, row, column]: [usize; 3]) -> *mut T {
        let Self(first, [batch_stride, row_stride, column_stride]) = self;
        let offset = index as isize * batch_stride + row as isize * row_stride;
        first.cast::<T>().wrapping_offset(offset + column as isize * column_stride)
    }

    /// # Safety
    /// The matrix `index` must have `row`, and `N` initialized columns of `T`.
    #[inline(always)]
    unsafe fn read_row<T: Copy, const N: usize>(self, index: usize, row: usize) -> [T; N] {
        // SAFETY: the caller guarantees that the row is readable.
        unsafe {
            match self.1[2] {
                1 => self.locate_element::<T>([index, row, 0]).cast::<[T; N]>().read(),
                _ => from_fn(|column| self.locate_element::<T>([index, row, column]).read()),
            }
        }
    }
}

type MultiplyFn = unsafe fn([usize; 2], Range<usize>, [Matrices; 3], Option<Matrices>);

/// A batched matmul. Operands: the lhs, the rhs, an optional bias, and the output. The bias may be
/// the output itself.
#[derive(Clone, Debug)]
pub struct SmallMatmul {
    multiply: MultiplyFn,
    batch_size: usize,
    matrices_per_task: usize,
    /// `[m, k]`.
    lhs_shape: [usize; 2],
    /// The strides of each operand.
    strides: Vec<[isize; 3]>,
}

impl SmallMatmul {
    /// Prepares the kernel for the `layouts` of its operands. Returns `None` unless the matrices are
    /// tiny, of f32 or f64 and evenly spaced, and the rows of the output are contiguous.
    pub fn new(dtype: DType, layouts: &[&Layout]) -> Option<Self> {
        let (batch, &[rows, depth]) = layouts[0].shape().split_last_chunk()?;
        let (batch_size, columns) = (batch.iter().product(), *layouts[1].shape().last()?);
        let work = rows.saturating_mul(depth).saturating_mul(columns.max(2));
        if columns > MAX_COLUMNS || depth > MAX_DEPTH || !(1..=MAX_MULTIPLY_ADDS).contains(&work) {
            return None;
        }
        let get_strides = |layout: &&Layout| {
            let &[height, width] = layout.shape().last_chunk()?;
            layout.reshape([batch_size, height, width])?.strides().first_chunk().copied()
        };
        let strides = layouts.iter().map(get_strides).collect::<Option<Vec<[isize; 3]>>>()?;
        (columns == 1 || strides.last()?[2] == 1).then_some(())?;
        macro_rules! specialize {
            ($($columns:literal)*) => {
                match (dtype, columns) {
                    $((DType::F32, $columns) => multiply_matrices::<f32, $columns>,
                    (DType::F64, $columns) => multiply_matrices::<f64, $columns>,)*
                    _ => return None,
                }
            };
        }
        let multiply: MultiplyFn = specialize!(1 2 3 4 5 6 7 8);
        let matrices_per_task = MULTIPLY_ADDS_PER_TASK / work;
        Some(Self { multiply, batch_size, matrices_per_task, lhs_shape: [rows, depth], strides })
    }

    /// Computes `out = a × b` for equal batch axes and dtypes, if [`Self::new`] accepts their
    /// layouts. Returns whether it did.
    pub(crate) fn try_multiply(a: &TensorView, b: &TensorView, out: &mut TensorViewMut) -> bool {
        let is_valid = match [a.shape(), b.shape(), out.shape()].map(|x| x.split_last_chunk()) {
            [Some((batch, &[m, k])), Some(rhs), Some(result)] => {
                rhs == (batch, &[k, result.1[1]]) && result == (batch, &[m, rhs.1[1]])
            }
            _ => false,
        };
        let kernel = Self::new(a.dtype(), &[a.layout(), b.layout(), out.layout()]);
        let is_valid = is_valid && b.dtype() == a.dtype() && out.dtype() == a.dtype();
        let addresses = [a.as_ptr(), b.as_ptr(), out.as_ptr()].map(<*const u8>::cast_mut);
        // SAFETY: the views have the prepared layouts and dtype, and `out` is borrowed exclusively.
        kernel.filter(|_| is_valid).map(|kernel| unsafe { kernel.run(&addresses) }).is_some()
    }
}

impl PreparedKernel for SmallMatmul {
    unsafe fn run(&self, addresses: &[*mut u8]) {
        let get_operand = |index: usize| Matrices(addresses[index], self.strides[index]);
        let matrices = [0, 1, addresses.len() - 1].map(get_operand);
        let bias = (addresses.len() == 4).then(|| get_operand(2));
        // SAFETY: the caller guarantees that `addresses` have the prepared layouts.
        let multiply =
            |indices| unsafe { (self.multiply)(self.lhs_shape, indices, matrices, bias) };
        if self.batch_size <= self.matrices_per_task {
            return multiply(0..self.batch_size);
        }
        parallel_for(self.batch_size.div_ceil(self.matrices_per_task), |task| {
            let first = task * self.matrices_per_task;
            multiply(first..self.batch_size.min(first + self.matrices_per_task));
        });
    }
}

/// # Safety
/// The operands must have the matrices at `indices`, of `T`, with `N` columns in the result.
unsafe fn multiply_matrices<T: Real, const N: usize>(
    lhs_shape: [usize; 2],
    indices: Range<usize>,
    matrices: [Matrices; 3],
    bias: Option<Matrices>,
) {
    // SAFETY: the caller's guarantees are those of the callee.
    unsafe {
        // A constant `lhs_shape` lets the compiler unroll the loops of the common square sizes.
        match lhs_shape {
            [2, 2] if N <= 2 => multiply_inline::<T, N>([2, 2], indices, matrices, bias),
            [3, 3] if N == 1 || N == 3 => multiply_inline::<T, N>([3, 3], indices, matrices, bias),
            [4, 4] if N == 1 || N == 4 => multiply_inline::<T, N>([4, 4], indices, matrices, bias),
            _ => multiply_inline::<T, N>(lhs_shape, indices, matrices, bias),
        }
    }
}

/// # Safety
/// As for [`multiply_matrices`].
#[inline(always)]
unsafe fn multiply_inline<T: Real, const N: usize>(
    [rows, depth]: [usize; 2],
    indices: Range<usize>,
    [lhs, rhs, out]: [Matrices; 3],
    bias: Option<Matrices>,
) {
    let zeros = [T::default(); N];
    let rhs_rows = &mut [zeros; MAX_DEPTH][..depth];
    // SAFETY: the caller guarantees these elements, and the output has contiguous rows.
    unsafe {
        for index in indices {
            for (k, row) in rhs_rows.iter_mut().enumerate() {
                *row = rhs.read_row(index, k);
            }
            for row in 0..rows {
                let mut sums = zeros;
                for (k, rhs_row) in rhs_rows.iter().enumerate() {
                    let factor = lhs.locate_element::<T>([index, row, k]).read();
                    sums = from_fn(|column| sums[column] + factor * rhs_row[column]);
                }
                if let Some(bias) = bias {
                    let addends: [T; N] = bias.read_row(index, row);
                    sums = from_fn(|column| sums[column] + addends[column]);
                }
                out.locate_element::<T>([index, row, 0]).cast::<[T; N]>().write(sums);
            }
        }
    }
}
