//! Saving a model for transformers or llama.cpp.

use std::fs;
use std::path::Path;

use serde_json::Value as Json;
use tensor_core::{DType, QuantizedTensor, Scheme, Tensor};
use tensor_graph::pretrained::Head;
use tensor_graph::pretrained::config::WeightRole;
use tensor_ops::TensorOps;

use super::Pretrained;
use super::config::{self, CONFIG_FILE, gguf};
use super::weights::{Checkpoint, WEIGHT_FILES, apply_renames, strip_module};
use crate::archive::{Archive, Value};
use crate::atomic::write_file;
use crate::error::{Error, Result, with_file_context, with_tensor_context};
use crate::format::Format;

/// The files of tokenizers, preprocessors and embedding pipelines, which a saved model keeps.
const AUXILIARY_FILES: [&str; 17] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "normalizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
];

impl Pretrained {
    /// Saves a directory that transformers and [`load`](Self::load) read: `config.json`, the weights
    /// with any adapters merged in, and the source's tokenizer and preprocessor files.
    ///
    /// A weight keeps the checkpoint's bf16 or f16 unless it has changed. It is then f32, because
    /// rounding would discard small updates. [`save_as`](Self::save_as) rounds all weights.
    ///
    /// # Errors
    /// If a weight is not in `params`, or a file cannot be written or downloaded. The weights and
    /// the configuration are saved before any download.
    #[doc(alias = "save_pretrained")]
    pub fn save(&self, directory: impl AsRef<Path>) -> Result<()> {
        self.save_converted(directory.as_ref(), |weight| {
            let rounded = weight.cast(self.checkpoint_dtype)?;
            Ok(if rounded.cast(DType::F32)?.all_close(&weight, 0.0, 0.0) {
                rounded
            } else {
                weight
            })
        })
    }

