//! The iterations of conjugate gradients and GMRES.

use tensor_core::DType::{Bool, I64};

use super::{Iterate, get_epsilon};
use crate::expr::TracedFunction;
use crate::{Expr, Result};

/// A linear system whose right-hand side has norm 1 or 0. None of its values has derivatives.
pub(super) struct KrylovProblem<'a, 'g> {
    pub(super) operator: &'a TracedFunction<'g>,
    pub(super) preconditioner: Option<TracedFunction<'g>>,
    pub(super) b: Expr<'g>,
    pub(super) guess: Option<Expr<'g>>,
    pub(super) tolerance: f64,
    pub(super) max_iterations: Expr<'g>,
}

/// The factor by which a restart from the true residual aims to reduce it.
const REFINEMENT_FACTOR: f64 = 0.1;
/// A restart that leaves more than this fraction of the true residual has reached the rounding error.
const STALL_FACTOR: f64 = 0.5;

#[derive(Clone, Copy)]
pub(super) enum KrylovMethod {
    ConjugateGradients,
    Gmres { restart: usize },
}

/// The result of the iterations between two restarts.
struct Cycle<'g> {
    update: Expr<'g>,
    /// The norm of the residual by recurrence. Rounding makes the true one larger.
    residual_norm: Expr<'g>,
    iteration_count: Expr<'g>,
}

/// Returns the real part of the inner product.
fn compute_inner_product<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    (a.conj() * b).real().sum(..)
}

