//! In-memory contents of a file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Cursor, Read, Write};
use std::path::Path;

use tensor_core::{DType, QuantizedTensor, Shape, Tensor};

use crate::binary::checkpoint::TrainingState;
use crate::binary::gguf;
use crate::error::{Error, Result, with_file_context, with_tensor_context};
use crate::format::Format;
use crate::unreadable::UnreadableTensors;
use crate::{atomic, shards};

/// Named tensors and metadata, loaded from or saved to a file of any [`Format`].
///
/// ```
/// use tensor_core::Tensor;
/// use tensor_io::Archive;
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("model.safetensors");
/// let mut archive = Archive::new();
/// archive.insert("bias", Tensor::from_vec(vec![0.5_f32, 1.5], [2])?);
/// archive.save(&path)?;
///
/// let loaded = Archive::load(&path)?;
/// assert_eq!(loaded.tensor("bias")?.to_vec::<f32>()?, [0.5, 1.5]);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[doc(alias = "state_dict", alias = "NpzFile")]
pub struct Archive {
    pub(crate) values: BTreeMap<String, Value>,
    pub(crate) unreadable: UnreadableTensors,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) metadata_types: gguf::MetadataTypes,
    pub(crate) training: Option<TrainingState>,
    /// The serialized program. It is decoded on demand, as decoding needs the `graph` feature.
    pub(crate) program: Option<Value>,
}

/// A dense or quantized tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// An unquantized tensor.
    Dense(Tensor),
    /// A quantized tensor.
    Quantized(QuantizedTensor),
}

impl Archive {
    /// The name given to the tensor of a format without tensor names: npy, CSV, TSV and IDX.
    pub const UNNAMED: &str = "data";

