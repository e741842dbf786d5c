//! The forward and backward passes of each family.

use serde_json::json;
use tensor_graph::pretrained::DecodeStep;

use super::*;
use crate::assert_error_contains;

macro_rules! test_cases {
    ($($name:ident),*) => {
        mod matches_transformers {
            $(#[test]
            fn $name() -> super::Result {
                super::compare_with_transformers(stringify!($name))
            })*
        }
    };
}

#[rustfmt::skip]
test_cases!(
    llama, linear_rope, dynamic_rope, yarn_rope, llama3_rope, proportional_rope, mistral, qwen2,
    smollm3, phi3, gemma3, mixtral, qwen3_moe, gpt2, bert, roberta, distilbert, t5, gated_t5,
    whisper, vit, dinov2, resnet
);

/// Compares the output, loss and gradient norm, and the tensors of the saved model.
fn compare_with_transformers(name: &str) -> Result {
    let (case, output_directory) = (get_case(name), tempfile::tempdir()?);
    let directory = case.save()?;
    let pretrained = Pretrained::load(directory.path())?;
    assert_close(&case.compute(&pretrained, true)?, &case.expected, 1e-4);
    assert_eq!((pretrained.initialized_weights(), pretrained.unused_weights()), (&[][..], &[][..]));

    pretrained.save(output_directory.path())?;
    let saved = Archive::load(output_directory.path().join("model.safetensors"))?;
    let floats = saved.iter().filter(|(name, _)| !name.ends_with("num_batches_tracked"));
    assert_same_tensors(
        &floats.map(|(name, x)| (name, x.clone())).collect(),
        &case.create_weights(),
    );
    Ok(())
}

#[test]
fn cached_decoding_equals_the_forward_pass() -> Result {
    const TOKENS: [i64; 6] = [1, 5, 9, 2, 6, 5];
    for name in ["gemma3", "t5", "whisper"] {
        let case = get_case(name);
        let Pretrained { model, mut params, .. } = case.load(&LoadOptions::new())?;
        let layout = model.cache_layout()?;
        let shape = [2, layout.kv_heads, 8, layout.head_dim];
        let cache = KeyValueCache::new(&mut params, "cache", layout.layer_count, shape)?;

        let g = Graph::new();
        g.set_mode(Mode::Evaluate);
        let mut inputs = create_token_inputs(&g, &[TOKENS; 2]);
        let mut cross_attention = Vec::new();
        if model.is_encoder_decoder() {
            inputs = Inputs { decoder_input_ids: inputs.input_ids, ..Inputs::default() };
            for (name, tensor) in case.create_inputs().iter().filter(|input| input.0 != "labels") {
                inputs.set(name, g.constant(tensor))?;
            }
            cross_attention = model.encode(inputs)?;
        }
        let all_logits = model.forward(inputs)?.logits.unwrap();
        let tokens = g.input("tokens", I64, shape![2, "time"]);
        let logits = model.decode(DecodeStep {
            tokens,
            positions: cache.positions(&g, tokens.dim(1)),
            cache: &cache,
            cross_attention: &cross_attention,
            encoder_mask: inputs.attention_mask,
        })?;
        let mut runner = g.program([logits, all_logits]).with(g.assignments()).compile()?.runner();
        for start in [0, 3] {
            let chunk = Tensor::from_vec(TOKENS[start..][..3].repeat(2), [2, 3])?;
            let outputs = runner.step(&mut params, [("tokens", &chunk)])?;
            let expected = outputs[1].narrow(1, start + 2, 1)?.to_vec()?;
            assert_close(&outputs[0].to_vec()?, &expected, 1e-4);
        }
    }
    Ok(())
}

#[test]
fn training_mode_applies_each_configured_dropout() -> Result {
    let no_dropout = json!({"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0});
    for key in ["none", "hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"]
    {
        let case = get_case("bert").with_config(no_dropout.clone());
        let Pretrained { model, params, .. } = case.load(&LoadOptions::new().config(key, 0.5))?;
        let g = Graph::eager(&params);
        let [evaluation, training] = [Mode::Evaluate, Mode::Train].map(|mode| {
            g.set_mode(mode);
            let outputs = model.forward(create_token_inputs(&g, &[[3, 1, 4, 1]])).unwrap();
            outputs.logits.unwrap().value().unwrap().to_vec::<f32>().unwrap()
        });
        assert_eq!(evaluation == training, key == "none", "{key}");
    }
    Ok(())
}

#[test]
fn float_labels_select_regression_and_multi_label_losses() -> Result {
    for labels in [&["score"][..], &["a", "b"]] {
        let options = LoadOptions::new().labels(labels.iter().copied());
        let Pretrained { model, params, .. } = get_case("bert").load(&options)?;
        let g = Graph::eager(&params);
        g.set_mode(Mode::Evaluate);
        let mut inputs = create_token_inputs(&g, &[[3, 1, 4]]);
        inputs.labels = Some(g.ones(F32, [1, labels.len()]));
        let outputs = model.forward(inputs)?;
        let expected = match outputs.logits.unwrap().value()?.to_vec::<f32>()?[..] {
            [score] => (score - 1.0).powi(2),
            ref logits => logits.iter().map(|x| (-x).exp().ln_1p() / 2.0).sum(),
        };
        assert_close(&[outputs.loss.unwrap().value()?.item()?], &[expected], 1e-5);
    }
    Ok(())
}

#[test]
fn invalid_inputs_are_rejected_by_name() -> Result {
    let Pretrained { model, .. } = get_case("qwen2").load(&LoadOptions::new())?;
    let g = Graph::new();
    let valid = create_token_inputs(&g, &[[3, 1, 4]]);
    assert_error_contains(model.forward(Inputs::default()), "input `input_ids` is missing");
    assert_error_contains(model.declare_inputs(&g, ["tokens"]), "no input `tokens`");
    assert_error_contains(model.declare_inputs(&g, ["pixel_values"]), "takes `input_ids`");
    let short_mask = Inputs { attention_mask: Some(g.ones(I64, [1, 1])), ..valid };
    assert_error_contains(model.forward(short_mask), "`attention_mask` must have shape (1,3)");
    assert_error_contains(model.forward(Inputs { labels: valid.input_ids, ..valid }), "Head::None");
    assert_error_contains(model.cache_layout(), "its head must be LanguageModel");
    Ok(())
}
