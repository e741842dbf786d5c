//! Chats with an instruction-tuned model in the terminal.
//!
//! ```sh
//! cargo run --release --features pretrained --example chat
//! ```

use std::io::{Write, stdin, stdout};
use std::path::PathBuf;

use clap::Parser;
use tensor_graph::Device;
use tensor_io::pretrained::{
    FinishReason, Generator, GeneratorOptions, LoadOptions, Message, Storage,
};

/// Replies to each line of the standard input.
#[derive(Parser)]
struct Options {
    /// A Hub name, a directory or a GGUF file
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// Instructions for the model
    #[arg(long)]
    system: Option<String>,
    /// The maximum number of tokens in a reply
    #[arg(long, default_value_t = 1024)]
    tokens: usize,
    /// The device, such as cpu:int8 or cuda
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let model = LoadOptions::new().storage(Storage::AsStored).load(&options.model)?;
    let mut generator = Generator::new(&model, GeneratorOptions::new().device(options.device))?;
    generator.config.max_new_tokens = Some(options.tokens);

    let mut messages = Vec::from_iter(options.system.map(Message::system));
    eprint!("> ");
    for line in stdin().lines() {
        messages.push(Message::user(line?));
        let mut chunks = generator.stream(&messages)?;
        for text in &mut chunks {
            write!(stdout(), "{}", text?)?;
            stdout().flush()?;
        }
        writeln!(stdout())?;
        let reply = chunks.finish()?;
        if reply.finish_reason != FinishReason::EndOfSequence {
            eprintln!("(the reply is incomplete: {:?})", reply.finish_reason);
        }
        messages.push(Message::assistant(reply.text));
        eprint!("> ");
    }
    Ok(())
}
