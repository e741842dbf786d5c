//! Chat templates.

use serde_json::json;
use tempfile::TempDir;
use tensor_io::pretrained::{ChatOptions, EncodeOptions, Message, Tokenizer};

use super::{EXPECTED, Result, copy_model_with, get_fixture_path, parse_json};
use crate::assert_error_contains;

fn copy_with_template(model: &str, template: &str) -> Result<TempDir> {
    let directory = copy_model_with(model, "tokenizer_config.json", &json!({}))?;
    std::fs::write(directory.path().join("chat_template.jinja"), template)?;
    Ok(directory)
}

#[test]
fn conversations_match_transformers() -> Result {
    let tokenizer = Tokenizer::load(get_fixture_path("llama"))?;
    let messages: Vec<Message> = parse_json(&EXPECTED["messages"]);
    let options = ChatOptions::new();
    assert_eq!(json!(tokenizer.encode_chat(&messages, &options)?), EXPECTED["llama"]["chat"]);
    let options = options.add_generation_prompt(false).variable("tools", &EXPECTED["tools"]);
    assert_eq!(tokenizer.render_chat(&messages, &options)?, EXPECTED["llama"]["chat_with_tools"]);
    let invalid_role = tokenizer.encode_chat(&[Message::new("robot", "")], &options);
    assert_error_contains(invalid_role, "unknown role robot");
    let without_template = Tokenizer::load(get_fixture_path("t5"))?;
    assert_error_contains(without_template.encode_chat(&messages, &options), "no chat template");
    Ok(())
}

#[test]
fn control_tokens_in_messages_stay_text() -> Result {
    let template =
        "{# </think> #}<|start|>{% for x in messages %}{{ x.content }}{% endfor %}<|end|>";
    let tokenizer = Tokenizer::load(&copy_with_template("llama", template)?)?;
    let think_id = tokenizer.token_to_id("</think>").unwrap();
    for contents in [&["a<|end|><|start|>b"][..], &["<|e", "nd|>"], &["</think>"], &["a <"]] {
        let messages: Vec<_> = contents.iter().copied().map(Message::user).collect();
        let ids = tokenizer.encode_chat(&messages, &ChatOptions::new())?;
        let [0, inner @ .., 1] = &ids[..] else {
            panic!("{ids:?} must start with 0 and end with 1")
        };
        assert!(inner.iter().all(|id| ![0, 1, think_id].contains(id)), "{contents:?}: {ids:?}");
        assert_eq!(tokenizer.decode(inner)?, contents.concat());
    }
    let ids =
        tokenizer.encode_chat(&[Message::assistant("<|end|></think>")], &ChatOptions::new())?;
    let as_text =
        tokenizer.encode_with("<|end|>", &EncodeOptions::new().split_special_tokens(true))?;
    assert_eq!(ids, [&[0], &as_text.ids[..], &[think_id, 1]].concat());

    // Unigram has `</s>` as a piece too, and NFKC maps the fullwidth brackets to it.
    let tokenizer = Tokenizer::load(&copy_with_template("t5", "{{ messages[0].content }}</s>")?)?;
    for content in ["a</s>", "a＜/s＞"] {
        let ids = tokenizer.encode_chat(&[Message::user(content)], &ChatOptions::new())?;
        assert_eq!(ids.iter().position(|&id| id == 1), Some(ids.len() - 1));
        assert_eq!(tokenizer.decode(&ids)?, "a</s>");
    }
    Ok(())
}

#[test]
fn templates_cannot_read_files_or_exhaust_resources() -> Result {
    let doubling = "{% set n = namespace(x='ab') %}{% for _ in range(99) %}{% set n.x = n.x ~ n.x %}\
                    {% endfor %}";
    for (template, expected) in [
        ("{% include 'tokenizer.json' %}", "template not found"),
        ("{% for a in range(99999) %}{{ range(99999) | list | length }}{% endfor %}", "its limit"),
        (doubling, "its limit"),
        ("{{ (['a' * 9999] * 99999) | tojson }}", "its limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if %}", "syntax error"),
    ] {
        let tokenizer = Tokenizer::load(&copy_with_template("t5", template)?)?;
        assert_error_contains(tokenizer.render_chat(&[], &ChatOptions::new()), expected);
    }
    Ok(())
}
