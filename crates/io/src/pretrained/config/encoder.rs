//! The configurations of text and image encoders.

use serde::Deserialize;
use serde_json::json;
use tensor_graph::pretrained::Head;
use tensor_graph::pretrained::config::{
    Architecture, BertConfig, BertFamily, HeadConfig, ResNetConfig, VisionConfig, VisionFamily,
};

use super::ModelDescription;
use super::head::read_class;
use super::keys::{BERT_KEYS, StackKeys};
use crate::error::Result;
use crate::pretrained::settings::Settings;
use crate::pretrained::weights::Renames;

const MAX_RESNET_DEPTH: usize = 1 << 10;

/// A tied head's bias is stored outside its layer.
const TIED_BIAS_RENAMES: Renames = &[("decoder.bias", "bias")];

/// Checkpoints have the names of transformers 4. DINOv2 needs only the first four renames.
const VIT_RENAMES: Renames = &[
    ("attention.q_proj", "attention.attention.query"),
    ("attention.k_proj", "attention.attention.key"),
    ("attention.v_proj", "attention.attention.value"),
    ("attention.o_proj", "attention.output.dense"),
    ("layers", "encoder.layer"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
];

pub(super) fn read_bert(config: &Settings, mut head: HeadConfig) -> Result<ModelDescription> {
    let is_roberta = config.require::<String>("model_type")? != "bert";
    let config = config.with_defaults(json!({
        "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
        "pad_token_id": u8::from(is_roberta), "position_embedding_type": "absolute",
    }));
    let is_absolute = config.require::<String>("position_embedding_type")? == "absolute";
    config.check("position_embedding_type", is_absolute, "must be absolute")?;
    let bert = BertConfig {
        family: if is_roberta { BertFamily::Roberta } else { BertFamily::Bert },
        stack: config.read_stack(BERT_KEYS)?,
        vocabulary: config.read_vocabulary()?,
        max_positions: config.require_size("max_position_embeddings")?,
        token_type_count: config.require_size("type_vocab_size")?,
        is_causal: config.get_flag("is_decoder")?,
        has_pooler: true,
    };
    config.check(
        "pad_token_id",
        !is_roberta || bert.vocabulary.pad_token.is_some(),
        "is required",
    )?;
    if head.kind != Head::QuestionAnswering {
        head.dropout = config.get_probability("classifier_dropout")?.unwrap_or(bert.stack.dropout);
    }
    let class = read_class(&config)?;
    head.shifts_labels = class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel");
    let description = ModelDescription::new(&config, Architecture::Bert(bert), head)?;
    let renames = if description.ties_head { TIED_BIAS_RENAMES } else { &[] };
    Ok(ModelDescription { renames, ..description })
}

pub(super) fn read_distilbert(config: &Settings, mut head: HeadConfig) -> Result<ModelDescription> {
    let mut config = config.with_defaults(json!({
        "activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1, "qa_dropout": 0.1,
        "seq_classif_dropout": 0.2, "max_position_embeddings": 512, "pad_token_id": 0,
    }));
    config.apply_aliases(&[
        ("hidden_size", "dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
    ]);
    config.set("layer_norm_eps", 1e-12);
    let bert = BertConfig {
        family: BertFamily::DistilBert,
        stack: config.read_stack(StackKeys {
            layer_count: "n_layers",
            width: "dim",
            heads: "n_heads",
            mlp_width: "hidden_dim",
            activation: "activation",
            dropout: Some("dropout"),
            attention_dropout: "attention_dropout",
            ..BERT_KEYS
        })?,
        vocabulary: config.read_vocabulary()?,
        max_positions: config.require_size("max_position_embeddings")?,
        token_type_count: 0,
        is_causal: false,
        has_pooler: false,
    };
    head.dropout = config.get_dropout(match head.kind {
        Head::SequenceClassification => "seq_classif_dropout",
        Head::QuestionAnswering => "qa_dropout",
        _ => "dropout",
    })?;
    ModelDescription::new(&config, Architecture::Bert(bert), head)
}

pub(super) fn read_vit(config: &Settings, head: HeadConfig) -> Result<ModelDescription> {
    let config = config
        .with_defaults(json!({"patch_size": 16, "layer_norm_eps": 1e-12, "pooler_act": "tanh"}));
    let pooler_width =
        config.get_size("pooler_output_size")?.unwrap_or(config.require_size("hidden_size")?);
    let pooler = Some((pooler_width, config.require_activation("pooler_act")?));
    describe_vision_transformer(&config, VisionFamily::Vit { pooler }, head, VIT_RENAMES)
}

pub(super) fn read_dinov2(config: &Settings, head: HeadConfig) -> Result<ModelDescription> {
    let mut config =
        config.with_defaults(json!({"patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4}));
    let has_swiglu = config.get_flag("use_swiglu_ffn")?;
    let width = config.require_size("hidden_size")? as f64;
    let mlp_width = (width * config.require_positive("mlp_ratio")?) as u32 as u64;
    // SwiGLU has three matrices, so it shrinks them to keep the parameter count.
    config.set(
        "intermediate_size",
        if has_swiglu { (mlp_width * 2 / 3).next_multiple_of(8) } else { mlp_width },
    );
    let family = VisionFamily::Dinov2 {
        drop_path: config.get_dropout("drop_path_rate")?,
        has_swiglu,
        has_mask_token: config.get("use_mask_token")?.unwrap_or(true),
    };
    describe_vision_transformer(&config, family, head, &VIT_RENAMES[..4])
}

fn describe_vision_transformer(
    config: &Settings,
    family: VisionFamily,
    head: HeadConfig,
    renames: Renames,
) -> Result<ModelDescription> {
    let config =
        config.with_defaults(json!({"hidden_act": "gelu", "image_size": 224, "num_channels": 3}));
    let (image_size, patch_size) =
        (read_extent(&config, "image_size")?, read_extent(&config, "patch_size")?);
    let is_valid = (0..2).all(|axis| (1..=image_size[axis]).contains(&patch_size[axis]));
    config.check(
        "patch_size",
        is_valid,
        format!("must be from 1 to `image_size`, {image_size:?}"),
    )?;
    let vision = VisionConfig {
        family,
        stack: config.read_stack(StackKeys { head_dim: Some("head_dim"), ..BERT_KEYS })?,
        channels: config.require_size("num_channels")?,
        image_size,
        patch_size,
        has_qkv_bias: config.get("qkv_bias")?.unwrap_or(true),
    };
    Ok(ModelDescription {
        renames,
        ..ModelDescription::new(&config, Architecture::Vision(vision), head)?
    })
}

/// Reads a height and a width, or one number for both.
fn read_extent(config: &Settings, key: &str) -> Result<[usize; 2]> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a size or a pair of sizes, up to 65535")]
    enum Extent {
        Square(u16),
        Rectangle([u16; 2]),
    }
    Ok(match config.require(key)? {
        Extent::Square(side) => [side.into(); 2],
        Extent::Rectangle(sides) => sides.map(usize::from),
    })
}

pub(super) fn read_resnet(config: &Settings, head: HeadConfig) -> Result<ModelDescription> {
    let config = config.with_defaults(json!({
        "num_channels": 3, "embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3], "layer_type": "bottleneck", "hidden_act": "relu",
    }));
    let (widths, depths): (Vec<u32>, Vec<u16>) =
        (config.require("hidden_sizes")?, config.require("depths")?);
    let total_depth = depths.iter().map(|&depth| usize::from(depth)).sum();
    config.check(
        "depths",
        depths.len() == widths.len()
            && !depths.contains(&0)
            && (1..=MAX_RESNET_DEPTH).contains(&total_depth),
        format!(
            "must have a positive depth for each of `hidden_sizes`, up to {MAX_RESNET_DEPTH} in all"
        ),
    )?;
    let layer_type: String = config.require("layer_type")?;
    config.check(
        "layer_type",
        matches!(&*layer_type, "basic" | "bottleneck"),
        "must be basic or bottleneck",
    )?;
    let resnet = ResNetConfig {
        channels: config.require_size("num_channels")?,
        stem_width: config.require_size("embedding_size")?,
        stages: widths
            .iter()
            .zip(depths)
            .map(|(&width, depth)| [width as usize, depth.into()])
            .collect(),
        activation: config.require_activation("hidden_act")?,
        has_bottlenecks: layer_type == "bottleneck",
        downsamples_in_first_stage: config.get_flag("downsample_in_first_stage")?,
        downsamples_in_bottleneck: config.get_flag("downsample_in_bottleneck")?,
    };
    ModelDescription::new(&config, Architecture::ResNet(resnet), head)
}
