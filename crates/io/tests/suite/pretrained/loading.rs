//! Weight files, storage, new heads and invalid models.

use serde_json::json;
use tensor_io::pretrained::{Head, Storage};

use super::*;
use crate::assert_error_contains;

/// Returns a decoder whose rows are whole quantization blocks.
pub(super) fn get_wide_case(name: &str) -> Case {
    let sizes = json!({"hidden_size": 32, "intermediate_size": 32, "n_embd": 32});
    let mut case = get_case(name).with_config(sizes);
    for (name, shape) in &mut case.tensors {
        for len in shape {
            *len = match *len {
                12 if name.contains("mlp") || name.contains("moe") => 32,
                8 | 24 | 32 => *len * 4,
                _ => *len,
            };
        }
    }
    case
}

#[test]
fn sharded_checkpoints_with_old_names_load() -> Result {
    let case = get_case("bert");
    let to_old_name = |name: &str| {
        let name = name.trim_start_matches("bert.").replace("Norm.weight", "Norm.gamma");
        name.replace("Norm.bias", "Norm.beta")
    };
    let weights: Archive =
        case.create_weights().iter().map(|(name, x)| (to_old_name(name), x.clone())).collect();
    let directory = case.save()?;
    fs::remove_file(directory.path().join("model.safetensors"))?;
    assert_error_contains(Pretrained::load(directory.path()), "has no weight file");
    weights.save_shards(directory.path().join("model.safetensors.index.json"), 1000)?;
    case.assert_output(&Pretrained::load(directory.path())?);
    Ok(())
}

#[test]
fn merged_expert_matrices_load() -> Result {
    let case = get_case("qwen3_moe");
    let mut weights = case.create_weights();
    let [gate, up, down] = ["gate", "up", "down"].map(|matrix| {
        let experts =
            (0..3).map(|index| format!("layers.0.mlp.experts.{index}.{matrix}_proj.weight"));
        let matrices = experts.map(|name| weights.remove(&name).unwrap().to_f32().unwrap());
        tensor_ops::stack(&Vec::from_iter(matrices), 0).unwrap()
    });
    weights.insert("layers.0.mlp.experts.gate_up_proj", tensor_ops::concat(&[gate, up], 1)?);
    weights.insert("layers.0.mlp.experts.down_proj", down);
    case.assert_output(&Pretrained::load(case.save_with(&weights)?.path())?);
    Ok(())
}

#[test]
fn bf16_weights_give_the_same_output_in_each_storage() -> Result {
    for name in ["mixtral", "gpt2"] {
        let case = get_wide_case(name);
        let weights = case.create_weights();
        let cast = |(name, _)| (name, weights.tensor(name).unwrap().cast(BF16).unwrap());
        let directory = case.save_with(&weights.iter().map(cast).collect())?;
        let expected = case.compute(&Pretrained::load(directory.path())?, false)?;
        let as_stored = LoadOptions::new().storage(Storage::AsStored);
        // SAFETY: nothing writes to the file while it is mapped.
        let [mapped, file_backed] =
            unsafe { [as_stored.clone().memory_mapped(), LoadOptions::new().file_backed(4096)] };
        let quantized = LoadOptions::new().storage(Storage::Quantized(Scheme::Q8_0));
        for (options, tolerance) in
            [(as_stored, 1e-4), (mapped, 1e-4), (file_backed, 1e-4), (quantized, 0.2)]
        {
            let pretrained = match options.load(directory.path()) {
                // Separate matrices of experts must be stacked in memory.
                Err(error) if name == "mixtral" && error.to_string().contains("file-backed") => {
                    continue;
                }
                result => result?,
            };
            assert_close(&case.compute(&pretrained, false)?, &expected, tolerance);
            let params = &pretrained.params;
            assert!(params.iter().all(|x| params.kind(x.name()) == Some(ParamKind::Frozen)));
            let has_quantized = params.iter().any(|x| params.quantized(x.name()).is_some());
            assert_eq!(has_quantized, tolerance > 0.1);
        }
    }
    Ok(())
}

#[test]
fn saving_keeps_bf16_unless_it_would_round_a_weight() -> Result {
    let (case, directory) = (get_case("gpt2"), tempfile::tempdir()?);
    let weights = case.create_weights();
    let cast = |(name, _)| (name, weights.tensor(name).unwrap().cast(BF16).unwrap());
    let original: Archive = weights.iter().map(cast).collect();
    let assert_saved = |expected: &Archive, dtype: &str| -> Result {
        assert_same_tensors(&Archive::load(directory.path().join("model.safetensors"))?, expected);
        assert_eq!(read_json(directory.path().join("config.json"))?["dtype"], dtype);
        Ok(())
    };
    let source = case.save_with(&original)?;
    LoadOptions::new().storage(Storage::AsStored).load(source.path())?.save(&directory)?;
    assert_saved(&original, "bfloat16")?;

    let (mut pretrained, name) = (Pretrained::load(source.path())?, "transformer.ln_f.bias");
    let (mut mixed, updated) = (original.clone(), pretrained.params.value(name)?.mul(1.0001)?);
    mixed.insert(name, updated.clone());
    pretrained.params.set(name, updated)?;
    pretrained.save(&directory)?;
    assert_saved(&mixed, "float32")?;
    pretrained.save_as(&directory, BF16)?;
    assert_saved(&original, "bfloat16")?;

    assert_error_contains(pretrained.save_as(&directory, I8), "`dtype` must be f32, bf16 or f16");
    pretrained.params.set(name, pretrained.params.value(name)?.mul(1e9)?)?;
    assert_error_contains(pretrained.save_as(&directory, F16), "outside the range of f16");
    Ok(())
}

