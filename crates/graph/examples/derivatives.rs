//! Prints derivatives symbolically, evaluates them, and exports a graph in Graphviz DOT format.
//!
//! `cargo run --release --example derivatives [-- FILE.dot]`

use std::error::Error;
use std::time::Instant;

use tensor_graph::Result;
use tensor_graph::prelude::*;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).unwrap_or("derivatives.dot".into());
    if path.starts_with('-') {
        println!("usage: derivatives [FILE.dot]");
        return Ok(());
    }
    print_derivatives()?;
    minimize_rosenbrock()?;
    std::fs::write(&path, render_neuron_as_dot()?)
        .map_err(|error| format!("cannot write {path}: {error}"))?;
    println!("\nWrote {path}. To see it: dot -Tsvg -O {path}");
    Ok(())
}

/// Prints derivatives. Each is an ordinary expression, which can be differentiated again.
fn print_derivatives() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape![]);
    for f in [x * x.sin() + 3.0 * x.pow(2.0), (1.0 + x.exp()).log()] {
        let derivative = f.grad(x)?;
        println!("f(x)   = {f}\nf'(x)  = {derivative}\nf''(x) = {}\n", derivative.grad(x)?);
    }
    Ok(())
}

/// Runs Newton's method on Rosenbrock's function, whose minimum is 0 at `x = (1, 1, …)`.
fn minimize_rosenbrock() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let (head, tail) = (x.slice(0, ..-1), x.slice(0, 1..));
    let f = (100.0 * (tail - head.square()).square() + (1.0 - head).square()).sum(..);
    let mut runner = g.program([f, f.grad(x)?, f.hessian(x)?]).compile()?.runner();
    let params = Params::new();

    println!("Newton's method on Rosenbrock's function:");
    let mut point = [-1.2, 1.0];
    for step in 0..20 {
        let out = runner.run(&params, [("x", TensorView::from_slice(&point, [2])?)])?;
        let (value, gradient, h) =
            (out[0].item::<f64>()?, out[1].to_vec::<f64>()?, out[2].to_vec::<f64>()?);
        println!("{step:3}   x = {point:9.6?}   f(x) = {value:.2e}");
        if value < 1e-20 {
            break;
        }
        let determinant = h[0] * h[3] - h[1] * h[2];
        point[0] -= (h[3] * gradient[0] - h[1] * gradient[1]) / determinant;
        point[1] -= (h[0] * gradient[1] - h[2] * gradient[0]) / determinant;
    }

    // The size of `x` is a symbolic dimension, so one program handles any number of variables.
    let start = Instant::now();
    let out = runner.run(&params, [("x", &Tensor::ones(F64, [1000])?)])?;
    let (nodes, time) = (g.nodes().len(), start.elapsed());
    println!("\nThe same {nodes} nodes give a Hessian of shape {} in {time:.0?}.", out[2].shape());
    Ok(())
}

/// Returns the DOT graph of one neuron, its squared error, and its parameter gradients.
fn render_neuron_as_dot() -> Result<String> {
    let g = Graph::new();
    let x = g.input("x", F32, shape!["batch", 3]);
    let labels = g.input("labels", I64, shape!["batch", 1]);
    let w = g.parameter(&Param::new("w", F32, [3, 1]));
    let b = g.parameter(&Param::new("b", F32, [1]));
    let y = g.group("neuron", || (x.matmul(w) + b).tanh());
    let loss = (y - labels.cast(F32)).square().sum(..).named("loss");
    let gradients = loss.grads([w, b])?;
    g.to_dot([loss, gradients[0].named("dw"), gradients[1].named("db")])
}
