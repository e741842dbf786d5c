//! VJP rules of linear algebra ops on the matrix `a`. `y` is the result, and `g` its gradient.

use tensor_core::DType::I64;

use super::spectral::{PackedResult, eig_vjp, eigh_vjp, svd_vjp};
use crate::error::bail;
use crate::ir::LinalgOp::{self, *};
use crate::{Expr, Result};

pub(super) fn linalg_vjp<'g>(
    op: LinalgOp,
    a: Expr<'g>,
    y: Expr<'g>,
    g: Expr<'g>,
    index: usize,
) -> Result<Option<Expr<'g>>> {
    let (m, n, dtype) = (a.dim(-2), a.dim(-1), a.dtype()?);
    let eye = |len| g.graph.eye(dtype, len);
    let tril_half_diagonal = |x: Expr<'g>| x.tril(0) * (1.0 - 0.5 * eye(n));
    let inverse_t =
        || Ok::<_, crate::Error>(a.t().apply_linalg(Solve, &[eye(n).broadcast_to(a.shape()?)]));
    let as_matrix = |x: Expr<'g>| x.unsqueeze(-1).unsqueeze(-1);
    Ok(Some(match op {
        Solve | SolveLower | SolveUpper => {
            let mirrored = match op {
                SolveLower => SolveUpper,
                SolveUpper => SolveLower,
                _ => op,
            };
            let b_gradient = a.t().apply_linalg(mirrored, &[g]);
            match op {
                _ if index == 1 => b_gradient,
                SolveLower => (-b_gradient.matmul(y.t())).tril(0),
                SolveUpper => (-b_gradient.matmul(y.t())).triu(0),
                _ => -b_gradient.matmul(y.t()),
            }
        }
        LogDet => as_matrix(g) * inverse_t()?,
        Det => match compute_cofactors(a) {
            Some(cofactors) => as_matrix(g) * cofactors,
            None => as_matrix(g * y) * inverse_t()?,
        },
        Cholesky => {
            let divided = |x| y.t().apply_linalg(SolveUpper, &[x]);
            let full = divided(divided(tril_half_diagonal(y.t().matmul(g))).t());
            tril_half_diagonal(full + full.t())
        }
        IsDefinite => return Ok(None),
        Qr => {
            let [[q, rt], [dq, drt]] = [y, g].map(|x| [x.narrow(-2, 0, m), x.narrow(-2, m, n)]);
            let lower = tril_half_diagonal(rt.t().matmul(drt) - dq.t().matmul(q));
            rt.t().apply_linalg(SolveUpper, &[(dq + q.matmul(lower + lower.t())).t()]).t()
        }
        Eigh => {
            let full = eigh_vjp(&PackedResult::from_real(y, g)?)?;
            tril_half_diagonal(full + full.t())
        }
        Svd => svd_vjp(&PackedResult::from_real(y, g)?, [m, n])?,
        Eig => eig_vjp(&PackedResult::from_complex(y, g)?)?.real(),
        ComplexEig => eig_vjp(&PackedResult::from_complex(y, g)?)?.stack_complex_rows(),
        // The operand is Hermitian by construction, so the gradient of the full matrix serves.
        ComplexEigh => eigh_vjp(&PackedResult::from_complex(y, g)?)?.stack_complex_rows(),
        ComplexSvd => svd_vjp(&PackedResult::from_complex(y, g)?, [m / 2, n])?.stack_complex_rows(),
        ComplexLogDet => {
            let matrix = a.unstack_complex_rows();
            let scaled_identity = eye(n).cast(matrix.dtype()?) * g.unstack_complex_rows();
            matrix.adjoint().apply_linalg(Solve, &[scaled_identity]).stack_complex_rows()
        }
        // Only the factors have a gradient: the last row is read through `stop_gradient`.
        Lu => {
            let [factors, gradient] = [y, g].map(|x| x.narrow(-2, 0, n));
            let (lower_t, upper) = ((factors.tril(-1) + eye(n)).t(), factors.triu(0));
            let inner = lower_t.matmul(gradient.tril(-1)).tril(-1)
                + gradient.triu(0).matmul(upper.t()).triu(0);
            let divided = upper.apply_linalg(SolveUpper, &[inner.t()]).t();
            let permutation = y.index(-2, n).cast(I64).one_hot(dtype, n).t();
            permutation.matmul(lower_t.apply_linalg(SolveUpper, &[divided]))
        }
        // Golub and Pereyra's formula, for constant rank. Intermediates are `min(m, n)` square.
        Pinv if (m - n).is_negative() => {
            return Ok(linalg_vjp(op, a.t(), y.t(), g.t(), 0)?.map(Expr::t));
        }
        Pinv => {
            let (left, right) = (g.t().matmul(y.matmul(y.t())), y.t().matmul(y.matmul(g.t())));
            let orthogonal_term =
                left - a.matmul(y.matmul(left)) + right - right.matmul(y.matmul(a));
            orthogonal_term - y.t().matmul(g.matmul(y.t()))
        }
        LuSolve | LuSolveTransposed => bail!("{} has no gradient", op.name()),
    }))
}

/// Returns the cofactor matrix for the sizes 2 and 3. Unlike the inverse, it exists at singular
/// matrices.
fn compute_cofactors(a: Expr<'_>) -> Option<Expr<'_>> {
    let (g, row) = (a.graph, |i: usize| a.index(-2, i));
    let element = |i: usize, j: usize| row(i).index(-1, j);
    match a.dim(-1).fixed()? {
        2 => {
            let rows = [[element(1, 1), -element(1, 0)], [-element(0, 1), element(0, 0)]];
            Some(g.stack(rows.map(|row| g.stack(row, -1)), -2))
        }
        3 => Some(g.stack([(1, 2), (2, 0), (0, 1)].map(|(i, j)| row(i).cross(row(j))), -2)),
        _ => None,
    }
}
