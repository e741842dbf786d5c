//! VJP rules of `eig`, `eigh` and `svd`, for real and complex matrices.
//!
//! The rules divide by differences of eigenvalues or singular values. Where those repeat, the limit
//! of `0 / 0` is known only from which parts of the result the function uses. Otherwise it is NaN.

use tensor_core::DType::Bool;

use crate::ir::{BinaryOp, LinalgOp, Op};
use crate::{Dim, Expr, Result, keep};

/// Differences below this many machine epsilons are treated as rounding error.
const TOLERANCE_EPSILONS: f64 = 64.0;
/// The maximum recursion depth of [`mask_unpadded_gradient_elements`].
const MAX_SEARCH_DEPTH: usize = 12;

/// A packed result, its gradient, and which elements of the gradient can be nonzero.
pub(super) struct PackedResult<'g>([Expr<'g>; 3]);

impl<'g> PackedResult<'g> {
    pub(super) fn from_real(y: Expr<'g>, g: Expr<'g>) -> Result<Self> {
        Ok(Self([y, g, mask_unpadded_gradient_elements(g, MAX_SEARCH_DEPTH)?]))
    }

    /// `y` and `g` have the rows of their real parts, then those of their imaginary parts.
    pub(super) fn from_complex(y: Expr<'g>, g: Expr<'g>) -> Result<Self> {
        let [is_real_used, is_imaginary_used] =
            mask_unpadded_gradient_elements(g, MAX_SEARCH_DEPTH)?.split_component_rows();
        let used = is_real_used | is_imaginary_used;
        Ok(Self([y.unstack_complex_rows(), g.unstack_complex_rows(), used]))
    }

    /// Returns the vectors, the diagonal matrix of the values' gradients, the vectors' gradients
    /// in the basis of the vectors, and the pairs of an eigendecomposition.
    fn unpack_eigenpairs(&self) -> Result<([Expr<'g>; 3], Pairs<'g>)> {
        let n = self.0[0].dim(-1);
        let [[w, v], [dw, dv], [is_value_used, is_vector_used]] =
            self.0.map(|x| [x.narrow(-2, 0, 1), x.narrow(-2, 1, n)]);
        let projected = v.adjoint().matmul(dv);
        let pairs = Pairs {
            values: w,
            magnitudes: projected.abs().max(keep(-2)),
            is_value_used,
            is_vector_used: is_vector_used.any(keep(-2)),
        };
        Ok(([v, w.graph.eye(w.dtype()?, n) * dw, projected], pairs))
    }
}

/// Returns the gradient with respect to the full symmetric or Hermitian matrix.
pub(super) fn eigh_vjp<'g>(result: &PackedResult<'g>) -> Result<Expr<'g>> {
    let ([v, value_gradients, projected], pairs) = result.unpack_eigenpairs()?;
    let w = pairs.values.real();
    let rotation = pairs.divide(projected - projected.adjoint(), w - w.t())?;
    Ok(v.matmul(0.5 * rotation + value_gradients).matmul(v.adjoint()))
}

/// Returns the complex gradient with respect to a general matrix. The function of the vectors must
/// be independent of their scale and phase.
pub(super) fn eig_vjp<'g>(result: &PackedResult<'g>) -> Result<Expr<'g>> {
    let ([v, value_gradients, projected], pairs) = result.unpack_eigenpairs()?;
    let mixing = pairs.divide(projected, (pairs.values - pairs.values.t()).conj())?;
    Ok(v.adjoint().apply_linalg(LinalgOp::Solve, &[(mixing + value_gradients).matmul(v.adjoint())]))
}

