//! Error types for loading and saving.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use tensor_core::find_closest_name;

/// The result of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A load or save error. Its message names the cause, and the file and tensor if they are known.
#[derive(thiserror::Error)]
pub struct Error(Box<Details>);

struct Details {
    path: Option<PathBuf>,
    tensor: Option<String>,
    kind: ErrorKind,
    /// The existing name that is most similar to a missing one.
    closest_name: Option<String>,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An operating system I/O error.
    #[error("{0}")]
    Io(io::Error),
    /// The data is truncated, corrupt, or not in the expected format.
    #[error("{0}")]
    Invalid(String),
    /// The data has several interpretations, and an option must select one.
    #[error("{0}")]
    Ambiguous(String),
    /// The data or request is valid, but the format or this crate does not support it, or it
    /// exceeds a documented limit.
    #[error("{0}")]
    Unsupported(String),
    /// No tensor has this name.
    #[error("no tensor is named {0:?}")]
    NoSuchTensor(String),
    /// A tensor could not be created.
    #[error("{0}")]
    Tensor(tensor_core::Error),
    /// The tensors do not match the parameters of the target model.
    #[cfg(feature = "graph")]
    #[error("the tensors do not match the model: {0}")]
    Mismatch(crate::Mismatch),
    /// A graph is not valid.
    #[cfg(feature = "graph")]
    #[error("{0}")]
    Graph(tensor_graph::Error),
}

impl Error {
    /// Returns the cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// Returns the path of the file being read or written, if any.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        ErrorKind::Invalid(message.to_string()).into()
    }

    pub(crate) fn unsupported(message: impl fmt::Display) -> Self {
        ErrorKind::Unsupported(message.to_string()).into()
    }

    /// Returns the error for an unrecognized op or type name, which a later release may have added.
    pub(crate) fn unknown(name: &str) -> Self {
        Self::unsupported(format!(
            "{} is unknown to this release; the file may come from a later one",
            quote_truncated(name)
        ))
    }

    pub(crate) fn no_such_tensor<'a>(name: &str, names: impl Iterator<Item = &'a String>) -> Self {
        let mut error = Self::from(ErrorKind::NoSuchTensor(name.to_owned()));
        error.0.closest_name = find_closest_name(name, names.map(String::as_str)).map(String::from);
        error
    }

    pub(crate) fn truncated() -> Self {
        Self::invalid("unexpected end of data: the file is truncated")
    }
}

/// Runs `operation`, and attaches `path` to its error.
pub(crate) fn with_file_context<T>(
    path: &Path,
    operation: impl FnOnce() -> Result<T>,
) -> Result<T> {
    operation().map_err(|mut error| {
        error.0.path.get_or_insert_with(|| path.to_owned());
        error
    })
}

/// Runs `operation`, and attaches the tensor's `name` to its error.
pub(crate) fn with_tensor_context<T>(
    name: &str,
    operation: impl FnOnce() -> Result<T>,
) -> Result<T> {
    operation().map_err(|mut error| {
        error.0.tensor.get_or_insert_with(|| name.to_owned());
        error
    })
}

/// Quotes `text` for an error message, truncated to 80 characters.
pub(crate) fn quote_truncated(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.0.path {
            write!(f, "{}: ", path.display())?;
        }
        if let Some(name) = &self.0.tensor {
            write!(f, "tensor {}: ", quote_truncated(name))?;
        }
        self.0.kind.fmt(f)?;
        let mut closest_name = self.0.closest_name.iter();
        closest_name
            .try_for_each(|name| write!(f, "; the closest name is {}", quote_truncated(name)))
    }
}

// `main` and `unwrap` print errors with `Debug`, so it must be human-readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(Details { path: None, tensor: None, kind, closest_name: None }))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::truncated(),
            _ => ErrorKind::Io(error).into(),
        }
    }
}

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        let tensor_core::Error::File { path, kind, reason, .. } = error else {
            return ErrorKind::Tensor(error).into();
        };
        let kind = ErrorKind::Io(io::Error::new(kind, &*reason));
        Self(Box::new(Details { path: Some(path.into()), tensor: None, kind, closest_name: None }))
    }
}

#[cfg(feature = "graph")]
impl From<tensor_graph::Error> for Error {
    fn from(error: tensor_graph::Error) -> Self {
        ErrorKind::Graph(error).into()
    }
}

/// Lets `?` propagate file errors from a function that returns a graph error.
#[cfg(feature = "graph")]
impl From<Error> for tensor_graph::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
