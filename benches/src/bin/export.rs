//! Exports a workload's model and its training step to ONNX. Each export gets an .npz file with
//! sample inputs and the expected outputs.

use std::path::{Path, PathBuf};

use benches::{Result, Workload};
use clap::Parser;
use tensor_graph::Program;
use tensor_io::Archive;
use tensor_io::onnx::Export;

/// Exports a workload to ONNX.
#[derive(Parser)]
struct Arguments {
    /// The weights and the batch, in a safetensors file named after its model.
    file: PathBuf,
    /// The directory for the exported files.
    output_directory: PathBuf,
}

fn main() -> Result<()> {
    let Arguments { file, output_directory } = Arguments::parse();
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    let mut workload = Workload::load(&file)?;
    export_with_test_data(
        &workload.compile_model()?,
        &workload,
        &output_directory.join(format!("{name}.onnx")),
    )?;

    // Adam's first steps divide each gradient by its magnitude, which amplifies rounding errors.
    let step = workload.compile_train_step()?;
    let mut runner = step.runner();
    (0..10).try_for_each(|_| workload.run_train_step(&mut runner).map(drop))?;
    export_with_test_data(&step, &workload, &output_directory.join(format!("{name}-step.onnx")))
}

fn export_with_test_data(program: &Program, workload: &Workload, path: &Path) -> Result<()> {
    Export::new(program, &workload.params).outputs(["output"]).save(path)?;

    let (mut sample, mut params) = (Archive::new(), workload.params.clone());
    let inputs =
        workload.batch.iter().filter(|(name, _)| program.inputs().any(|input| input.0 == *name));
    let outputs = program.runner().step(&mut params, inputs.clone().map(|(name, x)| (name, x)))?;
    sample.insert("output", outputs[0].clone());
    for (name, x) in inputs {
        sample.insert(*name, x.clone());
    }
    for (name, x) in params.values()? {
        sample.insert(format!("next/{name}"), x);
    }
    Ok(sample.save(path.with_extension("npz"))?)
}
