//! Translates the shaders that `TENSOR_DUMP` has written to SPIR-V, HLSL and MSL.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::path::PathBuf;

use clap::Parser;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

#[derive(Parser)]
struct Arguments {
    /// The value of `TENSOR_DUMP`.
    directory: PathBuf,
}

fn main() -> Result<(), Box<dyn Error>> {
    let directory = Arguments::parse().directory;
    let mut shaders = BTreeMap::new();
    for entry in fs::read_dir(&directory)? {
        let path = entry?.path();
        if path.to_string_lossy().ends_with("-wgsl.txt") {
            shaders.insert(fs::read_to_string(&path)?, path);
        }
    }
    if shaders.is_empty() {
        return Err(format!("expected shaders in {}, found none", directory.display()).into());
    }
    for (source, path) in &shaders {
        translate_shader(source).map_err(|error| format!("{}: {error:?}", path.display()))?;
    }
    println!("translated {} shaders", shaders.len());
    Ok(())
}

fn translate_shader(source: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(source)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
    spv::write_vec(
        &module,
        &info,
        &spv::Options { lang_version: (1, 3), ..Default::default() },
        None,
    )?;
    // Only Vulkan adapters have f64. The others get shaders that emulate it.
    if source.starts_with("enable wgpu_f64") {
        return Ok(());
    }
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    hlsl::Writer::new(String::new(), &options, &Default::default()).write(&module, &info, None)?;
    let options = msl::Options { lang_version: (2, 1), ..Default::default() };
    msl::write_string(&module, &info, &options, &Default::default())?;
    Ok(())
}
