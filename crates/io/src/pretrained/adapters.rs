//! LoRA adapters, and the files of PEFT.

use std::collections::BTreeSet;
use std::path::Path;

use regex::Regex;
use serde_json::{Map, Value, json};
use tensor_core::Tensor;
use tensor_graph::pretrained::config::{AdapterConfig, WeightInfo, WeightRole};
use tensor_graph::pretrained::{Head, Model};
use tensor_graph::{ParamKind, Params};

use super::save::save_weights_and_config;
use super::settings::Settings;
use super::weights::{Checkpoint, apply_renames, strip_module};
use super::{Pretrained, Source, config};
use crate::archive::Archive;
use crate::error::{Error, Result, with_file_context, with_tensor_context};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// The module of PEFT's wrapper that holds the model.
const WRAPPER_MODULE: &str = "base_model.model";

/// The options of PEFT that change the result.
const UNSUPPORTED_KEYS: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];

/// The options of [`Pretrained::add_lora`].
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "LoraConfig")]
pub struct LoraOptions {
    rank: usize,
    alpha: f64,
    dropout: f64,
    pattern: Option<String>,
}

impl LoraOptions {
    /// Selects every linear layer outside the head, with an `alpha` equal to `rank` and no dropout.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64, dropout: 0.0, pattern: None }
    }

    /// Sets `alpha`. An adapter's output is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the dropout probability of an adapter's input.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Selects the linear layers whose name, or its part after any dot, matches the regular
    /// expression `pattern`, such as `q_proj|v_proj` or `layers\.[0-3]\.mlp\..*`.
    #[doc(alias = "target_modules")]
    pub fn pattern(self, pattern: impl Into<String>) -> Self {
        Self { pattern: Some(pattern.into()), ..self }
    }
}

impl Pretrained {
    /// Adds a LoRA adapter to each selected layer, and returns the layers' names. All weights are
    /// frozen, except the adapters and a new or classification head. The base weights may have any
    /// [`Storage`](super::Storage).
    ///
    /// # Errors
    /// If the pattern is invalid or selects nothing, an option is out of range, or a layer already
    /// has an adapter. The model is then unchanged.
    #[doc(alias = "get_peft_model")]
    pub fn add_lora(&mut self, options: &LoraOptions) -> Result<Vec<String>> {
        let pattern = options.pattern.as_deref().map(compile_layer_pattern).transpose()?;
        let is_selected = |weight: &&WeightInfo| match (&pattern, weight.layer_name()) {
            (Some(pattern), Some(layer)) => {
                pattern.is_match(layer) && !self.is_trained_with_adapters(weight)
            }
            _ => !weight.is_in_head,
        };
        let weights = self.model.weights().iter();
        let layers: Vec<_> = weights
            .clone()
            .filter(is_selected)
            .filter_map(WeightInfo::layer_name)
            .map(String::from)
            .collect();
        if layers.is_empty() {
            let names = weights
                .filter(|x| !x.is_in_head)
                .filter_map(|x| x.layer_name()?.rsplit('.').next());
            return Err(Error::invalid(format!(
                "`pattern` {:?} selects no linear layer; their names end in {:?}",
                options.pattern.as_deref().unwrap_or(".*"),
                BTreeSet::from_iter(names)
            )));
        }
        let (mut model, mut params) = self.freeze_base_weights()?;
        let LoraOptions { rank, alpha, dropout, .. } = *options;
        for layer in &layers {
            model.add_adapter(
                &mut params,
                layer,
                AdapterConfig { rank, scale: alpha / rank as f64, dropout },
            )?;
        }
        (self.model, self.params) = (model, params);
        Ok(layers)
    }

    /// Adds each adapter to its layer's matrix, which becomes f32, and removes the adapters.
    /// Programs that were built with them must be built again.
    ///
    /// # Errors
    /// If a weight is not in `params`. The model is then unchanged.
    #[doc(alias = "merge_and_unload")]
    pub fn merge_adapters(&mut self) -> Result<()> {
        Ok(self.model.merge_adapters(&mut self.params)?)
    }

