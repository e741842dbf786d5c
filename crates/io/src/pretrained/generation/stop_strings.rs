//! Ends streamed text at a stop string.

use tensor_graph::pretrained::StopCondition;

use crate::pretrained::Tokenizer;
use crate::{Error, Result};

/// Passes text through, up to the first stop string.
#[derive(Debug)]
pub(super) struct StopFilter {
    stop_strings: Vec<String>,
    /// Text that could be the start of a stop string.
    buffered: String,
    pub(super) has_matched: bool,
}

impl StopFilter {
    pub(super) fn new(stop_strings: Vec<String>) -> Result<Self> {
        if stop_strings.iter().any(String::is_empty) {
            let message =
                format!("`stop_strings` must not have an empty string, got {stop_strings:?}");
            return Err(Error::invalid(message));
        }
        Ok(Self { stop_strings, buffered: String::new(), has_matched: false })
    }

    /// Appends `text`, and returns the text that is now known to precede every stop string.
    pub(super) fn push(&mut self, text: &str, is_last: bool) -> String {
        self.buffered.push_str(text);
        let (buffered, stop_strings) = (&self.buffered, &self.stop_strings);
        let match_start = stop_strings.iter().filter_map(|stop| buffered.find(stop)).min();
        let could_match = |&start: &usize| {
            !is_last && stop_strings.iter().any(|stop| stop.starts_with(&buffered[start..]))
        };
        let end = match_start.or_else(|| buffered.char_indices().map(|x| x.0).find(could_match));
        self.has_matched = match_start.is_some();
        self.buffered.drain(..end.unwrap_or(self.buffered.len())).collect()
    }

    /// Returns the same test on tokens, for beam search, which streams no text.
    pub(super) fn create_condition(&self, tokenizer: &Tokenizer) -> Option<StopCondition> {
        // A token has at least one byte. One more gives the first its leading space.
        let window_len = self.stop_strings.iter().map(String::len).max()? + 1;
        let (stop_strings, tokenizer) = (self.stop_strings.clone(), tokenizer.clone());
        Some(StopCondition::new(move |tokens| {
            let text = tokenizer.decode(&tokens[tokens.len().saturating_sub(window_len)..]);
            text.is_ok_and(|text| stop_strings.iter().any(|stop| text.contains(stop)))
        }))
    }
}
