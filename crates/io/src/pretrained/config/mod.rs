//! Reading a model's `config.json`, with the defaults of transformers.

mod decoder;
mod encoder;
pub(super) mod gguf;
mod head;
mod keys;
mod rope;
mod seq2seq;

use tensor_graph::pretrained::Head;
use tensor_graph::pretrained::config::{Architecture, HeadConfig};

pub(super) use self::head::{read_head, read_labels, select_head};
use super::Source;
use super::settings::Settings;
use super::weights::Renames;
use crate::error::Result;

pub(super) const CONFIG_FILE: &str = "config.json";

/// What a `config.json` says about a model and its checkpoint.
pub(super) struct ModelDescription {
    pub(super) architecture: Architecture,
    pub(super) head: HeadConfig,
    pub(super) ties_head: bool,
    /// How the checkpoint's names differ from the model's.
    pub(super) renames: Renames,
    /// The standard deviation of a new head's weights.
    pub(super) init_std: f64,
}

/// A value of `model_type`.
struct Family {
    model_type: &'static str,
    /// The start of the names of transformers' classes.
    class_prefix: &'static str,
    /// The end of the name of the class with a language modeling head, if there is one.
    language_model_suffix: Option<&'static str>,
    /// The module that holds everything but the head.
    base_name: &'static str,
    /// Reads the architecture. It may change the head's defaults.
    read: fn(&Settings, HeadConfig) -> Result<ModelDescription>,
}

const fn define_family(
    [model_type, class_prefix, base_name]: [&'static str; 3],
    language_model_suffix: Option<&'static str>,
    read: fn(&Settings, HeadConfig) -> Result<ModelDescription>,
) -> Family {
    Family { model_type, class_prefix, language_model_suffix, base_name, read }
}

const CAUSAL: Option<&str> = Some("ForCausalLM");
const MASKED: Option<&str> = Some("ForMaskedLM");
const CONDITIONAL: Option<&str> = Some("ForConditionalGeneration");

const FAMILIES: [Family; 19] = [
    define_family(["llama", "Llama", "model"], CAUSAL, decoder::read_llama),
    define_family(["mistral", "Mistral", "model"], CAUSAL, decoder::read_llama),
    define_family(["mixtral", "Mixtral", "model"], CAUSAL, decoder::read_llama),
    define_family(["qwen2", "Qwen2", "model"], CAUSAL, decoder::read_llama),
    define_family(["qwen3", "Qwen3", "model"], CAUSAL, decoder::read_llama),
    define_family(["qwen3_moe", "Qwen3Moe", "model"], CAUSAL, decoder::read_llama),
    define_family(["smollm3", "SmolLM3", "model"], CAUSAL, decoder::read_llama),
    define_family(["phi3", "Phi3", "model"], CAUSAL, decoder::read_llama),
    define_family(["gemma3_text", "Gemma3Text", "model"], CAUSAL, decoder::read_llama),
    define_family(["gpt2", "GPT2", "transformer"], Some("LMHeadModel"), decoder::read_gpt2),
    define_family(["bert", "Bert", "bert"], MASKED, encoder::read_bert),
    define_family(["roberta", "Roberta", "roberta"], MASKED, encoder::read_bert),
    define_family(["xlm-roberta", "XLMRoberta", "roberta"], MASKED, encoder::read_bert),
    define_family(["distilbert", "DistilBert", "distilbert"], MASKED, encoder::read_distilbert),
    define_family(["t5", "T5", "transformer"], CONDITIONAL, seq2seq::read_t5),
    define_family(["whisper", "Whisper", "model"], CONDITIONAL, seq2seq::read_whisper),
    define_family(["vit", "ViT", "vit"], None, encoder::read_vit),
    define_family(["dinov2", "Dinov2", "dinov2"], None, encoder::read_dinov2),
    define_family(["resnet", "ResNet", "resnet"], None, encoder::read_resnet),
];

/// The prefixes that a Llama-like decoder's names have in multimodal and question answering models.
const OTHER_NAME_PREFIXES: [&str; 4] =
    ["language_model.model", "model.language_model", "language_model", "transformer"];

impl ModelDescription {
    fn new(config: &Settings, architecture: Architecture, head: HeadConfig) -> Result<Self> {
        Ok(Self {
            architecture,
            head,
            ties_head: config.get("tie_word_embeddings")?.unwrap_or(true),
            renames: &[],
            init_std: config.get("initializer_range")?.unwrap_or(0.02),
        })
    }
}

/// Reads `config.json`. Of a multimodal Gemma 3, only the text model is kept.
pub(super) fn read_config(source: &Source) -> Result<Settings> {
    let Some(config) = Settings::read(source, CONFIG_FILE)? else {
        return source.fail_with_missing_file(CONFIG_FILE);
    };
    if config.get::<String>("model_type")?.as_deref() != Some("gemma3") {
        return Ok(config);
    }
    let mut text_config = config.get_section("text_config")?.unwrap_or_default();
    text_config.path.clone_from(&config.path);
    text_config.set("model_type", "gemma3_text");
    for key in ["quantization_config", "eos_token_id", "id2label"] {
        config.values.get(key).into_iter().for_each(|value| text_config.set(key, value.clone()));
    }
    head::set_class(&mut text_config, read_head(&config)?)?;
    Ok(text_config)
}

fn find_family(config: &Settings) -> Result<&'static Family> {
    let model_type: String = config.require("model_type")?;
    FAMILIES.iter().find(|family| family.model_type == model_type).map(Ok).unwrap_or_else(|| {
        let model_types = FAMILIES.map(|family| family.model_type).join(", ");
        config.reject("model_type", format_args!("must be a known architecture ({model_types})"))
    })
}

/// Returns the module names that may precede the name of a weight in a checkpoint.
pub(super) fn list_name_prefixes(config: &Settings) -> Result<Vec<&'static str>> {
    let base_name = find_family(config)?.base_name;
    let others = if base_name == "model" { &OTHER_NAME_PREFIXES[..] } else { &[] };
    Ok(others.iter().copied().chain([base_name]).collect())
}

pub(super) fn describe_model(config: &Settings) -> Result<ModelDescription> {
    let family = find_family(config)?;
    config.reject_if_set(&[
        "quantization_config",
        "pruned_heads",
        "add_cross_attention",
        "per_layer_config",
        "tie_encoder_decoder",
    ])?;
    let kind = read_head(config)?;
    let head = HeadConfig {
        kind,
        base_name: if kind == Head::None { "" } else { family.base_name },
        label_count: if kind == Head::QuestionAnswering { 2 } else { read_labels(config)?.len() },
        dropout: 0.0,
        problem_type: head::read_problem_type(config)?,
        shifts_labels: false,
    };
    (family.read)(config, head)
}
