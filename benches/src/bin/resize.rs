//! Times the antialiased bilinear resizing of a u8 image, and prints the median in milliseconds.

use std::path::PathBuf;
use std::process::ExitCode;

use benches::{Result, measure_repeatedly, median, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;

/// Times the resizing of an image to 224 x 224.
#[derive(Parser)]
struct Arguments {
    /// A tensor file with a u8 image of `[3, height, width]`.
    image: PathBuf,
    /// Where to save the result.
    output: PathBuf,
    /// Store the channels of a pixel adjacently, as a decoder does.
    #[arg(long)]
    channels_last: bool,
}

fn main() -> ExitCode {
    to_exit_code(run_benchmark(&Arguments::parse()))
}

fn run_benchmark(arguments: &Arguments) -> Result<()> {
    let mut image = tensor_io::load_tensor(&arguments.image)?;
    if arguments.channels_last {
        image = image.permute([1, 2, 0])?.contiguous()?.permute([2, 0, 1])?;
    }
    let resize = || image.resize([224, 224], Interpolation::linear().antialias(true));
    tensor_io::save_tensor(&arguments.output, &resize()?)?;
    println!("{}", median(measure_repeatedly(|| Ok(resize().map(drop)?))?) * 1e3);
    Ok(())
}
