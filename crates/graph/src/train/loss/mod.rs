//! Losses, with PyTorch's formulas.
//!
//! Every loss has `mean`, the scalar that an optimizer minimizes, and `each`, the unreduced losses,
//! for custom weighting or reduction. [`Expr::cross_entropy`] and [`Expr::mse`] are shorthands for
//! the two most common means.

mod cross_entropy;
mod ctc;

pub use cross_entropy::CrossEntropy;
pub use ctc::Ctc;

use tensor_ops::kernel::Formula;

use crate::error::ensure;
use crate::{Expr, Result};

/// A loss between predictions and targets of one shape. They never broadcast, since `[n, 1]`
/// against `[n]` would silently compare all pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Loss {
    /// The absolute difference.
    L1,
    /// The square of the difference.
    Mse,
    /// Half the square of the difference up to this threshold, and linear beyond it.
    Huber(f64),
    /// One minus the cosine similarity along the last axis, which is removed.
    Cosine,
    /// The cross-entropy of probabilities, with logarithms no lower than -100. A prediction outside
    /// 0 to 1 gives NaN.
    BinaryCrossEntropy,
    /// The cross-entropy of `sigmoid(predictions)`, without overflow.
    BinaryCrossEntropyWithLogits,
}

impl Loss {
    /// Returns the mean of [`each`](Self::each).
    #[track_caller]
    pub fn mean<'g>(self, predictions: Expr<'g>, targets: Expr<'g>) -> Expr<'g> {
        self.compute_reduced_loss(predictions, targets, |each| each.mean(..))
    }

    /// Returns the loss of each element.
    #[track_caller]
    pub fn each<'g>(self, predictions: Expr<'g>, targets: Expr<'g>) -> Expr<'g> {
        self.compute_reduced_loss(predictions, targets, |each| each)
    }

    /// Rounds to half precision only after `reduce`, as one loss may overflow where the mean does
    /// not.
    #[track_caller]
    fn compute_reduced_loss<'g>(
        self,
        predictions: Expr<'g>,
        targets: Expr<'g>,
        reduce: fn(Expr<'g>) -> Expr<'g>,
    ) -> Expr<'g> {
        predictions.graph.define("loss", || {
            let (x, y) = (predictions.ty()?, targets.ty()?);
            ensure!(
                x == y,
                "{self:?}: `targets` must have the type of `predictions`, {x}, got {y}"
            );
            predictions.with_f32_upcast(|x| {
                self.compute_elementwise_loss(x, targets.upcast_half()).map(reduce)
            })
        })
    }

    fn compute_elementwise_loss<'g>(self, x: Expr<'g>, y: Expr<'g>) -> Result<Expr<'g>> {
        Ok(match self {
            Self::L1 => (x - y).abs(),
            Self::Mse => (x - y).square(),
            Self::Huber(delta) => {
                ensure!(delta > 0.0, "the Huber threshold must be positive, got {delta}");
                let clamped = (x - y).clamp(-delta, delta);
                clamped * (x - y - clamped * 0.5)
            }
            Self::Cosine => {
                let axes = [x.shape_and_axis(-1)?.1];
                let [x, y] =
                    [x, y].map(|v| v / Formula(v).compute_norm_scale(2.0, &axes).0.maximum(1.0));
                let [x_squared, y_squared] = [x, y].map(|v| v.square().sum(-1) + 1e-12);
                1.0 - (x * y).sum(-1) * x_squared.rsqrt() * y_squared.rsqrt()
            }
            Self::BinaryCrossEntropy => binary_cross_entropy(x, y),
            Self::BinaryCrossEntropyWithLogits => {
                (-x).softplus().mul_or_zero(y) + x.softplus().mul_or_zero(1.0 - y)
            }
        })
    }
}

/// The derivative is infinite at 0 and 1. It is clamped there, and keeps its sign.
fn binary_cross_entropy<'g>(p: Expr<'g>, y: Expr<'g>) -> Expr<'g> {
    let variance = p * (1.0 - p);
    let is_saturated = variance.stop_gradient().less(1e-12);
    // No logarithm of 0 is taken, as `stop_at_non_finite` would stop at it.
    let floored = |p: Expr<'g>, pole: f64, log: fn(Expr<'g>) -> Expr<'g>| {
        let at_pole = p.equal(pole);
        at_pole.select(-100.0, log(at_pole.select(0.5, p)).maximum(-100.0))
    };
    let entropy =
        |p| -(y * floored(p, 0.0, Expr::log) + (1.0 - y) * floored(p, 1.0, |p| (-p).log1p()));
    let fixed = p.stop_gradient();
    let tangent = entropy(fixed) + (p - fixed) * ((fixed - y) * 1e12).stop_gradient();
    is_saturated.select(tangent, entropy(is_saturated.select(0.5, p)))
}

/// The most common losses. See [`loss`](crate::loss) for others, and for options.
impl Expr<'_> {
    /// Returns the mean [`CrossEntropy`] of these logits `[.., classes]` for integer `labels [..]`.
    #[track_caller]
    pub fn cross_entropy(self, labels: Self) -> Self {
        CrossEntropy::new().mean(self, labels)
    }

    /// Returns the mean squared error from `targets` of the same shape.
    #[track_caller]
    #[doc(alias = "mse_loss")]
    pub fn mse(self, targets: Self) -> Self {
        Loss::Mse.mean(self, targets)
    }
}
