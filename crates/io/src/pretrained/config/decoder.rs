//! The configurations of decoder-only models.

use serde_json::{Value, json};
use tensor_graph::pretrained::Head;
use tensor_graph::pretrained::config::{
    Architecture, DecoderConfig, DecoderFamily, DecoderLayerConfig, ExpertsConfig, HeadConfig,
};

use super::ModelDescription;
use super::keys::{BERT_KEYS, StackKeys};
use super::rope::read_rope;
use crate::error::Result;
use crate::pretrained::settings::Settings;
use crate::pretrained::weights::Renames;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

const MIXTRAL_RENAMES: Renames = &[
    ("mlp.gate", "block_sparse_moe.gate"),
    ("mlp.experts.gate_proj", "block_sparse_moe.experts.#.w1.weight"),
    ("mlp.experts.down_proj", "block_sparse_moe.experts.#.w2.weight"),
    ("mlp.experts.up_proj", "block_sparse_moe.experts.#.w3.weight"),
];

const QWEN_MOE_RENAMES: Renames = &[
    ("experts.gate_proj", "experts.#.gate_proj.weight"),
    ("experts.down_proj", "experts.#.down_proj.weight"),
    ("experts.up_proj", "experts.#.up_proj.weight"),
];

/// Returns the defaults that differ from Llama's.
fn get_family_defaults(model_type: &str) -> Value {
    match model_type {
        "mistral" => json!({
            "num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131_072,
        }),
        "mixtral" => json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2,
        }),
        "qwen2" | "qwen3" => json!({
            "num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28, "head_dim": (model_type == "qwen3").then_some(128),
        }),
        "qwen3_moe" => json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        }),
        "smollm3" => json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
            "tie_word_embeddings": true, "no_rope_layer_interval": 4, "pad_token_id": 128_004,
        }),
        "phi3" => json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5, "pad_token_id": 32000,
        }),
        // A multimodal model's `text_config` omits even the sizes that have their default.
        "gemma3_text" => json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
            "max_position_embeddings": 131_072, "tie_word_embeddings": true, "rope_theta": 1e6,
            "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 6,
        }),
        _ => Value::Null,
    }
}

/// Reads Llama or one of its variants.
pub(super) fn read_llama(config: &Settings, head: HeadConfig) -> Result<ModelDescription> {
    let model_type = &*config.require::<String>("model_type")?;
    let mut config = config.with_defaults(get_family_defaults(model_type)).with_defaults(json!({
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048,
        "rope_theta": 1e4, "tie_word_embeddings": false,
    }));
    config.apply_aliases(&[("num_local_experts", "num_experts")]);
    let family = match model_type {
        "phi3" => DecoderFamily::Phi3,
        "gemma3_text" => DecoderFamily::Gemma3,
        _ => DecoderFamily::Llama,
    };
    let is_gemma = family == DecoderFamily::Gemma3;
    let mut stack = config.read_stack(StackKeys {
        head_dim: Some("head_dim"),
        activation: if is_gemma { "hidden_activation" } else { "hidden_act" },
        eps: "rms_norm_eps",
        dropout: (family == DecoderFamily::Phi3).then_some("resid_pdrop"),
        attention_dropout: "attention_dropout",
        ..BERT_KEYS
    })?;
    stack.kv_heads = config.get_size("num_key_value_heads")?.unwrap_or(stack.heads);
    config.check(
        "num_key_value_heads",
        stack.heads.is_multiple_of(stack.kv_heads),
        format!("must divide `num_attention_heads`, {}", stack.heads),
    )?;

    // A family ignores the keys of the options that it does not have.
    let get_option = |key, families: &[&str]| {
        Result::<_>::Ok(families.contains(&model_type) && config.get_flag(key)?)
    };
    let has_output_bias =
        get_option("attention_bias", &["llama", "smollm3", "qwen3", "qwen3_moe", "gemma3_text"])?;
    let experts = read_experts(&config, model_type)?;
    let decoder = DecoderConfig {
        family,
        stack,
        vocabulary: config.read_vocabulary()?,
        layers: read_layers(&config, model_type, [stack.layer_count, stack.head_dim])?,
        max_positions: config.require_size("max_position_embeddings")?,
        has_qkv_bias: has_output_bias || model_type == "qwen2",
        has_output_bias,
        has_mlp_bias: get_option("mlp_bias", &["llama", "smollm3"])?,
        has_qk_norm: is_gemma || model_type.starts_with("qwen3"),
        is_bidirectional: get_option("use_bidirectional_attention", &["gemma3_text"])?,
        embedding_dropout: 0.0,
        logit_soft_cap: config.get_positive("final_logit_softcapping")?.filter(|_| is_gemma),
        experts,
    };
    let mut description = describe_decoder(&config, decoder, head)?;
    description.renames = if model_type == "mixtral" { MIXTRAL_RENAMES } else { QWEN_MOE_RENAMES };
    if head.kind == Head::QuestionAnswering
        && matches!(model_type, "llama" | "qwen2" | "qwen3" | "qwen3_moe" | "smollm3")
    {
        description.head.base_name = "transformer";
    }
    Ok(description)
}

