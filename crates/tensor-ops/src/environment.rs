//! The environment variables `TENSOR_THREADS` and `TENSOR_SIMD`, which are read once.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use tensor_core::{Error, Result};

use crate::simd::{SimdIsa, detect_simd_isa};

const SIMD_ISAS: [(&str, SimdIsa); 5] = [
    ("portable", SimdIsa::Portable),
    ("avx2", SimdIsa::Avx2),
    ("avx512", SimdIsa::Avx512),
    ("neon", SimdIsa::Neon),
    ("simd128", SimdIsa::Simd128),
];

/// The parsed variables. A field is `None` if its variable is unset or empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct Environment {
    pub(crate) thread_count: Option<NonZeroUsize>,
    pub(crate) simd_isa: Option<SimdIsa>,
}

static ENVIRONMENT: LazyLock<Result<Environment>> = LazyLock::new(|| {
    Ok(Environment {
        thread_count: parse_environment_variable("TENSOR_THREADS", parse_thread_count)?,
        simd_isa: parse_environment_variable("TENSOR_SIMD", parse_simd_isa)?,
    })
});

impl Environment {
    /// Returns the variables, or the defaults if [`check_environment`] fails.
    pub(crate) fn get() -> Self {
        ENVIRONMENT.as_ref().copied().unwrap_or_default()
    }
}

/// Validates the environment variables that configure the kernels.
///
/// # Errors
/// If `TENSOR_THREADS` or `TENSOR_SIMD` has an invalid value.
#[inline]
pub fn check_environment() -> Result<()> {
    ENVIRONMENT.as_ref().map(drop).map_err(Error::clone)
}

/// Parses the variable `name`. On failure, `parse` returns a description of the valid values.
fn parse_environment_variable<T>(
    name: &'static str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    let Some(text) = value.as_deref().map(|value| value.to_string_lossy()) else { return Ok(None) };
    parse(&text)
        .map(Some)
        .map_err(|expected| Error::invalid(name, format!("expected {expected}, got `{text}`")))
}

fn parse_thread_count(text: &str) -> Result<NonZeroUsize, String> {
    text.parse().map_err(|_| "a positive integer".into())
}

fn parse_simd_isa(text: &str) -> Result<SimdIsa, String> {
    let supported = || SIMD_ISAS.into_iter().filter(|&(_, isa)| detect_simd_isa().includes(isa));
    supported().find(|&(name, _)| name == text).map(|(_, isa)| isa).ok_or_else(|| {
        let names: Vec<_> = supported().map(|(name, _)| name).collect();
        format!("an instruction set of this CPU ({})", names.join(", "))
    })
}
