//! Differences between an archive and the model that it is loaded into.

use std::fmt;

use tensor_core::find_closest_name;

use crate::error::quote_truncated;

/// How the tensors of an archive differ from the parameters of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias = "IncompatibleKeys")]
pub struct Mismatch {
    pub(crate) missing: Vec<String>,
    pub(crate) unexpected: Vec<String>,
    /// Each name, with a description of the actual and expected types.
    pub(crate) misshapen: Vec<(String, String)>,
}

impl Mismatch {
    /// Returns the names of the parameters that are missing from the archive.
    #[doc(alias = "missing_keys")]
    pub fn missing(&self) -> impl ExactSizeIterator<Item = &str> {
        self.missing.iter().map(String::as_str)
    }

    /// Returns the names of the tensors for which the model has no parameter.
    #[doc(alias = "unexpected_keys")]
    pub fn unexpected(&self) -> impl ExactSizeIterator<Item = &str> {
        self.unexpected.iter().map(String::as_str)
    }

    /// Returns the names of the tensors whose shape or dtype is incompatible with their parameter.
    #[doc(alias = "mismatched_keys")]
    pub fn misshapen(&self) -> impl ExactSizeIterator<Item = &str> {
        self.misshapen.iter().map(|(name, _)| name.as_str())
    }

    /// Returns whether the archive matches the model exactly.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let misshapen = self
            .misshapen
            .iter()
            .map(|(name, types)| format!("{} ({types})", quote_truncated(name)));
        let lists: [(_, Vec<_>); 3] = [
            ("missing", self.missing().map(quote_truncated).collect()),
            ("unexpected", self.unexpected().map(quote_truncated).collect()),
            ("mismatched", misshapen.collect()),
        ];
        let lists = lists.iter().filter(|(_, names)| !names.is_empty());
        let parts: Vec<_> =
            lists.map(|(category, names)| format!("{category} {}", names.join(", "))).collect();
        f.write_str(&parts.join("; "))?;
        let Some(missing) = self.missing().next() else { return Ok(()) };
        find_closest_name(missing, self.unexpected()).map_or(Ok(()), |closest| {
            let [missing, closest] = [missing, closest].map(quote_truncated);
            write!(f, "; the closest name to {missing} is {closest}")
        })
    }
}
