//! The Lorenz system, used to benchmark long loops with tiny bodies.

use tensor_graph::Expr;

/// Returns the state after one RK4 step of size `h` from state `s`, with parameters `p`.
pub fn lorenz_rk4_step<'g>(s: Expr<'g>, p: Expr<'g>, h: Expr<'g>) -> Expr<'g> {
    let derivative = |s: Expr<'g>| {
        let [[x, y, z], [a, b, c]] = [s, p].map(|v| [0, 1, 2].map(|i| v.index(0, i)));
        s.graph().stack([a * (y - x), x * (b - z) - y, x * y - c * z], 0)
    };
    let k1 = derivative(s);
    let k2 = derivative(s + 0.5 * h * k1);
    let k3 = derivative(s + 0.5 * h * k2);
    s + h / 6.0 * (k1 + 2.0 * k2 + 2.0 * k3 + derivative(s + h * k3))
}
