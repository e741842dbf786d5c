//! Linear algebra, sparse matmul and FFT benchmarks.

use tensor_graph::prelude::*;

use crate::{Inputs, Outputs, value_and_grad};

pub(crate) fn build_batched_solve<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    value_and_grad(x["a"].solve(x["b"]).square().sum(..), x["a"])
}

pub(crate) fn build_gaussian_process<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let [scale, size, nugget] = [0, 1, 2].map(|i| x["theta"].index(0, i).exp());
    let distances = (x["x"].unsqueeze(1) - x["x"]).square().sum(-1);
    let kernel = size * (-0.5 * distances / scale.square()).exp();
    let cholesky = (kernel + nugget * g.eye(F64, 1000)).cholesky();
    let loss =
        0.5 * cholesky.solve_lower(x["y"]).square().sum(..) + cholesky.diagonal(0).log().sum(..);
    value_and_grad(loss, x["theta"])
}

pub(crate) fn build_lennard_jones<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let d = x["x"].unsqueeze(1) - x["x"];
    let s6 = ((d - 11.0 * (d / 11.0).round()).square().sum(-1) + g.eye(F64, 1000)).recip().cube();
    value_and_grad((2.0 * (s6.square() - s6)).sum(..), x["x"])
}

pub(crate) fn build_sparse_matmul<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let a = Sparse::from_triplets([x["x"].dim(0); 2], x["i"], x["j"], x["a"]);
    value_and_grad(a.matmul(x["x"]).square().sum(..), x["x"])
}

pub(crate) fn build_poisson_solver<'g>(g: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let k2 = g.fftfreq(F64, 512, 1.0 / 512.0).square();
    let symbol = 1.0 + k2.unsqueeze(1) + k2.slice(0, ..257);
    Ok(vec![(x["f"].rfft(..) / symbol.cast(C128)).irfft(.., 512)])
}

pub(crate) fn build_log_power_spectrum<'g>(_: &'g Graph, x: &Inputs<'g>) -> Outputs<'g> {
    let z = x["x"].fft(0);
    value_and_grad((z.real().square() + z.imag().square()).log1p().sum(..), x["x"])
}
