//! The architectures of published models, as graph code.
//!
//! `tensor_io::pretrained` loads a [`Model`] and its parameters by name. The model then adds its
//! nodes to any graph, for training or inference.

mod generation;
mod model;

pub use generation::{
    EarlyStopping, EncoderInput, FinishReason, GenerationConfig, GeneratorOptions, Request,
    RequestId, StopCondition, TimestampRules, TokenEvent, TokenGenerator,
};
#[doc(hidden)]
pub use model::config;
pub use model::{
    CacheLayout, DecodeCache, DecodeStep, Head, IGNORED_LABEL, Inputs, Model, Outputs,
};
