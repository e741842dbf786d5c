//! The inverse of the standard normal CDF, by Wichura's algorithm AS 241.

use std::f64::consts::TAU;

use tensor_core::DType::F64;

use crate::Expr;

/// The coefficients of a numerator and of a denominator, from the highest power.
type Rational = [[f64; 8]; 2];

/// For `|p - 0.5| <= 0.425`.
#[rustfmt::skip]
const CENTRAL: Rational = [
    [
        2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
        13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665,
    ],
    [
        5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
        5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0,
    ],
];
/// For a tail probability of at least `exp(-25)`.
#[rustfmt::skip]
const NEAR_TAIL: Rational = [
    [
        0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
        3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835,
    ],
    [
        1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
        0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0,
    ],
];
/// For a smaller tail probability.
#[rustfmt::skip]
const FAR_TAIL: Rational = [
    [
        2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
        0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103,
    ],
    [
        2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
        0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0,
    ],
];

impl Expr<'_> {
    /// Computes the inverse of [`ndtr`](Self::ndtr): the quantile of the standard normal
    /// distribution. It is NaN outside `[0, 1]`.
    #[track_caller]
    #[doc(alias = "probit", alias = "norm_ppf")]
    pub fn ndtri(self) -> Self {
        let g = self.graph;
        g.define("ndtri", || {
            let dtype = self.require_float_dtype()?;
            let quantile = g.with_tangent(
                [self.cast(F64)],
                |p| Ok(compute_normal_quantile(p[0])),
                |_, x, dp| Ok(dp[0] * ((0.5 * x.square()).exp() * TAU.sqrt())),
            );
            Ok(quantile.cast(dtype))
        })
    }
}

fn compute_normal_quantile(p: Expr<'_>) -> Expr<'_> {
    let (offset, tail_probability) = (p - 0.5, p.minimum(1.0 - p));
    let central = offset * evaluate_rational(CENTRAL, 0.180625 - offset.square());
    let depth = (-tail_probability.log()).sqrt();
    let tail = depth.less_equal(5.0).select(
        evaluate_rational(NEAR_TAIL, depth - 1.6),
        evaluate_rational(FAR_TAIL, depth - 5.0),
    );
    let tail = tail_probability.equal(0.0).select(f64::INFINITY, tail);
    offset.abs().less_equal(0.425).select(central, offset.sign() * tail)
}

fn evaluate_rational(coefficients: Rational, x: Expr<'_>) -> Expr<'_> {
    let [numerator, denominator] = coefficients
        .map(|[first, rest @ ..]| rest.into_iter().fold(x.full_like(first), |sum, c| sum * x + c));
    numerator / denominator
}
