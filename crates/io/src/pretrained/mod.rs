//! Published models, loaded from the Hugging Face Hub, a directory or a GGUF file.
//!
//! ```no_run
//! use tensor_graph::prelude::*;
//! use tensor_io::pretrained::LoadOptions;
//!
//! let options = LoadOptions::new().labels(["negative", "positive"]);
//! let mut bert = options.load("distilbert/distilbert-base-uncased")?;
//!
//! let g = Graph::new();
//! g.set_mode(Mode::Train);
//! let inputs = bert.model.declare_inputs(&g, ["input_ids", "attention_mask", "labels"])?;
//! let loss = bert.model.forward(inputs)?.loss.expect("the inputs have labels");
//! let update = Adam::new(2e-5).minimize(loss, &mut bert.params)?;
//! let mut runner = g.program([loss]).with(update).compile()?.runner();
//! // After training:
//! bert.save("tuned")?;
//! # Ok::<(), tensor_io::Error>(())
//! ```

mod adapters;
mod audio;
mod config;
mod generation;
mod image;
mod load;
mod save;
mod settings;
mod source;
mod tokenizer;
mod training;
mod weights;

pub use tensor_graph::pretrained::{
    EarlyStopping, FinishReason, GenerationConfig, GeneratorOptions, Head, Inputs, Model, Outputs,
    RequestId,
};

pub use self::adapters::LoraOptions;
pub use self::audio::{Audio, AudioProcessor};
pub use self::generation::{
    Generation, Generator, Prompt, Segment, TextChunks, TextEvent, TranscribeOptions, Transcriber,
    Transcript, TranscriptEvent,
};
pub use self::image::{ImageProcessor, decode_image, read_image};
pub use self::load::{LoadOptions, Pretrained, Storage};
pub use self::source::Source;
pub use self::tokenizer::{
    ChatOptions, EncodeOptions, EncodedBatch, Encoding, Message, Side, TextInput, TextStream,
    Tokenizer,
};
pub use self::training::TrainOptions;
