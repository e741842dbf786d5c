//! The keys that describe a model's head: its class and its labels.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use tensor_graph::pretrained::Head;
use tensor_graph::pretrained::config::ProblemType;

use super::find_family;
use crate::error::{Error, Result};
use crate::pretrained::settings::Settings;

const MAX_LABEL_COUNT: usize = 1 << 22;

/// The end of each known class name. The first match applies.
const CLASS_SUFFIXES: [(&str, Head); 11] = [
    ("ForSequenceClassification", Head::SequenceClassification),
    ("ForAudioClassification", Head::SequenceClassification),
    ("ForTokenClassification", Head::TokenClassification),
    ("ForQuestionAnswering", Head::QuestionAnswering),
    ("ForImageClassification", Head::ImageClassification),
    ("ForCausalLM", Head::LanguageModel),
    ("ForMaskedLM", Head::LanguageModel),
    ("ForConditionalGeneration", Head::LanguageModel),
    ("BertForPreTraining", Head::LanguageModel),
    ("LMHeadModel", Head::LanguageModel),
    ("Model", Head::None),
];

/// Classes that have a known suffix, but another structure.
const UNSUPPORTED_CLASSES: [&str; 2] = ["GPT2DoubleHeadsModel", "WhisperForCausalLM"];

/// Returns the name of transformers' class of the model, or an empty string.
pub(super) fn read_class(config: &Settings) -> Result<String> {
    let classes: Option<Vec<String>> = config.get("architectures")?;
    Ok(classes.into_iter().flatten().next().unwrap_or_default())
}

/// Returns the head of the class in `architectures`. Without a class, a model that can generate
/// text has a language modeling head, and others have none.
pub(in crate::pretrained) fn read_head(config: &Settings) -> Result<Head> {
    let class = read_class(config)?;
    if class.is_empty() {
        let generates =
            find_family(config)?.language_model_suffix.is_some_and(|x| x != "ForMaskedLM");
        return Ok(if generates { Head::LanguageModel } else { Head::None });
    }
    match CLASS_SUFFIXES.iter().find(|(suffix, _)| class.ends_with(suffix)) {
        Some(&(_, head)) if !UNSUPPORTED_CLASSES.contains(&&*class) => Ok(head),
        _ => config.reject(
            "architectures",
            "has a head that is not implemented; select another with `LoadOptions::head`",
        ),
    }
}

pub(super) fn set_class(config: &mut Settings, head: Head) -> Result<()> {
    let family = find_family(config)?;
    let suffix = match (head, family.model_type) {
        (Head::LanguageModel, _) => family.language_model_suffix,
        (Head::SequenceClassification, "whisper") => Some("ForAudioClassification"),
        _ => CLASS_SUFFIXES.iter().find(|entry| entry.1 == head).map(|entry| entry.0),
    };
    let Some(suffix) = suffix else {
        return config.reject("model_type", format_args!("must have the head {head:?}"));
    };
    let class = format!("{}{suffix}", family.class_prefix);
    config.set("architectures", [class.replace("TextForCausalLM", "ForCausalLM")]);
    Ok(())
}

/// Changes `config` to have the given `head` and `labels`. Labels alone select a classification
/// head. Returns whether the head may differ from the checkpoint's.
pub(in crate::pretrained) fn select_head(
    config: &mut Settings,
    head: Option<Head>,
    labels: Option<&[String]>,
) -> Result<bool> {
    let is_for_images = find_family(config)?.language_model_suffix.is_none();
    let (stored_head, stored_labels) = (read_head(config), read_labels(config)?);
    let head = match (head, labels, &stored_head) {
        (Some(head), ..) => head,
        (None, None, _) => read_head(config)?,
        (None, Some(_), Ok(Head::TokenClassification)) => Head::TokenClassification,
        (None, Some(_), _) if is_for_images => Head::ImageClassification,
        (None, Some(_), _) => Head::SequenceClassification,
    };
    let changes_head = stored_head.ok() != Some(head);
    if changes_head || read_class(config)?.is_empty() {
        set_class(config, head)?;
    }
    let Some(labels) = labels.filter(|labels| *labels != stored_labels) else {
        return Ok(changes_head);
    };
    if labels.is_empty() || BTreeSet::from_iter(labels).len() < labels.len() {
        return Err(Error::invalid(format!(
            "`labels` must have at least one name and no duplicates, got {labels:?}"
        )));
    }
    let entries = || labels.iter().enumerate();
    config.set("id2label", Map::from_iter(entries().map(|(id, x)| (id.to_string(), json!(x)))));
    config.set("label2id", Map::from_iter(entries().map(|(id, x)| (x.clone(), Value::from(id)))));
    config.values.retain(|key, _| key != "num_labels" && key != "problem_type");
    Ok(changes_head || labels.len() != stored_labels.len())
}

/// Returns the name of each class.
pub(in crate::pretrained) fn read_labels(config: &Settings) -> Result<Vec<String>> {
    let Some(labels) = config.get::<BTreeMap<usize, Value>>("id2label")? else {
        let config = config.with_defaults(json!({"num_labels": 2}));
        let count = config.require_in_range("num_labels", 0, MAX_LABEL_COUNT)?;
        return Ok((0..count).map(|id| format!("LABEL_{id}")).collect());
    };
    config.check("id2label", labels.keys().copied().eq(0..labels.len()), "must count up from 0")?;
    let to_text = |label: Value| label.as_str().map_or_else(|| label.to_string(), String::from);
    Ok(labels.into_values().map(to_text).collect())
}

pub(super) fn read_problem_type(config: &Settings) -> Result<Option<ProblemType>> {
    match config.get::<String>("problem_type")?.as_deref() {
        None => Ok(None),
        Some("regression") => Ok(Some(ProblemType::Regression)),
        Some("single_label_classification") => Ok(Some(ProblemType::SingleLabel)),
        Some("multi_label_classification") => Ok(Some(ProblemType::MultiLabel)),
        Some(_) => config.reject(
            "problem_type",
            "must be regression, single_label_classification or multi_label_classification",
        ),
    }
}
