//! Suggestions for misspelled names.

/// The minimum similarity of a suggestion: the fraction of its characters that need no edit.
const MIN_SIMILARITY: f64 = 0.5;
/// Edit distance takes quadratic time, so longer names are not compared.
const MAX_NAME_BYTES: usize = 256;

/// Returns the candidate that is most similar to `name`, unless none is similar.
pub fn find_closest_name<'a>(
    name: &str,
    candidates: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    // A name that differs only by a module prefix is the best match.
    let has_extra_prefix = |long: &str, short: &str| {
        long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'))
    };
    let score = |candidate: &str| {
        let is_suffix = has_extra_prefix(name, candidate) || has_extra_prefix(candidate, name);
        strsim::normalized_levenshtein(name, candidate) + f64::from(is_suffix)
    };
    candidates
        .filter(|candidate| name.len().max(candidate.len()) <= MAX_NAME_BYTES)
        .map(|candidate| (score(candidate), candidate))
        .filter(|&(score, _)| score >= MIN_SIMILARITY)
        .min_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)))
        .map(|(_, candidate)| candidate)
}
