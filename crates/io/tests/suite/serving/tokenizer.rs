//! Encoding and decoding with BPE, WordPiece and Unigram, from files and from GGUF metadata.

use serde_json::{Value, json};
use tensor_io::Archive;
use tensor_io::pretrained::{EncodeOptions, EncodedBatch, Message, Side, TextStream, Tokenizer};

use super::{EXPECTED, Result, copy_model_with, get_fixture_path, parse_json};
use crate::assert_error_contains;

#[track_caller]
fn assert_batch_equal(actual: &EncodedBatch, expected: &Value) {
    for (name, tensor) in [
        ("input_ids", &actual.input_ids),
        ("attention_mask", &actual.attention_mask),
        ("token_type_ids", &actual.token_type_ids),
    ] {
        let rows: Vec<Vec<i64>> = parse_json(&expected[name]);
        assert_eq!(tensor.shape()[..], [rows.len(), rows[0].len()], "{name}");
        assert_eq!(tensor.to_vec::<i64>().unwrap(), rows.concat(), "{name}");
    }
}

#[test]
fn encoding_and_decoding_match_transformers() -> Result {
    let texts: Vec<String> = parse_json(&EXPECTED["texts"]);
    let pairs: Vec<(String, String)> = parse_json(&EXPECTED["pairs"]);
    for model in ["llama", "bert", "t5"] {
        let (tokenizer, expected) = (Tokenizer::load(get_fixture_path(model))?, &EXPECTED[model]);
        for (index, text) in texts.iter().enumerate() {
            let ids = tokenizer.encode(text)?;
            assert_eq!(json!(ids), expected["ids"][index], "{model}: {text:?}");
            assert_eq!(tokenizer.decode(&ids)?, expected["decoded"][index], "{model}");
            let mut stream = TextStream::new(&tokenizer, &[]);
            let chunks: Result<String> = ids.iter().map(|&id| Ok(stream.push(&[id])?)).collect();
            assert_eq!(chunks? + &stream.flush()?, expected["decoded"][index], "{model}");
        }
        let options = EncodeOptions::new().truncate(8);
        assert_batch_equal(&tokenizer.encode_batch(&texts, &options)?, &expected["texts"]);
        assert_batch_equal(&tokenizer.encode_batch(&pairs, &options)?, &expected["pairs"]);
    }
    Ok(())
}

#[test]
fn options_select_sides_lengths_and_special_tokens() -> Result {
    let tokenizer = Tokenizer::load(get_fixture_path("bert"))?;
    let encode = |text: &str, options: EncodeOptions| -> Result<Vec<i64>> {
        Ok(tokenizer.encode_batch([text], &options)?.input_ids.to_vec()?)
    };
    let new = EncodeOptions::new;
    assert_eq!(encode("the cat hat", new().truncate(4).truncation_side(Side::Left))?, [2, 6, 7, 3]);
    assert_eq!(encode("cat", new().pad_to_multiple_of(4).padding_side(Side::Left))?, [0, 2, 6, 3]);
    assert_eq!(encode("cat", new().pad_to_multiple_of(8).truncate(5))?, [2, 6, 3, 0, 0]);
    assert_eq!(encode("[SEP]", new().add_special_tokens(false))?, [3]);
    assert_eq!(encode("[SEP]", new().split_special_tokens(true))?, [2, 1, 1, 1, 3]);
    assert_error_contains(encode("cat", new().truncate(2)), "exceed the 2 special tokens, got 2");
    assert_error_contains(encode("cat", new().pad_to_multiple_of(0)), "at least 1, got 0");
    assert_eq!(tokenizer.encode_batch([""; 0], &new())?.input_ids.shape()[..], [0, 0]);
    Ok(())
}

#[test]
fn stored_truncation_and_padding_are_ignored() -> Result {
    let stored = json!({
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 40}, "direction": "Right", "pad_to_multiple_of": null,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>",
        },
    });
    let tokenizer = Tokenizer::load(&copy_model_with("t5", "tokenizer.json", &stored)?)?;
    assert_eq!(json!(tokenizer.encode("The cat sat.")?), EXPECTED["t5"]["ids"][0]);
    Ok(())
}

