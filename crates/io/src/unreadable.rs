//! Unsupported tensors in a file. They are recorded separately, so that the others can be loaded.

use std::collections::BTreeMap;

use crate::error::{Error, ErrorKind, Result, with_tensor_context};

/// Maps the name of each unsupported tensor to the reason.
#[derive(Clone, Debug, Default)]
pub(crate) struct UnreadableTensors(pub(crate) BTreeMap<String, String>);

impl UnreadableTensors {
    /// Inserts a successfully read tensor into `readable`, or records it here if it is valid but
    /// unsupported. Any other error means that the file may be corrupt, and is propagated.
    pub(crate) fn record_read_result<T>(
        &mut self,
        name: &str,
        result: Result<T>,
        readable: &mut BTreeMap<String, T>,
    ) -> Result<()> {
        with_tensor_context(name, || {
            if readable.contains_key(name) || self.0.contains_key(name) {
                return Err(Error::invalid(
                    "duplicate tensor name; names must be unique within a file",
                ));
            }
            match result {
                Ok(value) => drop(readable.insert(name.to_owned(), value)),
                Err(error) => {
                    let ErrorKind::Unsupported(reason) = error.kind() else { return Err(error) };
                    self.0.insert(name.to_owned(), reason.clone());
                }
            }
            Ok(())
        })
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, reason)| (name.as_str(), reason.as_str()))
    }

    /// Returns the entry `name` of `readable`, or an error that explains why it is missing.
    pub(crate) fn get_readable<'a, T>(
        &self,
        name: &str,
        readable: &'a BTreeMap<String, T>,
    ) -> Result<&'a T> {
        self.ensure_readable(name)?;
        readable.get(name).ok_or_else(|| Error::no_such_tensor(name, readable.keys()))
    }

    /// Returns an error if the tensor `name` is unreadable.
    pub(crate) fn ensure_readable(&self, name: &str) -> Result<()> {
        with_tensor_context(name, || {
            self.0.get(name).map_or(Ok(()), |reason| Err(Error::unsupported(reason)))
        })
    }

    /// Returns an error if any tensor is unreadable, for operations that would otherwise drop it.
    pub(crate) fn ensure_all_readable(&self) -> Result<()> {
        self.0.keys().try_for_each(|name| self.ensure_readable(name))
    }
}