fn read_layers(
    config: &Settings,
    model_type: &str,
    [layer_count, head_dim]: [usize; 2],
) -> Result<Vec<DecoderLayerConfig>> {
    let has_rope = read_rope_layers(config, model_type, layer_count)?;
    let window = match model_type {
        "llama" => None,
        "qwen2" | "qwen3" | "qwen3_moe" if !config.get_flag("use_sliding_window")? => None,
        _ => config.get_size("sliding_window")?,
    };
    let layer_types: Option<Vec<String>> = config.get("layer_types")?;
    let is_sliding = |index: usize| match (model_type, &layer_types) {
        ("qwen2" | "qwen3" | "smollm3" | "gemma3_text", Some(types)) => {
            let is_valid = types.len() == layer_count
                && (types[index] == FULL || types[index] == SLIDING && window.is_some());
            let requirement = format!(
                "must have {layer_count} layers of {FULL}, or of {SLIDING} with a sliding window"
            );
            config.check("layer_types", is_valid, requirement).map(|()| types[index] == SLIDING)
        }
        ("mistral", Some(_)) => config.reject("layer_types", "is not implemented for Mistral"),
        ("qwen2" | "qwen3", None) => Ok(index >= config.require("max_window_layers")?),
        ("smollm3", None) => Ok(!has_rope[index] && config.get_flag("use_sliding_window")?),
        ("gemma3_text", None) => {
            Ok(!(index + 1).is_multiple_of(config.require_size("sliding_window_pattern")?))
        }
        _ => Result::<_>::Ok(true),
    };
    let score_divisor = match model_type {
        "gemma3_text" => config.require_positive("query_pre_attn_scalar")?,
        _ => head_dim as f64,
    };
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let expert_interval = config.get_size("decoder_sparse_step")?.unwrap_or(1);
    let read_layer = |index: usize| {
        let is_sliding = is_sliding(index)?;
        let rope = read_rope(config, if is_sliding { SLIDING } else { FULL }, head_dim)?;
        Ok(DecoderLayerConfig {
            attention_scale: score_divisor.sqrt().recip(),
            sliding_window: window.filter(|_| is_sliding),
            rope: has_rope[index].then_some(rope),
            has_experts: model_type == "mixtral"
                || !dense_layers.contains(&index) && (index + 1).is_multiple_of(expert_interval),
        })
    };
    (0..layer_count).map(read_layer).collect()
}

/// Returns whether each layer applies RoPE.
fn read_rope_layers(config: &Settings, model_type: &str, layer_count: usize) -> Result<Vec<bool>> {
    if model_type != "smollm3" {
        return Ok(vec![true; layer_count]);
    }
    // Despite the key's name, 1 marks a layer that has RoPE.
    if let Some(flags) = config.get::<Vec<u8>>("no_rope_layers")? {
        let requirement = format!("must have {layer_count} elements");
        config.check("no_rope_layers", flags.len() >= layer_count, requirement)?;
        return Ok(flags.into_iter().map(|flag| flag != 0).collect());
    }
    let interval = config.require_size("no_rope_layer_interval")?;
    Ok((1..=layer_count).map(|number| !number.is_multiple_of(interval)).collect())
}