    /// Like [`save`](Self::save), with all weights rounded to `dtype`.
    ///
    /// # Errors
    /// If `dtype` is not f32, bf16 or f16, a weight overflows it, and as for [`save`](Self::save).
    pub fn save_as(&self, directory: impl AsRef<Path>, dtype: DType) -> Result<()> {
        if !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
            return Err(Error::invalid(format!("`dtype` must be f32, bf16 or f16, got {dtype}")));
        }
        self.save_converted(directory.as_ref(), |weight| {
            let rounded = weight.cast(dtype)?;
            match rounded.is_finite()?.all(..)?.item()? {
                true => Ok(rounded),
                false => Err(Error::invalid(format!("has a value outside the range of {dtype}"))),
            }
        })
    }

    /// Saves the model, with `convert` applied to each f32 weight.
    fn save_converted(
        &self,
        directory: &Path,
        convert: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let (merged, mut config) = (self.to_merged()?, self.config.clone());
        let is_tied = merged.model.weights().iter().any(|weight| weight.tied_to.is_some());
        // T5 reads this key as whether to scale the head's input.
        if self.model.head() == Head::LanguageModel
            && config.require::<String>("model_type")? != "t5"
        {
            config.set("tie_word_embeddings", is_tied);
        }

        let renames = config::describe_model(&config)?.renames;
        let (mut archive, mut dtypes) = (Archive::new(), Vec::new());
        for weight in merged.model.weights().iter().filter(|weight| weight.tied_to.is_none()) {
            let mut tensor = merged.params.value(weight.name())?;
            if self.layout.is_transposed(weight) {
                tensor = tensor.t();
            }
            let layer = weight.name().rsplit_once('.').map_or("", |(layer, _)| layer);
            let mut tensor = self.layout.reorder_rows(layer, tensor, true)?;
            if tensor.dtype().is_float() {
                tensor = with_tensor_context(weight.name(), || convert(tensor))?;
                dtypes.push(tensor.dtype());
            }
            let name = apply_renames(weight.name(), renames);
            if !name.contains('#') {
                archive.insert(name, tensor);
                continue;
            }
            for expert in 0..tensor.shape()[0] {
                archive.insert(
                    name.replace('#', &expert.to_string()),
                    tensor.narrow(0, expert, 1)?.squeeze(0)?,
                );
            }
        }
        // transformers converts all weights to this dtype.
        let is_uniform = |dtype| dtypes.iter().all(|&other| other == dtype);
        let dtype_names = [(DType::BF16, "bfloat16"), (DType::F16, "float16")];
        config
            .set("dtype", dtype_names.iter().find(|x| is_uniform(x.0)).map_or("float32", |x| x.1));
        config.values.remove("torch_dtype");
        save_weights_and_config(
            directory,
            [WEIGHT_FILES[0], CONFIG_FILE],
            archive,
            &config.values.into(),
        )?;

        let generation_config =
            (self.model.head() == Head::LanguageModel).then_some("generation_config.json");
        for name in AUXILIARY_FILES.into_iter().chain(generation_config) {
            if let Some(original) = self.source.find_file(name)? {
                let contents = with_file_context(&original, || Ok(fs::read(&original)?))?;
                write_file_in_directory(&directory.join(name), &contents)?;
            }
        }
        Ok(())
    }

    /// Saves a model that was loaded from a GGUF file as another one, with the same metadata and
    /// any adapters merged in. A quantized matrix that has changed is stored as Q8_0, since fewer
    /// bits would discard most of the change.
    ///
    /// # Errors
    /// If the source is not a GGUF file, the head is not the language modeling head, or a file
    /// cannot be read or written.
    pub fn save_gguf(&self, path: impl AsRef<Path>) -> Result<()> {
        if self.source.gguf_metadata().is_none() || self.model.head() != Head::LanguageModel {
            return Err(Error::unsupported(format!(
                "`save_gguf` needs a language model from a GGUF file, got {} with the head {:?}; \
                 use `save`",
                self.source.path().display(),
                self.model.head()
            )));
        }
        let (original, merged) = (Checkpoint::open(self.source.path().into())?, self.to_merged()?);
        let renames = gguf::get_renames(&self.config.require::<String>("model_type")?);
        let prefixes = config::list_name_prefixes(&self.config)?;
        let mut archive = original.copy_metadata();
        for name in self.unused_weights() {
            archive.insert(name, original.read_value(name)?);
        }
        for weight in merged.model.weights().iter().filter(|weight| weight.tied_to.is_none()) {
            let name = apply_renames(strip_module(weight.name(), &prefixes), renames);
            if let Some(unchanged) = merged.params.quantized(weight.name()) {
                archive.insert(name, unchanged);
                continue;
            }
            let mut tensor = merged.params.value(weight.name())?;
            if self.layout.has_offset_gains && weight.role == WeightRole::Gain {
                tensor = tensor.add(1.0)?;
            }
            let stored =
                original.contains(&name).then(|| original.read_value(&name)).transpose()?;
            let value = with_tensor_context(&name, || {
                Ok(match stored {
                    Some(Value::Dense(stored)) => tensor.cast(stored.dtype())?.into(),
                    Some(_) => QuantizedTensor::quantize(&tensor, Scheme::Q8_0)?.into(),
                    None => Value::Dense(tensor),
                })
            })?;
            archive.insert(name, value);
        }
        archive.save_as(path, Format::Gguf)
    }

    /// Returns a copy without adapters, which shares the other tensors.
    fn to_merged(&self) -> Result<Self> {
        let mut merged = self.clone();
        merged.merge_adapters().map(|()| merged)
    }
}

/// Writes a safetensors file and a JSON file, as transformers and PEFT lay them out.
pub(super) fn save_weights_and_config(
    directory: &Path,
    [weights_name, config_name]: [&str; 2],
    mut archive: Archive,
    config: &Json,
) -> Result<()> {
    with_file_context(directory, || Ok(fs::create_dir_all(directory)?))?;
    archive.metadata_mut().insert("format".into(), "pt".into());
    archive.save_as(directory.join(weights_name), Format::Safetensors)?;
    write_file_in_directory(&directory.join(config_name), format!("{config:#}\n").as_bytes())
}

fn write_file_in_directory(path: &Path, contents: &[u8]) -> Result<()> {
    with_file_context(path, || Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?))?;
    write_file(path, |file| Ok(file.write_all(contents)?))
}
