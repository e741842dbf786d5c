//! Kernels for small matrices, vectorized across the batch. Each lane holds one matrix.

use super::batch::{INDEFINITE, MatrixBatch, MatrixError, SINGULAR, multiply_pivots};
use crate::kernel::{AugmentedMatrix, ElementArithmetic, LinalgOp};
use crate::simd::{IsaToken, SimdIsa, Vector, with_isa};

pub(super) const MAX_ROWS: usize = 8;
/// A multiple of the lanes of every vector.
pub(super) const LANES: usize = 8;
const MAX_ELEMENTS: usize = 2 * MAX_ROWS * MAX_ROWS;

/// Row-major matrices, each with its right-hand sides as extra columns.
struct Systems {
    elements: [[f64; LANES]; MAX_ELEMENTS],
    size: usize,
    width: usize,
    /// The sign of each row permutation.
    signs: [f64; LANES],
}

/// Writes `result_len` values per matrix, or returns the index and error of the first that fails.
pub(super) fn compute_op_for_small_matrices(
    op: LinalgOp,
    a: MatrixBatch,
    b: MatrixBatch,
    results: &mut [f64],
    result_len: usize,
) -> Result<(), (usize, MatrixError)> {
    let (size, width) = (a.rows, a.rows + if op.has_rhs() { b.columns } else { 0 });
    let mut systems =
        Systems { elements: [[0.0; LANES]; MAX_ELEMENTS], size, width, signs: [1.0; LANES] };
    for (results, first) in results.chunks_mut(LANES * result_len).zip((0..).step_by(LANES)) {
        let count = results.len() / result_len;
        for lane in 0..count {
            systems.load_columns(lane, 0..size, a.matrix_at(first + lane));
            if op.has_rhs() {
                systems.load_columns(lane, size..width, b.matrix_at(first + lane));
            }
        }
        with_isa!(SimdIsa::current(), f64, isa => systems.factorize_and_solve(isa, op, count));
        for (lane, result) in results.chunks_mut(result_len).enumerate() {
            systems.store_result(op, lane, result).map_err(|error| (first + lane, error))?;
        }
    }
    Ok(())
}

impl Systems {
    fn load_columns(&mut self, lane: usize, columns: std::ops::Range<usize>, matrix: &[f64]) {
        for row in 0..self.size {
            let elements = &mut self.elements[row * self.width..][columns.clone()];
            let values = &matrix[row * columns.len()..];
            elements.iter_mut().zip(values).for_each(|(lanes, &value)| lanes[lane] = value);
        }
    }

    /// Transforms the first `count` systems in place.
    fn factorize_and_solve<V: Vector<Elem = f64>>(
        &mut self,
        isa: IsaToken<V>,
        op: LinalgOp,
        count: usize,
    ) {
        isa.with_target_features(
            #[inline(always)]
            || {
                let (size, width) = (self.size, self.width);
                let mut vectors = smallvec::SmallVec::<V, MAX_ELEMENTS>::new();
                for lane in (0..count).step_by(V::LANES) {
                    vectors.clear();
                    for lanes in &self.elements[..size * width] {
                        vectors.push(isa.load(&lanes[lane..]));
                    }
                    let (arithmetic, elements) = (&mut VectorArithmetic(isa), &mut vectors[..]);
                    let mut systems = AugmentedMatrix { arithmetic, elements, size, width };
                    match op {
                        LinalgOp::Cholesky => systems.factorize_cholesky(),
                        LinalgOp::SolveLower | LinalgOp::SolveUpper => {}
                        _ => isa.store(&mut self.signs[lane..], systems.eliminate_with_pivoting()),
                    }
                    systems.solve_triangular(op == LinalgOp::SolveLower);
                    for (lanes, &vector) in self.elements.iter_mut().zip(&vectors) {
                        isa.store(&mut lanes[lane..], vector);
                    }
                }
            },
        );
    }

    fn store_result(
        &self,
        op: LinalgOp,
        lane: usize,
        result: &mut [f64],
    ) -> Result<(), MatrixError> {
        let Self { size, width, .. } = *self;
        let pivots = || (0..size).map(|k| self.elements[k * width + k][lane]);
        let is_singular = || pivots().any(|pivot| pivot == 0.0);
        match op {
            LinalgOp::Det if is_singular() => result[0] = 0.0,
            LinalgOp::Det => result[0] = self.signs[lane] * multiply_pivots(pivots()),
            LinalgOp::LogDet if is_singular() => result[0] = f64::NEG_INFINITY,
            LinalgOp::LogDet => result[0] = compute_log_abs_product(pivots()),
            LinalgOp::Cholesky if !pivots().all(|root| root > 0.0 && root.is_finite()) => {
                return Err(INDEFINITE);
            }
            LinalgOp::Solve if is_singular() => return Err(SINGULAR),
            _ => {
                let columns = if op.has_rhs() { size..width } else { 0..size };
                for row in 0..size {
                    let elements = &self.elements[row * width..][columns.clone()];
                    let values = &mut result[row * columns.len()..];
                    values.iter_mut().zip(elements).for_each(|(value, lanes)| *value = lanes[lane]);
                }
            }
        }
        Ok(())
    }
}

/// Takes one logarithm, unless a partial product could lose precision.
fn compute_log_abs_product(pivots: impl Iterator<Item = f64> + Clone) -> f64 {
    let product =
        pivots.clone().try_fold(1.0, |product: f64, x| Some(product * x).filter(|x| x.is_normal()));
    product.map_or_else(|| pivots.map(|x| x.abs().ln()).sum(), |product| product.abs().ln())
}

struct VectorArithmetic<V: Vector>(IsaToken<V>);

impl<V: Vector<Elem = f64>> ElementArithmetic for VectorArithmetic<V> {
    type Value = V;
    type Condition = V::Mask;

    #[inline(always)]
    fn create_constant(&mut self, value: f64) -> V {
        self.0.splat(value)
    }

    #[inline(always)]
    fn negate(&mut self, x: V) -> V {
        -x
    }

    #[inline(always)]
    fn sqrt(&mut self, x: V) -> V {
        x.sqrt()
    }

    #[inline(always)]
    fn divide(&mut self, x: V, divisor: V) -> V {
        x / divisor
    }

    #[inline(always)]
    fn multiply_subtract(&mut self, x: V, a: V, b: V) -> V {
        x - a * b
    }

    #[inline(always)]
    fn has_larger_magnitude(&mut self, a: V, b: V) -> V::Mask {
        b.abs().lt(a.abs())
    }

    #[inline(always)]
    fn select_value(&mut self, condition: V::Mask, [a, b]: [V; 2]) -> V {
        V::select(condition, a, b)
    }
}
