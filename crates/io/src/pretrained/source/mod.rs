//! The location of a model's files.

#[cfg(feature = "pretrained")]
mod hub;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use serde_json::Value;

use crate::error::{Error, Result, with_file_context};
use crate::format::Format;
use crate::shards;
use crate::text::decode_to_utf8;

/// The files of a model: a repository of the Hugging Face Hub, a directory, or a GGUF file.
///
/// A repository's files are downloaded when they are first needed, all from one commit, into the
/// cache that Hugging Face's libraries share. It follows their environment variables, such as
/// `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE`.
#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    location: Location,
}

#[derive(Clone)]
enum Location {
    Directory,
    #[cfg(feature = "pretrained")]
    Hub(Arc<hub::Repository>),
    /// A GGUF file, with its metadata.
    Gguf(Arc<BTreeMap<String, String>>),
}

impl Source {
    /// Opens a directory or a GGUF file. If `name` is neither, it is a repository of the Hub,
    /// `owner/name`, or a GGUF file in one, `owner/name/file.gguf`. Either may end in `@revision`.
    ///
    /// # Errors
    /// If `name` is neither an existing path nor a valid Hub name, or it names a GGUF file that
    /// cannot be downloaded or read.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        with_file_context(path, || match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => {
                // A later change of the working directory must not affect lazily read files.
                Ok(Self { path: std::path::absolute(path)?, location: Location::Directory })
            }
            Ok(_) => Self::open_gguf(path),
            Err(error) => Self::open_repository(path, &error),
        })
    }

    /// Opens `path` as a Hub name. `error` is why it cannot be opened as a local path.
    #[cfg(feature = "pretrained")]
    fn open_repository(path: &Path, error: &io::Error) -> Result<Self> {
        let Some(name) = path.to_str().and_then(hub::HubName::parse) else {
            let reason = format!("{error}, and it is not a Hub name such as owner/name");
            return Err(io::Error::new(error.kind(), reason).into());
        };
        let location = Location::Hub(Arc::new(hub::Repository::open(&name)?));
        let repository = Self { path: path.to_owned(), location };
        let Some(file) = name.gguf_file else { return Ok(repository) };
        for part in shards::list_gguf_parts(file) {
            repository.get_file(&part)?;
        }
        Self::open_gguf(&repository.get_file(file)?)
    }

    #[cfg(not(feature = "pretrained"))]
    fn open_repository(_: &Path, error: &io::Error) -> Result<Self> {
        let reason = format!("{error}, and a Hub name needs the feature `pretrained`");
        Err(io::Error::new(error.kind(), reason).into())
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let format = Format::detect(path)?;
        if format != Format::Gguf {
            return Err(Error::invalid(format!(
                "a model in one file must be GGUF, got {format:?}; pass the directory that has \
                 its config.json"
            )));
        }
        let (_, index) = shards::open_readers(path, format)?;
        let location = Location::Gguf(Arc::new(index.metadata));
        Ok(Self { path: std::path::absolute(path)?, location })
    }

    /// Returns the path of the directory or GGUF file, or the name of the repository.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the local path of the file `name`, if the source has it, and downloads it if
    /// necessary. A GGUF file has no other files.
    ///
    /// # Errors
    /// If the repository is missing or gated, or the download fails.
    pub fn find_file(&self, name: &str) -> Result<Option<PathBuf>> {
        with_file_context(&self.path, || match &self.location {
            _ if !shards::is_inside_directory(Path::new(name)) => Err(Error::invalid(format!(
                "the file name {name:?} must be a relative path without `..`"
            ))),
            Location::Directory => {
                let path = self.path.join(name);
                Ok(path.try_exists()?.then_some(path))
            }
            #[cfg(feature = "pretrained")]
            Location::Hub(repository) => repository.find_file(name),
            Location::Gguf(_) => Ok(None),
        })
    }

    /// Returns the local path of the file `name`, and downloads it if necessary.
    ///
    /// # Errors
    /// If the source does not have it, and as for [`find_file`](Self::find_file).
    pub fn get_file(&self, name: &str) -> Result<PathBuf> {
        self.find_file(name)?.map_or_else(|| self.fail_with_missing_file(name), Ok)
    }

    /// Returns the error that the source has no file that fits `description`.
    pub(crate) fn fail_with_missing_file<T>(&self, description: &str) -> Result<T> {
        let reason = match &self.location {
            #[cfg(feature = "pretrained")]
            Location::Hub(repository) => repository.explain_missing_file(description),
            _ => format!("the model has no {description}"),
        };
        with_file_context(
            &self.path,
            || Err(io::Error::new(io::ErrorKind::NotFound, reason).into()),
        )
    }

    /// Reads the file `name` as text, without a byte order mark.
    pub(crate) fn read_text(&self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.find_file(name)? else { return Ok(None) };
        with_file_context(&path, || {
            let bytes = decode_to_utf8(&fs::read(&path)?)?.into_owned();
            String::from_utf8(bytes).map(Some).map_err(Error::invalid)
        })
    }

    pub(crate) fn read_json(&self, name: &str) -> Result<Option<Value>> {
        let Some(text) = self.read_text(name)? else { return Ok(None) };
        let to_error = |error| Error::invalid(format!("invalid JSON: {error}"));
        with_file_context(&self.get_file(name)?, || text.parse().map(Some).map_err(to_error))
    }

    /// Returns the metadata, if the source is a GGUF file.
    pub(crate) fn gguf_metadata(&self) -> Option<&BTreeMap<String, String>> {
        if let Location::Gguf(metadata) = &self.location { Some(metadata) } else { None }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.path).finish()
    }
}