#[test]
fn invalid_files_are_named() -> Result {
    let load =
        |file, changes| Result::Ok(Tokenizer::load(&copy_model_with("t5", file, &changes)?)?);
    assert_error_contains(load("tokenizer.json", json!({"model": 3})), "tokenizer.json: invalid");
    let invalid_side = load("tokenizer_config.json", json!({"padding_side": "up"}));
    assert_error_contains(invalid_side, "tokenizer_config.json: `padding_side` is invalid");
    assert_error_contains(Tokenizer::load(&tempfile::tempdir()?), "no tokenizer.json");
    Ok(())
}

/// Loads a GGUF vocabulary whose first two tokens are BOS and EOS.
fn load_gguf_tokenizer(vocabulary: &[String], settings: &Value) -> Result<Tokenizer> {
    let token_types: Vec<_> = (0..vocabulary.len()).map(|id| if id < 2 { 3 } else { 1 }).collect();
    let defaults = json!({
        "tokens": vocabulary, "token_type": token_types, "scores": vec![0; vocabulary.len()],
        "bos_token_id": 0, "eos_token_id": 1, "model": "llama",
    });
    let mut archive = Archive::new();
    for (key, value) in [&defaults, settings].into_iter().flat_map(Value::as_object).flatten() {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        archive.metadata_mut().insert(format!("tokenizer.ggml.{key}"), text);
    }
    let template = "{{ bos_token + messages[0].content + eos_token }}";
    archive.metadata_mut().insert("tokenizer.chat_template".into(), template.into());
    let directory = tempfile::tempdir()?;
    archive.save(directory.path().join("model.gguf"))?;
    Ok(Tokenizer::load(directory.path().join("model.gguf"))?)
}

fn join_tokens(vocabulary: &[String], ids: &[u32]) -> String {
    ids.iter().map(|&id| &*vocabulary[id as usize]).collect::<Vec<_>>().join(" ")
}

#[test]
fn gguf_sentencepiece_follows_llama_cpp() -> Result {
    let tokens = "<s> </s> ▁ a b ▁a ▁▁ ▁▁▁".split(' ').map(String::from);
    let vocabulary: Vec<_> =
        tokens.chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).collect();
    for (settings, text, expected) in [
        (json!({}), "ab aé", "<s> ▁a b ▁a <0xC3> <0xA9>"),
        (json!({}), "a</s>a", "<s> ▁a </s> ▁a"),
        (json!({}), "b    b", "<s> ▁ b ▁▁▁ ▁ b"),
        (json!({"add_space_prefix": false}), "ab a", "<s> a b ▁a"),
        (json!({"add_bos_token": false, "add_eos_token": true}), "a", "▁a </s>"),
    ] {
        let ids = load_gguf_tokenizer(&vocabulary, &settings)?.encode(text)?;
        assert_eq!(join_tokens(&vocabulary, &ids), expected);
    }
    let tokenizer = load_gguf_tokenizer(&vocabulary, &json!({}))?;
    let ids = tokenizer.encode_chat(&[Message::user("a<s>")], &Default::default())?;
    assert_eq!(join_tokens(&vocabulary, &ids), "<s> ▁a <0x3C> <0x73> <0x3E> </s>");
    Ok(())
}

#[test]
fn gguf_pre_tokenizers_split_digits_differently() -> Result {
    // GPT-2 spells the printable bytes as themselves, and the other 68 as U+0100 and up.
    let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let vocabulary: Vec<_> =
        ["<s>", "</s>", "11", "1111"].map(String::from).into_iter().chain(bytes).collect();
    let load = |pre_tokenizer| {
        let settings = json!({"model": "gpt2", "pre": pre_tokenizer, "merges": ["1 1", "11 11"]});
        load_gguf_tokenizer(&vocabulary, &settings)
    };
    for (pre_tokenizer, expected) in [
        ("gpt-2", "a Ġ 1111 </s>"),
        ("smollm", "a Ġ 1 1 1 1 </s>"),
        ("qwen2", "a Ġ 1 1 1 1 </s>"),
        ("llama-bpe", "<s> a Ġ 11 1 1 </s>"),
    ] {
        assert_eq!(join_tokens(&vocabulary, &load(pre_tokenizer)?.encode("a 1111</s>")?), expected);
    }
    assert_error_contains(load("other"), "model.gguf: `tokenizer.ggml.pre` must be");
    Ok(())
}
