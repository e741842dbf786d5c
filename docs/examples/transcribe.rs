//! Transcribes a WAV file of any length with Whisper.
//!
//! ```sh
//! cargo run --release --features pretrained --example transcribe -- speech.wav
//! ```

use std::io::{Write, stdout};
use std::path::PathBuf;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tensor_graph::Device;
use tensor_io::pretrained::{
    Audio, GeneratorOptions, LoadOptions, Storage, TranscribeOptions, Transcriber,
};

/// Prints the speech in a WAV file.
#[derive(Parser)]
struct Options {
    /// A WAV file
    audio: PathBuf,
    /// A Hub name or a directory
    #[arg(long, default_value = "openai/whisper-base")]
    model: PathBuf,
    /// The spoken language, such as de; by default it is detected
    #[arg(long)]
    language: Option<String>,
    /// Translate the speech to English
    #[arg(long)]
    translate: bool,
    /// Print when each segment starts and ends
    #[arg(long)]
    timestamps: bool,
    /// The device, such as cpu, auto, wgpu or cuda
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let audio = Audio::read_wav(&options.audio)?;
    let model = LoadOptions::new().storage(Storage::AsStored).load(&options.model)?;
    let mut transcriber = Transcriber::new(&model, GeneratorOptions::new().device(options.device))?;
    let mut settings =
        TranscribeOptions::new().translate(options.translate).timestamps(options.timestamps);
    if let Some(language) = &options.language {
        settings = settings.language(language);
    }

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} s of audio, {eta} left")?;
    let progress = ProgressBar::new(audio.seconds() as u64).with_style(style);
    progress.tick();
    transcriber.submit(&audio, &settings)?;
    while !transcriber.is_idle() {
        for event in transcriber.step()? {
            progress.set_position(event.processed_seconds as u64);
            for segment in event.segments {
                let times = format!("[{:.2} - {:.2}] ", segment.start_seconds, segment.end_seconds);
                let prefix = if options.timestamps { &times } else { "" };
                progress.suspend(|| writeln!(stdout(), "{prefix}{}", segment.text.trim()))?;
            }
            event.result.transpose()?;
        }
    }
    progress.finish_and_clear();
    Ok(())
}
