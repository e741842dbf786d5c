//! Models in GGUF files.

use serde_json::json;
use tensor_io::pretrained::Storage;

use super::*;
use crate::assert_error_contains;

/// Converts the case `linear_rope` as llama.cpp does. `rope` is the metadata of its scaling, and
/// `frequency_divisor` fills the tensor `rope_freqs`.
pub(super) fn save_gguf(rope: Value, frequency_divisor: Option<f32>) -> Result<tempfile::TempPath> {
    let renames = "model.embed_tokens token_embd model.norm output_norm lm_head output \
        model.layers blk input_layernorm attn_norm post_attention_layernorm ffn_norm \
        self_attn.o_proj attn_output self_attn. attn_ mlp. ffn_";
    let renames = Vec::from_iter(renames.split_whitespace());
    let mut archive = Archive::new();
    for (name, value) in get_case("linear_rope").create_weights().iter() {
        let mut tensor = value.to_f32()?;
        if name.contains("q_proj") || name.contains("k_proj") {
            // Each head's rows `i` and `i + 3` become adjacent.
            let order = Tensor::from_fn([tensor.shape()[0]], |row| {
                (row / 6 * 6 + row % 6 / 2 + row % 2 * 3) as i64
            })?;
            tensor = tensor.take(0, &order)?;
        }
        let name =
            renames.chunks(2).fold(name.to_owned(), |name, pair| name.replace(pair[0], pair[1]));
        archive.insert(name.replace("_proj", ""), tensor);
    }
    if let Some(divisor) = frequency_divisor {
        archive.insert("rope_freqs.weight", Tensor::full(F32, [3], divisor)?);
    }
    let sizes = json!({
        "block_count": 1, "embedding_length": 8, "feed_forward_length": 12, "context_length": 16,
        "attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 6,
        "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 50,
    });
    archive.metadata_mut().insert("general.architecture".into(), "llama".into());
    for (key, value) in [sizes, rope].iter().flat_map(|entries| entries.as_object().unwrap()) {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        archive.metadata_mut().insert(format!("llama.{key}"), text);
    }
    let path = tempfile::Builder::new().suffix(".gguf").tempfile()?.into_temp_path();
    archive.save(&path)?;
    Ok(path)
}

#[test]
fn each_spelling_of_rope_scaling_matches_transformers() -> Result {
    for (rope, frequency_divisor) in [
        (json!({"rope.scale_linear": 4}), None),
        (json!({"rope.scaling.factor": 2, "rope.scale_linear": 3}), Some(2.0)),
        (json!({"rope.scaling.factor": 0}), Some(4.0)),
        (json!({"rope.scaling.type": "none", "rope.scaling.factor": 3}), Some(4.0)),
    ] {
        let path = save_gguf(rope, frequency_divisor)?;
        let options = LoadOptions::new().storage(Storage::AsStored);
        get_case("linear_rope").assert_output(&options.load(&path)?);
    }
    let unsupported = save_gguf(json!({"rope.scaling.attn_factor": 2}), None)?;
    assert_error_contains(Pretrained::load(&unsupported), "`llama.rope.scaling.attn_factor`");
    Ok(())
}

#[test]
fn saving_converts_to_a_directory_or_reproduces_the_file() -> Result {
    let (case, path) = (get_case("linear_rope"), save_gguf(json!({}), Some(4.0))?);
    let (pretrained, directory) = (Pretrained::load(&path)?, tempfile::tempdir()?);
    pretrained.save(directory.path())?;
    let saved = Archive::load(directory.path().join("model.safetensors"))?;
    assert_same_tensors(&saved, &case.create_weights());
    let converted = Pretrained::load(directory.path())?;
    case.assert_output(&converted);

    let copy = directory.path().join("copy.gguf");
    pretrained.save_gguf(&copy)?;
    assert_eq!(fs::read(&copy)?, fs::read(&path)?);
    assert_error_contains(converted.save_gguf(&copy), "needs a language model from a GGUF file");
    Ok(())
}
