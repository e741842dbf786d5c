//! NumPy arrays and scalars in a pickle. Unlike tensors, they hold their data inline.

use super::pickle::{Object, ObjectId, Pickle};
use crate::archive::Archive;
use crate::binary::{TensorEntry, format_float, npy};
use crate::error::{Error, Result};

/// The parts of a pickled NumPy array or scalar.
pub(super) struct NumpyObject<'a> {
    pickle: &'a Pickle,
    dtype: ObjectId,
    /// `None` for a scalar.
    shape: Option<&'a [ObjectId]>,
    column_major: bool,
    data: ObjectId,
}

impl<'a> NumpyObject<'a> {
    /// Returns `None` unless the object is a call that rebuilds an array or a scalar.
    pub(super) fn parse(pickle: &'a Pickle, id: ObjectId) -> Option<Self> {
        let Object::Call { callee, arguments, state, .. } = pickle.objects[id] else { return None };
        let function = pickle.get_global_name(callee)?.strip_prefix("numpy.")?;
        // NumPy 2 renamed `core` to `_core`.
        let (dtype, shape, column_major, data) =
            match (function.trim_start_matches('_'), pickle.get_list(arguments)?) {
                ("core.multiarray.scalar", &[dtype, data]) => (dtype, None, false, data),
                ("core.multiarray._reconstruct", _) => {
                    let &[_version, shape, dtype, is_fortran, data] = pickle.get_list(state?)?
                    else {
                        return None;
                    };
                    let is_fortran = matches!(pickle.objects[is_fortran], Object::Bool(true));
                    (dtype, Some(pickle.get_list(shape)?), is_fortran, data)
                }
                ("core.numeric._frombuffer", &[data, dtype, shape, order, ..]) => {
                    let order = pickle.get_string(order).filter(|&order| order != "K")?;
                    (dtype, Some(pickle.get_list(shape)?), order == "F", data)
                }
                _ => return None,
            };
        Some(Self { pickle, dtype, shape, column_major, data })
    }

    /// Returns the entry of the array, or of the scalar as an array of rank 0.
    pub(super) fn to_entry(&self) -> Result<TensorEntry> {
        let unsupported_error = |part: &str, expected: &str, id: ObjectId| {
            let actual = &self.pickle.objects[id];
            Error::unsupported(format!(
                "the {part} of a NumPy array must be {expected}, got {actual}"
            ))
        };
        let descr = self
            .get_dtype_descriptor()
            .ok_or_else(|| unsupported_error("dtype", "a `numpy.dtype`", self.dtype))?;
        let dims = self.shape.unwrap_or_default();
        TensorEntry::check_rank(dims.len())?;
        let shape = dims.iter().map(|&id| {
            self.pickle
                .get_usize(id)
                .map(|len| len as u64)
                .ok_or_else(|| unsupported_error("dim", "a non-negative integer", id))
        });
        let shape = shape.collect::<Result<Vec<_>>>()?;
        let mut entry = npy::create_entry(&descr, &shape, self.column_major, 0)?;
        entry.set_inline_data(
            self.get_bytes()
                .ok_or_else(|| unsupported_error("data", "a byte string", self.data))?,
        )?;
        Ok(entry)
    }

    /// Returns the value as metadata text, if it is a real scalar.
    pub(super) fn format_scalar(&self, entry: &TensorEntry) -> Result<Option<String>> {
        if self.shape.is_some() {
            return Ok(None);
        }
        let value = entry.seek_and_read(&mut std::io::empty())?;
        let scalar = value.require_dense(Archive::UNNAMED)?.scalar_at([0_usize; 0])?;
        Ok(match scalar.dtype() {
            dtype if dtype.is_complex() => None,
            dtype if dtype.is_float() => Some(format_float(scalar.to())),
            _ => Some(scalar.to_string()),
        })
    }

    /// Returns the byte order and type code, as in `<f4`.
    fn get_dtype_descriptor(&self) -> Option<String> {
        let Object::Call { arguments, state, .. } = self.pickle.objects[self.dtype] else {
            return None;
        };
        let get_short_string = |list: ObjectId, index: usize| {
            self.pickle
                .get_string(*self.pickle.get_list(list)?.get(index)?)
                .filter(|s| s.len() < 32)
        };
        Some([get_short_string(state?, 1)?, get_short_string(arguments, 0)?].concat())
    }

    fn get_bytes(&self) -> Option<Vec<u8>> {
        match &self.pickle.objects[self.data] {
            Object::Bytes(bytes) => Some(bytes.clone()),
            // Protocol 2 stores bytes as `encode(text, "latin1")`, or as `bytes()` if empty.
            &Object::Call { callee, arguments, .. } => {
                match (self.pickle.get_global_name(callee)?, self.pickle.get_list(arguments)?) {
                    ("_codecs.encode", &[text, _]) => {
                        let text = self.pickle.get_string(text)?;
                        Some(text.chars().map(|character| character as u8).collect())
                    }
                    ("__builtin__.bytes", []) => Some(Vec::new()),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}
