//! Benchmarks of batched derivatives: per-example gradients, Jacobians and Hessians.

use tensor_graph::prelude::*;

use crate::{Inputs, Outputs};

pub(crate) fn build_per_example_gradients<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (w, v) = (x["w"], x["v"]);
    g.vmap([x["x"]]).run(|row| (row[0].matmul(w).tanh().dot(v) - 1.0).square().grads([w, v]))
}

pub(crate) fn build_mlp_jacobian<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    Ok(vec![x["w"].matmul(x["w"].matmul(x["x"]).tanh()).tanh().jacobian(x["x"])?])
}

pub(crate) fn build_softplus_hessian<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    Ok(vec![x["x"].matmul(x["w"]).softplus().sum(..).hessian(x["w"])?])
}

/// Builds the Jacobian of 200 Euler steps of the Lorenz 96 system.
pub(crate) fn build_lorenz96_jacobian<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let (last, _) = g.scan([x["s"]]).length(200).run(|s, _| {
        let rolled = |shift: i32| s[0].roll(0, shift);
        ([s[0] + 0.005 * ((rolled(-1) - rolled(2)) * rolled(1) - s[0] + 8.0)], [])
    })?;
    Ok(vec![last[0].jacobian(x["s"])?])
}
