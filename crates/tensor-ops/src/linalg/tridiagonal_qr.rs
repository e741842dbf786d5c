//! The symmetric eigendecomposition of medium-sized matrices, by Householder tridiagonalization and
//! the implicit QR algorithm (Golub and Van Loan, section 8.3). At these sizes, convergence tests and
//! the dispatch of each rotation dominate the run time of faer.

use crate::simd::{IsaToken, SimdIsa, Vector, with_isa};

/// Above this size, faer's divide-and-conquer algorithm takes over.
pub(super) const MAX_SIZE: usize = 128;
/// In a matrix whose largest element is near 1, a smaller element is treated as 0.
const NEGLIGIBLE: f64 = 1e-60;
const MAX_SWEEPS_PER_VALUE: usize = 30;

/// Writes the packed result of `Eigh` for the finite row-major `a`. Returns `None` if `a` is zero
/// or badly scaled, or if the iteration fails.
pub(super) fn decompose_symmetric(a: &[f64], size: usize, out: &mut [f64]) -> Option<()> {
    let get_element = |row: usize, column: usize| a[row.max(column) * size + row.min(column)];
    let lower = a.chunks(size.max(1)).enumerate().flat_map(|(row, elements)| &elements[..=row]);
    let scale = f64::from_bits(lower.map(|x| x.to_bits() & f64::INFINITY.to_bits()).max()?);
    let factor = Some(scale.recip()).filter(|factor| factor.is_normal())?;
    // Rows are padded with zeros to whole vectors.
    let pitch = size.next_multiple_of(8);
    let mut matrix = vec![0.0; size * pitch];
    for (row, elements) in matrix.chunks_mut(pitch).enumerate() {
        (0..size).for_each(|column| elements[column] = get_element(row, column) * factor);
    }
    let (values, vectors) = with_isa!(SimdIsa::current(), f64, isa => isa.with_target_features(
        #[inline(always)]
        || {
            let mut system = Tridiagonal::from_symmetric(isa, matrix, pitch);
            system.diagonalize(isa).map(|()| (system.diagonal, system.basis))
        }
    ))?;
    let mut order: Vec<_> = (0..size).collect();
    order.sort_by(|&i, &j| values[i].total_cmp(&values[j]));
    for (column, index) in order.into_iter().enumerate() {
        out[column] = values[index] * scale;
        let elements = out[size + column..].iter_mut().step_by(size);
        elements.zip(&vectors[index * pitch..]).for_each(|(out, &x)| *out = x);
    }
    Some(())
}

/// A symmetric tridiagonal matrix `t`, and the orthonormal rows `basis` with `a = basisᵀ t basis`.
struct Tridiagonal {
    diagonal: Vec<f64>,
    /// Element `k` couples rows `k` and `k + 1`.
    couplings: Vec<f64>,
    basis: Vec<f64>,
    pitch: usize,
}

impl Tridiagonal {
    #[inline(always)]
    fn from_symmetric<V: Vector<Elem = f64>>(
        isa: IsaToken<V>,
        mut matrix: Vec<f64>,
        pitch: usize,
    ) -> Self {
        let size = matrix.len() / pitch;
        let [mut diagonal, mut couplings, mut weights] = [(); 3].map(|()| vec![0.0; size]);
        let mut product = vec![0.0; pitch];
        // Row `k` becomes the vector `v` of the reflection `I - weights[k] v vᵀ`.
        for k in 0..size {
            let (vector, below) = matrix[k * pitch..].split_at_mut(pitch);
            diagonal[k] = vector[k];
            vector[..=k].fill(0.0);
            let head = vector.get(k + 1).copied().unwrap_or(0.0);
            let tail_square: f64 = vector.iter().skip(k + 2).map(|x| x * x).sum();
            couplings[k] = head;
            if tail_square < NEGLIGIBLE * NEGLIGIBLE {
                continue;
            }
            let image = -(head * head + tail_square).sqrt().copysign(head);
            (couplings[k], vector[k + 1]) = (image, head - image);
            weights[k] = (image * (image - head)).recip();

            let start = (k + 1) / V::LANES * V::LANES;
            combine_rows(isa, &vector[k + 1..], below, start, &mut product);
            let dot: f64 = product[k + 1..].iter().zip(&vector[k + 1..]).map(|(p, v)| p * v).sum();
            for (p, v) in product.iter_mut().zip(&*vector) {
                *p = weights[k] * (*p - 0.5 * weights[k] * dot * v);
            }
            product[..=k].fill(0.0);
            for (row, index) in below.chunks_mut(pitch).zip(k + 1..) {
                add_multiple(isa, &mut row[start..], -vector[index], &product[start..]);
                add_multiple(isa, &mut row[start..], -product[index], &vector[start..]);
            }
        }

        let mut columns = vec![0.0; size * pitch];
        columns.iter_mut().step_by(pitch + 1).for_each(|x| *x = 1.0);
        for k in (0..size).rev().filter(|&k| weights[k] != 0.0) {
            let (vector, below) =
                (&matrix[k * pitch..][k + 1..size], &mut columns[(k + 1) * pitch..]);
            let start = (k + 1) / V::LANES * V::LANES;
            combine_rows(isa, vector, below, start, &mut product);
            for (row, v) in below.chunks_mut(pitch).zip(vector) {
                add_multiple(isa, &mut row[start..], -weights[k] * v, &product[start..]);
            }
        }
        for (index, row) in matrix.chunks_mut(pitch).enumerate() {
            row.iter_mut().zip(columns[index..].iter().step_by(pitch)).for_each(|(x, &y)| *x = y);
        }
        Self { diagonal, couplings, basis: matrix, pitch }
    }

