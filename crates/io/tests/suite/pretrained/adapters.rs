//! LoRA adapters and PEFT's files.

use serde_json::json;
use tensor_io::pretrained::{LoraOptions, Storage};

use super::*;
use crate::assert_error_contains;

/// Returns the adapter of the case `name`, with that case's inputs.
fn get_adapter_case(name: &str) -> Case {
    let case = get_case(name);
    Case { inputs: case.inputs, ..*case.adapter.unwrap() }
}

fn save_adapter(adapter: &Case) -> Result<TempDir> {
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("adapter_config.json"), adapter.config.to_string())?;
    adapter.create_weights().save(directory.path().join("adapter_model.safetensors"))?;
    Ok(directory)
}

#[test]
fn adapters_match_peft_when_loaded_saved_and_merged() -> Result {
    let gguf = gguf::save_gguf(json!({"rope.scale_linear": 4}), None)?;
    for (name, base) in [
        ("linear_rope", Pretrained::load(&gguf)?),
        ("gpt2", get_case("gpt2").load(&LoadOptions::new().storage(Storage::AsStored))?),
        ("bert", get_case("bert").load(&LoadOptions::new())?),
    ] {
        let (adapter, mut adapted) = (get_adapter_case(name), base.clone());
        adapted.load_adapters(save_adapter(&adapter)?.path())?;
        assert_close(&adapter.compute(&adapted, true)?, &adapter.expected, 1e-4);

        let (directory, mut reloaded) = (tempfile::tempdir()?, base.clone());
        adapted.save_adapters(directory.path())?;
        let saved = Archive::load(directory.path().join("adapter_model.safetensors"))?;
        assert_same_tensors(&saved, &adapter.create_weights());
        reloaded.load_adapters(directory.path())?;
        reloaded.merge_adapters()?;
        assert_eq!(reloaded.params.len(), base.params.len());
        adapter.assert_output(&reloaded);
    }
    Ok(())
}

#[test]
fn training_over_quantized_weights_changes_only_the_adapters() -> Result {
    let case = loading::get_wide_case("llama");
    let directory = case.save()?;
    let mut tuned =
        LoadOptions::new().storage(Storage::Quantized(Scheme::Q4_0)).load(directory.path())?;
    let layers = tuned.add_lora(&LoraOptions::new(2).pattern("v_proj|lm_head"))?;
    assert_eq!(layers, ["model.layers.0.self_attn.v_proj", "lm_head"]);

    let g = Graph::new();
    g.set_mode(Mode::Train);
    let mut inputs = create_token_inputs(&g, &[[3, 1, 4, 1, 5]]);
    inputs.labels = inputs.input_ids;
    let loss = tuned.model.forward(inputs)?.loss.unwrap();
    let gradients = Gradients::of(loss, &tuned.params)?;
    assert_eq!(gradients.weights().len(), 4);
    let update = Adam::new(0.02).apply(gradients, &mut tuned.params)?;
    let mut runner = g.program([loss]).with(update).compile()?.runner();
    let losses = [(); 5]
        .map(|()| runner.step(&mut tuned.params, NO_INPUTS).unwrap()[0].item::<f32>().unwrap());
    assert!(losses[4] < 0.9 * losses[0], "{losses:?}");

    // Merging into the tied head must leave the embedding unchanged.
    let expected = case.compute(&tuned, false)?;
    tuned.save(directory.path())?;
    assert_eq!(read_json(directory.path().join("config.json"))?["tie_word_embeddings"], false);
    assert_close(&case.compute(&Pretrained::load(directory.path())?, false)?, &expected, 1e-4);
    tuned.merge_adapters()?;
    assert!(tuned.params.iter().all(|param| !param.name().contains("lora_")));
    Ok(())
}

#[test]
fn invalid_adapters_are_rejected_and_change_nothing() -> Result {
    let mut bert = get_case("bert").load(&LoadOptions::new())?;
    let param_count = bert.params.len();
    assert_error_contains(bert.add_lora(&LoraOptions::new(2).pattern("q_proj")), r#""query""#);
    assert_error_contains(bert.add_lora(&LoraOptions::new(2).pattern("(")), "is invalid");
    assert_error_contains(bert.add_lora(&LoraOptions::new(0)), "`rank` must be at least 1");
    assert_error_contains(bert.save_adapters("unused"), "no adapters");

    let adapter = get_adapter_case("bert");
    let without = |part: &str| {
        let mut adapter = adapter.clone();
        adapter.tensors.retain(|name, _| !name.contains(part));
        adapter
    };
    for (adapter, expected) in [
        (adapter.clone().with_config(json!({"use_dora": true})), "`use_dora`"),
        (adapter.clone().with_config(json!({"init_lora_weights": "pissa"})), "`init_lora_weights`"),
        (get_adapter_case("gpt2"), "matches no weight"),
        (without("lora_A"), "lora_B.weight` is missing"),
        (without("lora_B"), "has no matching lora_B"),
    ] {
        assert_error_contains(bert.load_adapters(save_adapter(&adapter)?.path()), expected);
    }
    assert_eq!(bert.params.len(), param_count);
    assert_eq!(bert.params.kind("bert.embeddings.LayerNorm.bias"), Some(ParamKind::Trainable));
    Ok(())
}
