//! Loading a model with its weights.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use tensor_core::{DType, Scheme};
use tensor_graph::Params;
use tensor_graph::pretrained::config::{Architecture, DecoderFamily, VisionFamily};
use tensor_graph::pretrained::{Head, Model};

use super::Source;
use super::config::{self, gguf};
use super::settings::Settings;
use super::weights::{
    Checkpoint, LoadReport, NameResolver, WEIGHT_FILES, WeightLayout, WeightLoader,
};
use crate::error::{Error, Result, quote_truncated, with_file_context};

/// A published model with its weights.
#[derive(Clone, Debug)]
#[doc(alias = "AutoModel", alias = "from_pretrained")]
pub struct Pretrained {
    /// The forward pass.
    pub model: Model,
    /// The weights, under transformers' names.
    pub params: Params,
    /// The model's other files, such as its tokenizer.
    pub source: Source,
    pub(super) config: Settings,
    pub(super) layout: WeightLayout,
    pub(super) checkpoint_dtype: DType,
    labels: Vec<String>,
    pub(super) report: LoadReport,
}

impl Pretrained {
    /// Loads the model that [`Source::open`] finds under `name`, with trainable f32 weights and the
    /// head that it was saved with. [`LoadOptions`] has the alternatives.
    ///
    /// # Errors
    /// As for [`LoadOptions::load`].
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        LoadOptions::new().load(name)
    }

    /// Returns the name of each class of a classification head.
    #[doc(alias = "id2label")]
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// Returns the names of the new head's weights that were initialized, and so need training.
    pub fn initialized_weights(&self) -> &[String] {
        &self.report.initialized
    }

    /// Returns the names of the checkpoint's tensors that the model does not use, such as those of
    /// another head.
    pub fn unused_weights(&self) -> &[String] {
        &self.report.unused
    }
}

/// How a model's large matrices are held in memory. A graph sees f32 in each case.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Storage {
    /// Converted to f32. All weights are trainable.
    #[default]
    Trainable,
    /// In the file's format, such as bf16 or quantized blocks. All weights but those of a new head
    /// are frozen. Use it for inference and LoRA.
    AsStored,
    /// Like `AsStored`, but float matrices are quantized as they are loaded, unless their rows are
    /// not whole blocks.
    Quantized(Scheme),
}

/// The options of loading a [`Pretrained`] model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    head: Option<Head>,
    labels: Option<Vec<String>>,
    /// A value that cannot be serialized is an error message.
    config_overrides: Vec<(String, Result<Value, String>)>,
    storage: Storage,
    is_mapped: bool,
    resident_limit: Option<usize>,
    seed: u64,
}

impl LoadOptions {
    /// Creates the options of [`Pretrained::load`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects the head. If it is not the checkpoint's, its missing weights are
    /// [initialized](Pretrained::initialized_weights).
    pub fn head(self, head: Head) -> Self {
        Self { head: Some(head), ..self }
    }

    /// Sets the class names. Without [`head`](Self::head), this selects sequence or image
    /// classification. A classifier with another number of classes is initialized again.
    #[doc(alias = "num_labels", alias = "id2label")]
    pub fn labels(self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { labels: Some(labels.into_iter().map(Into::into).collect()), ..self }
    }

    /// Overrides a key of `config.json`, such as a dropout probability or `problem_type`.
    pub fn config(mut self, key: &str, value: impl Serialize) -> Self {
        let value = serde_json::to_value(value).map_err(|error| error.to_string());
        self.config_overrides.push((key.into(), value));
        self
    }

    /// Sets how the weights are held in memory.
    pub fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    /// Sets the seed of a new head's weights, of adapters and of dropout. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Maps the weight files into memory instead of reading them. Weights that need no conversion
    /// then share the operating system's page cache.
    ///
    /// # Safety
    /// The files must not be modified or truncated while any of their tensors is alive. The Hub's
    /// cache and this crate's saving only ever replace files, which is safe.
    pub unsafe fn memory_mapped(self) -> Self {
        Self { is_mapped: true, ..self }
    }

    /// Leaves the matrices in their files, frozen, with at most `resident_limit` bytes of one in
    /// memory at a time. This runs models that are larger than memory, and overrides
    /// [`storage`](Self::storage).
    ///
    /// # Safety
    /// As for [`memory_mapped`](Self::memory_mapped).
    pub unsafe fn file_backed(self, resident_limit: usize) -> Self {
        Self { is_mapped: true, resident_limit: Some(resident_limit), ..self }
    }

    /// Loads the model that [`Source::open`] finds under `name`.
    ///
    /// # Errors
    /// As for [`Source::open`] and [`load_from`](Self::load_from).
    pub fn load(&self, name: impl AsRef<Path>) -> Result<Pretrained> {
        self.load_from(&Source::open(name)?)
    }

