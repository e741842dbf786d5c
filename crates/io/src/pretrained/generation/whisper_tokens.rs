//! Whisper's prompt: its language, task and timestamp tokens.

use std::collections::BTreeMap;

use tensor_graph::pretrained::TimestampRules;

use crate::error::quote_truncated;
use crate::pretrained::settings::Settings;
use crate::{Error, Result};

/// Each language's code and English name. Fine-tuned models store either.
const LANGUAGE_NAMES: &str = "\
    en:english zh:chinese de:german es:spanish ru:russian ko:korean fr:french ja:japanese \
    pt:portuguese tr:turkish pl:polish ca:catalan nl:dutch ar:arabic sv:swedish it:italian \
    id:indonesian hi:hindi fi:finnish vi:vietnamese he:hebrew uk:ukrainian el:greek ms:malay \
    cs:czech ro:romanian da:danish hu:hungarian ta:tamil no:norwegian th:thai ur:urdu \
    hr:croatian bg:bulgarian lt:lithuanian la:latin mi:maori ml:malayalam cy:welsh sk:slovak \
    te:telugu fa:persian lv:latvian bn:bengali sr:serbian az:azerbaijani sl:slovenian kn:kannada \
    et:estonian mk:macedonian br:breton eu:basque is:icelandic hy:armenian ne:nepali \
    mn:mongolian bs:bosnian kk:kazakh sq:albanian sw:swahili gl:galician mr:marathi pa:punjabi \
    si:sinhala km:khmer sn:shona yo:yoruba so:somali af:afrikaans oc:occitan ka:georgian \
    be:belarusian tg:tajik sd:sindhi gu:gujarati am:amharic yi:yiddish lo:lao uz:uzbek \
    fo:faroese ht:haitian_creole ps:pashto tk:turkmen nn:nynorsk mt:maltese sa:sanskrit \
    lb:luxembourgish my:myanmar bo:tibetan tl:tagalog mg:malagasy as:assamese tt:tatar \
    haw:hawaiian ln:lingala ha:hausa ba:bashkir jw:javanese su:sundanese yue:cantonese";

/// The options of one transcription. Those that are not set come from the model's configuration.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TranscribeOptions {
    language: Option<String>,
    task: Option<String>,
    pub(super) has_timestamps: Option<bool>,
}

impl TranscribeOptions {
    /// Creates options that usually detect the language, and transcribe without timestamps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the spoken language by its code or English name, such as `de` or `german`.
    pub fn language(self, language: &str) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Sets whether the speech is translated to English.
    pub fn translate(self, translates: bool) -> Self {
        Self { task: Some(if translates { "translate" } else { "transcribe" }.into()), ..self }
    }

    /// Sets whether the text is split into timed segments. Audio that is longer than the model's
    /// window always is, because each window starts where the last segment ended.
    #[doc(alias = "return_timestamps")]
    pub fn timestamps(self, has_timestamps: bool) -> Self {
        Self { has_timestamps: Some(has_timestamps), ..self }
    }
}

/// The Whisper keys of `generation_config.json`.
#[derive(Debug)]
pub(super) struct WhisperTokens {
    /// IDs by token, such as `<|de|>`. It is empty for an English-only model.
    languages: BTreeMap<String, u32>,
    tasks: BTreeMap<String, u32>,
    pub(super) timestamp_rules: TimestampRules,
    pub(super) defaults: TranscribeOptions,
    /// The tokens of the older key `forced_decoder_ids`.
    forced_tokens: Vec<u32>,
}

