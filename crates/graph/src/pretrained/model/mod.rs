//! A model: an architecture, its head and its adapters.

mod adapters;
mod bert;
mod decoder;
mod decoding;
mod heads;
mod inputs;
mod resnet;
mod rope;
mod scope;
mod t5;
mod transformer;
mod vision;
mod whisper;

/// The hyperparameters and weight descriptions that `tensor-io` exchanges with a model.
#[expect(missing_docs, reason = "the fields have the meaning that transformers gives them")]
pub mod config;

use std::cell::RefCell;
use std::collections::BTreeMap;

use self::config::{AdapterConfig, Architecture, HeadConfig, WeightInfo};
pub use self::decoding::{CacheLayout, DecodeCache, DecodeStep};
pub use self::heads::Head;
pub use self::inputs::{IGNORED_LABEL, Inputs};
use self::scope::Scope;
use crate::nn::Mode;
use crate::{Expr, Graph, Result};

/// The forward pass of a published model. It refers to its weights by transformers' names, and
/// each run reads them from a [`Params`](crate::Params).
#[derive(Clone, Debug)]
pub struct Model {
    architecture: Architecture,
    head: HeadConfig,
    /// Whether the language modeling head uses the embedding table as its weight.
    is_head_tied: bool,
    /// The LoRA adapters, by layer name.
    adapters: BTreeMap<String, AdapterConfig>,
    weights: Vec<WeightInfo>,
}

/// The results of [`Model::forward`]. A program computes only those that it uses.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outputs<'g> {
    /// The output of the last layer: `[batch, tokens, width]`, or `[batch, channels, height,
    /// width]` for a ResNet.
    pub last_hidden_state: Expr<'g>,
    /// One vector for each sample, `[batch, width]`, if the architecture pools its output.
    pub pooler_output: Option<Expr<'g>>,
    /// The output of the [`Head`], if there is one.
    pub logits: Option<Expr<'g>>,
    /// The scalar loss, if the inputs have [`labels`](Inputs::labels).
    pub loss: Option<Expr<'g>>,
}

impl<'g> Outputs<'g> {
    fn new(last_hidden_state: Expr<'g>, logits: Option<Expr<'g>>) -> Self {
        Self { last_hidden_state, pooler_output: None, logits, loss: None }
    }
}

impl Model {
    /// Creates a model, and traces its forward pass to list its weights.
    ///
    /// # Errors
    /// If the architecture does not have the head, or its sizes are inconsistent.
    #[doc(hidden)]
    pub fn new(architecture: Architecture, head: HeadConfig, is_head_tied: bool) -> Result<Self> {
        let (adapters, weights) = Default::default();
        let model = Self { architecture, head, is_head_tied, adapters, weights };
        let (g, weights) = (Graph::new(), RefCell::default());
        g.set_mode(Mode::Evaluate);
        let inputs = model.declare_inputs(&g, model.list_required_inputs())?;
        model.build_outputs(&Scope::new(&model, &g, Some(&weights)), inputs)?;
        Ok(Self { weights: weights.into_inner(), ..model })
    }

    /// Returns the weights in the order of their first use, without those of adapters.
    #[doc(hidden)]
    pub fn weights(&self) -> &[WeightInfo] {
        &self.weights
    }

    /// Gives the language modeling head its own weight.
    #[doc(hidden)]
    pub fn untie_head(&mut self) {
        self.is_head_tied = false;
        self.weights.iter_mut().for_each(|weight| weight.tied_to = None);
    }

    /// Returns the head.
    pub fn head(&self) -> Head {
        self.head.kind
    }

    /// Returns whether a decoder attends to the output of an encoder, as in T5 and Whisper.
    pub fn is_encoder_decoder(&self) -> bool {
        match &self.architecture {
            Architecture::T5(config) => config.decoder.is_some(),
            Architecture::Whisper(_) => self.head() != Head::SequenceClassification,
            _ => false,
        }
    }

    /// Returns the maximum number of tokens in a sequence, which is the decoder's for Whisper. T5
    /// and vision models have none.
    #[doc(alias = "max_position_embeddings")]
    pub fn context_length(&self) -> Option<usize> {
        match &self.architecture {
            Architecture::Decoder(config) => Some(config.compute_context_length()),
            Architecture::Bert(config) => Some(config.compute_context_length()),
            Architecture::Whisper(config) => Some(config.max_target_positions),
            _ => None,
        }
    }

    /// Returns the number of tokens in the vocabulary. Vision models have none.
    pub fn vocab_size(&self) -> Option<usize> {
        match &self.architecture {
            Architecture::Decoder(config) => Some(config.vocabulary.size),
            Architecture::Bert(config) => Some(config.vocabulary.size),
            Architecture::T5(config) => Some(config.vocabulary.size),
            Architecture::Whisper(config) => Some(config.vocabulary.size),
            Architecture::Vision(_) | Architecture::ResNet(_) => None,
        }
    }

    /// Adds the forward pass to the graph of `inputs`. In [`Mode::Train`], dropout is active and
    /// batch norms update their statistics.
    ///
    /// # Errors
    /// If a required input is missing, an input has the wrong type, or the graph has no
    /// [mode](Graph::set_mode) and the model needs one.
    pub fn forward<'g>(&self, inputs: Inputs<'g>) -> Result<Outputs<'g>> {
        let inputs = self.validate_inputs(inputs)?;
        self.build_outputs(&Scope::new(self, self.get_main_input(inputs)?.graph, None), inputs)
    }

    fn build_outputs<'g>(&self, root: &Scope<'_, 'g>, inputs: Inputs<'g>) -> Result<Outputs<'g>> {
        let (x, head) = (self.get_main_input(inputs)?, &self.head);
        let mut outputs = match &self.architecture {
            Architecture::Decoder(config) => config.forward(root, x, inputs, head),
            Architecture::Bert(config) => config.forward(root, x, inputs, head),
            Architecture::T5(config) => config.forward(root, x, inputs, head),
            Architecture::Whisper(config) => config.forward(root, x, inputs, head),
            Architecture::Vision(config) => config.forward(root, x, head),
            Architecture::ResNet(config) => config.forward(root, x, head),
        }?;
        if let Some(labels) = inputs.labels {
            // At this point, `outputs.loss` is the architecture's auxiliary loss, if any.
            let loss = head.compute_loss(outputs.logits, labels)?;
            outputs.loss = Some(outputs.loss.map_or(loss, |auxiliary| loss + auxiliary));
        }
        for output in [Some(outputs.last_hidden_state), outputs.logits, outputs.loss] {
            output.map(Expr::id).transpose()?;
        }
        Ok(outputs)
    }
}