    /// Saves the adapters, and the head that was trained with them, as a directory that PEFT and
    /// [`load_adapters`](Self::load_adapters) read.
    ///
    /// # Errors
    /// If the model has no adapters, or a file cannot be written.
    pub fn save_adapters(&self, directory: impl AsRef<Path>) -> Result<()> {
        let adapters = self.model.adapters();
        let Some(&first) = adapters.values().next() else {
            return Err(Error::invalid("the model has no adapters to save; call `add_lora` first"));
        };
        let mut archive = Archive::new();
        let mut insert =
            |name: &str, tensor| archive.insert(format!("{WRAPPER_MODULE}.{name}"), tensor);
        for layer in adapters.keys() {
            let [down, up] = ["A", "B"].map(|matrix| format!("{layer}.lora_{matrix}.weight"));
            insert(&down, self.params.value(&down)?);
            insert(&up, self.layout.reorder_rows(layer, self.params.value(&up)?, true)?);
        }
        let prefixes = config::list_name_prefixes(&self.config)?;
        let mut head_modules = BTreeSet::new();
        for weight in self.model.weights().iter().filter(|x| self.is_trained_with_adapters(x)) {
            insert(weight.name(), self.params.value(weight.name())?);
            head_modules.extend(strip_module(weight.name(), &prefixes).split('.').next());
        }

        let get_alpha = |adapter: &AdapterConfig| json!(adapter.scale * adapter.rank as f64);
        let list_exceptions = |get: &dyn Fn(&AdapterConfig) -> Value| {
            let exceptions = adapters.iter().filter(|(_, adapter)| get(adapter) != get(&first));
            Map::from_iter(exceptions.map(|(layer, adapter)| (layer.clone(), get(adapter))))
        };
        let model_type: String = self.config.require("model_type")?;
        let config = json!({
            "peft_type": "LORA",
            "task_type": get_task_type(&self.model, &model_type),
            "base_model_name_or_path": self.source.path().to_string_lossy(),
            "target_modules": Vec::from_iter(adapters.keys()),
            "modules_to_save": Some(head_modules).filter(|modules| !modules.is_empty()),
            "r": first.rank,
            "rank_pattern": list_exceptions(&|adapter| json!(adapter.rank)),
            "lora_alpha": get_alpha(&first),
            "alpha_pattern": list_exceptions(&get_alpha),
            "lora_dropout": first.dropout,
            "fan_in_fan_out": model_type == "gpt2",
        });
        save_weights_and_config(
            directory.as_ref(),
            [WEIGHT_FILES[0], CONFIG_FILE],
            archive,
            &config,
        )
    }

    /// Adds the LoRA adapters of a PEFT directory or Hub repository, and replaces the weights that
    /// were saved with them, such as a classifier's. They can be trained further.
    ///
    /// # Errors
    /// If a file cannot be read, an option of PEFT is not implemented, or a tensor does not match
    /// the model. The model is then unchanged.
    pub fn load_adapters(&mut self, name: impl AsRef<Path>) -> Result<()> {
        let source = Source::open(name)?;
        let Some(settings) = Settings::read(&source, CONFIG_FILE)? else {
            return source.fail_with_missing_file(CONFIG_FILE);
        };
        check_peft_settings(&settings)?;
        let checkpoint = Checkpoint::open(Checkpoint::fetch_files(&source, &WEIGHT_FILES)?)?;
        let (mut model, mut params) = self.freeze_base_weights()?;
        let mut replaced = BTreeSet::new();
        with_file_context(checkpoint.path(), || {
            let prefixes = config::list_name_prefixes(&self.config)?;
            let renames = config::describe_model(&self.config)?.renames;
            for name in checkpoint.names() {
                with_tensor_context(name, || {
                    let tensor = checkpoint.read_value(name)?.to_f32()?;
                    let stored = strip_module(name, &[WRAPPER_MODULE]).replace(".base_layer.", ".");
                    let adapter = ["A", "B"].into_iter().find_map(|matrix| {
                        Some((stored.strip_suffix(&format!(".lora_{matrix}.weight"))?, matrix))
                    });
                    let target =
                        adapter.map_or(stored.clone(), |(layer, _)| format!("{layer}.weight"));
                    let is_target = |weight: &&WeightInfo| {
                        let name = strip_module(weight.name(), &prefixes);
                        [name, &apply_renames(name, renames)]
                            .contains(&strip_module(&target, &prefixes))
                    };
                    let Some(weight) = self.model.weights().iter().find(is_target) else {
                        return Err(Error::unsupported(
                            "matches no weight or linear layer of the model; check the base model \
                             and its head",
                        ));
                    };
                    let layer = weight.name().rsplit_once('.').map_or("", |(layer, _)| layer);
                    match adapter {
                        Some((stored_layer, "A")) => {
                            if !checkpoint.contains(&name.replace(".lora_A.", ".lora_B.")) {
                                return Err(Error::invalid("has no matching lora_B"));
                            }
                            let rank = tensor.shape().first().copied().unwrap_or(0);
                            let adapter = read_adapter_config(&settings, stored_layer, rank)?;
                            let [down, _] = model.add_adapter(&mut params, layer, adapter)?;
                            Ok(params.set(down.name(), tensor)?)
                        }
                        // Names are sorted, so `lora_A` has added this parameter.
                        Some(_) => self.set_rows(
                            &mut params,
                            layer,
                            &format!("{layer}.lora_B.weight"),
                            tensor,
                        ),
                        // PEFT saves an adapted head's matrix, even if it is the embedding's.
                        None if weight.tied_to.is_some() && name.contains(".base_layer.") => Ok(()),
                        None => {
                            if weight.tied_to.is_some() {
                                model.untie_head();
                                let zeros =
                                    Tensor::zeros(weight.param.dtype(), weight.param.shape())?;
                                params.insert(weight.name(), zeros, ParamKind::Frozen)?;
                            }
                            replaced.insert(weight.name());
                            self.set_rows(&mut params, layer, weight.name(), tensor)
                        }
                    }
                })?;
            }
            Ok(())
        })?;
        let replaced: BTreeSet<String> = replaced.into_iter().map(String::from).collect();
        self.report.initialized.retain(|name| !replaced.contains(name));
        (self.model, self.params) = (model, params);
        Ok(())
    }

