//! Multithreaded Cholesky, LU and QR factorizations, which call faer on blocks of a fixed size. Their
//! results therefore do not depend on the thread count, as those of faer's parallel kernels do.

use std::sync::OnceLock;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::lu::partial_pivoting::factor::{lu_in_place, lu_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::solvers::Qr;
use faer::linalg::{householder, temp_mat_scratch, triangular_solve as triangular};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par, Side};

use super::batch::{INDEFINITE, MatrixError};
use crate::threads::parallel_for_each;

/// The width of a panel. It is the `k` of each update, and the sequential part grows with it.
const BLOCK_SIZE: usize = 96;

/// Splits `x` into blocks of [`BLOCK_SIZE`] columns.
fn split_into_column_blocks(mut x: MatMut<'_, f64>) -> Vec<MatMut<'_, f64>> {
    let mut blocks = Vec::new();
    while x.ncols() > 0 {
        let width = BLOCK_SIZE.min(x.ncols());
        let (block, others) = x.split_at_col_mut(width);
        blocks.push(block);
        x = others;
    }
    blocks
}

/// Writes the row-major lower Cholesky factor of the row-major `a`, which has `size` rows.
pub(super) fn factorize_cholesky(
    a: &[f64],
    size: usize,
    out: &mut [f64],
) -> Result<(), MatrixError> {
    for (index, (row, source)) in out.chunks_mut(size).zip(a.chunks(size)).enumerate() {
        row[..=index].copy_from_slice(&source[..=index]);
        row[index + 1..].fill(0.0);
    }
    // In column-major order, `out` holds the upper factor.
    let mut remaining = MatMut::from_column_major_slice_mut(out, size, size);
    while remaining.nrows() > 0 {
        let width = BLOCK_SIZE.min(remaining.nrows());
        let (diagonal, mut panel, _, mut trailing) = remaining.split_at_mut(width, width);
        let mut lower = diagonal.transpose_mut();
        let factorization = lower.llt(Side::Lower).or(Err(INDEFINITE))?;
        lower.copy_from(factorization.L());
        parallel_for_each(split_into_column_blocks(panel.rb_mut()).into_iter(), |block| {
            triangular::solve_lower_triangular_in_place(factorization.L(), block, Par::Seq)
        });
        // The tallest blocks go first, to balance the threads.
        let blocks = split_into_column_blocks(trailing.rb_mut()).into_iter().enumerate().rev();
        parallel_for_each(blocks, |(index, block)| {
            let (start, width) = (index * BLOCK_SIZE, block.ncols());
            let (lhs, rhs) =
                (panel.rb().subcols(0, start + width), panel.rb().subcols(start, width));
            subtract_product(block.subrows_mut(0, start + width), lhs.transpose(), rhs);
        });
        remaining = trailing;
    }
    Ok(())
}

/// Overwrites the square `a` with its LU factors, and returns the original index of each row.
pub(super) fn factorize_lu_in_place(mut a: MatMut<'_, f64>) -> Vec<usize> {
    let size = a.nrows();
    let mut order: Vec<_> = (0..size).collect();
    let mut moves = factorize_panel(a.rb_mut().subcols_mut(0, BLOCK_SIZE.min(size)));
    for start in (0..size).step_by(BLOCK_SIZE) {
        permute_elements(&mut order[start..], &moves);
        let width = BLOCK_SIZE.min(size - start);
        let (left, others) = a.rb_mut().subrows_mut(start, size - start).split_at_col_mut(start);
        let (panel, right) = others.split_at_col_mut(width);
        let (diagonal, multipliers) = panel.rb().split_at_row(width);
        let (mut blocks, next_moves) = (split_into_column_blocks(right), OnceLock::new());
        let right_count = blocks.len();
        blocks.extend(split_into_column_blocks(left));
        parallel_for_each(blocks.into_iter().enumerate(), |(index, mut block)| {
            for column in block.rb_mut().col_iter_mut() {
                let column = column.try_as_col_major_mut().expect("`a` must be column-major");
                permute_elements(column.as_slice_mut(), &moves);
            }
            if index < right_count {
                let (mut top, mut bottom) = block.split_at_row_mut(width);
                triangular::solve_unit_lower_triangular_in_place(diagonal, top.rb_mut(), Par::Seq);
                subtract_product(bottom.rb_mut(), multipliers, top.rb());
                // The next panel is factorized while other threads update the remaining blocks.
                if index == 0 {
                    next_moves.get_or_init(|| factorize_panel(bottom));
                }
            }
        });
        moves = next_moves.into_inner().unwrap_or_default();
    }
    order
}

/// Returns the factors `[q, r]` of the thin QR decomposition.
pub(super) fn factorize_qr(a: MatRef<'_, f64>) -> [Mat<f64>; 2] {
    let (size, mut r, mut panels) = (a.nrows().min(a.ncols()), a.to_owned(), Vec::new());
    for start in (0..size).step_by(BLOCK_SIZE) {
        let remaining = r.get_mut(start.., start..);
        let (mut panel, trailing) = remaining.split_at_col_mut(BLOCK_SIZE.min(size - start));
        let factorization = panel.qr();
        apply_reflections(&factorization, true, trailing);
        panel.fill(0.0);
        panel
            .rb_mut()
            .subrows_mut(0, factorization.thin_R().nrows())
            .copy_from(factorization.thin_R());
        panels.push(factorization);
    }
    r.truncate(size, a.ncols());
    // In reverse order, each panel changes only the trailing submatrix.
    let mut q = Mat::identity(a.nrows(), size);
    for (index, panel) in panels.iter().enumerate().rev() {
        apply_reflections(panel, false, q.get_mut(index * BLOCK_SIZE.., index * BLOCK_SIZE..));
    }
    [q, r]
}

/// Multiplies `x` from the left by the orthogonal factor of `panel`, or by its transpose.
fn apply_reflections(panel: &Qr<f64>, is_transposed: bool, x: MatMut<'_, f64>) {
    let apply = match is_transposed {
        true => {
            householder::apply_block_householder_sequence_transpose_on_the_left_in_place_with_conj
        }
        false => householder::apply_block_householder_sequence_on_the_left_in_place_with_conj,
    };
    parallel_for_each(split_into_column_blocks(x).into_iter(), |block| {
        let scratch = temp_mat_scratch::<f64>(panel.Q_coeff().nrows(), block.ncols());
        let mut scratch = MemBuffer::new(scratch);
        let stack = MemStack::new(&mut scratch);
        apply(panel.Q_basis(), panel.Q_coeff(), Conj::No, block, Par::Seq, stack);
    });
}

fn subtract_product(out: MatMut<'_, f64>, lhs: MatRef<'_, f64>, rhs: MatRef<'_, f64>) {
    matmul(out, Accum::Add, lhs, rhs, -1.0, Par::Seq);
}

/// Factorizes a tall `panel`, and returns the destination and the source of each row that moved.
fn factorize_panel(panel: MatMut<'_, f64>) -> Vec<(usize, usize)> {
    let (height, width) = panel.shape();
    let (mut sources, mut inverse) = (vec![0_usize; height], vec![0; height]);
    let scratch = lu_in_place_scratch::<usize, f64>(height, width, Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(scratch);
    let stack = MemStack::new(&mut scratch);
    lu_in_place(panel, &mut sources, &mut inverse, Par::Seq, stack, Default::default());
    sources.into_iter().enumerate().filter(|(to, from)| to != from).collect()
}

fn permute_elements<T: Copy + Default>(elements: &mut [T], moves: &[(usize, usize)]) {
    // Each pivot swaps two rows.
    let mut moved = [T::default(); 2 * BLOCK_SIZE];
    moved.iter_mut().zip(moves).for_each(|(value, &(_, from))| *value = elements[from]);
    moved.iter().zip(moves).for_each(|(&value, &(to, _))| elements[to] = value);
}
