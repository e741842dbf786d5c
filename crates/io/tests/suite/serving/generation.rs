//! Text generation and continuous batching.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use tensor_io::pretrained::{
    FinishReason, Generation, GenerationConfig, Generator, GeneratorOptions, Message, Pretrained,
};

use super::{EXPECTED, Result, copy_model_with, get_fixture_path, parse_json};
use crate::assert_error_contains;

struct Case {
    prompt: String,
    config: GenerationConfig,
    expected_tokens: Vec<u32>,
}

/// Returns the configuration of `model` with `changes` to its generation_config.json.
fn load_config(model: &str, changes: &Value) -> Result<GenerationConfig> {
    Ok(Generator::load(&copy_model_with(model, "generation_config.json", changes)?)?.config)
}

fn load_cases(model: &str, key: &str) -> Result<Vec<Case>> {
    let load_case = |case: &Value| {
        let (prompt, expected_tokens) = (parse_json(&case["prompt"]), parse_json(&case["tokens"]));
        Ok(Case { prompt, config: load_config(model, &case["config"])?, expected_tokens })
    };
    EXPECTED[model][key].as_array().unwrap().iter().map(load_case).collect()
}

/// Submits one case before each step, and a request that is cancelled with it.
fn assert_staggered_batch_matches(generator: &mut Generator, cases: &[Case]) -> Result {
    let (mut remaining, mut running, mut cancelled) = (cases.iter(), HashMap::new(), None);
    while !remaining.as_slice().is_empty() || !generator.is_idle() {
        cancelled.take().into_iter().for_each(|request| generator.cancel(request));
        if let Some(case) = remaining.next() {
            cancelled = Some(generator.submit("cancelled")?);
            let request = generator.submit_with(&case.prompt, case.config.clone())?;
            running.insert(request, (case, String::new()));
        }
        for event in generator.step()? {
            let Some((case, text)) = running.get_mut(&event.request) else { continue };
            *text += &event.text;
            if let Some(generation) = event.result.transpose()? {
                assert_eq!(generation.tokens, case.expected_tokens, "{:?}", case.config);
                assert_eq!(*text, generation.text);
                running.remove(&event.request);
            }
        }
    }
    assert!(running.is_empty());
    Ok(())
}

#[test]
fn tokens_match_transformers_alone_and_in_a_batch() -> Result {
    for model in ["llama", "t5"] {
        let (mut generator, cases) =
            (Generator::load(get_fixture_path(model))?, load_cases(model, "cases")?);
        for case in &cases {
            generator.config = case.config.clone();
            assert_eq!(
                generator.generate(&case.prompt)?.tokens,
                case.expected_tokens,
                "{:?}",
                case.config
            );
        }
        generator.config.num_beams = 1;
        assert_staggered_batch_matches(&mut generator, &cases)?;
    }
    Ok(())
}

#[test]
fn the_cache_grows_during_prefill_and_decoding() -> Result {
    let mut cases = load_cases("llama", "long_cases")?;
    let mut generator = Generator::load(get_fixture_path("llama"))?;
    assert_staggered_batch_matches(&mut generator, &cases[..1])?;
    cases.reverse();
    assert_staggered_batch_matches(&mut Generator::load(get_fixture_path("llama"))?, &cases)
}

#[test]
fn sampling_follows_the_distribution_of_transformers() -> Result {
    const SAMPLE_COUNT: u64 = 400;
    let mut generator = Generator::load(get_fixture_path("llama"))?;
    for case in EXPECTED["llama"]["sampling"].as_array().unwrap() {
        let config = load_config("llama", &case["config"])?;
        generator.config = GenerationConfig { do_sample: true, max_new_tokens: Some(1), ..config };
        let mut counts = BTreeMap::<u32, f64>::new();
        for generation in generator.generate_batch((0..SAMPLE_COUNT).map(|_| &[70])) {
            *counts.entry(generation?.tokens[0]).or_default() += 1.0;
        }
        let probabilities: BTreeMap<u32, f64> = parse_json(&case["probabilities"]);
        assert!(counts.keys().eq(probabilities.keys()), "{counts:?} for {case}");
        for (token, probability) in probabilities {
            let expected = probability * SAMPLE_COUNT as f64;
            let deviation = (expected * (1.0 - probability)).sqrt();
            assert!((counts[&token] - expected).abs() < 4.0 * deviation, "{counts:?} for {case}");
        }
    }
    Ok(())
}

#[test]
fn a_seed_gives_the_same_samples_in_any_batch() -> Result {
    let mut generator = Generator::load(get_fixture_path("llama"))?;
    let mut cases = Vec::new();
    for (seed, top_k) in [(1, 50), (2, 50), (1, 0), (3, 2)] {
        let (seed, max_new_tokens) = (Some(seed), Some(8));
        let config =
            GenerationConfig { do_sample: true, seed, top_k, max_new_tokens, ..Default::default() };
        generator.config = config.clone();
        let expected_tokens = generator.generate("the")?.tokens;
        cases.push(Case { prompt: "the".into(), config, expected_tokens });
    }
    assert_ne!(cases[0].expected_tokens, cases[1].expected_tokens);
    assert_staggered_batch_matches(&mut generator, &cases)
}

