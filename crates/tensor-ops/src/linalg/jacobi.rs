//! The SVD and the symmetric eigendecomposition of small matrices, by cyclic Jacobi rotations. Each
//! SIMD lane holds one matrix, whose result does not depend on the other lanes.

use super::batch::MatrixBatch;
use crate::kernel::LinalgOp;
use crate::simd::{IsaToken, SimdIsa, Vector, with_isa};

pub(super) const MAX_SIZE: usize = 8;
pub(super) const TYPICAL_SWEEP_COUNT: usize = 5;
const MAX_SWEEPS: usize = 16;
const MAX_LANES: usize = 8;
/// In a matrix that is scaled to a norm near 1, products of smaller values may underflow.
const NEGLIGIBLE: f64 = 1e-60;

/// The columns of one matrix in each lane.
type Columns = [[[f64; MAX_LANES]; MAX_SIZE]; MAX_SIZE];

/// A group of matrices with `height >= width`, and the product of the rotations applied to each.
struct JacobiState {
    is_svd: bool,
    height: usize,
    width: usize,
    matrices: Columns,
    rotations: Columns,
    /// Nonzero for the matrices that the last sweep changed.
    is_changed: [f64; MAX_LANES],
}

/// Writes the packed results of `op`, which is `Svd` or `Eigh`. Returns the indices of the matrices
/// that it skipped, because they are not finite, are badly scaled or did not converge.
pub(super) fn decompose_small_matrices(
    op: LinalgOp,
    a: MatrixBatch,
    results: &mut [f64],
    result_len: usize,
) -> Vec<usize> {
    let mut state = JacobiState {
        is_svd: op == LinalgOp::Svd,
        height: a.rows.max(a.columns),
        width: a.rows.min(a.columns),
        matrices: Columns::default(),
        rotations: Columns::default(),
        is_changed: [0.0; MAX_LANES],
    };
    let (simd_isa, mut skipped) = (SimdIsa::current(), Vec::new());
    for (group, results) in results.chunks_mut(MAX_LANES * result_len).enumerate() {
        let (first, count) = (group * MAX_LANES, results.len() / result_len);
        let mut scales = [None; MAX_LANES];
        for (lane, scale) in scales[..count].iter_mut().enumerate() {
            *scale = state.load_matrix(lane, a.matrix_at(first + lane), a.columns);
        }
        with_isa!(simd_isa, f64, isa => state.diagonalize(isa, count));
        for (lane, out) in results.chunks_mut(result_len).enumerate() {
            let scale = scales[lane].filter(|_| state.is_changed[lane] == 0.0);
            if scale
                .and_then(|scale| state.store_result(lane, scale, a.rows < a.columns, out))
                .is_none()
            {
                skipped.push(first + lane);
            }
        }
    }
    skipped
}

impl JacobiState {
    /// Loads the row-major `matrix`, divided by the power of two that it returns.
    fn load_matrix(&mut self, lane: usize, matrix: &[f64], column_count: usize) -> Option<f64> {
        const EXPONENT_MASK: u64 = f64::INFINITY.to_bits();
        let get_element = |row: usize, column: usize| match self.is_svd {
            true if column_count > self.width => matrix[column * column_count + row],
            true => matrix[row * column_count + column],
            false => matrix[row.max(column) * column_count + row.min(column)],
        };
        let mut exponent = 0;
        for column in 0..self.width {
            for row in 0..self.height {
                exponent = exponent.max(get_element(row, column).to_bits() & EXPONENT_MASK);
            }
        }
        let scale = f64::from_bits(exponent);
        let factor = scale.recip();
        for column in 0..self.width {
            for row in 0..self.height {
                self.matrices[column][row][lane] = get_element(row, column) * factor;
                self.rotations[column][row][lane] = f64::from(row == column);
            }
        }
        (factor.is_normal() && matrix.iter().all(|x| x.is_finite())).then_some(scale)
    }

    /// Sweeps over the first `count` lanes until they have converged.
    fn diagonalize<V: Vector<Elem = f64>>(&mut self, isa: IsaToken<V>, count: usize) {
        isa.with_target_features(
            #[inline(always)]
            || {
                for lane in (0..count).step_by(V::LANES) {
                    for _ in 0..MAX_SWEEPS {
                        let mut is_changed = isa.splat(0.0);
                        for q in 1..self.width {
                            for p in 0..q {
                                let is_rotated = self.rotate_pair(isa, lane, [p, q]);
                                is_changed = V::select(is_rotated, isa.splat(1.0), is_changed);
                            }
                        }
                        isa.store(&mut self.is_changed[lane..], is_changed);
                        if self.is_changed[lane..count.min(lane + V::LANES)]
                            .iter()
                            .all(|&x| x == 0.0)
                        {
                            break;
                        }
                    }
                }
            },
        );
    }