    /// Sets the parameter `name` to `tensor`, whose rows are the outputs of `layer` in PEFT's order.
    fn set_rows(&self, params: &mut Params, layer: &str, name: &str, tensor: Tensor) -> Result<()> {
        // Setting it first checks the shape that the reordering relies on.
        params.set(name, tensor.clone())?;
        Ok(params.set(name, self.layout.reorder_rows(layer, tensor, false)?)?)
    }

    /// Returns whether `weight` belongs to a head that is trained and saved with the adapters.
    fn is_trained_with_adapters(&self, weight: &WeightInfo) -> bool {
        let is_new = self.initialized_weights().iter().any(|name| name == weight.name());
        // A checkpoint may have no pooler, but PEFT counts a pretrained one as part of the base model.
        let is_classifier = !matches!(self.model.head(), Head::None | Head::LanguageModel)
            && !weight.name().contains("pooler.");
        weight.is_in_head && (is_new || is_classifier)
    }

    /// Returns a copy of the model, and of its parameters with all but the head frozen.
    fn freeze_base_weights(&self) -> Result<(Model, Params)> {
        let mut params = self.params.clone();
        for weight in self.model.weights() {
            if weight.tied_to.is_none() && weight.role != WeightRole::State {
                let is_trained = self.is_trained_with_adapters(weight);
                params.set_kind(
                    weight.name(),
                    if is_trained { ParamKind::Trainable } else { ParamKind::Frozen },
                )?;
            }
        }
        Ok((self.model.clone(), params))
    }
}

fn compile_layer_pattern(pattern: &str) -> Result<Regex> {
    Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).map_err(|error| {
        Error::invalid(format!("the layer pattern {pattern:?} is invalid: {error}"))
    })
}

/// Returns PEFT's `task_type`. Its task wrappers only take text.
fn get_task_type(model: &Model, model_type: &str) -> Option<&'static str> {
    match model.head() {
        _ if model_type == "whisper" => None,
        Head::LanguageModel if model.is_encoder_decoder() => Some("SEQ_2_SEQ_LM"),
        Head::LanguageModel => model.cache_layout().ok().map(|_| "CAUSAL_LM"),
        Head::SequenceClassification => Some("SEQ_CLS"),
        Head::TokenClassification => Some("TOKEN_CLS"),
        Head::QuestionAnswering => Some("QUESTION_ANS"),
        _ => None,
    }
}

fn check_peft_settings(settings: &Settings) -> Result<()> {
    settings.check(
        "peft_type",
        settings.require::<String>("peft_type")? == "LORA",
        "must be LORA",
    )?;
    settings.reject_if_set(&UNSUPPORTED_KEYS)?;
    // The other initializations, such as PiSSA, also change the base weights.
    let keeps_base_weights = match settings.get("init_lora_weights")? {
        Some(Value::String(name)) => matches!(&*name, "gaussian" | "eva" | "orthogonal"),
        _ => true,
    };
    settings.check("init_lora_weights", keeps_base_weights, "must not change the base weights")
}

fn read_adapter_config(settings: &Settings, layer: &str, rank: usize) -> Result<AdapterConfig> {
    let mut alpha = settings.get("lora_alpha")?.unwrap_or(8.0);
    if let Some(exceptions) = settings.get_section("alpha_pattern")? {
        for pattern in exceptions.values.keys() {
            if compile_layer_pattern(pattern)?.is_match(layer) {
                alpha = exceptions.require(pattern)?;
                break;
            }
        }
    }
    let divisor = if settings.get_flag("use_rslora")? { (rank as f64).sqrt() } else { rank as f64 };
    Ok(AdapterConfig {
        rank,
        scale: alpha / divisor,
        dropout: settings.get_dropout("lora_dropout")?,
    })
}
