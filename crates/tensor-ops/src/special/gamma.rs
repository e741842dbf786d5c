//! Polygamma functions: the derivatives of the log-gamma function.

/// The factorial of any higher order overflows.
const MAX_ORDER: f64 = 170.0;

/// The Bernoulli numbers B2, B4 and so on.
pub(super) const BERNOULLI: [f64; 8] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
];

/// Returns the derivative of digamma of integer `order`.
pub(super) fn polygamma(order: f64, x: f64) -> f64 {
    if !(0.0..=MAX_ORDER).contains(&order) || order.fract() != 0.0 {
        return f64::NAN;
    }
    let order = order as i32;
    let sign = if order % 2 == 1 { 1.0 } else { -1.0 };
    let sum = |x| hurwitz_zeta(order + 1, x);
    let total = match x < 0.0 {
        // The terms on each side of 0 form Hurwitz zeta sums.
        true if x.fract() != 0.0 => sum(x - x.floor()) + sign * (sum(x.ceil() - x) - sum(1.0 - x)),
        true if sign > 0.0 => f64::INFINITY,
        true => f64::NAN,
        false => sum(x),
    };
    sign * (2..=order).map(f64::from).product::<f64>() * total
}

/// Returns the sum of `(x + k)^-power` over `k` for `x >= 0`, with an Euler-Maclaurin tail. For
/// `power == 1` it returns `-digamma(x)`.
fn hurwitz_zeta(power: i32, mut x: f64) -> f64 {
    let (s, mut head) = (f64::from(power), 0.0);
    while x < 10.0 + 2.0 * s {
        head += x.recip().powi(power);
        x += 1.0;
    }
    let r = x.recip();
    let integral = if power == 1 { -x.ln() } else { r.powi(power - 1) / (s - 1.0) };
    let (mut factor, mut corrections) = (0.5 * s * r, 0.5);
    for (bernoulli, k) in BERNOULLI.iter().zip((2..).step_by(2).map(f64::from)) {
        corrections += bernoulli * factor;
        factor *= (s + k - 1.0) * (s + k) / ((k + 1.0) * (k + 2.0)) * r * r;
    }
    head + (integral + corrections * r.powi(power))
}
