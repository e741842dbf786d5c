//! Activations that are not primitives.

use crate::Expr;

/// Activations. See also [`relu`](Self::relu), [`gelu`](Self::gelu),
/// [`gelu_tanh`](Self::gelu_tanh), [`sigmoid`](Self::sigmoid) and [`softplus`](Self::softplus).
impl Expr<'_> {
    /// `x` above 0, otherwise `slope * x`.
    #[track_caller]
    pub fn leaky_relu(self, slope: f64) -> Self {
        self.graph.define("leaky_relu", || match slope {
            0.0 => Ok(self.relu()),
            _ => Ok(self.greater(0.0).select(self, self * slope)),
        })
    }

    /// `x` above 0, otherwise `alpha * (exp(x) - 1)`.
    #[track_caller]
    pub fn elu(self, alpha: f64) -> Self {
        self.graph.define("elu", || {
            // An overflow in the branch that is not taken would still make the gradient NaN.
            let positive = self.greater(0.0);
            self.with_f32_upcast(
                |x| Ok(positive.select(x, positive.select(0.0, x).expm1() * alpha)),
            )
        })
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    #[doc(alias = "swish")]
    pub fn silu(self) -> Self {
        self.graph.define("silu", || self.with_f32_upcast(|x| Ok(x * x.sigmoid())))
    }

    /// `x * tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(self) -> Self {
        self.graph.define("mish", || self.with_f32_upcast(|x| Ok(x * x.softplus().tanh())))
    }

    /// `x / (1 + |x|)`.
    #[track_caller]
    pub fn softsign(self) -> Self {
        self.graph.define("softsign", || self.with_f32_upcast(|x| Ok(x / (x.abs() + 1.0))))
    }

    /// `x / 6 + 1 / 2`, limited to 0 and 1. Its gradient at -3 and 3 is 0.
    #[track_caller]
    pub fn hard_sigmoid(self) -> Self {
        self.graph.define("hard_sigmoid", || {
            self.with_f32_upcast(|x| Ok(x.greater_equal(3.0).select(1.0, (x + 3.0).relu() / 6.0)))
        })
    }
}
