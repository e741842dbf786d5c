//! Writes large tensors to a data file next to the model.
//!
//! Two files cannot be replaced at once. So each save writes a data file with a new name, and
//! replacing the model, which refers to that name, commits both.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{Path, PathBuf};

use tensor_core::Tensor;

use crate::atomic;
use crate::error::{Result, with_file_context};
use crate::onnx::{proto, tensors};

/// Tensors start at multiples of the page size, so that a runtime can map them. Smaller ones stay
/// in the model, where shape inference can read them.
const PAGE_BYTES: usize = 4096;

const DATA_FILE_SUFFIX: &str = ".data";

/// The number of hexadecimal digits that distinguish the data files of one model path.
const ID_DIGITS: usize = 16;

/// The contents of a data file that has not been written yet.
pub(super) struct ExternalData {
    file_name: String,
    tensors: Vec<Tensor>,
    byte_count: usize,
}

impl ExternalData {
    pub(super) fn for_model(model_path: &Path) -> Self {
        let (prefix, id) =
            (get_data_file_prefix(model_path), RandomState::new().hash_one(model_path));
        let file_name = format!("{prefix}{id:0ID_DIGITS$x}{DATA_FILE_SUFFIX}");
        Self { file_name, tensors: Vec::new(), byte_count: 0 }
    }

    pub(super) fn byte_count(&self) -> usize {
        self.byte_count
    }

    /// Adds `tensor` and returns a reference to it, or returns `None` if it is small.
    pub(super) fn append_tensor(&mut self, name: &str, tensor: &Tensor) -> Option<proto::Tensor> {
        let length = Some(tensor.len() * tensor.dtype().size()).filter(|&len| len >= PAGE_BYTES)?;
        let entries = [
            ("location", self.file_name.clone()),
            ("offset", self.byte_count.to_string()),
            ("length", length.to_string()),
        ];
        self.tensors.push(tensor.clone());
        self.byte_count += length.next_multiple_of(PAGE_BYTES);
        Some(proto::Tensor {
            is_external: true,
            external_data: entries
                .map(|(key, value)| proto::KeyValueEntry { key: key.into(), value })
                .into(),
            ..tensors::to_proto_header(name, tensor)
        })
    }

    /// Writes the data file, unless it is empty, and then replaces the model at `model_path`,
    /// which must be absolute and not a symbolic link.
    pub(super) fn save_with_model(&self, model_path: &Path, model_bytes: &[u8]) -> Result<()> {
        let data_path = model_path.with_file_name(&self.file_name);
        if !self.tensors.is_empty() {
            // The weights get the permissions of the model that they replace.
            with_file_context(model_path, || {
                let permissions = atomic::get_permissions_to_keep(model_path)?;
                atomic::replace_file(&data_path, permissions, |file| self.write_tensors(file))
            })?;
        }
        let old_data_path = find_data_file(model_path, &self.file_name);
        let result = atomic::write_file(model_path, |file| Ok(file.write_all(model_bytes)?));
        if let Some(unused) = if result.is_ok() { old_data_path } else { Some(data_path) } {
            // The model is consistent even if this fails.
            let _ = fs::remove_file(unused);
        }
        result
    }

    fn write_tensors(&self, file: &mut dyn Write) -> Result<()> {
        for tensor in &self.tensors {
            let tensor = tensor.contiguous()?;
            let bytes = tensor.as_bytes()?;
            let padding = bytes.len().next_multiple_of(PAGE_BYTES) - bytes.len();
            file.write_all(bytes)?;
            file.write_all(&[0; PAGE_BYTES][..padding])?;
        }
        Ok(())
    }
}

fn get_data_file_prefix(model_path: &Path) -> String {
    format!("{}.", model_path.file_name().unwrap_or_default().display())
}

/// Returns the data file that an earlier save wrote for the model at `model_path`. A file that this
/// model does not name may belong to a renamed model, and is ignored.
fn find_data_file(model_path: &Path, new_file_name: &str) -> Option<PathBuf> {
    let prefix = get_data_file_prefix(model_path);
    let is_data_file = |name: &String| {
        let id = name.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(DATA_FILE_SUFFIX));
        id.is_some_and(|id| id.len() == ID_DIGITS && id.chars().all(|c| c.is_ascii_hexdigit()))
    };
    let entries = fs::read_dir(std::path::absolute(model_path).ok()?.parent()?).ok()?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let names: Vec<_> = names.filter(|name| is_data_file(name) && name != new_file_name).collect();
    if names.is_empty() || !model_path.is_file() {
        return None;
    }
    let model = fs::read(model_path).ok()?;
    let is_referenced =
        |name: &&String| model.windows(name.len()).any(|bytes| bytes == name.as_bytes());
    names.iter().find(is_referenced).map(|name| model_path.with_file_name(name))
}
