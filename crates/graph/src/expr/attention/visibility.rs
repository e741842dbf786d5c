//! Matmuls that exclude masked query-key pairs.
//!
//! A masked pair has weight 0, but 0 times an infinity or a NaN is NaN. So non-finite elements are
//! zeroed before a matmul, and their effect on the unmasked pairs is added afterwards.

use tensor_core::DType::F32;

use crate::ir::{AttentionConfig, Op};
use crate::{Expr, keep};

/// Which pairs of a row and a column are unmasked.
#[derive(Clone, Copy)]
pub(super) struct Visibility<'g> {
    /// Bools that broadcast to `[B, H, rows, columns]`.
    pub(super) pairs: Expr<'g>,
    /// For a causal mask without a window, the positions of the rows and of the columns, each of shape
    /// `[n, 1]`. A row sees the columns whose position is at most its own.
    positions: Option<[Expr<'g>; 2]>,
}

impl<'g> Visibility<'g> {
    /// Combines an additive `mask` and a causal one, with a row per query and a column per key.
    /// Returns `None` if nothing is masked.
    pub(super) fn new(
        queries_and_keys: [Expr<'g>; 2],
        mask: Option<Expr<'g>>,
        config: &AttentionConfig,
    ) -> Option<Self> {
        let g = queries_and_keys[0].graph;
        let counts @ [query_count, key_count] = queries_and_keys.map(|x| x.dim(2));
        let positions = config.compute_diagonal(query_count, key_count).map(|diagonal| {
            let [queries, keys] = counts.map(|count| g.arange(F32, count).unsqueeze(1));
            [queries + g.scalar(F32, diagonal), keys]
        });
        let causal_pairs = positions.map(|[queries, keys]| {
            let is_past = keys.t().less_equal(queries);
            match config.window {
                0 => is_past,
                window => is_past & keys.t().greater(queries - window as f64),
            }
        });
        // Without its broadcast, a padding mask has one row, which makes its matmuls cheap.
        let unmasked_pairs = mask.map(|mask| {
            mask.match_op(&Op::Broadcast).map_or(mask, |[x]| x).not_equal(f64::NEG_INFINITY)
        });
        let pairs = unmasked_pairs.into_iter().chain(causal_pairs).reduce(|a, b| a & b)?;
        Some(Self { pairs, positions: positions.filter(|_| mask.is_none() && config.window == 0) })
    }

    /// Swaps the rows and the columns.
    pub(super) fn transposed(self) -> Self {
        let positions = self.positions.map(|[rows, columns]| [-columns, -rows]);
        Self { pairs: self.pairs.t(), positions }
    }

    /// Computes `weights @ values` over the unmasked pairs and the finite `values`.
    pub(super) fn matmul_unmasked_finite_values(
        self,
        weights: Expr<'g>,
        values: Expr<'g>,
    ) -> Expr<'g> {
        self.pairs.select(weights, 0.0).matmul(zero_non_finite(values))
    }

    /// Computes `weights @ values` over the unmasked pairs. No weight may be negative.
    pub(super) fn multiply(self, weights: Expr<'g>, values: Expr<'g>) -> Expr<'g> {
        let finite_sum = self.matmul_unmasked_finite_values(weights, values);
        // A NaN fails both comparisons, so it adds both infinities.
        let bounds = [
            (values.less(f64::INFINITY), f64::INFINITY),
            (values.greater(f64::NEG_INFINITY), f64::NEG_INFINITY),
        ];
        bounds.into_iter().fold(finite_sum, |sum, (is_within_bound, infinity)| {
            let is_reached = self.any_visible_column_fails(is_within_bound);
            sum + is_reached.select(finite_sum.full_like(infinity), 0.0)
        })
    }

    /// Returns whether `condition`, of shape `[B, H, columns, D]`, is false in any column that a
    /// row sees. The result broadcasts to `[B, H, rows, D]`.
    fn any_visible_column_fails(self, condition: Expr<'g>) -> Expr<'g> {
        if let Some([rows, columns]) = self.positions {
            return condition.select(f64::INFINITY, columns).min(keep(2)).less_equal(rows);
        }
        let one = condition.graph.scalar(F32, 1.0);
        let (pairs, mut violations) = (self.pairs.select(one, 0.0), condition.select(0.0, one));
        if pairs.dim(-1) != violations.dim(2) {
            // The mask is broadcast along the columns.
            violations = violations.sum(keep(2));
        }
        pairs.matmul(violations).greater(0.0)
    }
}

/// Computes `a @ bᵀ`. Its derivatives multiply only by the finite elements of `a` and `b`.
pub(super) fn multiply_rows_differentiably<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let exact = a.matmul(b.t()).stop_gradient();
    zero_non_finite(a).matmul(zero_non_finite(b).t()) + exact.is_finite().select(0.0, exact)
}

fn zero_non_finite(x: Expr<'_>) -> Expr<'_> {
    x.is_finite().select(x, 0.0)
}