impl<'g> KrylovProblem<'_, 'g> {
    /// Restarts `method` from the true residual, until that is within the tolerance or no longer
    /// decreases.
    pub(super) fn solve(&self, method: KrylovMethod) -> Result<Iterate<'g>> {
        let (g, dtype) = (self.b.graph, self.b.dtype()?.real());
        let [x, residual] = self.compute_start()?;
        // `checked_norm` is the true norm after the last cycle that reached its target.
        let start = [x, residual, residual.norm(2.0, ..), g.scalar(dtype, f64::INFINITY)];
        let count_remaining = |checked_norm: Expr<'g>, count| {
            (checked_norm.is_finite().cast(I64) + 1) * self.max_iterations - count
        };
        let ([x, _, norm, _], has_stalled, iteration_count) =
            g.while_loop_typed((start, g.scalar(Bool, false), g.scalar(I64, 0))).run(
                |([_, _, norm, checked_norm], has_stalled, count)| {
                    norm.greater(self.tolerance)
                        & !has_stalled
                        & count_remaining(checked_norm, count).greater(0)
                },
                |([x, residual, _, checked_norm], _, count)| {
                    let refined_norm = checked_norm * REFINEMENT_FACTOR;
                    let target = checked_norm.is_finite().select(refined_norm, self.tolerance);
                    let limit = count_remaining(checked_norm, count);
                    let cycle = match method {
                        KrylovMethod::ConjugateGradients => {
                            self.run_conjugate_gradients(residual, target, limit)?
                        }
                        KrylovMethod::Gmres { restart } => {
                            self.run_gmres_cycle(residual, target, limit, restart)?
                        }
                    };
                    let x = x + cycle.update;
                    let residual = self.compute_residual(x)?;
                    let norm = residual.norm(2.0, ..);
                    let has_reached_target = cycle.residual_norm.less_equal(target);
                    let has_stalled =
                        has_reached_target & norm.greater(checked_norm * STALL_FACTOR);
                    let carries =
                        [x, residual, norm, has_reached_target.select(norm, checked_norm)];
                    Ok((carries, has_stalled, count + cycle.iteration_count.maximum(1)))
                },
            )?;
        let is_rounding_error = has_stalled & norm.less(self.get_max_rounding_error()?);
        let has_converged = norm.less_equal(self.tolerance) | is_rounding_error;
        Ok(Iterate { x, has_converged, iteration_count })
    }

    /// Returns the residual norm above which only a numerically singular or nonlinear operator stalls.
    pub(super) fn get_max_rounding_error(&self) -> Result<f64> {
        Ok(get_epsilon(self.b.dtype()?.real()).powf(0.25))
    }

    fn compute_residual(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        Ok(self.b - self.multiply(x)?)
    }

    fn multiply(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        Ok(self.operator.call(&[x])?[0])
    }

    fn precondition(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        self.preconditioner.as_ref().map_or(Ok(x), |function| Ok(function.call(&[x])?[0]))
    }

    /// Returns the first iterate and its residual.
    fn compute_start(&self) -> Result<[Expr<'g>; 2]> {
        let Some(guess) = self.guess else { return Ok([self.b.zeros_like(), self.b]) };
        // The rounding error of a guess that is worse than zeros would stay in the solution.
        let residual = self.compute_residual(guess)?;
        let is_useful = residual.norm(2.0, ..).less(1.0);
        Ok([is_useful.select(guess, 0.0), is_useful.select(residual, self.b)])
    }

    /// Reduces the norm of `residual` to `target`, in at most `limit` iterations.
    fn run_conjugate_gradients(
        &self,
        residual: Expr<'g>,
        target: Expr<'g>,
        limit: Expr<'g>,
    ) -> Result<Cycle<'g>> {
        let (g, dtype, direction) = (self.b.graph, self.b.dtype()?, self.precondition(residual)?);
        let compute_norm = |residual| compute_inner_product(residual, residual).sqrt();
        let rho = compute_inner_product(residual, direction);
        let start = [residual.zeros_like(), residual, direction, rho];
        let ([update, residual, ..], iteration_count) =
            g.while_loop_typed((start, g.scalar(I64, 0))).run(
                |([_, residual, ..], count)| {
                    compute_norm(residual).greater(target) & count.less(limit)
                },
                |([x, residual, direction, rho], count)| {
                    let product = self.multiply(direction)?;
                    let alpha = (rho / compute_inner_product(direction, product)).cast(dtype);
                    let (x, residual) = (x + alpha * direction, residual - alpha * product);
                    let preconditioned = self.precondition(residual)?;
                    let next_rho = compute_inner_product(residual, preconditioned);
                    let direction = preconditioned + (next_rho / rho).cast(dtype) * direction;
                    Ok(([x, residual, direction, next_rho], count + 1))
                },
            )?;
        Ok(Cycle { update, residual_norm: compute_norm(residual), iteration_count })
    }

    /// Minimizes the norm of `residual` over a Krylov space, which grows until the norm is at most
    /// `target`, or its dimension reaches `limit` or `restart`.
    ///
    /// The Hessenberg matrix is reduced by Givens rotations. Their product, and the inverse of the
    /// triangular factor, are small dense matrices whose unused parts are zero.
    fn run_gmres_cycle(
        &self,
        residual: Expr<'g>,
        target: Expr<'g>,
        limit: Expr<'g>,
        restart: usize,
    ) -> Result<Cycle<'g>> {
        let (g, dtype, shape) = (residual.graph, residual.dtype()?, residual.shape()?);
        let capacity = shape.count().min(restart).max(1);
        let limit = limit.minimum(capacity);
        let (zero, indices) = (g.scalar(I64, 0), g.arange(I64, capacity + 1));
        let create_unit = |index: Expr<'g>| indices.equal(index).cast(dtype);
        let write_row = |matrix: Expr<'g>, index: Expr<'g>, row: Expr<'g>| {
            matrix.dynamic_update_slice(row.unsqueeze(0), [index, zero])
        };
        let normalize = |vector: Expr<'g>| {
            let norm = vector.norm(2.0, ..);
            (vector / norm.equal(0.0).select(1.0, norm).cast(dtype), norm)
        };

        let (first, initial_norm) = normalize(residual.flatten(0));
        let basis = write_row(g.zeros(dtype, [capacity + 1, shape.count()]), zero, first);
        let zeros = g.zeros(dtype, [capacity + 1; 2]);
        let start = ([basis, write_row(zeros, zero, create_unit(zero)), zeros], initial_norm, zero);
        let ([basis, rotation, inverse_t], norm, dimension) = g.while_loop_typed(start).run(
            |(_, norm, index)| norm.greater(target) & index.less(limit),
            |([basis, rotation, inverse_t], _, index)| {
                let direction = self.precondition(basis.take(0, index).reshape(&shape))?;
                // Classical Gram-Schmidt, twice, is as accurate as the modified form.
                let project = |vector: Expr<'g>| {
                    let coefficients = basis.matmul(vector.conj()).conj();
                    (vector - coefficients.matmul(basis), coefficients)
                };
                let (vector, first_pass) = project(self.multiply(direction)?.flatten(0));
                let (vector, second_pass) = project(vector);
                let (next_vector, subdiagonal) = normalize(vector);

                let column = rotation.matmul(first_pass + second_pass);
                let diagonal = column.take(0, index);
                let pivot = diagonal.abs().hypot(subdiagonal).cast(dtype);
                let (cosine, sine) = (diagonal / pivot, subdiagonal.cast(dtype) / pivot);
                let (row, next_unit) = (rotation.take(0, index), create_unit(index + 1));
                let next_row = cosine * next_unit - sine * row;
                let rotation = write_row(rotation, index, cosine.conj() * row + sine * next_unit);
                let inverse_column = (create_unit(index) - column.matmul(inverse_t)) / pivot;
                let matrices = [
                    write_row(basis, index + 1, next_vector),
                    write_row(rotation, index + 1, next_row),
                    write_row(inverse_t, index, inverse_column),
                ];
                Ok((matrices, initial_norm * next_row.index(0, 0).abs(), index + 1))
            },
        )?;
        let coefficients = rotation.index(1, 0).matmul(inverse_t) * initial_norm.cast(dtype);
        let update = self.precondition(coefficients.matmul(basis).reshape(&shape))?;
        Ok(Cycle { update, residual_norm: norm, iteration_count: dimension })
    }
}
