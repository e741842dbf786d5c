//! Text generation and transcription: a `TokenGenerator` with a tokenizer and a preprocessor.

mod config;
mod generator;
mod stop_strings;
mod transcriber;
mod whisper_tokens;

pub use self::generator::{Generation, Generator, Prompt, TextChunks, TextEvent};
pub use self::transcriber::{Segment, Transcriber, Transcript, TranscriptEvent};
pub use self::whisper_tokens::TranscribeOptions;
