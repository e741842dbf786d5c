//! Memory-mapped files of token IDs.

use std::path::Path;

use tensor_core::{DType, MappedFile, Rng, Tensor};
use tensor_graph::data::{Dataset, Sample, check_index};

use crate::error::{Error, Result, with_file_context};
use crate::{Archive, MappedArchive};

/// Consecutive windows of one long token sequence, for next-token prediction. Only the pages of
/// the windows that are loaded are read.
///
/// A sample has the i64 `input_ids [sequence_length]`, and the `targets` that follow each of them.
/// Tokens after the last complete window are not used.
#[derive(Clone, Debug)]
pub struct TokenFile {
    tokens: Tensor,
    sequence_length: usize,
}

impl TokenFile {
    /// Maps an npy file, or a file of headerless little-endian integers of `dtype`, as NumPy's
    /// `tofile` writes.
    ///
    /// # Safety
    /// The file must not be modified or truncated while the dataset is alive.
    ///
    /// # Errors
    /// If the file cannot be mapped, is not a vector of the integer `dtype`, or has no window.
    pub unsafe fn open(
        path: impl AsRef<Path>,
        dtype: DType,
        sequence_length: usize,
    ) -> Result<Self> {
        let path = path.as_ref();
        with_file_context(path, || {
            // SAFETY: the caller guarantees that the file is not modified while it is mapped.
            let file = unsafe { MappedFile::open(path)? };
            let (byte_count, size) = (file.as_bytes().len(), dtype.size());
            let tokens = if file.as_bytes().starts_with(b"\x93NUMPY") {
                // SAFETY: the caller guarantees that the file is not modified while it is mapped.
                unsafe { MappedArchive::open(path)? }.tensor(Archive::UNNAMED)?
            } else if byte_count.is_multiple_of(size) {
                file.tensor(0, dtype, [byte_count / size])?
            } else {
                return Err(Error::invalid(format!(
                    "the file's size must be a multiple of the {size} bytes of `dtype` {dtype}, \
                     got {byte_count}"
                )));
            };
            let (actual, shape, token_count) = (tokens.dtype(), tokens.shape(), tokens.len());
            if actual != dtype || !dtype.is_integer() || shape.rank() != 1 {
                return Err(Error::invalid(format!(
                    "tokens must be a vector of `dtype` {dtype}, which must be an integer type, \
                     got {actual}{shape}"
                )));
            }
            if !(1..token_count).contains(&sequence_length) {
                return Err(Error::invalid(format!(
                    "`sequence_length` must be positive and less than the token count \
                     {token_count}, got {sequence_length}"
                )));
            }
            Ok(Self { tokens, sequence_length })
        })
    }
}

impl Dataset for TokenFile {
    type Item = Sample;

    fn len(&self) -> usize {
        (self.tokens.len() - 1) / self.sequence_length
    }

    fn load(&self, index: usize, _: &mut Rng) -> tensor_graph::Result<Sample> {
        check_index(index, self.len())?;
        let length = self.sequence_length;
        // The cast of a view copies, so no sample refers to the mapping.
        let copy_window = |start| self.tokens.view().narrow(0, start, length)?.cast(DType::I64);
        let [inputs, targets] = [index * length, index * length + 1].map(copy_window);
        Ok(Sample::new().with("input_ids", inputs?).with("targets", targets?))
    }
}
