//! The types that llama.cpp requires of its metadata keys. It rejects a file with any other type.

use tensor_core::DType::{self, Bool, F32, I32, U8, U16, U32};

/// The element type of a key: a dtype, or `None` for strings.
pub(super) type ElementType = Option<DType>;

/// Key suffixes by element type. The first match applies.
#[rustfmt::skip]
const KEY_SUFFIXES: [(ElementType, &[&str]); 7] = [
    (Some(F32), &[
        "_epsilon", "_logit_softcapping", ".attention.clamp_kqv", ".attention.max_alibi_bias",
        ".attention.scale", ".attention.output_scale", ".attention.temperature_scale",
        ".embedding_scale", ".logit_scale", ".residual_scale", ".expert_group_scale",
        ".expert_weights_scale", ".activation_sparsity_scale", ".swiglu_clamp_exp",
        ".swiglu_clamp_shexp", ".rope.freq_base", ".rope.freq_base_swa", ".rope.scale_linear",
        ".rope.scaling.factor", ".rope.scaling.alpha", ".rope.scaling.attn_factor",
        ".yarn_attn_factor", ".yarn_beta_fast", ".yarn_beta_slow", ".yarn_ext_factor",
        ".yarn_log_multiplier", ".sampling.temp", ".sampling.top_p", ".sampling.min_p",
        ".sampling.mirostat_eta", ".sampling.mirostat_tau", ".sampling.penalty_repeat",
        ".sampling.xtc_probability", ".sampling.xtc_threshold", ".ggml.scores", "adapter.lora.alpha",
        ".vision.image_mean", ".vision.image_std",
    ]),
    (Some(I32), &[
        ".sampling.top_k", ".sampling.mirostat", ".sampling.penalty_last_n", ".ggml.token_type",
        ".rope.dimension_sections", "split.tensors.count",
    ]),
    (Some(U16), &["split.no", "split.count"]),
    (Some(U8), &[".ggml.precompiled_charsmap"]),
    (Some(U32), &[
        ".block_count", ".context_length", ".original_context_length", ".embedding_length",
        ".vocab_size", ".expert_count", ".expert_used_count", ".attention.key_length",
        ".attention.value_length", ".attention.sliding_window", ".rope.dimension_count",
        ".ggml.bos_token_id", ".ggml.eos_token_id", ".ggml.eot_token_id", ".ggml.unknown_token_id",
        ".ggml.padding_token_id", "general.alignment", "general.file_type",
        "general.quantization_version",
    ]),
    (Some(Bool), &[
        ".attention.causal", ".use_parallel_residual", ".expert_weights_norm",
        ".rope.scaling.finetuned", ".ggml.add_bos_token", ".ggml.add_eos_token",
        ".ggml.add_sep_token", ".ggml.add_space_prefix", ".ggml.remove_extra_whitespaces",
    ]),
    (None, &[
        ".ggml.model", ".ggml.pre", ".ggml.tokens", ".ggml.merges", ".chat_template",
        ".rope.scaling.type", ".classifier.output_labels",
    ]),
];

/// Returns the element type of `key`, if llama.cpp defines it.
pub(super) fn get_required_type(key: &str) -> Option<ElementType> {
    let has_suffix = |suffixes: &[&str]| suffixes.iter().any(|suffix| key.ends_with(suffix));
    let listed = KEY_SUFFIXES.iter().find(|(_, suffixes)| has_suffix(suffixes));
    // The other keys under `general.` are strings, even a version such as `1.10`.
    let is_string = key.starts_with("general.") && !key.ends_with(".count");
    listed.map(|&(element_type, _)| element_type).or(is_string.then_some(None))
}