#[test]
fn a_new_head_is_initialized_reported_and_saved() -> Result {
    let (directory, output_directory) = (get_case("roberta").save()?, tempfile::tempdir()?);
    fs::write(directory.path().join("tokenizer.json"), "{}")?;
    let pretrained = LoadOptions::new().labels(["no", "yes", "maybe"]).load(directory.path())?;
    let expected = ["dense.weight", "dense.bias", "out_proj.weight", "out_proj.bias"];
    assert_eq!(pretrained.initialized_weights(), expected.map(|x| format!("classifier.{x}")));
    assert!(pretrained.unused_weights().iter().all(|name| name.starts_with("lm_head.")));

    pretrained.save(output_directory.path())?;
    let config = read_json(output_directory.path().join("config.json"))?;
    assert_eq!(config["architectures"], json!(["RobertaForSequenceClassification"]));
    assert_eq!(config["label2id"], json!({"no": 0, "yes": 1, "maybe": 2}));
    assert!(output_directory.path().join("tokenizer.json").exists());
    let reloaded = Pretrained::load(output_directory.path())?;
    assert_eq!((reloaded.labels(), reloaded.initialized_weights()), (pretrained.labels(), &[][..]));

    // Only the layer that depends on the label count changes with it.
    let relabeled = LoadOptions::new().labels(["no", "yes"]).load(output_directory.path())?;
    assert_eq!(relabeled.initialized_weights(), &pretrained.initialized_weights()[2..]);
    let resized = LoadOptions::new().config("num_labels", 5).load(output_directory.path());
    assert_error_contains(resized, "shape (3), expected (5)");
    Ok(())
}

#[test]
fn a_head_is_tied_unless_the_checkpoint_has_another() -> Result {
    let case = get_case("gpt2");
    let mut weights = case.create_weights();
    let untied = case.clone().with_config(json!({"tie_word_embeddings": false}));
    assert_error_contains(untied.load(&LoadOptions::new()), r#"missing "lm_head.weight""#);
    for factor in [1.0, 2.0] {
        weights.insert("lm_head.weight", weights.tensor("transformer.wte.weight")?.mul(factor)?);
        let pretrained = Pretrained::load(case.save_with(&weights)?.path())?;
        assert_eq!(pretrained.params.contains("lm_head.weight"), factor != 1.0);
        let expected = Vec::from_iter(case.expected[..SAMPLE_COUNT].iter().map(|x| factor * x));
        assert_close(&case.compute(&pretrained, false)?, &expected, 1e-4);
    }
    Ok(())
}

#[test]
fn missing_and_misshapen_weights_are_errors() -> Result {
    let (case, new_head) = (get_case("bert"), LoadOptions::new().head(Head::TokenClassification));
    let load = |name: &str, tensor: Option<Tensor>, options: &LoadOptions| {
        let mut weights = case.create_weights();
        weights.remove(name);
        tensor.map(|tensor| weights.insert(name, tensor));
        options.load(case.save_with(&weights).unwrap().path())
    };
    let bias = "bert.encoder.layer.0.output.dense.bias";
    assert_error_contains(
        load(bias, None, &new_head),
        r#"missing "encoder.layer.0.output.dense.bias""#,
    );
    assert_error_contains(
        load(bias, Some(Tensor::zeros(F32, [7])?), &new_head),
        "(7), expected (8)",
    );
    assert_error_contains(
        load(bias, Some(Tensor::zeros(I8, [8])?), &new_head),
        "float dtype, got i8",
    );
    assert_error_contains(load("classifier.bias", None, &LoadOptions::new()), "classifier.bias");
    Ok(())
}

#[test]
fn unsupported_settings_are_rejected_by_name() -> Result {
    for (name, key, value) in [
        ("llama", "model_type", json!("mamba")),
        ("llama", "architectures", json!(["LlamaForMultipleChoice"])),
        ("llama", "quantization_config", json!({"quant_method": "awq"})),
        ("llama", "partial_rotary_factor", json!(0.5)),
        ("llama", "hidden_act", json!("xielu")),
        ("llama", "num_hidden_layers", json!(u64::MAX)),
        ("llama", "num_attention_heads", json!(0)),
        ("llama", "num_key_value_heads", json!(3)),
        ("llama", "head_dim", json!(5)),
        ("llama", "attention_dropout", json!("none")),
        ("mistral", "layer_types", json!(["full_attention"])),
        ("gemma3", "layer_types", json!(["full_attention", "linear_attention"])),
        ("mixtral", "num_experts_per_tok", json!(4)),
        ("gpt2", "add_cross_attention", json!(true)),
        ("bert", "position_embedding_type", json!("relative_key")),
        ("bert", "pruned_heads", json!({"0": [1]})),
        ("vit", "patch_size", json!(0)),
        ("resnet", "layer_type", json!("preactivation")),
    ] {
        let directory = tempfile::tempdir()?;
        let config = get_case(name).with_config(json!({key: value})).config;
        fs::write(directory.path().join("config.json"), config.to_string())?;
        assert_error_contains(Pretrained::load(directory.path()), &format!("config.json: `{key}`"));
    }
    let unknown_scaling = LoadOptions::new().config("rope_scaling", json!({"type": "mrope"}));
    assert_error_contains(get_case("llama").load(&unknown_scaling), "`rope_type` must be");
    let text_head = LoadOptions::new().head(Head::TokenClassification);
    assert_error_contains(get_case("vit").load(&text_head), "no head TokenClassification");
    assert_error_contains(Pretrained::load("./no/such/directory"), "a Hub name");
    Ok(())
}
