//! The matrix exponential, by scaling and squaring.

use tensor_core::DType::{C128, F64};

use crate::error::ensure;
use crate::{Expr, Result, keep};

/// The Taylor series is summed in this many groups of [`TAYLOR_GROUP_SIZE`] terms. For a growth
/// rate of at most 1, the first omitted term is below 1e-18.
const TAYLOR_GROUP_COUNT: usize = 5;
const TAYLOR_GROUP_SIZE: usize = 4;
/// Each squaring can double the error, so more squarings would leave few correct digits.
const MAX_SQUARINGS: usize = 40;

impl Expr<'_> {
    /// Computes the exponential of the real or complex matrices in the last two axes, in double
    /// precision. A matrix whose powers grow by more than a factor of 2⁴⁰ each gives NaN.
    #[track_caller]
    #[doc(alias = "matrix_exp")]
    pub fn expm(self) -> Self {
        let g = self.graph;
        g.define("expm", || {
            let (shape, last) = self.shape_and_axis(-1)?;
            ensure!(
                last > 0 && shape[last - 1] == shape[last],
                "`self` must be square matrices [.., n, n], got shape {shape}"
            );
            self.real().require_float_dtype()?;
            let dtype = if self.is_complex() { C128 } else { F64 };
            let rate = estimate_growth_rate(self.cast(dtype).stop_gradient());
            let is_in_range = rate.less_equal(2.0_f64.powi(MAX_SQUARINGS as i32));
            let squarings = is_in_range.select(rate, 1.0).maximum(1.0).log2().ceil();
            let scaled = self.cast(dtype) * g.scalar(F64, 0.5).pow(squarings).cast(dtype);
            let result = square_identity_plus_excess(sum_expm1_series(scaled)?, squarings)?;
            Ok(is_in_range.select(result, f64::NAN).cast(self.dtype()?))
        })
    }
}

/// Returns `r` such that the 1-norm of `a^k` is at most `r^k` for each `k` that the series omits
/// (Al-Mohy and Higham, 2009). For a triangular matrix it can be far below the norm of `a`.
fn estimate_growth_rate<'g>(a: Expr<'g>) -> Expr<'g> {
    let magnitudes = a.abs();
    let fourth = (1..4).fold(magnitudes.sum(keep(-2)), |sums, _| sums.matmul(magnitudes));
    let root = |sums: Expr<'g>, power: f64| sums.max(keep(-1)).maximum(0.0).pow(power.recip());
    root(fourth, 4.0).maximum(root(fourth.matmul(magnitudes), 5.0))
}

/// Sums the Taylor series of `exp(x) - I` by the Paterson-Stockmeyer method.
fn sum_expm1_series(x: Expr<'_>) -> Result<Expr<'_>> {
    let (square, eye) = (x.matmul(x), x.graph.eye(x.dtype()?, x.dim(-1)));
    let (powers, fourth) = ([eye, x, square, square.matmul(x)], square.matmul(square));
    let sum_group = |group: usize| {
        let factorial = |k: usize| (1..=k).map(|k| k as f64).product::<f64>();
        let term = |k: usize| powers[k] * factorial(group * TAYLOR_GROUP_SIZE + k).recip();
        let sum = (2..TAYLOR_GROUP_SIZE).fold(term(1), |sum, k| sum + term(k));
        if group == 0 { sum } else { sum + term(0) }
    };
    let highest = sum_group(TAYLOR_GROUP_COUNT - 1);
    Ok((0..TAYLOR_GROUP_COUNT - 1).rev().fold(highest, |sum, k| sum_group(k) + fourth.matmul(sum)))
}

/// Squares `I + excess` the number of times in `squarings`.
///
/// Adding 1 to a small diagonal element would round it away. So the matrix is held as the sum of
/// `excess` and a diagonal matrix `ones`, whose 1s move into `excess` once their sum decays.
fn square_identity_plus_excess<'g>(excess: Expr<'g>, squarings: Expr<'g>) -> Result<Expr<'g>> {
    let (g, dtype) = (excess.graph, excess.dtype()?);
    let ones = g.eye(F64, excess.dim(-1)).broadcast_to(excess.shape()?);
    let last = g.while_loop([excess, ones, squarings]).at_most(MAX_SQUARINGS).run(
        |state| state[2].greater(0.0).any(..),
        |state| {
            let (excess, ones, remaining) = (state[0], state[1], state[2]);
            let cross_factors = (ones.sum(keep(-1)) + ones.sum(keep(-2))).cast(dtype);
            let squared = excess.matmul(excess) + excess * cross_factors;
            let next = remaining.greater(0.0).select(squared, excess);
            let moved = next.real().less(-0.5).select(ones, 0.0);
            Ok([next + moved.cast(dtype), ones - moved, remaining - 1.0])
        },
    )?;
    Ok(last[0] + last[1].cast(dtype))
}
