//! Sum, product, min and max over any axes, as a tree reduction that depends only on the layout.

use std::sync::OnceLock;

use bytemuck::Pod;
use ndarray::ArrayView2;
use tensor_core::{DType, Element, Result, TensorView, TensorViewMut};

use super::block::{Block, BlockMut, check_shapes, for_each_block};
use super::complex::apply_to_real_and_imag;
use super::copy::{cast, copy, fill};
use super::dtypes::{Accumulator, cast_element, require_supported_dtype, with_number};
use super::partition::{COLUMNS, GRAIN_SIZE, LAYERS, Partition, ROWS, reduction_fits_in_block};
use crate::op::ReduceOp;
use crate::simd::{SimdIsa, with_isa};
use crate::threads::parallel_for;

/// The number of output columns that are reduced together.
const TILE_WIDTH: usize = 256;
/// The accumulators along a contiguous axis: enough to saturate the widest vector unit.
const LANES: usize = 128;
/// The accumulators for the remainder, and the minimum length for a vector loop.
const SHORT_LANES: usize = 8;
/// The accumulators along a non-contiguous axis.
const STRIDED_ACCUMULATORS: usize = 4;
/// The maximum number of elements per accumulator, which bounds its rounding error.
const MAX_SEQUENTIAL_ELEMENTS: usize = 32;
/// The maximum number of parallel partitions of one tree.
const MAX_PARTITIONS: usize = 16;

/// Reduces the axes that have size 1 in `out`, which has the dtype of `x` or its
/// [promoted](ReduceOp::promote_dtype) dtype. `f16` and `bf16` accumulate in `f32`.
pub fn reduce(op: ReduceOp, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    if out.dtype() != op.promote_dtype(x.dtype()) {
        out.dtype().require_dtype(op.name(), x.dtype())?;
    }
    require_supported_dtype(op.supports(out.dtype()), op.name(), x.dtype())?;
    check_shapes(op.name(), Partition::Reduction, &[x.layout(), out.layout()])?;
    if x.shape() == out.shape() {
        return copy(x, out);
    }
    if x.dtype().is_complex() {
        return apply_to_real_and_imag(x, out, |x, out| reduce(op, x, out));
    }
    if !reduction_fits_in_block(x.layout(), out.layout()) {
        // Rare case: copy the input so that the reduced axes are adjacent.
        let mut order: Vec<_> = (0..x.rank()).collect();
        order.sort_by_key(|&axis| out.shape()[axis] == 1);
        let gathered = cast(&x.permute(&order)?, x.dtype())?;
        return reduce(op, &gathered.view(), &mut out.reborrow().permute(&order)?);
    }
    with_number!(x.dtype(), T, A => match op {
        ReduceOp::Sum => reduce_with_wide_integers::<T, A, Sum>(op, x, out),
        ReduceOp::Prod => reduce_with_wide_integers::<T, A, Product>(op, x, out),
        ReduceOp::Min => TreeReduction::<A>::new::<T, Min>().reduce_tensor(op, x, out),
        ReduceOp::Max => TreeReduction::<A>::new::<T, Max>().reduce_tensor(op, x, out),
    })
}

/// Accumulates floats in `A`, and integers in `i64`, whose low bits are the result in any dtype.
fn reduce_with_wide_integers<T: Element + Pod, A: Accumulator, F: Reducer>(
    op: ReduceOp,
    x: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    if const { T::DTYPE.is_float() } {
        TreeReduction::<A>::new::<T, F>().reduce_tensor(op, x, out)
    } else {
        let mut reduction = TreeReduction::<i64>::new::<T, F>();
        if out.dtype() == DType::I64 {
            reduction.store = store_accumulators::<i64, i64>;
        }
        reduction.reduce_tensor(op, x, out)
    }
}

trait Reducer {
    fn identity<A: Accumulator>() -> A;
    fn combine<A: Accumulator>(a: A, b: A) -> A;
}

macro_rules! define_reducers {
    ($($name:ident: $identity:ident, |$a:ident, $b:ident| $formula:expr;)*) => {$(
        struct $name;

        impl Reducer for $name {
            #[inline(always)]
            fn identity<A: Accumulator>() -> A {
                A::$identity
            }
            #[inline(always)]
            fn combine<A: Accumulator>($a: A, $b: A) -> A {
                $formula
            }
        }
    )*};
}

define_reducers! {
    Sum: ZERO, |a, b| a.add_wrapping(b);
    Product: ONE, |a, b| a.mul_wrapping(b);
    Min: MAX_VALUE, |a, b| if (b < a) | b.is_nan() { b } else { a };
    Max: MIN_VALUE, |a, b| if (b > a) | b.is_nan() { b } else { a };
}

/// A tree reduction. The code that depends on the dtype and the op is behind function pointers.
struct TreeReduction<A> {
    identity: A,
    simd_isa: SimdIsa,
    leaf: fn(SimdIsa, &Block, &mut [A]),
    merge: fn(&mut [A], &[A]),
    store: fn(&[A], BlockMut),
}

