//! Serialization shared by checkpoint records: bincode encoding and tables of stable names.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Returns the name under which `value` is stored.
pub(crate) fn to_stored_name<T: PartialEq + Debug>(
    names: &[(T, &'static str)],
    value: T,
) -> Result<&'static str> {
    let entry = names.iter().find(|(candidate, _)| *candidate == value).map(|(_, name)| *name);
    entry.ok_or_else(|| {
        Error::unsupported(format!(
            "{value:?} cannot be stored: the file format has no name for it"
        ))
    })
}

/// Returns the value that is stored as `name`.
pub(crate) fn from_stored_name<T: Copy>(names: &[(T, &str)], name: &str) -> Result<T> {
    let entry = names.iter().find(|(_, candidate)| *candidate == name).map(|(value, _)| *value);
    entry.ok_or_else(|| Error::unknown(name))
}

pub(crate) fn encode_record(record: &impl Serialize) -> Result<Vec<u8>> {
    bincode::serde::encode_to_vec(record, bincode::config::standard()).map_err(Error::invalid)
}

pub(crate) fn decode_record<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    match bincode::serde::borrow_decode_from_slice(bytes, bincode::config::standard()) {
        Ok((record, len)) if len == bytes.len() => Ok(record),
        Ok((_, len)) => Err(Error::invalid(format!(
            "a record has {} trailing bytes, expected none",
            bytes.len() - len
        ))),
        Err(error) => Err(Error::invalid(format!("a record cannot be decoded: {error}"))),
    }
}