    /// Chases bulges with Wilkinson's shift until every coupling is negligible.
    #[inline(always)]
    fn diagonalize<V: Vector<Elem = f64>>(&mut self, isa: IsaToken<V>) -> Option<()> {
        let Self { diagonal: d, couplings: e, basis, pitch } = self;
        let mut end = d.len() - 1;
        for _ in 0..MAX_SWEEPS_PER_VALUE * d.len() {
            let is_split = |k: usize| {
                e[k].abs() <= 0.5 * f64::EPSILON * (d[k].abs() + d[k + 1].abs()) + NEGLIGIBLE
            };
            while end > 0 && is_split(end - 1) {
                end -= 1;
            }
            if end == 0 {
                return Some(());
            }
            let start = (0..end).rfind(|&k| is_split(k)).map_or(0, |k| k + 1);
            let (half_gap, square) = (0.5 * (d[end - 1] - d[end]), e[end - 1] * e[end - 1]);
            let radius = (half_gap * half_gap + square).sqrt().copysign(half_gap);
            let (mut x, mut bulge) = (d[start] - d[end] + square / (half_gap + radius), e[start]);
            for k in start..end {
                let norm = Some((x * x + bulge * bulge).sqrt()).filter(|&norm| norm > 1e-140)?;
                let (cosine, sine) = (x / norm, bulge / norm);
                if k > start {
                    e[k - 1] = norm;
                }
                let mixed = sine * (d[k + 1] - d[k]) + 2.0 * cosine * e[k];
                (d[k], d[k + 1]) = (d[k] + sine * mixed, d[k + 1] - sine * mixed);
                x = cosine * mixed - e[k];
                e[k] = x;
                if k + 1 < end {
                    (bulge, e[k + 1]) = (sine * e[k + 1], cosine * e[k + 1]);
                }
                let (upper, lower) = basis[k * *pitch..][..2 * *pitch].split_at_mut(*pitch);
                let (cosine, sine) = (isa.splat(cosine), isa.splat(sine));
                for (upper, lower) in
                    upper.chunks_exact_mut(V::LANES).zip(lower.chunks_exact_mut(V::LANES))
                {
                    let (a, b) = (isa.load(upper), isa.load(lower));
                    isa.store(upper, cosine.mul_add(a, sine * b));
                    isa.store(lower, cosine.mul_add(b, -sine * a));
                }
            }
        }
        None
    }
}

/// Overwrites `sums[start..]` with the sum of `rows` times their `factors`.
#[inline(always)]
fn combine_rows<V: Vector<Elem = f64>>(
    isa: IsaToken<V>,
    factors: &[f64],
    rows: &[f64],
    start: usize,
    sums: &mut [f64],
) {
    sums.fill(0.0);
    for (row, &factor) in rows.chunks(sums.len()).zip(factors) {
        add_multiple(isa, &mut sums[start..], factor, &row[start..]);
    }
}

/// Adds `factor * terms` to `sums`, which is a whole number of vectors.
#[inline(always)]
fn add_multiple<V: Vector<Elem = f64>>(
    isa: IsaToken<V>,
    sums: &mut [f64],
    factor: f64,
    terms: &[f64],
) {
    let factor = isa.splat(factor);
    for (sums, terms) in sums.chunks_exact_mut(V::LANES).zip(terms.chunks_exact(V::LANES)) {
        let sum = factor.mul_add(isa.load(terms), isa.load(sums));
        isa.store(sums, sum);
    }
}