impl<A: Accumulator> TreeReduction<A> {
    fn new<T: Element + Pod, F: Reducer>() -> Self {
        Self {
            identity: F::identity(),
            simd_isa: SimdIsa::current(),
            leaf: reduce_tree_leaf::<T, A, F>,
            merge: merge_accumulators::<A, F>,
            store: store_accumulators::<T, A>,
        }
    }

    fn reduce_tensor(&self, op: ReduceOp, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
        if x.is_empty() {
            return fill(self.identity.into().cast(out.dtype()), out);
        }
        for_each_block(op.name(), Partition::Reduction, [x], out, &|[x], mut out| {
            for first_column in (0..x.len(COLUMNS)).step_by(TILE_WIDTH) {
                let x = x.slice(COLUMNS, first_column..first_column + TILE_WIDTH);
                let accumulators = &mut [self.identity; TILE_WIDTH][..x.len(COLUMNS)];
                let reduced_len = x.len(LAYERS) * x.len(ROWS);
                // A few long columns are split along the reduced axes. Many columns are already
                // distributed among tasks.
                if reduced_len * accumulators.len() >= 2 * GRAIN_SIZE
                    && reduced_len > accumulators.len()
                {
                    self.reduce_block_parallel(x, accumulators);
                } else {
                    self.reduce_block(x, accumulators);
                }
                (self.store)(
                    accumulators,
                    out.slice(0..1, first_column..first_column + TILE_WIDTH),
                );
            }
        })
    }

    /// Reduces each column of `x` into its accumulator.
    fn reduce_block(&self, x: Block, accumulators: &mut [A]) {
        let (axis, unit) = match x.len(LAYERS) {
            2.. => (LAYERS, 1),
            _ if x.stride(ROWS) == 1 => (ROWS, MAX_SEQUENTIAL_ELEMENTS * LANES),
            // A single column cannot amortise the call overhead over other columns.
            _ if accumulators.len() == 1 => {
                (ROWS, 2 * MAX_SEQUENTIAL_ELEMENTS * STRIDED_ACCUMULATORS)
            }
            _ => (ROWS, MAX_SEQUENTIAL_ELEMENTS * STRIDED_ACCUMULATORS),
        };
        let len = x.len(axis);
        if len <= unit {
            return (self.leaf)(self.simd_isa, &x, accumulators);
        }
        let middle = len.div_ceil(unit) / 2 * unit;
        self.reduce_block(x.slice(axis, 0..middle), accumulators);
        // A one-element array is cheaper to initialize, and is the most common case.
        let second = match accumulators.len() {
            1 => &mut [self.identity][..],
            width => &mut [self.identity; TILE_WIDTH][..width],
        };
        self.reduce_block(x.slice(axis, middle..len), second);
        (self.merge)(accumulators, second);
    }

    #[inline(never)]
    fn reduce_block_parallel(&self, x: Block, accumulators: &mut [A]) {
        let width = accumulators.len();
        let axis = if x.len(LAYERS) >= MAX_PARTITIONS.min(x.len(ROWS)) { LAYERS } else { ROWS };
        let target_count =
            1 << (x.len(LAYERS) * x.len(ROWS) * width / GRAIN_SIZE).min(MAX_PARTITIONS).ilog2();
        let partition_len = x.len(axis).div_ceil(target_count);
        let partials = [const { OnceLock::new() }; MAX_PARTITIONS];
        parallel_for(x.len(axis).div_ceil(partition_len), |index| {
            partials[index].get_or_init(|| {
                let mut partial = [self.identity; TILE_WIDTH];
                self.reduce_block(
                    x.slice(axis, index * partition_len..(index + 1) * partition_len),
                    &mut partial[..width],
                );
                partial
            });
        });
        partials
            .iter()
            .filter_map(OnceLock::get)
            .for_each(|partial| (self.merge)(accumulators, partial));
    }
}

fn merge_accumulators<A: Accumulator, F: Reducer>(accumulators: &mut [A], others: &[A]) {
    accumulators
        .iter_mut()
        .zip(others)
        .for_each(|(accumulator, &other)| *accumulator = F::combine(*accumulator, other));
}

fn store_accumulators<T: Element + Pod, A: Accumulator>(accumulators: &[A], mut out: BlockMut) {
    let mut out = out.as_matrix_mut::<T>();
    accumulators
        .iter()
        .enumerate()
        .for_each(|(column, &accumulator)| out[[0, column]] = cast_element(accumulator));
}