    /// Creates an empty archive.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn from_single_value(value: impl Into<Value>) -> Self {
        Self::from_iter([(Self::UNNAMED, value)])
    }

    /// Loads a file, [detecting](Format::detect) its format.
    ///
    /// # Errors
    /// If the format is unknown, and as for [`load_as`](Self::load_as).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_as(&path, Format::detect(&path)?)
    }

    /// Loads a file in the given `format`. The tensors are copied, so the file may change later.
    /// A shard index, or any part of a split GGUF file, loads the tensors of all shards.
    ///
    /// # Errors
    /// If the file cannot be read, and as for [`from_bytes`](Self::from_bytes).
    pub fn load_as(path: impl AsRef<Path>, format: Format) -> Result<Self> {
        let path = path.as_ref();
        with_file_context(path, || match format {
            Format::Shards | Format::Gguf => shards::load_archive(path, format),
            _ => format.read_archive(&mut BufReader::new(File::open(path)?)),
        })
    }

    /// Parses the bytes of a file.
    ///
    /// # Errors
    /// If `bytes` is truncated or corrupt, is one part of a split file, or holds only
    /// [unreadable](Self::unreadable) tensors.
    pub fn from_bytes(bytes: &[u8], format: Format) -> Result<Self> {
        format.read_archive(&mut Cursor::new(bytes))
    }

    /// Reads the entire stream into memory and parses it.
    ///
    /// # Errors
    /// If reading fails, and as for [`from_bytes`](Self::from_bytes).
    pub fn read(mut reader: impl Read, format: Format) -> Result<Self> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes)?;
        Self::from_bytes(&bytes, format)
    }

    /// Saves to a file, inferring the format from its extension.
    ///
    /// # Errors
    /// If the extension is unknown, and as for [`save_as`](Self::save_as).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_as(&path, Format::from_path(&path)?)
    }

    /// Saves atomically: after an error, a crash or a power loss, the file has its old or its
    /// new contents. Each [`Format`] documents what it stores besides tensors.
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn save_as(&self, path: impl AsRef<Path>, format: Format) -> Result<()> {
        atomic::write_file(path.as_ref(), |writer| format.write_archive(self, writer))
    }

    /// Writes to a stream. The output is deterministic.
    ///
    /// # Errors
    /// If writing fails, a tensor is [unreadable](Self::unreadable), the format
    /// [cannot hold](Format::can_hold) a tensor, or a single-tensor format gets zero or several.
    pub fn write(&self, writer: impl Write, format: Format) -> Result<()> {
        let mut writer = BufWriter::new(writer);
        format.write_archive(self, &mut writer)?;
        Ok(writer.flush()?)
    }

    /// Inserts a tensor, and returns the previous tensor with this name.
    pub fn insert(&mut self, name: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        let name = name.into();
        self.unreadable.0.remove(&name);
        self.values.insert(name, value.into())
    }

    /// Removes and returns a tensor, or discards an [unreadable](Self::unreadable) one.
    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.unreadable.0.remove(name);
        self.values.remove(name)
    }

    /// Returns the dense or quantized tensor named `name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    /// Like [`get`](Self::get), but returns an error that explains why the tensor is missing.
    ///
    /// # Errors
    /// If there is no such tensor, or it is [unreadable](Self::unreadable).
    pub fn value(&self, name: &str) -> Result<&Value> {
        self.unreadable.get_readable(name, &self.values)
    }

    /// Returns the dense tensor named `name`.
    ///
    /// # Errors
    /// If it is missing, quantized or [unreadable](Self::unreadable).
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.value(name)?.require_dense(name)
    }

    /// Returns the archive's only tensor, regardless of its name.
    ///
    /// # Errors
    /// If the archive does not have exactly one tensor, or the tensor is quantized.
    pub fn only_tensor(&self) -> Result<&Tensor> {
        self.unreadable.ensure_all_readable()?;
        match self.values.first_key_value() {
            Some((name, _)) if self.len() == 1 => self.tensor(name),
            _ => Err(Error::unsupported(format!("expected one tensor, got {}", self.len()))),
        }
    }

    /// Iterates over the tensors, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// Returns the name of each unsupported entry, such as a string array, and the reason.
    ///
    /// These entries are not counted as tensors. To prevent silent data loss, the archive cannot be
    /// saved or converted to parameters until they are [removed](Self::remove).
    pub fn unreadable(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.unreadable.iter()
    }

    /// Returns the tensors and metadata whose names start with `prefix`, with the prefix stripped.
    /// `"model."` selects the weights of a PyTorch file saved as `{"model": .., "optimizer": ..}`.
    #[must_use]
    pub fn under(&self, prefix: &str) -> Self {
        fn strip_key_prefix<T: Clone>(
            map: &BTreeMap<String, T>,
            prefix: &str,
        ) -> BTreeMap<String, T> {
            let stripped =
                |(name, x): (&String, &T)| Some((name.strip_prefix(prefix)?.into(), x.clone()));
            map.iter().filter_map(stripped).collect()
        }
        Self {
            values: strip_key_prefix(&self.values, prefix),
            unreadable: UnreadableTensors(strip_key_prefix(&self.unreadable.0, prefix)),
            metadata: strip_key_prefix(&self.metadata, prefix),
            metadata_types: strip_key_prefix(&self.metadata_types, prefix),
            ..Self::default()
        }
    }

    /// Returns an archive in which each tensor has the name that `rename` gives it, as for a
    /// checkpoint with other naming conventions. The tensors are shared. A stored program is
    /// omitted, because it refers to the old names.
    ///
    /// ```
    /// use tensor_core::Tensor;
    /// use tensor_io::Archive;
    ///
    /// let archive = Archive::from_iter([("module.norm.gamma", Tensor::scalar(1.0))]);
    /// let renamed = archive.renamed(|name| name.replace("module.", "").replace("gamma", "weight"))?;
    /// assert!(renamed.get("norm.weight").is_some());
    /// # Ok::<(), tensor_io::Error>(())
    /// ```
    ///
    /// # Errors
    /// If two tensors would get the same name.
    pub fn renamed(&self, mut rename: impl FnMut(&str) -> String) -> Result<Self> {
        let (mut new_names, mut old_names) = (BTreeMap::new(), BTreeMap::new());
        for name in self.values.keys().chain(self.unreadable.0.keys()) {
            let new_name = new_names.entry(name).or_insert(rename(name));
            if let Some(other) = old_names.insert(new_name.clone(), name) {
                return Err(Error::invalid(format!(
                    "`rename` must return distinct names, got {new_name:?} for both {other:?} and {name:?}"
                )));
            }
        }
        let mut training = self.training.clone();
        if let Some(TrainingState { slots, .. }) = &mut training {
            slots.retain(|[name, ..]| new_names.contains_key(name));
            slots.iter_mut().for_each(|[name, ..]| *name = new_names[&*name].clone());
        }
        let values =
            self.values.iter().map(|(name, value)| (new_names[name].clone(), value.clone()));
        let unreadable = self
            .unreadable
            .0
            .iter()
            .map(|(name, reason)| (new_names[name].clone(), reason.clone()));
        Ok(Self {
            values: values.collect(),
            unreadable: UnreadableTensors(unreadable.collect()),
            metadata: self.metadata.clone(),
            metadata_types: self.metadata_types.clone(),
            training,
            program: None,
        })
    }

    /// Returns an error if the file has tensors and all of them are unreadable.
    pub(crate) fn ensure_any_readable(self) -> Result<Self> {
        if self.is_empty() {
            self.unreadable.ensure_all_readable().map(|()| self)
        } else {
            Ok(self)
        }
    }

    /// Returns the number of tensors.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Returns whether the archive has no tensors.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Returns the user-defined key-value metadata.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Returns the metadata mutably.
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.metadata
    }

    /// Sets the GGUF type of a metadata key: a scalar or an array (following the text) of `dtype`,
    /// or a string for `None`. By default, a key loaded from a GGUF file keeps its type, a key
    /// that llama.cpp defines gets that type, and any other type is inferred from the text.
    pub fn set_metadata_type(&mut self, key: impl Into<String>, dtype: Option<DType>) {
        self.metadata_types.insert(key.into(), gguf::MetadataType::Explicit(dtype));
    }
}

