//! JSON Lines files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use tensor_core::Rng;
use tensor_graph::data::{Dataset, check_index};

use crate::error::{Error, Result, with_file_context};
use crate::text::decode_to_utf8;

/// A file with one JSON object per line, whose records are deserialized to `T` on demand. Only
/// their offsets are kept in memory.
///
/// Blank lines are skipped. The file may be gzipped, or start with the byte order mark of UTF-8 or
/// UTF-16; such a file is decoded in memory once, into a temporary file.
///
/// ```
/// use tensor_graph::data::Dataset;
/// use tensor_io::datasets::JsonLines;
///
/// #[derive(serde::Deserialize)]
/// struct Review {
///     text: String,
///     stars: i64,
/// }
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("reviews.jsonl");
/// std::fs::write(&path, r#"{"text": "Sturdy", "stars": 5}"#)?;
/// let reviews = JsonLines::<Review>::open(&path)?;
/// assert_eq!(reviews.items().next().unwrap()?.stars, 5);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "jsonl", alias = "ndjson")]
pub struct JsonLines<T = serde_json::Value> {
    path: PathBuf,
    file: Mutex<File>,
    /// The byte offset at which each record starts, followed by the end of the last.
    offsets: Vec<usize>,
    record: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> JsonLines<T> {
    /// Opens a file and validates every record, so that none fails in the middle of a run.
    ///
    /// # Errors
    /// If the file cannot be read, or a record is not a `T`. The error names its line.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        with_file_context(path, || {
            let file = open_as_utf8(path)?;
            let offsets = find_record_offsets::<T>(BufReader::new(&file))?;
            Ok(Self { path: path.into(), file: Mutex::new(file), offsets, record: PhantomData })
        })
    }

    /// Returns the size of each record in bytes, which estimates its token count for
    /// [`bucket_by_length`](tensor_graph::data::DataLoader::bucket_by_length).
    pub fn record_sizes(&self) -> Vec<usize> {
        self.offsets.array_windows().map(|[start, end]| end - start).collect()
    }

    fn read_record(&self, index: usize) -> Result<T> {
        let mut bytes = vec![0; self.offsets[index + 1] - self.offsets[index]];
        {
            let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(self.offsets[index] as u64))?;
            file.read_exact(&mut bytes)?;
        }
        serde_json::from_slice(&bytes).map_err(|error| {
            Error::invalid(format!("record {index} changed after the file was opened: {error}"))
        })
    }
}

impl<T: DeserializeOwned> Dataset for JsonLines<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    fn load(&self, index: usize, _: &mut Rng) -> tensor_graph::Result<T> {
        check_index(index, self.len())?;
        Ok(with_file_context(&self.path, || self.read_record(index))?)
    }
}

/// Opens `path` itself if it is seekable plain text, and otherwise a decoded copy.
fn open_as_utf8(path: &Path) -> Result<File> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&file).take(1).read_to_end(&mut bytes)?;
    // Neither a byte order mark nor gzip's signature starts like JSON.
    if !matches!(bytes.trim_ascii(), [] | [b'{']) || !file.metadata()?.is_file() {
        file.read_to_end(&mut bytes)?;
        file = tempfile::tempfile()?;
        file.write_all(&decode_to_utf8(&bytes)?)?;
    }
    file.rewind()?;
    Ok(file)
}

fn find_record_offsets<T: DeserializeOwned>(mut reader: impl BufRead) -> Result<Vec<usize>> {
    if reader.fill_buf()?.trim_ascii_start().starts_with(b"[") {
        return Err(Error::invalid(
            "expected one JSON object per line, got an array; convert it with `jq -c '.[]'`",
        ));
    }
    let mut records = serde_json::Deserializer::from_reader(reader).into_iter::<T>();
    let mut offsets = vec![0];
    while let Some(record) = records.next() {
        record.map_err(|error| match error.is_io() {
            true => io::Error::from(error).into(),
            false => Error::invalid(format!("invalid record: {error}")),
        })?;
        offsets.push(records.byte_offset());
    }
    Ok(offsets)
}
