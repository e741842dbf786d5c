//! Prints the plan of a training step of each large model. It needs no GPU.

use std::process::ExitCode;

use benches::families::{LARGE_MODELS, ModelSize};
use benches::{Result, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;

/// Prints the launches, the memory traffic and the arena size of the large models.
#[derive(Parser)]
struct Arguments {
    /// The model whose whole plan is printed: gpt2, llama250m, resnet50 or vit. By default, the
    /// totals of all four are printed.
    #[arg(value_parser = Vec::from_iter(LARGE_MODELS.iter().map(|model| model.name)))]
    model: Option<String>,
    /// The device, such as cuda or cuda:bf16.
    #[arg(long, default_value = "cuda:bf16")]
    device: Device,
}

fn main() -> ExitCode {
    to_exit_code(print_plans(&Arguments::parse()))
}

fn print_plans(Arguments { model: name, device }: &Arguments) -> Result<()> {
    for model in LARGE_MODELS.iter().filter(|x| name.as_ref().is_none_or(|name| x.name == name)) {
        let (g, mut params) = (Graph::new(), Params::new());
        let step = model.build_train_step(&g, &mut params, ModelSize::Full, Some(Init::Zeros))?;
        let plan = step.device(*device).compile()?.plan(&[])?.to_string();
        let skipped_line_count = if name.is_some() { 0 } else { plan.lines().count() - 2 };
        println!("{}", model.name);
        plan.lines().skip(skipped_line_count).for_each(|line| println!("{line}"));
    }
    Ok(())
}
