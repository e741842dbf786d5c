//! Typed access to the keys of a JSON configuration file.

use std::fmt::Display;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Source;
use crate::error::with_file_context;
use crate::{Error, Result};

/// The length to which an error message truncates a value.
const MAX_VALUE_CHARACTERS: usize = 80;

/// The keys of a configuration file. Its errors name the file, the key and the value.
#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) path: PathBuf,
    pub(super) values: Map<String, Value>,
}

impl Settings {
    /// Reads the file `name`, if `source` has it.
    pub(super) fn read(source: &Source, name: &str) -> Result<Option<Self>> {
        let Some(json) = source.read_json(name)? else { return Ok(None) };
        let path = source.get_file(name)?;
        match json {
            Value::Object(values) => Ok(Some(Self { path, values })),
            _ => with_file_context(&path, || Err(Error::invalid("expected a JSON object"))),
        }
    }

    pub(super) fn read_or_empty(source: &Source, name: &str) -> Result<Self> {
        Ok(Self::read(source, name)?.unwrap_or_default())
    }

    /// Reads `preprocessor_config.json`, or else the section `kind` of `processor_config.json`.
    pub(super) fn read_preprocessor(source: &Source, kind: &str) -> Result<Self> {
        if let Some(settings) = Self::read(source, "preprocessor_config.json")? {
            return Ok(settings);
        }
        let processor = Self::read_or_empty(source, "processor_config.json")?;
        match processor.get(kind)? {
            Some(values) => Ok(Self { values, ..processor }),
            None => source.fail_with_missing_file("preprocessor_config.json"),
        }
    }

    /// Returns the value of `key`, unless it is missing or null.
    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        serde_json::from_value(value.clone())
            .or_else(|error| self.fail(key, format_args!("is invalid ({error})"), Error::invalid))
    }

    /// Returns the error that `key` fails to meet `requirement`, such as "must be positive".
    pub(super) fn reject<T>(&self, key: &str, requirement: impl Display) -> Result<T> {
        self.fail(key, requirement, Error::unsupported)
    }

    fn fail<T>(&self, key: &str, problem: impl Display, create: fn(String) -> Error) -> Result<T> {
        let value = self.values.get(key).unwrap_or(&Value::Null).to_string();
        let message = format!("`{key}` {problem}, got {value:.MAX_VALUE_CHARACTERS$}");
        with_file_context(&self.path, || Err(create(message)))
    }
}
