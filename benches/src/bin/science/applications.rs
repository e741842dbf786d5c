//! Application benchmarks: curve fits, likelihoods, spectral methods and Krylov solvers.

use tensor_graph::prelude::*;

use crate::{Inputs, Outputs, value_and_grad};

/// Fits a Gaussian peak and a constant background to each row of `spectra`.
pub(crate) fn fit_peaks<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    g.vmap([x["spectra"]]).run(|spectrum| {
        let fit = NonlinearSolver::new().minimize_squares(
            |p: Expr<'g>| {
                let [height, center, width, background] = p.unstack(0);
                let peak = (-0.5 * ((x["grid"] - center) / width).square()).exp();
                Ok(height * peak + background - spectrum[0])
            },
            x["guess"],
        )?;
        Ok([fit])
    })
}

/// Computes radial velocities from Kepler's equation, and their derivatives by the eccentricity.
pub(crate) fn solve_kepler<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    g.vmap([x["mean_anomaly"], x["eccentricity"]]).run(|orbit| {
        let (mean, e) = (orbit[0], orbit[1].variable());
        let compute_residual = |anomaly: Expr<'g>| anomaly - e * anomaly.sin() - mean;
        let anomaly = g.while_loop([mean + e * mean.sin()]).run(
            |s| compute_residual(s[0]).abs().greater(1e-12),
            |s| Ok([s[0] - compute_residual(s[0]) / (1.0 - e * s[0].cos())]),
        )?[0];
        let velocity = (anomaly.cos() - e) / (1.0 - e * anomaly.cos()) + e;
        Ok([velocity, g.jvp([velocity], [e], [e.full_like(1.0)])?[0]])
    })
}

/// Differentiates the log-likelihood of a Gaussian hidden Markov model over several sequences.
pub(crate) fn differentiate_hmm<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (transition, means) = (x["logits"].log_softmax(1), x["means"]);
    let likelihoods = g.vmap([x["sequences"]]).run(|sequence| {
        let (last, _) = g.scan([means.zeros_like()]).over([sequence[0]]).run(|alpha, y| {
            let predicted = (alpha[0].unsqueeze(1) + transition).logsumexp(0);
            ([predicted - 0.5 * (y[0] - means).square()], [])
        })?;
        Ok([last[0].logsumexp(0)])
    })?;
    let total = likelihoods[0].sum(..);
    Ok([vec![total], total.grads([x["logits"], means])?].concat())
}

/// Differentiates the final enstrophy of a pseudo-spectral 2-D flow by the initial vorticity.
pub(crate) fn advect_vorticity<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    const SIZE: usize = 64;
    const TIME_STEP: f64 = 0.01;
    let spacing = 1.0 / SIZE as f64;
    let [kx, ky] = g.meshgrid([g.fftfreq(F64, SIZE, spacing), g.rfftfreq(F64, SIZE, spacing)]);
    let k2 = kx.square() + ky.square();
    let [dx, dy] = [kx, ky].map(|k| k.zeros_like().complex(k));
    let inverse_laplacian = k2.maximum(1.0).recip().cast(C128);
    let decay = ((-1e-2 * TIME_STEP * k2).exp() * k2.less(441.0).cast(F64)).cast(C128);
    let to_grid = |spectrum: Expr<'g>| spectrum.irfft([0, 1], SIZE);
    let (last, _) = g.scan([x["vorticity"].rfft([0, 1])]).length(30).run(|state, _| {
        let (w, stream) = (state[0], state[0] * inverse_laplacian);
        let advection =
            to_grid(dy * stream) * to_grid(dx * w) - to_grid(dx * stream) * to_grid(dy * w);
        ([decay * (w - TIME_STEP * advection.rfft([0, 1]))], [])
    })?;
    value_and_grad(to_grid(last[0]).square().mean(..), x["vorticity"])
}

/// Estimates the lowest eigenvalue of a sparse Hamiltonian by 60 Lanczos iterations.
pub(crate) fn iterate_lanczos<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let hamiltonian = Sparse::from_triplets([8192, 8192], x["rows"], x["columns"], x["values"]);
    let first = x["start"] / x["start"].norm(2.0, ..);
    let start = (first, first.zeros_like(), g.scalar(F64, 0.0));
    let (_, [alpha, beta]) = g.scan_typed(start).length(60).run(|(v, previous, beta), ()| {
        let w = hamiltonian.matmul(v) - beta * previous;
        let alpha = w.dot(v);
        let w = w - alpha * v;
        let beta = w.norm(2.0, ..);
        Ok(((w / beta, v, beta), [alpha, beta]))
    })?;
    let upper = beta.slice(0, ..-1).diag_embed(1);
    let [energies, _] = (alpha.diag_embed(0) + upper + upper.t()).eigh();
    Ok(vec![energies.index(0, 0)])
}

/// Differentiates the half-filled band energy of a 12-orbital tight-binding chain by its hoppings.
pub(crate) fn compute_bands<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let onsite = (x["onsite"] + x["onsite"].t()).cast(C128);
    let bands = g.vmap([x["momenta"]]).run(|k| {
        let hopping = x["hopping"].cast(C128) * k[0].cos().complex(k[0].sin());
        let [energies, _] = (onsite + hopping + hopping.t().conj()).eigh();
        Ok([energies])
    })?;
    value_and_grad(bands[0].slice(1, ..6).mean(..), x["hopping"])
}

/// Computes a CP decomposition of a rank-3 tensor by 30 sweeps of alternating least squares.
pub(crate) fn decompose_tensor<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let update_factor = |subscripts: &str, p: Expr<'g>, q: Expr<'g>| {
        let gram = p.t().matmul(p) * q.t().matmul(q);
        gram.solve(g.einsum(subscripts, [x["data"], p, q])).t()
    };
    let (factors, _) = g.scan(x["factors"].unstack::<3>(0)).length(30).run(|factors, _| {
        let a = update_factor("ijk,jr,kr->ri", factors[1], factors[2]);
        let b = update_factor("ijk,ir,kr->rj", a, factors[2]);
        ([a, b, update_factor("ijk,ir,jr->rk", a, b)], [])
    })?;
    Ok(factors)
}

/// Differentiates a steady advection-diffusion solution, found by GMRES, by the absorption field.
pub(crate) fn solve_transport<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let apply_operator = |u: Expr<'g>| {
        let neighbors = u.roll(0, 1) + u.roll(0, -1) + u.roll(1, 1) + u.roll(1, -1);
        Ok((4.0 + x["absorption"]) * u - neighbors + 0.5 * (u - u.roll(0, 1)))
    };
    let concentration = LinearSolver::new().gmres(apply_operator, x["source"])?;
    value_and_grad(concentration.square().sum(..), x["absorption"])
}
