//! Benchmarks that are dominated by scans and while loops.

use benches::lorenz_rk4_step;
use tensor_graph::prelude::*;

use crate::{Inputs, Outputs, value_and_grad};

pub(crate) fn build_lorenz_integration<'g>(
    g: &'g Graph,
    x: &Inputs<'g>,
    steps: usize,
) -> Outputs<'g> {
    let h = g.scalar(F64, 2.0 / steps as f64);
    let (last, _) =
        g.scan([x["s"]]).length(steps).run(|s, _| ([lorenz_rk4_step(s[0], x["p"], h)], []))?;
    value_and_grad(last[0].square().sum(..), x["p"])
}

/// Integrates the Lorenz system until t = 2, with step doubling for error control.
pub(crate) fn build_adaptive_rk4<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (p, zero) = (x["p"], g.scalar(F64, 0.0));
    let step = |carry: &[Expr<'g>]| {
        let (s, t) = (carry[0], carry[1]);
        let h = carry[2].minimum(2.0 - t);
        let fine = lorenz_rk4_step(lorenz_rk4_step(s, p, 0.5 * h), p, 0.5 * h);
        let error = (fine - lorenz_rk4_step(s, p, h)).max_abs(..) / 1e-7 + 1e-30;
        let is_accepted = error.less_equal(1.0);
        let next = h * (0.9 * error.pow(-0.2)).clamp(0.2, 5.0);
        Ok([is_accepted.select(fine, s), is_accepted.select(t + h, t), next, carry[3] + 1.0])
    };
    let last =
        g.while_loop([x["s"], zero, zero + 0.01, zero]).run(|carry| carry[1].less(2.0), step)?;
    Ok(vec![last[0], last[3]])
}

pub(crate) fn build_heat_stencil<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (last, _) = g.scan([x["u"]]).length(500).run(|s, _| {
        let p = s[0].pad(0, 1, 1, Padding::Constant(0.0)).pad(1, 1, 1, Padding::Constant(0.0));
        let shifted = |i: usize, j: usize| p.narrow(0, i, 128).narrow(1, j, 128);
        (
            [s[0]
                + x["k"]
                    * (shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2) - 4.0 * s[0])],
            [],
        )
    })?;
    value_and_grad(last[0].square().sum(..), x["k"])
}

pub(crate) fn build_kalman_filter<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (eye, theta) = (g.eye(F64, 4), x["theta"]);
    let f = eye + 0.1 * eye.pad(1, 2, 0, Padding::Constant(0.0)).slice(1, ..4);
    let h = eye.slice(0, ..2);
    let (q, r) = (theta.index(0, 0).exp() * eye, theta.index(0, 1).exp() * g.eye(F64, 2));
    let (_, terms) = g.scan([g.zeros(F64, [4]), eye]).over([x["y"]]).run(|s, y| {
        let (m, p) = (f.matmul(s[0]), f.matmul(s[1]).matmul(f.t()) + q);
        let (v, c) = (y[0] - h.matmul(m), h.matmul(p).matmul(h.t()) + r);
        let gain = c.solve(h.matmul(p)).t();
        let term = 0.5 * (c.log_abs_det() + v.dot(c.solve(v)));
        ([m + gain.matmul(v), p - gain.matmul(c).matmul(gain.t())], [term])
    })?;
    value_and_grad(terms[0].sum(..), theta)
}

/// Runs Hamiltonian Monte Carlo on a hierarchical Student-t model. Random numbers are inputs.
pub(crate) fn build_hmc_chains<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let density = |q: Expr<'g>| {
        let [mu, tau, sigma, nu] = [0, 1, 2, 3].map(|i| q.index(0, i));
        let means = (mu + tau.exp() * q.slice(0, 4..)).take(0, x["group"]);
        let (r, df) = ((x["y"] - means) / sigma.exp(), nu.exp());
        let scale = (0.5 * (df + 1.0)).lgamma() - (0.5 * df).lgamma() - 0.5 * nu - sigma;
        (scale - 0.5 * (df + 1.0) * (r.square() / df).log1p()).sum(0) - 0.5 * q.dot(q)
    };
    let force = |q: Expr<'g>| {
        let q = q.variable();
        density(q).grad(q)
    };
    let leapfrog_step = |s: &[Expr<'g>], _: &[Expr<'g>]| {
        let p = s[1] + 0.005 * s[2];
        let q = s[0] + 0.01 * p;
        let force = force(q)?;
        Ok(([q, p + 0.005 * force, force], []))
    };
    let transition = |s: &[Expr<'g>], random: &[Expr<'g>]| {
        let (q, p) = (s[0], random[0]);
        let (end, _) = g.scan([q, p, force(q)?]).length(32).try_run(leapfrog_step)?;
        let log_acceptance = density(end[0]) - density(q) + 0.5 * (p.dot(p) - end[1].dot(end[1]));
        Ok(([random[1].less(log_acceptance).select(end[0], q)], []))
    };
    let chains = g.vmap([x["q"], x["momenta"], x["thresholds"]]).axes([0, 1, 1]);
    chains.run(|chain| Ok(g.scan([chain[0]]).over(&chain[1..]).try_run(transition)?.0))
}