#[test]
fn stop_strings_end_the_stream_and_are_withheld() -> Result {
    let mut generator = Generator::load(get_fixture_path("t5"))?;
    for Case { prompt, config, expected_tokens } in
        load_cases("t5", "cases")?.into_iter().step_by(3)
    {
        let text = generator.tokenizer().decode(&expected_tokens)?;
        let stop_string = &text[3..6];
        generator.config =
            GenerationConfig { stop_strings: vec![stop_string.into(), "zz".into()], ..config };
        let mut chunks = generator.stream(&prompt)?;
        let streamed = chunks.by_ref().collect::<tensor_io::Result<String>>()?;
        let Generation { text: whole, tokens, finish_reason, .. } = chunks.finish()?;
        assert_eq!(streamed, text[..text.find(stop_string).unwrap()]);
        assert_eq!((whole, finish_reason), (streamed, FinishReason::Stop));
        assert!(tokens.len() < expected_tokens.len() && expected_tokens.starts_with(&tokens));
    }
    drop(generator.stream("dropped")?);
    assert!(generator.is_idle());
    Ok(())
}

#[test]
fn overflow_and_failure_affect_only_their_request() -> Result {
    let model = Pretrained::load(get_fixture_path("llama"))?;
    let mut generator =
        Generator::new(&model, GeneratorOptions::new().context_length(16).max_batch_size(3))?;
    let case = load_cases("llama", "cases")?.remove(0);
    generator.config = case.config.clone();
    let all_suppressed = GenerationConfig { suppress_tokens: (0..999).collect(), ..case.config };
    let failing = generator.submit_with("a", all_suppressed)?;
    let results =
        generator.generate_batch([&"x".repeat(13), &"x".repeat(16), &case.prompt, &String::new()]);
    let [Ok(overflowed), too_long, Ok(unaffected), empty] = &results[..] else {
        panic!("{results:?}")
    };
    assert_eq!((overflowed.tokens.len(), overflowed.finish_reason), (3, FinishReason::ContextFull));
    assert_error_contains(too_long.as_ref(), "context length of 16 tokens, got 16");
    assert_eq!(
        (&unaffected.tokens, unaffected.finish_reason),
        (&case.expected_tokens, FinishReason::Length)
    );
    assert_error_contains(empty.as_ref(), "at least 1 token");
    let event = generator.step()?.remove(0);
    assert_eq!(event.request, failing);
    assert_error_contains(event.result.unwrap(), "all tokens are suppressed");
    Ok(())
}

#[test]
fn messages_go_through_the_chat_template() -> Result {
    let mut generator = Generator::load(get_fixture_path("llama"))?;
    generator.config.max_new_tokens = Some(4);
    let (messages, ids): (Vec<Message>, Vec<u32>) =
        (parse_json(&EXPECTED["messages"]), parse_json(&EXPECTED["llama"]["chat"]));
    assert_eq!(generator.generate(&messages)?.tokens, generator.generate(&ids)?.tokens);
    generator.config.max_new_tokens = Some(0);
    assert!(generator.generate(&messages)?.tokens.is_empty());
    Ok(())
}

#[test]
fn invalid_and_unimplemented_settings_are_named() -> Result {
    load_config("llama", &json!({"typical_p": 1.0, "num_beam_groups": 1, "use_cache": false}))?;
    for (key, value) in
        [("typical_p", json!(0.9)), ("dola_layers", json!("low")), ("top_k", json!(-1))]
    {
        let result = load_config("llama", &json!({key: value}));
        assert_error_contains(result, &format!("generation_config.json: `{key}` is"));
    }
    let mut generator = Generator::load(get_fixture_path("llama"))?;
    let new = GenerationConfig::default;
    for (config, expected) in [
        (GenerationConfig { temperature: f64::NAN, ..new() }, "`temperature`"),
        (GenerationConfig { top_p: 0.0, ..new() }, "`top_p`"),
        (GenerationConfig { num_beams: 17, ..new() }, "at most `max_batch_size` 16, got 17"),
        (GenerationConfig { num_beams: 2, do_sample: true, ..new() }, "beam sampling"),
        (GenerationConfig { max_length: Some(1), ..new() }, "`max_length`"),
        (GenerationConfig { stop_strings: vec![String::new()], ..new() }, "`stop_strings`"),
    ] {
        assert_error_contains(generator.submit_with("a", config), expected);
    }
    assert_error_contains(generator.submit(&[9999]), "vocabulary size 265, got 9999");
    assert!(generator.is_idle());
    Ok(())
}
