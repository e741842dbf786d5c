//! The regularized incomplete beta function, by its continued fraction (DLMF 8.17.22).

use tensor_core::DType::F64;

use crate::{Expr, Operand, Result};

/// The fraction takes up to about `sqrt(max(a, b))` iterations. It gives NaN beyond this many.
const MAX_ITERATIONS: f64 = 100_000.0;

impl<'g> Expr<'g> {
    /// Computes the regularized incomplete beta function `I(x; self, b)`: the CDF of the
    /// distribution `Beta(self, b)` at `x`. It is NaN unless both shape parameters are positive and
    /// `x` is in `[0, 1]`.
    ///
    /// A derivative by a shape parameter can be differentiated again only in forward mode.
    #[track_caller]
    pub fn betainc(self, b: impl Operand<'g>, x: impl Operand<'g>) -> Self {
        let g = self.graph;
        g.define("betainc", || {
            let dtype = self.require_float_dtype()?;
            let operands = [self, g.operand_to_expr(b, dtype)?, g.operand_to_expr(x, dtype)?];
            let shape = (operands[0] + operands[1] + operands[2]).shape()?;
            let result = g.with_tangent(
                operands.map(|operand| operand.cast(F64).broadcast_to(&shape)),
                |operands| compute_betainc([operands[0], operands[1], operands[2]]),
                |operands, _, tangents| {
                    let [a, b, x] = [operands[0], operands[1], operands[2]];
                    let mut tangent = tangents[2] * compute_beta_density([a, b, x]);
                    let value = [compute_betainc([a, b, x])?];
                    for (&shape, &shape_tangent) in operands.iter().zip(tangents).take(2) {
                        let partial = g.build_jvp(&value, &[shape], &[shape.full_like(1.0)])?[0];
                        tangent += shape_tangent * partial;
                    }
                    Ok(tangent)
                },
            );
            Ok(result.cast(dtype))
        })
    }
}

fn compute_log_beta<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    a.lgamma() + b.lgamma() - (a + b).lgamma()
}

fn compute_beta_density([a, b, x]: [Expr<'_>; 3]) -> Expr<'_> {
    ((a - 1.0).xlogy(x) + (b - 1.0).xlogy(1.0 - x) - compute_log_beta(a, b)).exp()
}

fn compute_betainc<'g>([a, b, x]: [Expr<'g>; 3]) -> Result<Expr<'g>> {
    let has_valid_shapes = a.minimum(b).greater(0.0) & (a + b).is_finite();
    let is_interior = has_valid_shapes & x.greater(0.0) & x.less(1.0);
    let is_boundary = has_valid_shapes & (x.equal(0.0) | x.equal(1.0));
    let boundary_value = is_boundary.select(x.stop_gradient(), f64::NAN);
    let [a, b, x] = [a, b, x].map(|value| is_interior.select(value, 0.5));

    let weight = (a * x.log() + b * (-x).log1p() - compute_log_beta(a, b)).exp();
    // The fraction converges quickly only below about the mean. Above it, it gives the complement.
    let is_upper = x.greater((a + 1.0) / (a + b + 2.0));
    let mirrored = [is_upper.select(b, a), is_upper.select(a, b), is_upper.select(1.0 - x, x)];
    let tail = weight * evaluate_continued_fraction(mirrored)? / mirrored[0];
    Ok(is_interior.select(is_upper.select(1.0 - tail, tail), boundary_value))
}

/// Evaluates `1 / (1 + d₁ / (1 + d₂ / ..))` by Steed's algorithm, which sums the differences of
/// successive convergents.
fn evaluate_continued_fraction<'g>([a, b, x]: [Expr<'g>; 3]) -> Result<Expr<'g>> {
    let (g, one) = (x.graph, x.full_like(1.0));
    // At an integer `b` the differences end, but their derivatives by `b` do not. So convergence is
    // tested on `bound`, which bounds both.
    let is_pending = |sum: Expr<'g>, bound: Expr<'g>| bound.greater(sum.abs() * f64::EPSILON);
    let add_term =
        |[sum, difference, bound, ratio]: [Expr<'g>; 4], numerator: Expr<'g>, limit: Expr<'g>| {
            let next_ratio = (1.0 + numerator * ratio).recip();
            let difference = -numerator * ratio * next_ratio * difference;
            let bound = (limit * ratio * next_ratio * bound).abs().stop_gradient();
            [sum + difference, difference, bound, next_ratio]
        };
    let ([sum, _, bound, _], _) = g.while_loop_typed(([one; 4], g.scalar(F64, 0.0))).run(
        |([sum, _, bound, _], m)| is_pending(sum, bound).any(..) & m.less(MAX_ITERATIONS),
        |(state, m)| {
            let odd = -(a + m) * (a + b + m) * x / ((a + 2.0 * m) * (a + 2.0 * m + 1.0));
            let m = m + 1.0;
            let even_scale = m * x / ((a + 2.0 * m - 1.0) * (a + 2.0 * m));
            let even_limit = even_scale * (b - m).abs().maximum(1.0);
            let next = add_term(add_term(state, odd, odd), even_scale * (b - m), even_limit);
            // A converged element is frozen, so that it does not depend on the other elements.
            let is_active = is_pending(state[0], state[2]);
            Ok(([0, 1, 2, 3].map(|index| is_active.select(next[index], state[index])), m))
        },
    )?;
    Ok(is_pending(sum, bound).select(f64::NAN, sum))
}
