//! The keys of RoPE and its scaling.

use serde_json::json;
use tensor_graph::pretrained::config::{RopeConfig, RopeScaling};

use crate::error::Result;
use crate::pretrained::settings::Settings;

/// Reads the RoPE of the layers of `layer_type`. `rope_scaling` is the older name of
/// `rope_parameters`, and a key in either overrides one at the top level.
pub(super) fn read_rope(
    config: &Settings,
    layer_type: &str,
    head_dim: usize,
) -> Result<RopeConfig> {
    let model_type: String = config.require("model_type")?;
    let (scaling, parameters) =
        (config.get_section("rope_scaling")?, config.get_section("rope_parameters")?);
    let empty = || Settings { path: config.path.clone(), ..Settings::default() };
    let mut base_key = "rope_theta";
    let section = if model_type == "gemma3_text" {
        let section = parameters.map(|all| all.get_section(layer_type)).transpose()?;
        let mut section = section.flatten().unwrap_or_else(empty);
        match layer_type {
            "full_attention" => section.values.extend(scaling.into_iter().flat_map(|x| x.values)),
            _ => base_key = "rope_local_base_freq",
        }
        section
    } else {
        let section = scaling.or(parameters).unwrap_or_else(empty);
        section.reject_if_set(&["full_attention", "sliding_attention"])?;
        section
    };

    let max_positions = config.require_size("max_position_embeddings")?;
    let mut rope = section.with_defaults(json!({
        "rope_theta": config.require_positive(base_key)?,
        "rope_type": section.get::<String>("type")?.as_deref().unwrap_or("default"),
        "partial_rotary_factor": config.get::<f64>("partial_rotary_factor")?.unwrap_or(1.0),
        "original_max_position_embeddings": max_positions,
    }));
    if let Some(length) = config.get_size("original_max_position_embeddings")? {
        rope.set("original_max_position_embeddings", length);
    }
    let mut rope_type: String = rope.require("rope_type")?;
    if model_type == "phi3" && matches!(&*rope_type, "su" | "yarn") {
        rope_type = "longrope".into();
    }
    let share = rope.get_probability("partial_rotary_factor")?.unwrap_or(1.0);
    rope.check(
        "partial_rotary_factor",
        share == 1.0 || model_type == "phi3" || rope_type == "proportional",
        format!("must be 1 for `model_type` {model_type}"),
    )?;
    let rotated_width = (head_dim as f64 * share) as usize;
    let width = if rope_type == "proportional" { head_dim } else { rotated_width };
    config.check(
        "head_dim",
        width > 0 && width.is_multiple_of(2),
        format!("must give RoPE a positive, even width, not {width}"),
    )?;
    let (scaling, attention_factor) =
        read_scaling(&rope, &rope_type, [width / 2, rotated_width / 2], max_positions)?;
    let base = rope.require_positive("rope_theta")?;
    Ok(RopeConfig { width, base, is_interleaved: false, attention_factor, scaling })
}

/// Returns the scaling and the attention factor.
fn read_scaling(
    rope: &Settings,
    rope_type: &str,
    [pair_count, rotated_pair_count]: [usize; 2],
    max_positions: usize,
) -> Result<(RopeScaling, f64)> {
    let original_length = rope.require_size("original_max_position_embeddings")?;
    let require_factor = || rope.require_positive("factor");
    let factor = rope.get_positive("factor")?;
    let extension = factor.unwrap_or(max_positions as f64 / original_length as f64);
    let scaling = match rope_type {
        "default" => RopeScaling::Divisors(vec![1.0; pair_count]),
        "linear" => RopeScaling::Divisors(vec![require_factor()?; pair_count]),
        "proportional" => {
            let mut divisors = vec![factor.unwrap_or(1.0); rotated_pair_count];
            divisors.resize(pair_count, f64::INFINITY);
            RopeScaling::Divisors(divisors)
        }
        "dynamic" => {
            RopeScaling::Dynamic { factor: require_factor()?, original_length: max_positions }
        }
        "llama3" => RopeScaling::Llama3 {
            factor: require_factor()?,
            original_length,
            low_freq_factor: rope.require_positive("low_freq_factor")?,
            high_freq_factor: rope.require_positive("high_freq_factor")?,
        },
        "yarn" => return read_yarn(rope, extension, original_length),
        "longrope" => return read_long_rope(rope, extension, original_length, pair_count),
        _ => {
            let requirement =
                "must be default, linear, dynamic, yarn, longrope, llama3 or proportional";
            return rope.reject("rope_type", requirement);
        }
    };
    Ok((scaling, 1.0))
}

fn read_yarn(rope: &Settings, factor: f64, original_length: usize) -> Result<(RopeScaling, f64)> {
    // For these keys, transformers treats 0 as unset.
    let get_nonzero = |key| Result::<_>::Ok(rope.get::<f64>(key)?.filter(|&value| value != 0.0));
    let compute_gain = |multiplier: f64| 1.0 + 0.1 * multiplier * factor.max(1.0).ln();
    let default_gain = match (get_nonzero("mscale")?, get_nonzero("mscale_all_dim")?) {
        (Some(numerator), Some(denominator)) => compute_gain(numerator) / compute_gain(denominator),
        _ => compute_gain(1.0),
    };
    let scaling = RopeScaling::Yarn {
        factor,
        original_length,
        beta_fast: get_nonzero("beta_fast")?.unwrap_or(32.0),
        beta_slow: get_nonzero("beta_slow")?.unwrap_or(1.0),
        truncate: rope.get("truncate")?.unwrap_or(true),
    };
    Ok((scaling, rope.get("attention_factor")?.unwrap_or(default_gain)))
}

fn read_long_rope(
    rope: &Settings,
    factor: f64,
    original_length: usize,
    pair_count: usize,
) -> Result<(RopeScaling, f64)> {
    let read_divisors = |key| {
        let divisors: Vec<f64> = rope.require(key)?;
        let is_valid = divisors.len() == pair_count && divisors.iter().all(|&x| x > 0.0);
        rope.check(key, is_valid, format!("must have {pair_count} positive numbers"))
            .map(|()| divisors)
    };
    let (short_divisors, long_divisors) =
        (read_divisors("short_factor")?, read_divisors("long_factor")?);
    let default_gain = (1.0 + factor.max(1.0).log(original_length as f64)).sqrt();
    let scaling = match short_divisors == long_divisors {
        true => RopeScaling::Divisors(short_divisors),
        false => RopeScaling::LongRope { original_length, short_divisors, long_divisors },
    };
    Ok((scaling, rope.get("attention_factor")?.unwrap_or(default_gain)))
}
