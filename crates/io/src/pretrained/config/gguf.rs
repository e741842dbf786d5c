//! Translating a GGUF file's metadata to a `config.json`, with the defaults of llama.cpp.

use serde_json::{Value, json};

use crate::error::Result;
use crate::pretrained::settings::Settings;
use crate::pretrained::weights::{Checkpoint, Renames};

/// Each GGUF architecture, with its `model_type`.
const ARCHITECTURES: [(&str, &str); 8] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("smollm3", "smollm3"),
    ("phi3", "phi3"),
    ("gemma3", "gemma3_text"),
    ("gpt2", "gpt2"),
];

/// The tensors that are part of the configuration: divisors of RoPE's frequencies.
const ROPE_TENSORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// The first rename is only for Gemma 3, whose `post_attention_layernorm` is not the MLP's norm.
const RENAMES: Renames = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("input_layernorm", "attn_norm"),
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("layers", "blk"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
    ("h", "blk"),
    ("ln_1", "attn_norm"),
    ("ln_2", "ffn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

/// The layer count of Gemma 3 27B, the only size whose attention scale is not its head's.
const GEMMA3_27B_LAYER_COUNT: usize = 62;

pub(in crate::pretrained) fn get_renames(model_type: &str) -> Renames {
    &RENAMES[usize::from(model_type != "gemma3_text")..]
}

/// Returns whether a GGUF file reorders the rows of the query and key matrices, so that RoPE's
/// pairs are adjacent.
pub(in crate::pretrained) fn has_interleaved_rope(model_type: &str) -> bool {
    matches!(model_type, "llama" | "mixtral" | "smollm3")
}

pub(in crate::pretrained) fn translate_metadata(file: &Checkpoint) -> Result<Settings> {
    // Values other than strings are JSON. The tokenizer's are large, and mostly not needed.
    let entries = (file.metadata().iter())
        .filter(|(key, _)| !key.starts_with("tokenizer.") || key.ends_with("_token_id"))
        .map(|(key, text)| (key.clone(), text.parse().unwrap_or_else(|_| json!(text))));
    let metadata = Settings { path: file.path().into(), values: entries.collect() };
    let architecture: String = metadata.require("general.architecture")?;
    let Some(&(_, mut model_type)) = ARCHITECTURES.iter().find(|entry| entry.0 == architecture)
    else {
        let names = ARCHITECTURES.map(|entry| entry.0).join(", ");
        return metadata.reject("general.architecture", format_args!("must be one of {names}"));
    };
    let key = |name: &str| format!("{architecture}.{name}");
    let require_size = |name| metadata.require_size(&key(name));
    let get_nonzero = |name| Result::<_>::Ok(metadata.get::<usize>(&key(name))?.filter(|&x| x > 0));
    let (width, heads) = (require_size("embedding_length")?, require_size("attention.head_count")?);
    let (layer_count, expert_count) = (require_size("block_count")?, get_nonzero("expert_count")?);
    if model_type == "llama" && expert_count.is_some() {
        model_type = "mixtral";
    }
    let mut config =
        Settings { path: metadata.path.clone(), ..Settings::default() }.with_defaults(json!({
            "model_type": model_type,
            "vocab_size": file.get_shape("token_embd.weight")?.first(),
            "tie_word_embeddings": !file.contains("output.weight"),
            "bos_token_id": metadata.get::<u32>("tokenizer.ggml.bos_token_id")?,
            "eos_token_id": metadata.get::<u32>("tokenizer.ggml.eos_token_id")?,
            "pad_token_id": metadata.get::<u32>("tokenizer.ggml.padding_token_id")?,
        }));
    let (mlp_width, context_length) =
        (require_size("feed_forward_length")?, require_size("context_length")?);
    if model_type == "gpt2" {
        return Ok(config.with_defaults(json!({
            "n_embd": width, "n_head": heads, "n_layer": layer_count, "n_inner": mlp_width,
            "n_positions": context_length,
            "layer_norm_epsilon": metadata.require::<f64>(&key("attention.layer_norm_epsilon"))?,
        })));
    }

    let head_dim = get_nonzero("attention.key_length")?.unwrap_or(width / heads);
    let rope = translate_rope(file, &metadata, &key("rope"), head_dim)?;
    config = config.with_defaults(json!({
        "hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layer_count,
        "intermediate_size": mlp_width, "max_position_embeddings": context_length,
        "head_dim": head_dim,
        "num_key_value_heads": get_nonzero("attention.head_count_kv")?.unwrap_or(heads),
        "rms_norm_eps": metadata.require::<f64>(&key("attention.layer_norm_rms_epsilon"))?,
        "attention_bias": file.contains("blk.0.attn_output.bias"),
        "mlp_bias": file.contains("blk.0.ffn_down.bias"),
        "sliding_window": get_nonzero("attention.sliding_window")?,
        "original_max_position_embeddings":
            get_nonzero("rope.scaling.original_context_length")?.unwrap_or(context_length),
    }));
    if let Some(count) = expert_count {
        config = config.with_defaults(json!({
            "num_local_experts": count, "norm_topk_prob": true,
            "num_experts_per_tok": require_size("expert_used_count")?,
            "moe_intermediate_size": get_nonzero("expert_feed_forward_length")?.unwrap_or(mlp_width),
        }));
    }
    if model_type != "gemma3_text" {
        return Ok(config.with_defaults(json!({"rope_parameters": rope})));
    }
    let local_base = metadata.get_positive(&key("rope.freq_base_swa"))?.unwrap_or(1e4);
    Ok(config.with_defaults(json!({
        "rope_parameters": {
            "full_attention": rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
        "query_pre_attn_scalar":
            if layer_count == GEMMA3_27B_LAYER_COUNT { width / heads } else { head_dim },
        "sliding_window_pattern": get_nonzero("attention.sliding_window_pattern")?.unwrap_or(6),
        "final_logit_softcapping":
            metadata.get::<f64>(&key("final_logit_softcapping"))?.filter(|&cap| cap != 0.0),
    })))
}

/// Returns `rope_parameters`. Scaling is linear by default, and a factor of 0 means no scaling.
fn translate_rope(
    file: &Checkpoint,
    metadata: &Settings,
    prefix: &str,
    head_dim: usize,
) -> Result<Value> {
    let key = |name: &str| format!("{prefix}.{name}");
    let get_number = |name| metadata.get::<f64>(&key(name));
    let scaling = metadata.get(&key("scaling.type"))?.unwrap_or_else(|| "linear".to_owned());
    let factor = get_number("scaling.factor")?.or(get_number("scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0 && scaling != "none").unwrap_or(1.0);
    let gain = get_number("scaling.attn_factor")?.unwrap_or(1.0);
    let [divisors, short, long] = ROPE_TENSORS.map(|name| match file.contains(name) {
        true => Result::<_>::Ok(Some(file.read_value(name)?.to_f32()?.to_vec::<f32>()?)),
        false => Ok(None),
    });
    let (divisors, short, long) = (divisors?, short?, long?);
    let (short, long) = (divisors.clone().or(short), divisors.or(long));

    let mut rope = match (&*scaling, short.zip(long)) {
        ("none" | "linear" | "longrope", Some(divisors)) => {
            let [short, long] = <[Vec<f32>; 2]>::from(divisors)
                .map(|list| list.into_iter().map(|x| f64::from(x) * factor).collect::<Vec<_>>());
            json!({
                "rope_type": "longrope", "short_factor": short, "long_factor": long,
                "attention_factor": gain,
            })
        }
        _ if gain != 1.0 => return metadata.reject(&key("scaling.attn_factor"), "must be 1"),
        ("none" | "linear", None) if factor == 1.0 => json!({"rope_type": "default"}),
        ("linear", None) => json!({"rope_type": "linear", "factor": factor}),
        ("yarn", None) => json!({
            "rope_type": "yarn", "factor": factor,
            "beta_fast": get_number("scaling.yarn_beta_fast")?,
            "beta_slow": get_number("scaling.yarn_beta_slow")?,
        }),
        _ => return metadata.reject(&key("scaling.type"), "must be none, linear or yarn"),
    };
    let yarn_keys = ["yarn_ext_factor", "yarn_attn_factor", "yarn_log_multiplier"];
    metadata.reject_if_set(
        &yarn_keys.map(|name| key(&format!("scaling.{name}"))).each_ref().map(|x| &**x),
    )?;
    rope["rope_theta"] = json!(get_number("freq_base")?.unwrap_or(1e4));
    if let Some(width) = get_number("dimension_count")?.filter(|&width| width != head_dim as f64) {
        rope["partial_rotary_factor"] = json!(width / head_dim as f64);
    }
    Ok(rope)
}