impl WhisperTokens {
    pub(super) fn parse(settings: &Settings) -> Result<Self> {
        let Some(no_timestamps_token_id) = settings.get("no_timestamps_token_id")? else {
            return settings.reject("no_timestamps_token_id", "must be set for a Whisper model");
        };
        let max_initial_timestamp_index = settings.get("max_initial_timestamp_index")?;
        let forced: Vec<(usize, Option<u32>)> =
            settings.get("forced_decoder_ids")?.unwrap_or_default();
        let tokens = Self {
            languages: settings.get("lang_to_id")?.unwrap_or_default(),
            tasks: settings.get("task_to_id")?.unwrap_or_default(),
            timestamp_rules: TimestampRules { no_timestamps_token_id, max_initial_timestamp_index },
            defaults: TranscribeOptions {
                language: settings.get("language")?,
                task: settings.get("task")?,
                has_timestamps: settings.get("return_timestamps")?,
            },
            forced_tokens: forced.into_iter().filter_map(|(_, token)| token).collect(),
        };
        let is_known = |token: &u32| {
            let mut known = tokens.languages.values().chain(tokens.tasks.values());
            *token == no_timestamps_token_id || known.any(|id| id == token)
        };
        if !tokens.forced_tokens.iter().all(is_known) {
            let requirement = "must have only tokens of `lang_to_id` and `task_to_id`";
            return settings.reject("forced_decoder_ids", requirement);
        }
        Ok(tokens)
    }

    /// Returns the choices for each token after the decoder's start token.
    pub(super) fn create_prompt_choices(
        &self,
        options: &TranscribeOptions,
        has_timestamps: bool,
    ) -> Result<Vec<Vec<u32>>> {
        let language = options.language.as_deref().or(self.defaults.language.as_deref());
        let language = language.map(convert_to_language_code);
        let task = options.task.as_deref().or(self.defaults.task.as_deref());
        let mut choices = Vec::new();
        if !self.languages.is_empty() {
            let language = match language {
                Some(code) => {
                    Some(find_token("language", &self.languages, &format!("<|{code}|>"))?)
                }
                None => self.find_forced_token(&self.languages),
            };
            let task = match (task, self.find_forced_token(&self.tasks)) {
                (None, Some(token)) => token,
                _ => find_token("task", &self.tasks, task.unwrap_or("transcribe"))?,
            };
            choices.push(
                language.map_or_else(|| self.languages.values().copied().collect(), |x| vec![x]),
            );
            choices.push(vec![task]);
        } else if language.as_ref().is_some_and(|code| code != "en") || task == Some("translate") {
            return Err(Error::unsupported(format!(
                "the model only transcribes English, got language {language:?} and task {task:?}"
            )));
        }
        choices
            .extend((!has_timestamps).then(|| vec![self.timestamp_rules.no_timestamps_token_id]));
        Ok(choices)
    }

    /// Returns the code of the language token `id`.
    pub(super) fn find_language_code(&self, id: u32) -> Option<String> {
        let (token, _) = self.languages.iter().find(|entry| *entry.1 == id)?;
        Some(convert_to_language_code(token))
    }

    fn find_forced_token(&self, candidates: &BTreeMap<String, u32>) -> Option<u32> {
        candidates.values().copied().find(|id| self.forced_tokens.contains(id))
    }
}

/// Converts a name or a token, such as `German` or `<|de|>`, to its code.
fn convert_to_language_code(language: &str) -> String {
    let name = language.trim_matches(['<', '|', '>']).to_lowercase().replace(' ', "_");
    let mut entries = LANGUAGE_NAMES.split(' ').filter_map(|entry| entry.split_once(':'));
    entries.find(|entry| entry.1 == name).map_or(name, |entry| entry.0.into())
}

fn find_token(option: &str, ids: &BTreeMap<String, u32>, key: &str) -> Result<u32> {
    ids.get(key).copied().ok_or_else(|| {
        let trim = |key: &str| key.trim_matches(['<', '|', '>']).to_owned();
        let expected = ids.keys().map(|key| trim(key)).collect::<Vec<_>>().join(", ");
        let actual = quote_truncated(&trim(key));
        Error::invalid(format!("`{option}` must be one of {expected}, got {actual}"))
    })
}