    /// Makes columns `p` and `q` orthogonal for an SVD, and otherwise zeroes the element that
    /// couples them. Returns the lanes, from `lane` on, in which that changed the matrix.
    #[inline(always)]
    fn rotate_pair<V: Vector<Elem = f64>>(
        &mut self,
        isa: IsaToken<V>,
        lane: usize,
        [p, q]: [usize; 2],
    ) -> V::Mask {
        let (zero, one, a) = (isa.splat(0.0), isa.splat(1.0), &mut self.matrices);
        let (mut first, mut second, mut coupling) = (zero, zero, zero);
        if self.is_svd {
            for (x, y) in a[p].iter().zip(&a[q]).take(self.height) {
                let (x, y) = (isa.load(&x[lane..]), isa.load(&y[lane..]));
                (first, second) = (x.mul_add(x, first), y.mul_add(y, second));
                coupling = x.mul_add(y, coupling);
            }
        } else {
            (first, second) = (isa.load(&a[p][p][lane..]), isa.load(&a[q][q][lane..]));
            coupling = isa.load(&a[p][q][lane..]);
        }
        // A dot product has more rounding error than an element.
        let tolerance = f64::EPSILON * if self.is_svd { 2.0 } else { 0.25 };
        let threshold = (first * second).abs() * isa.splat(tolerance * tolerance);
        let is_rotated = threshold.max(isa.splat(NEGLIGIBLE.powi(5))).lt(coupling * coupling);
        if !V::any(is_rotated) {
            return is_rotated;
        }

        let half_gap = (second - first) * isa.splat(0.5);
        let radius = half_gap.mul_add(half_gap, coupling * coupling).sqrt();
        let tangent = coupling / (half_gap + V::select(half_gap.lt(zero), -radius, radius));
        let cosine = one / tangent.mul_add(tangent, one).sqrt();
        let rotation = Rotation { isa, lane, is_rotated, cosine, sine: tangent * cosine };
        for row in 0..self.height {
            rotation.apply(a, [(p, row), (q, row)]);
        }
        for row in 0..self.width {
            rotation.apply(&mut self.rotations, [(p, row), (q, row)]);
        }
        if !self.is_svd {
            for column in 0..self.width {
                rotation.apply(a, [(column, p), (column, q)]);
            }
            let shift = tangent * coupling;
            rotation.assign(a, (p, p), first - shift);
            rotation.assign(a, (q, q), second + shift);
            rotation.assign(a, (p, q), zero);
            rotation.assign(a, (q, p), zero);
        }
        is_rotated
    }

    /// Packs the sorted result in `lane`. Returns `None` if a singular vector is undetermined.
    fn store_result(
        &self,
        lane: usize,
        scale: f64,
        is_transposed: bool,
        out: &mut [f64],
    ) -> Option<()> {
        let Self { is_svd, height, width, .. } = *self;
        let mut values = [0.0; MAX_SIZE];
        for (index, (value, column)) in values.iter_mut().zip(&self.matrices[..width]).enumerate() {
            *value = match is_svd {
                true => column[..height].iter().map(|x| x[lane] * x[lane]).sum::<f64>().sqrt(),
                false => column[index][lane],
            };
        }
        // The first rows of the normalized columns, the values, and the rotations.
        let [column_start, value_row, rotation_start] = match (is_svd, is_transposed) {
            (true, false) => [0, height, height + 1],
            (true, true) => [width + 1, width, 0],
            (false, _) => [0, 0, 1],
        };
        for (index, &value) in values[..width].iter().enumerate() {
            let precedes = |&(other_index, &other): &(usize, &f64)| {
                let is_before = if is_svd { other > value } else { other < value };
                is_before | ((other == value) & (other_index < index))
            };
            let rank = values[..width].iter().enumerate().filter(precedes).count();
            out[value_row * width + rank] = value * scale;
            for (row, x) in self.rotations[index][..width].iter().enumerate() {
                out[(rotation_start + row) * width + rank] = x[lane];
            }
            if is_svd {
                (value > NEGLIGIBLE).then_some(())?;
                for (row, x) in self.matrices[index][..height].iter().enumerate() {
                    out[(column_start + row) * width + rank] = x[lane] / value;
                }
            }
        }
        Some(())
    }
}

/// A plane rotation of those lanes, from `lane` on, for which `is_rotated` is true.
struct Rotation<V: Vector> {
    isa: IsaToken<V>,
    lane: usize,
    is_rotated: V::Mask,
    cosine: V,
    sine: V,
}

impl<V: Vector<Elem = f64>> Rotation<V> {
    /// Rotates two elements, each given by its column and its row.
    #[inline(always)]
    fn apply(&self, a: &mut Columns, [first, second]: [(usize, usize); 2]) {
        let x = self.isa.load(&a[first.0][first.1][self.lane..]);
        let y = self.isa.load(&a[second.0][second.1][self.lane..]);
        self.assign(a, first, self.cosine.mul_add(x, -self.sine * y));
        self.assign(a, second, self.cosine.mul_add(y, self.sine * x));
    }

    #[inline(always)]
    fn assign(&self, a: &mut Columns, (column, row): (usize, usize), value: V) {
        let lanes = &mut a[column][row][self.lane..];
        let selected = V::select(self.is_rotated, value, self.isa.load(lanes));
        self.isa.store(lanes, selected);
    }
}