fn reduce_tree_leaf<T: Element + Pod, A: Accumulator, F: Reducer>(
    simd_isa: SimdIsa,
    x: &Block,
    accumulators: &mut [A],
) {
    let matrix = x.as_matrix::<T>();
    // Vector loops for every dtype would be a tenth of the crate's code.
    if const { matches!(T::DTYPE, DType::F32 | DType::F64 | DType::I32 | DType::I64) } {
        let has_contiguous_columns = x.stride(ROWS) == 1 && x.len(ROWS) >= 2 * SHORT_LANES;
        if has_contiguous_columns || (x.stride(COLUMNS) == 1 && x.len(COLUMNS) >= SHORT_LANES) {
            return with_isa!(simd_isa, f32, isa => isa.with_target_features(
                #[inline(always)]
                || reduce_contiguous::<T, A, F>(matrix, has_contiguous_columns, accumulators),
            ));
        }
    }
    reduce_strided::<T, A, F>(matrix, accumulators);
}

#[inline(always)]
fn reduce_contiguous<T: Element, A: Accumulator, F: Reducer>(
    x: ArrayView2<T>,
    has_contiguous_columns: bool,
    accumulators: &mut [A],
) {
    if has_contiguous_columns {
        for (column, accumulator) in accumulators.iter_mut().enumerate() {
            let elements = x.column(column).to_slice().expect("the column is contiguous");
            *accumulator = F::combine(*accumulator, reduce_slice::<T, A, F>(elements));
        }
        return;
    }
    let row = |index| &x.row(index).to_slice().expect("the row is contiguous")[..x.ncols()];
    let pair = |a: T, b: T| F::combine::<A>(cast_element(a), cast_element(b));
    let unrolled_len = x.nrows() / STRIDED_ACCUMULATORS * STRIDED_ACCUMULATORS;
    for first_row in (0..unrolled_len).step_by(STRIDED_ACCUMULATORS) {
        let rows = row(first_row)
            .iter()
            .zip(row(first_row + 1))
            .zip(row(first_row + 2).iter().zip(row(first_row + 3)));
        for (accumulator, ((&a, &b), (&c, &d))) in accumulators.iter_mut().zip(rows) {
            *accumulator = F::combine(*accumulator, F::combine(pair(a, b), pair(c, d)));
        }
    }
    for index in unrolled_len..x.nrows() {
        for (accumulator, &element) in accumulators.iter_mut().zip(row(index)) {
            *accumulator = F::combine(*accumulator, cast_element(element));
        }
    }
}

#[inline(always)]
fn reduce_slice<T: Element, A: Accumulator, F: Reducer>(elements: &[T]) -> A {
    // Integer ops are associative, so the compiler vectorizes a plain loop.
    if const { !T::DTYPE.is_float() } {
        let combine = |accumulator, &element| F::combine(accumulator, cast_element(element));
        return elements.iter().fold(F::identity(), combine);
    }
    let (mut lanes, mut short_lanes) =
        ([F::identity::<A>(); LANES], [F::identity::<A>(); SHORT_LANES]);
    let (chunks, remainder) = elements.as_chunks();
    let (short_chunks, remainder) = remainder.as_chunks();
    accumulate_chunks::<T, A, F, LANES>(&mut lanes, chunks);
    accumulate_chunks::<A, A, F, SHORT_LANES>(&mut short_lanes, lanes.as_chunks().0);
    accumulate_chunks::<T, A, F, SHORT_LANES>(&mut short_lanes, short_chunks);
    let mut four = [short_lanes[0], short_lanes[1], short_lanes[2], short_lanes[3]];
    accumulate_chunks::<A, A, F, 4>(&mut four, short_lanes[4..].as_chunks().0);
    let accumulator = F::combine(F::combine(four[0], four[2]), F::combine(four[1], four[3]));
    remainder
        .iter()
        .fold(accumulator, |accumulator, &element| F::combine(accumulator, cast_element(element)))
}

#[inline(always)]
fn accumulate_chunks<T: Element, A: Accumulator, F: Reducer, const N: usize>(
    accumulators: &mut [A; N],
    chunks: &[[T; N]],
) {
    for chunk in chunks {
        for lane in 0..N {
            accumulators[lane] = F::combine(accumulators[lane], cast_element(chunk[lane]));
        }
    }
}

fn reduce_strided<T: Element, A: Accumulator, F: Reducer>(
    x: ArrayView2<T>,
    accumulators: &mut [A],
) {
    for (column, accumulator) in accumulators.iter_mut().enumerate() {
        let elements = x.column(column);
        let unrolled_len = elements.len() / STRIDED_ACCUMULATORS * STRIDED_ACCUMULATORS;
        let mut partials = [F::identity::<A>(); STRIDED_ACCUMULATORS];
        for first_row in (0..unrolled_len).step_by(STRIDED_ACCUMULATORS) {
            let chunk = [
                elements[first_row],
                elements[first_row + 1],
                elements[first_row + 2],
                elements[first_row + 3],
            ];
            accumulate_chunks::<T, A, F, STRIDED_ACCUMULATORS>(&mut partials, &[chunk]);
        }
        let [a, b, c, d] = partials;
        let sum = F::combine(F::combine(a, b), F::combine(c, d));
        let sum = (unrolled_len..elements.len())
            .fold(sum, |sum, row| F::combine(sum, cast_element(elements[row])));
        *accumulator = F::combine(*accumulator, sum);
    }
}
