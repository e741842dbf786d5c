//! Times one eager tensor op and prints the median in milliseconds.

use std::path::PathBuf;
use std::process::ExitCode;

use benches::{Result, measure_repeatedly, median, to_exit_code};
use clap::Parser;
use tensor_core::Tensor;
use tensor_io::Archive;
use tensor_ops::{TensorOps, linalg};

type Operation = fn(&Tensor, &Tensor) -> tensor_core::Result<Tensor>;

const OPERATIONS: &[(&str, Operation)] = &[
    ("add", |x, y| x.add(y)),
    ("exp", |x, _| x.exp()),
    ("log", |_, y| y.log()),
    ("sin", |x, _| x.sin()),
    ("tanh", |x, _| x.tanh()),
    ("atan", |x, _| x.atan()),
    ("atan2", |x, y| x.atan2(y)),
    ("pow", |x, y| y.pow(x)),
    ("pow_number", |_, y| y.pow(1.7)),
    ("sum", |x, _| x.sum(..)),
    ("std", |x, _| x.std(.., 0)),
    ("cumsum", |x, _| x.cumsum(0)),
    ("argmax", |x, _| x.argmax(0)),
    ("sort", |x, _| x.sort(0)),
    ("argsort", |x, _| x.argsort(0)),
    ("eigh", |x, _| linalg::eigh(x).map(|[values, _]| values)),
];

/// Times one eager tensor op.
#[derive(Parser)]
struct Arguments {
    operation: String,
    /// A file with the tensors `x` and `y`.
    inputs: PathBuf,
    /// Where to save the result, as `out`.
    output: PathBuf,
}

fn main() -> ExitCode {
    to_exit_code(run_benchmark(&Arguments::parse()))
}

fn run_benchmark(Arguments { operation: name, inputs, output }: &Arguments) -> Result<()> {
    let entry = OPERATIONS.iter().find(|(entry, _)| entry == name);
    let operation = entry.ok_or_else(|| format!("unknown operation `{name}`"))?.1;
    let file = Archive::load(inputs)?;
    let (x, y) = (file.tensor("x")?, file.tensor("y")?);
    [("out", operation(x, y)?)].into_iter().collect::<Archive>().save(output)?;
    println!("{}", median(measure_repeatedly(|| Ok(operation(x, y).map(drop)?))?) * 1e3);
    Ok(())
}