    /// Loads the model of `source`.
    ///
    /// # Errors
    /// If a file cannot be downloaded or read, the architecture or a setting is not implemented, or
    /// a weight is missing or has the wrong shape, unless it belongs to a new head.
    pub fn load_from(&self, source: &Source) -> Result<Pretrained> {
        let is_gguf = source.gguf_metadata().is_some();
        let gguf_file = is_gguf.then(|| self.open_checkpoint(source)).transpose()?;
        let mut config = gguf_file
            .as_ref()
            .map_or_else(|| config::read_config(source), gguf::translate_metadata)?;
        let has_new_head = config::select_head(&mut config, self.head, self.labels.as_deref())?;
        for (key, value) in &self.config_overrides {
            let to_error =
                |reason| Error::invalid(format!("the value of `{key}` is not JSON: {reason}"));
            config.set(key, value.clone().map_err(to_error)?);
            if key == "num_labels" {
                // The label names would take precedence.
                config.values.retain(|key, _| key != "id2label" && key != "label2id");
            }
        }
        // An unsupported configuration fails before its weights are downloaded.
        let mut description = config::describe_model(&config)?;
        let checkpoint = gguf_file.map_or_else(|| self.open_checkpoint(source), Ok)?;

        let model_type: String = config.require("model_type")?;
        let storage = self.resident_limit.map_or(self.storage, |_| Storage::AsStored);
        let gguf_model_type = is_gguf.then_some(&*model_type);
        let layout = adapt_to_checkpoint(
            &mut description.architecture,
            &checkpoint,
            gguf_model_type,
            storage,
        );
        let mut model = with_file_context(&config.path, || {
            Ok(Model::new(description.architecture, description.head, description.ties_head)?)
        })?;
        let prefixes = config::list_name_prefixes(&config)?;
        let renames = gguf_model_type.map_or(description.renames, gguf::get_renames);
        let loader = WeightLoader {
            checkpoint: &checkpoint,
            resolver: NameResolver::new(&checkpoint, &prefixes, renames),
            layout,
            is_gguf,
            storage,
            resident_limit: self.resident_limit,
            new_head_std: has_new_head.then_some(description.init_std),
        };
        let mut params = Params::seeded(self.seed);
        let report = with_file_context(checkpoint.path(), || {
            let report = loader.load_weights(&mut model, &mut params)?;
            // A GGUF file has no keys for some options, which only its tensors reveal.
            match report.unused.iter().find(|name| is_gguf && name.starts_with("blk.")) {
                Some(name) => Err(Error::unsupported(format!(
                    "the tensor {} is not implemented for {model_type}",
                    quote_truncated(name)
                ))),
                None => Ok(report),
            }
        })?;
        let labels = match model.head() {
            Head::None | Head::LanguageModel | Head::QuestionAnswering => Vec::new(),
            _ => config::read_labels(&config)?,
        };
        let (source, checkpoint_dtype) = (source.clone(), checkpoint.find_float_dtype());
        Ok(Pretrained { model, params, source, config, layout, checkpoint_dtype, labels, report })
    }

    fn open_checkpoint(&self, source: &Source) -> Result<Checkpoint> {
        let path = Checkpoint::fetch_files(source, &WEIGHT_FILES)?;
        // SAFETY: only the unsafe methods set `is_mapped`, and their callers guarantee that the
        // files are not modified.
        if self.is_mapped { unsafe { Checkpoint::map(path) } } else { Checkpoint::open(path) }
    }
}

/// Changes `architecture` so that it can use the checkpoint's tensors without converting them.
fn adapt_to_checkpoint(
    architecture: &mut Architecture,
    checkpoint: &Checkpoint,
    gguf_model_type: Option<&str>,
    storage: Storage,
) -> WeightLayout {
    let mut layout = WeightLayout::default();
    let has_pooler = checkpoint.names().any(|name| name.ends_with("pooler.dense.weight"));
    match architecture {
        Architecture::Bert(bert) => bert.has_pooler &= has_pooler,
        Architecture::Vision(vision) if !has_pooler => {
            if let VisionFamily::Vit { pooler } = &mut vision.family {
                *pooler = None;
            }
        }
        Architecture::Decoder(decoder) => {
            // Quantization blocks must run along the inputs.
            if let DecoderFamily::Gpt2 { is_transposed } = &mut decoder.family {
                *is_transposed =
                    gguf_model_type.is_none() && !matches!(storage, Storage::Quantized(_));
                layout.has_transposed_gpt2_matrices = !*is_transposed;
            }
            layout.has_offset_gains = gguf_model_type == Some("gemma3_text");
            if gguf_model_type.is_some_and(gguf::has_interleaved_rope) {
                layout.interleaved_head_dim = Some(decoder.stack.head_dim);
                let ropes = decoder.layers.iter_mut().filter_map(|layer| layer.rope.as_mut());
                ropes.for_each(|rope| rope.is_interleaved = true);
            }
        }
        _ => {}
    }
    layout
}
