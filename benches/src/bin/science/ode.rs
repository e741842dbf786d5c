//! Benchmarks of the adaptive ODE solvers, for one system and for a batch under `vmap`.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::{Inputs, Outputs, value_and_grad};

/// Solves one system for a vector of `parameters`, and a batch of systems for a matrix.
fn solve_each<'g>(
    parameters: Expr<'g>,
    solve: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
) -> Outputs<'g> {
    match parameters.rank()? {
        1 => Ok(vec![solve(parameters)?]),
        _ => parameters.graph().vmap([parameters]).run(|row| Ok([solve(row[0])?])),
    }
}

pub(crate) fn build_van_der_pol<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    solve_each(x["parameters"], |parameters| {
        let [damping, start] = parameters.unstack(0);
        let derivative = |_, state: Expr<'g>| {
            let [position, velocity] = state.unstack(0);
            Ok(g.stack([velocity, damping * (1.0 - position.square()) * velocity - position], 0))
        };
        let solver = OdeSolver::new(OdeMethod::Dopri5).tolerances(1e-8, 1e-8);
        Ok(solver.solve(derivative, g.stack([start, start.zeros_like()], 0), x["times"])?.states)
    })
}

pub(crate) fn build_van_der_pol_gradient<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    value_and_grad(build_van_der_pol(g, x)?[0].square().sum(..), x["parameters"])
}

pub(crate) fn build_robertson<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    solve_each(x["parameters"], |rates| {
        let [k1, k2, k3] = rates.unstack(0);
        let derivative = |_, state: Expr<'g>| {
            let [a, b, c] = state.unstack(0);
            let (forward, conversion) = (k1 * a - k3 * b * c, k2 * b.square());
            Ok(g.stack([-forward, forward - conversion, conversion], 0))
        };
        let solver = OdeSolver::new(OdeMethod::Rodas4).tolerances(1e-8, 1e-10);
        Ok(solver.solve(derivative, g.eye(F64, 3).index(0, 0), x["times"])?.states)
    })
}
