//! Benchmarks building, differentiating and compiling large graphs, and computing a large Hessian.

use criterion::{BenchmarkId, Criterion};
use tensor_graph::prelude::*;
use tensor_graph::{Plan, Result};

/// Builds a gated residual network. Each layer has ten nodes, two of which are parameters.
fn build_network(g: &Graph, node_count: usize) -> (Expr<'_>, Vec<Expr<'_>>) {
    let (mut x, mut weights) = (g.input("x", F32, shape!["batch", 16]), Vec::new());
    for layer in 0..node_count / 10 {
        let w = g.parameter(&Param::new(&format!("w{layer}"), F32, [16, 16]));
        let b = g.parameter(&Param::new(&format!("b{layer}"), F32, [16]));
        x += (x.matmul(w) + b).tanh() * x.sigmoid();
        weights.extend([w, b]);
    }
    (x.sum(..), weights)
}

fn compile_gradient_plan(node_count: usize) -> Result<Plan> {
    let g = Graph::new();
    let (loss, weights) = build_network(&g, node_count);
    g.program(loss.grads(weights)?).compile()?.plan(&[("batch", 32)])
}

/// Builds, compiles and evaluates the Hessian, with nothing cached from an earlier call.
fn rosenbrock_hessian(variables: usize) -> Result<Vec<Tensor>> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let (head, tail) = (x.slice(0, ..-1), x.slice(0, 1..));
    let f = (100.0 * (tail - head.square()).square() + (1.0 - head).square()).sum(..);
    let mut runner = g.program([f.hessian(x)?]).compile()?.runner();
    runner.run(&Params::new(), [("x", &Tensor::ones(F64, [variables])?)])
}

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for node_count in [10_000, 100_000] {
        criterion.bench_with_input(
            BenchmarkId::new("build", node_count),
            &node_count,
            |bencher, &node_count| {
                bencher.iter(|| build_network(&Graph::new(), node_count).1.len());
            },
        );
        let id = BenchmarkId::new("build, differentiate and compile", node_count);
        criterion.bench_with_input(id, &node_count, |bencher, &node_count| {
            bencher.iter(|| compile_gradient_plan(node_count).unwrap());
        });
    }
    criterion.bench_function("Hessian of Rosenbrock/1000", |bencher| {
        bencher.iter(|| rosenbrock_hessian(1000).unwrap());
    });
    criterion.final_summary();
}
