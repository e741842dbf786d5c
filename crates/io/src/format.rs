//! File formats, and dispatch to their readers and writers.

use std::io::Write;
use std::path::Path;

use tensor_core::DType;

use crate::archive::{Archive, Value};
use crate::binary::{
    FileIndex, ReadSeek, TensorEntry, checkpoint, gguf, idx, npy, npz, safetensors, torch,
};
use crate::csv::{self, Csv};
use crate::error::{Error, Result, with_file_context, with_tensor_context};

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// `.ckpt`, the native format: dense and quantized tensors, metadata, training state and a
    /// program, all checksummed.
    Checkpoint,
    /// `.safetensors`: named tensors, metadata and training state.
    Safetensors,
    /// `.npy`: one tensor.
    Npy,
    /// `.npz`: named tensors and training state. Reads compressed and uncompressed files, and
    /// writes uncompressed.
    Npz,
    /// As [`Npz`](Self::Npz), but written compressed.
    NpzCompressed,
    /// `.csv`: one matrix, read as f64 by [`Csv::new`].
    Csv,
    /// `.tsv`: as [`Csv`](Self::Csv), with tabs between the cells.
    Tsv,
    /// `.gguf`: named tensors, quantized or not, metadata and training state. It may be split into
    /// several files.
    Gguf,
    /// `.idx`, or a name like `images-idx3-ubyte`, optionally followed by `.gz`: one tensor.
    /// Read-only.
    Idx,
    /// `.pt`, `.pth`, `.pth.tar` or `.bin`: the tensors and numbers that `torch.save` wrote, with
    /// the keys of nested dictionaries joined by dots. No code in the file is executed. Read-only.
    Torch,
    /// `.index.json`: maps each tensor to a safetensors or PyTorch file in its directory. It is
    /// read from a path, and written by [`Archive::save_shards`].
    Shards,
}

const EXTENSIONS: [(&str, Format); 13] = [
    (".ckpt", Format::Checkpoint),
    (".safetensors", Format::Safetensors),
    (".npy", Format::Npy),
    (".npz", Format::Npz),
    (".csv", Format::Csv),
    (".tsv", Format::Tsv),
    (".gguf", Format::Gguf),
    (".idx", Format::Idx),
    (".pt", Format::Torch),
    (".pth", Format::Torch),
    (".pth.tar", Format::Torch),
    (".bin", Format::Torch),
    (".index.json", Format::Shards),
];

impl Format {
    /// Infers the format from the extension of `path`, case-insensitively. For an existing file,
    /// [`detect`](Self::detect) also uses its contents.
    ///
    /// # Errors
    /// If the extension is unknown.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let unzipped = name.strip_suffix(".gz").unwrap_or(&name);
        if unzipped.ends_with(".idx") || unzipped.ends_with("-ubyte") {
            return Ok(Self::Idx);
        }
        with_file_context(path, || {
            match EXTENSIONS.iter().find(|(extension, _)| name.ends_with(extension)) {
                Some(&(_, format)) => Ok(format),
                None if unzipped.ends_with(".mtx") => {
                    Err(Error::unsupported("use `load_sparse` to read a Matrix Market file"))
                }
                None => {
                    let extensions = EXTENSIONS.map(|(extension, _)| extension).join(", ");
                    Err(Error::unsupported(format!(
                        "the extension must be one of {extensions}, got the file name {name:?}"
                    )))
                }
            }
        })
    }

    /// Returns whether the format can be written with the dtype or quantization of `value`. If
    /// not, it may be possible to [convert](Self::convert_losslessly) it.
    pub fn can_hold(self, value: &Value) -> bool {
        match value {
            Value::Dense(tensor) => self.supports_dtype(tensor.dtype()),
            Value::Quantized(_) if self == Self::Gguf => gguf::get_ggml_type(value).is_ok(),
            Value::Quantized(_) => self == Self::Checkpoint,
        }
    }

    pub(crate) fn supports_dtype(self, dtype: DType) -> bool {
        match self {
            Self::Checkpoint => true,
            Self::Gguf => gguf::supports_dtype(dtype),
            Self::Idx | Self::Torch => false,
            Self::Npy | Self::Npz | Self::NpzCompressed => dtype != DType::BF16,
            Self::Safetensors | Self::Shards => dtype != DType::C128,
            Self::Csv | Self::Tsv => !dtype.is_complex(),
        }
    }

    /// Reads the header of a format that stores tensors in their in-memory layout.
    pub(crate) fn read_index(self, source: &mut dyn ReadSeek) -> Result<FileIndex> {
        match self {
            Self::Checkpoint => checkpoint::read_header(source),
            Self::Safetensors => safetensors::read_header(source)?.extract_training_state(),
            Self::Npy => npy::read_header(source).map(FileIndex::from_single_entry),
            Self::Gguf => gguf::read_header(source)?.extract_training_state(),
            Self::Torch => torch::read_header(source),
            Self::Shards => Err(Error::unsupported(
                "a shard index must be loaded from a path, to locate its shards",
            )),
            _ => Err(Error::unsupported(format!(
                "npz, csv, tsv and idx files cannot be mapped, got {self:?}; use `Archive::load`"
            ))),
        }
    }

    pub(crate) fn read_archive(self, source: &mut dyn ReadSeek) -> Result<Archive> {
        let mut read_table = |reader: Csv| {
            let mut text = Vec::new();
            source.read_to_end(&mut text)?;
            Ok(Archive::from_single_value(reader.parse(text)?.into_values()))
        };
        match self {
            Self::Csv => read_table(Csv::new()),
            Self::Tsv => read_table(Csv::new().delimiter('\t')),
            Self::Npz | Self::NpzCompressed => npz::read_archive(source),
            Self::Idx => idx::read_archive(source),
            Self::Gguf => {
                let index = self.read_index(source)?;
                match gguf::parse_split_count(&index.metadata)? {
                    1 => index.load_archive(source),
                    count => Err(Error::unsupported(format!(
                        "this is one of {count} parts of a split file: load it from a path"
                    ))),
                }
            }
            _ => self.read_index(source)?.load_archive(source),
        }
    }

    pub(crate) fn write_archive(self, archive: &Archive, writer: &mut dyn Write) -> Result<()> {
        archive.unreadable.ensure_all_readable()?;
        for (name, value) in archive.iter() {
            with_tensor_context(name, || TensorEntry::check_rank(value.shape().len()))?;
        }
        match self {
            Self::Checkpoint => checkpoint::write_archive(archive, writer),
            Self::Safetensors => {
                safetensors::write_archive(&*archive.embed_training_state()?, writer)
            }
            Self::Npy => npy::write_tensor(archive.only_tensor()?, writer),
            Self::Npz => npz::write_archive(archive, false, writer),
            Self::NpzCompressed => npz::write_archive(archive, true, writer),
            Self::Csv => csv::write_tensor(archive.only_tensor()?, ',', writer),
            Self::Tsv => csv::write_tensor(archive.only_tensor()?, '\t', writer),
            Self::Gguf => gguf::write_archive(&*archive.embed_training_state()?, writer),
            Self::Shards => Err(Error::unsupported("use `save_shards` to write shards")),
            Self::Idx | Self::Torch => Err(Error::unsupported(format!(
                "format {self:?} is read-only; save as a checkpoint or safetensors instead"
            ))),
        }
    }
}
