//! The configurations of encoder-decoder models.

use serde_json::json;
use tensor_graph::pretrained::Head;
use tensor_graph::pretrained::config::{Architecture, HeadConfig, T5Config, WhisperConfig};

use super::ModelDescription;
use super::head::read_class;
use super::keys::StackKeys;
use crate::error::Result;
use crate::pretrained::settings::Settings;

const MAX_RELATIVE_DISTANCE: usize = 1 << 20;

pub(super) fn read_t5(config: &Settings, mut head: HeadConfig) -> Result<ModelDescription> {
    let mut config = config.with_defaults(json!({
        "d_kv": 64, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128,
        "dropout_rate": 0.1, "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu",
        "pad_token_id": 0, "eos_token_id": 1,
    }));
    config.apply_aliases(&[
        ("hidden_size", "d_model"),
        ("num_attention_heads", "num_heads"),
        ("num_hidden_layers", "num_layers"),
        ("head_dim", "d_kv"),
    ]);
    let feed_forward: String = config.require("feed_forward_proj")?;
    let gate_activation = feed_forward.strip_prefix("gated-");
    let activation = match gate_activation {
        Some("gelu") => "gelu_new",
        _ => gate_activation.unwrap_or(&feed_forward),
    };
    let config = config.with_defaults(
        json!({"dense_act_fn": activation, "is_gated_act": gate_activation.is_some()}),
    );
    let keys = StackKeys {
        layer_count: "num_layers",
        width: "d_model",
        heads: "num_heads",
        head_dim: Some("d_kv"),
        mlp_width: "d_ff",
        activation: "dense_act_fn",
        eps: "layer_norm_epsilon",
        dropout: Some("dropout_rate"),
        attention_dropout: "dropout_rate",
    };
    let decoder_keys = match config.get_size("num_decoder_layers")? {
        Some(_) => StackKeys { layer_count: "num_decoder_layers", ..keys },
        None => keys,
    };
    let is_encoder_only =
        head.kind == Head::TokenClassification || read_class(&config)?.ends_with("EncoderModel");
    let bucket_count =
        config.require_in_range("relative_attention_num_buckets", 4, MAX_RELATIVE_DISTANCE)?;
    let t5 = T5Config {
        encoder: config.read_stack(keys)?,
        decoder: (!is_encoder_only).then(|| config.read_stack(decoder_keys)).transpose()?,
        vocabulary: config.read_vocabulary()?,
        decoder_start_token: config.get("decoder_start_token_id")?,
        eos_token: if head.kind == Head::SequenceClassification {
            config.require("eos_token_id")?
        } else {
            0
        },
        bucket_count,
        max_distance: config.require_in_range(
            "relative_attention_max_distance",
            bucket_count / 2 + 1,
            MAX_RELATIVE_DISTANCE,
        )?,
        is_gated: config.get_flag("is_gated_act")?,
        // Before this key existed, exactly the models with a tied head scaled its input.
        scales_decoder_outputs: (config.get("scale_decoder_outputs")?)
            .unwrap_or(config.get("tie_word_embeddings")? != Some(false)),
    };
    match head.kind {
        Head::LanguageModel | Head::QuestionAnswering => head.base_name = "",
        _ => head.dropout = config.get_dropout("classifier_dropout")?,
    }
    let init_std =
        config.get("initializer_factor")?.unwrap_or(1.0) / (t5.encoder.width as f64).sqrt();
    Ok(ModelDescription { init_std, ..ModelDescription::new(&config, Architecture::T5(t5), head)? })
}

pub(super) fn read_whisper(config: &Settings, mut head: HeadConfig) -> Result<ModelDescription> {
    let mut config = config.with_defaults(json!({
        "num_mel_bins": 80, "decoder_start_token_id": 50257, "activation_function": "gelu",
        "max_source_positions": 1500, "max_target_positions": 448, "pad_token_id": 50256,
        "classifier_proj_size": 256, "init_std": 0.02,
    }));
    config.set("layer_norm_eps", 1e-5);
    let read_stack = |[layer_count, heads, mlp_width]: [&'static str; 3]| {
        config.read_stack(StackKeys {
            layer_count,
            width: "d_model",
            heads,
            head_dim: None,
            mlp_width,
            activation: "activation_function",
            eps: "layer_norm_eps",
            dropout: Some("dropout"),
            attention_dropout: "attention_dropout",
        })
    };
    let whisper = WhisperConfig {
        encoder: read_stack(["encoder_layers", "encoder_attention_heads", "encoder_ffn_dim"])?,
        decoder: read_stack(["decoder_layers", "decoder_attention_heads", "decoder_ffn_dim"])?,
        vocabulary: config.read_vocabulary()?,
        decoder_start_token: config.require("decoder_start_token_id")?,
        mel_bin_count: config.require_size("num_mel_bins")?,
        max_source_positions: config.require_size("max_source_positions")?,
        max_target_positions: config.require_size("max_target_positions")?,
        activation_dropout: config.get_dropout("activation_dropout")?,
        encoder_layer_drop: config.get_dropout("encoder_layerdrop")?,
        decoder_layer_drop: config.get_dropout("decoder_layerdrop")?,
        applies_spec_augment: config.get_flag("apply_spec_augment")?,
        classifier_width: config.require_size("classifier_proj_size")?,
    };
    if head.kind == Head::SequenceClassification {
        config.reject_if_set(&["use_weighted_layer_sum"])?;
        head.base_name = "";
    }
    let init_std = config.require("init_std")?;
    Ok(ModelDescription {
        init_std,
        ..ModelDescription::new(&config, Architecture::Whisper(whisper), head)?
    })
}
