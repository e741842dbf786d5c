//! Errors from building, differentiating and running a graph.

use std::fmt;
use std::sync::Arc;

use crate::Origin;

/// The result of a fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error, with the context needed to find its cause.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op has invalid operands, detected when it was built or when its symbolic dimensions were
    /// specialized.
    #[error("{origin}: {reason}")]
    #[non_exhaustive]
    Build {
        /// The op and its source location.
        origin: Origin,
        /// What is wrong with its operands.
        reason: String,
    },
    /// An op failed on the values of one run.
    #[error("{origin}: {reason}")]
    #[non_exhaustive]
    Run {
        /// The op and its source location.
        origin: Origin,
        /// What is wrong with the values.
        reason: String,
        /// The error that a custom op returned. See [`Error::downcast_ref`].
        #[doc(hidden)]
        cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
    },
    /// An input is missing, unknown, or does not match its declaration.
    #[error("input `{name}` {reason}")]
    #[non_exhaustive]
    Input {
        /// The input's name.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
    /// A parameter is missing, already defined, or does not match its declaration.
    #[error("parameter `{name}` {reason}")]
    #[non_exhaustive]
    Parameter {
        /// The parameter's name.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
    /// No plan was found within an [arena budget](crate::ProgramBuilder::arena_budget).
    #[error("`arena_budget` is {budget} bytes, but the smallest plan found needs {least}")]
    #[non_exhaustive]
    Budget {
        /// The budget, in bytes.
        budget: usize,
        /// The minimum feasible budget, in bytes.
        least: usize,
    },
    /// A GPU or one of its libraries is missing, too old, out of memory or has failed.
    #[error("{0}")]
    Device(String),
    /// An argument is not valid.
    #[error("{0}")]
    Invalid(String),
    /// A tensor could not be created or computed.
    #[error(transparent)]
    Tensor(#[from] tensor_core::Error),
    /// An error from outside this crate, such as an I/O error.
    #[error(transparent)]
    Other(Arc<dyn std::error::Error + Send + Sync>),
}

// `main` and `unwrap` print errors with `Debug`, so it must be human-readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Wraps any error or message as an [`Error::Other`], for custom ops, layers and optimizers.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into().into())
    }

    /// Returns the error of type `E` that was passed to [`other`](Self::other), even if a
    /// [`CustomOp`](crate::CustomOp) returned it during a run.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        let (Self::Other(cause) | Self::Run { cause: Some(cause), .. }) = self else { return None };
        cause
            .downcast_ref::<CustomOpError>()
            .map_or_else(|| cause.downcast_ref(), |wrapper| wrapper.error.downcast_ref())
    }

    /// Prefixes this error with the `name` of the custom op that returned it.
    pub(crate) fn with_op_name(self, name: &str) -> Self {
        Self::other(CustomOpError { name: name.into(), error: self })
    }

    /// Creates a run-time error for the op at `origin`.
    pub(crate) fn run_failure(origin: &Origin, reason: String) -> Self {
        Self::Run { origin: origin.clone(), reason, cause: None }
    }

    /// Converts this error to a run-time error of the op at `origin`.
    pub(crate) fn with_run_origin(&self, origin: &Origin) -> Self {
        let cause = if let Self::Other(cause) = self { Some(cause.clone()) } else { None };
        Self::Run { origin: origin.clone(), reason: self.to_string(), cause }
    }

    pub(crate) fn invalid_input(name: &str, reason: impl Into<String>) -> Self {
        Self::Input { name: name.into(), reason: reason.into() }
    }

    pub(crate) fn invalid_parameter(name: &str, reason: impl Into<String>) -> Self {
        Self::Parameter { name: name.into(), reason: reason.into() }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{name}`: {error}")]
struct CustomOpError {
    name: String,
    error: Error,
}

/// Returns [`Error::Invalid`] with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::Error::Invalid(format!($($message)*))) };
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($message)*);
        }
    }};
}

pub(crate) use {bail, ensure};