impl<N: Into<String>, V: Into<Value>> FromIterator<(N, V)> for Archive {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let values = pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self { values, ..Self::default() }
    }
}

impl Value {
    /// Returns the shape.
    pub fn shape(&self) -> &Shape {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Quantized(tensor) => tensor.shape(),
        }
    }

    /// Dequantizes the values, or rounds them to f32. See also [`Format::convert_losslessly`].
    ///
    /// # Errors
    /// If the values are complex, or the result cannot be allocated.
    pub fn to_f32(&self) -> Result<Tensor> {
        Ok(match self {
            Self::Dense(tensor) if tensor.dtype().is_complex() => {
                return Err(Error::unsupported(format!(
                    "cannot cast complex dtype {} to f32; expected a real dtype",
                    tensor.dtype()
                )));
            }
            Self::Dense(tensor) => tensor.cast(DType::F32)?,
            Self::Quantized(tensor) => tensor.dequantize()?,
        })
    }

    /// Returns a contiguous tensor of the bytes to store. Copying one view at a time bounds memory.
    pub(crate) fn to_storage_tensor(&self) -> Result<Tensor> {
        Ok(match self {
            Self::Dense(tensor) => tensor.contiguous()?,
            Self::Quantized(tensor) => tensor.byte_tensor().clone(),
        })
    }

    pub(crate) fn byte_count(&self) -> usize {
        match self {
            Self::Dense(tensor) => tensor.len().saturating_mul(tensor.dtype().size()),
            Self::Quantized(tensor) => tensor.as_bytes().len(),
        }
    }

    pub(crate) fn require_dense(&self, name: &str) -> Result<&Tensor> {
        with_tensor_context(name, || match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Quantized(_) => Err(Error::unsupported(
                "expected a dense tensor, got a quantised one; convert it with `to_f32`",
            )),
        })
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Dense(tensor)
    }
}

impl From<QuantizedTensor> for Value {
    fn from(tensor: QuantizedTensor) -> Self {
        Self::Quantized(tensor)
    }
}

/// Loads the only tensor of a file, [detecting](Format::detect) its format.
///
/// # Errors
/// As for [`Archive::load`] and [`Archive::only_tensor`].
pub fn load_tensor(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    with_file_context(path, || Archive::load(path)?.only_tensor().cloned())
}

/// Saves one tensor atomically, inferring the format from the extension.
///
/// # Errors
/// As for [`Archive::save`].
pub fn save_tensor(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    Archive::from_single_value(tensor.clone()).save(path)
}