fn read_experts(config: &Settings, model_type: &str) -> Result<Option<ExpertsConfig>> {
    let is_mixtral = model_type == "mixtral";
    if !is_mixtral && (model_type != "qwen3_moe" || config.get("num_experts")? == Some(0)) {
        return Ok(None);
    }
    let count = config.require_size("num_experts")?;
    let coefficient = config.get("router_aux_loss_coef")?.unwrap_or(1e-3);
    Ok(Some(ExpertsConfig {
        count,
        top_k: config.require_in_range("num_experts_per_tok", 1, count)?,
        mlp_width: config.require_size(if is_mixtral {
            "intermediate_size"
        } else {
            "moe_intermediate_size"
        })?,
        renormalizes: is_mixtral || config.get_flag("norm_topk_prob")?,
        jitter_noise: if is_mixtral { config.get_dropout("router_jitter_noise")? } else { 0.0 },
        balancing_coefficient: config.get_flag("output_router_logits")?.then_some(coefficient),
    }))
}

pub(super) fn read_gpt2(config: &Settings, head: HeadConfig) -> Result<ModelDescription> {
    let mut config = config.with_defaults(json!({
        "vocab_size": 50257, "n_positions": 1024, "activation_function": "gelu_new",
        "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "layer_norm_epsilon": 1e-5,
    }));
    config.apply_aliases(&[
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ]);
    let mlp_width = config.get_size("n_inner")?.unwrap_or(4 * config.require_size("n_embd")?);
    config.set("n_inner", mlp_width);
    let stack = config.read_stack(StackKeys {
        layer_count: "n_layer",
        width: "n_embd",
        heads: "n_head",
        head_dim: None,
        mlp_width: "n_inner",
        activation: "activation_function",
        eps: "layer_norm_epsilon",
        dropout: Some("resid_pdrop"),
        attention_dropout: "attn_pdrop",
    })?;
    let is_scaled = config.get("scale_attn_weights")?.unwrap_or(true);
    let scale = if is_scaled { (stack.head_dim as f64).sqrt().recip() } else { 1.0 };
    let divides_by_depth = config.get_flag("scale_attn_by_inverse_layer_idx")?;
    let layers = (1..=stack.layer_count).map(|depth| DecoderLayerConfig {
        attention_scale: if divides_by_depth { scale / depth as f64 } else { scale },
        sliding_window: None,
        rope: None,
        has_experts: false,
    });
    let decoder = DecoderConfig {
        family: DecoderFamily::Gpt2 { is_transposed: true },
        stack,
        vocabulary: config.read_vocabulary()?,
        layers: layers.collect(),
        max_positions: config.require_size("n_positions")?,
        has_qkv_bias: true,
        has_output_bias: true,
        has_mlp_bias: true,
        has_qk_norm: false,
        is_bidirectional: false,
        embedding_dropout: config.get_dropout("embd_pdrop")?,
        logit_soft_cap: None,
        experts: None,
    };
    describe_decoder(&config, decoder, head)
}

fn describe_decoder(
    config: &Settings,
    decoder: DecoderConfig,
    mut head: HeadConfig,
) -> Result<ModelDescription> {
    for key in ["is_causal", "token_classification_bias"] {
        config.check(key, config.get(key)? != Some(false), "must be true")?;
    }
    head.shifts_labels = true;
    if head.kind == Head::TokenClassification {
        let fallback = config.get_probability("hidden_dropout")?.unwrap_or(0.1);
        head.dropout = config.get_probability("classifier_dropout")?.unwrap_or(fallback);
    }
    ModelDescription::new(config, Architecture::Decoder(decoder), head)
}