/// Returns the gradient with respect to the `m` by `n` matrix.
pub(super) fn svd_vjp<'g>(result: &PackedResult<'g>, [m, n]: [Dim; 2]) -> Result<Expr<'g>> {
    let [[u, s, v], [du, ds, dv], [is_u_used, is_value_used, is_v_used]] =
        result.0.map(|x| [x.narrow(-2, 0, m), x.narrow(-2, m, 1), x.narrow(-2, m + 1, n)]);
    let (left, right) = (u.adjoint().matmul(du), v.adjoint().matmul(dv));
    let (s, dtype) = (s.real(), u.dtype()?);
    let pairs = Pairs {
        values: s,
        magnitudes: left.abs().max(keep(-2)) + right.abs().max(keep(-2)),
        is_value_used,
        is_vector_used: is_u_used.any(keep(-2)) | is_v_used.any(keep(-2)),
    };
    let divide_by_values = |x: Expr<'g>, is_used: Expr<'g>| {
        let zero_divisor = is_used.any(keep(-2)).select(f64::NAN, s.full_like(1.0));
        x / s.equal(0.0).select(zero_divisor, s).cast(dtype)
    };
    // Rotating `u` and `v` together is singular at equal values, and rotating them oppositely only
    // at zero values.
    let (left_skew, right_skew) = (left - left.adjoint(), right - right.adjoint());
    let rotation = pairs.divide(left_skew + right_skew, s - s.t())?
        + pairs.divide(left_skew - right_skew, s + s.t())?;
    // Complex vectors also rotate oppositely in phase.
    let diagonal = match dtype.is_complex() {
        true => ds + 0.25 * divide_by_values(left_skew - right_skew, pairs.is_vector_used),
        false => ds,
    };
    let inner = u.matmul(0.5 * rotation + u.graph.eye(dtype, s.dim(-1)) * diagonal);

    // Along the longer dimension, the vectors also vary orthogonally to their span.
    let orthogonal_term = |x: Expr<'g>, dx: Expr<'g>, within: Expr<'g>, is_used: Expr<'g>| {
        (x.dim(-2) != s.dim(-1)).then(|| divide_by_values(dx - x.matmul(within), is_used))
    };
    let with_left = orthogonal_term(u, du, left, is_u_used).map_or(inner, |term| inner + term);
    let sum = with_left.matmul(v.adjoint());
    Ok(orthogonal_term(v, dv, right, is_v_used).map_or(sum, |term| sum + u.matmul(term.adjoint())))
}

/// Rows `[.., 1, k]` that describe each of the `k` pairs of a value and its vectors.
struct Pairs<'g> {
    values: Expr<'g>,
    /// The largest magnitude of the vectors' gradients, in the basis of the vectors.
    magnitudes: Expr<'g>,
    is_value_used: Expr<'g>,
    is_vector_used: Expr<'g>,
}

impl<'g> Pairs<'g> {
    /// Divides the `[.., k, k]` matrices off the diagonal, and gives 0 on it.
    ///
    /// Where `denominator` vanishes, the quotient is 0 if neither vector is used, or if neither
    /// value is used and `numerator` vanishes too. Otherwise it is NaN: at the identity, `u vᵀ` and
    /// `u diag(s) vᵀ` pass equal gradients to `u`, `s` and `v`, yet their derivatives differ.
    fn divide(&self, numerator: Expr<'g>, denominator: Expr<'g>) -> Result<Expr<'g>> {
        let (g, dtype) = (numerator.graph, numerator.dtype()?.real());
        let tolerance = TOLERANCE_EPSILONS * crate::expr::get_epsilon(dtype);
        let cancels =
            numerator.abs().less_equal((self.magnitudes + self.magnitudes.t()) * tolerance);
        let is_small = denominator.abs().less_equal(self.values.abs().max(keep(-1)) * tolerance);
        let is_singular = denominator.equal(0.0) | (is_small & cancels);

        let is_diagonal = g.eye(dtype, numerator.dim(-1)).cast(Bool);
        let for_either = |flags: Expr<'g>| flags | flags.t();
        let has_zero_limit =
            !for_either(self.is_vector_used) | (cancels & !for_either(self.is_value_used));
        let is_zero = is_diagonal | (is_singular & has_zero_limit);
        let divisor = is_zero.select(1.0, is_singular.select(f64::NAN, denominator));
        Ok(is_zero.select(0.0, numerator / divisor.cast(numerator.dtype()?)))
    }
}

/// Returns bools that are false where `gradient` is 0 for all inputs, because it is the padding
/// around the gradient of a slice.
fn mask_unpadded_gradient_elements<'g>(gradient: Expr<'g>, depth: usize) -> Result<Expr<'g>> {
    let (g, node) = (gradient.graph, gradient.to_node()?);
    let search_operands = || -> Result<Vec<_>> {
        node.operands
            .iter()
            .map(|&x| mask_unpadded_gradient_elements(g.expr(x), depth - 1))
            .collect()
    };
    match node.op {
        Op::Binary(BinaryOp::Add) if depth > 0 => search_operands().map(|used| used[0] | used[1]),
        Op::Cast if depth > 0 => Ok(search_operands()?[0]),
        Op::Pad { .. } | Op::Concat { .. } | Op::Permute(_) | Op::Reshape if depth > 0 => {
            let used = search_operands()?;
            used[0].apply_op_with_shape(node.op.clone(), &used[1..], node.shape.clone())
        }
        _ => Ok(g.scalar(Bool, gradient.as_splat_f64() != Some(0.0)).broadcast_to(&node.shape)),
    }
}
