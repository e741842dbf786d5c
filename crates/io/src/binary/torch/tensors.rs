//! Parsing the `_rebuild_tensor` calls in a pickle.

use std::collections::HashMap;
use std::io::SeekFrom;

use tensor_core::{DType, Layout};

use super::pickle::{Object, ObjectId, Pickle};
use crate::binary::{
    MAX_HEADER_BYTES, ReadSeek, TensorEntry, check_header_len, read_exact_vec, verify_checksum,
};
use crate::error::{Error, Result, quote_truncated};

/// The maximum element count of a view that is larger than its storage.
const MAX_EXPANDED_ELEMENTS: usize = 1 << 26;
/// Keys are normally numbers. A long key would be rehashed for each tensor that references it.
const MAX_KEY_BYTES: usize = 256;

/// Each dtype, with its PyTorch storage class name (if any) and dtype name.
const DTYPES: [(DType, &str, &str); 15] = [
    (DType::F64, "Double", "float64"),
    (DType::F32, "Float", "float32"),
    (DType::F16, "Half", "float16"),
    (DType::BF16, "BFloat16", "bfloat16"),
    (DType::I8, "Char", "int8"),
    (DType::I16, "Short", "int16"),
    (DType::I32, "Int", "int32"),
    (DType::I64, "Long", "int64"),
    (DType::U8, "Byte", "uint8"),
    (DType::U16, "", "uint16"),
    (DType::U32, "", "uint32"),
    (DType::U64, "", "uint64"),
    (DType::Bool, "Bool", "bool"),
    (DType::C64, "ComplexFloat", "complex64"),
    (DType::C128, "ComplexDouble", "complex128"),
];

/// The element size of each unsupported storage class, needed to skip its data.
const UNSUPPORTED_ELEMENT_SIZES: [(&str, usize); 6] =
    [("Untyped", 1), ("QInt8", 1), ("QUInt8", 1), ("QUInt4x2", 1), ("QUInt2x4", 1), ("QInt32", 4)];

/// A byte range in the file.
pub(super) struct ByteRange {
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) checksum: Option<u32>,
}

impl ByteRange {
    pub(super) fn read_and_verify_checksum(&self, source: &mut dyn ReadSeek) -> Result<Vec<u8>> {
        check_header_len(self.len, MAX_HEADER_BYTES)?;
        source.seek(SeekFrom::Start(self.offset))?;
        let bytes = read_exact_vec(source, self.len)?;
        if let Some(expected) = self.checksum {
            verify_checksum("the header", expected, crc32fast::hash(&bytes))?;
        }
        Ok(bytes)
    }
}

/// The storages of a file.
pub(super) struct Storages {
    pub(super) ranges: HashMap<String, ByteRange>,
    pub(super) big_endian: bool,
}

/// A pickle's reference to a storage.
pub(super) struct StorageRef<'a> {
    /// `Float` for `torch.FloatStorage`.
    class: &'a str,
    pub(super) key: &'a str,
    /// Before PyTorch 0.4, a reference could be a view of part of the storage.
    is_full_storage: bool,
}

impl<'a> StorageRef<'a> {
    pub(super) fn from_persistent_id(pickle: &'a Pickle, id: ObjectId) -> Option<Self> {
        let Object::Persistent(description) = pickle.objects[id] else { return None };
        let &[_kind, class, key, _device, _len, ref view_metadata @ ..] =
            pickle.get_list(description)?
        else {
            return None;
        };
        let class = pickle.get_global_name(class).filter(|class| class.len() <= MAX_KEY_BYTES)?;
        Some(Self {
            class: class.rsplit('.').next()?.strip_suffix("Storage")?,
            key: pickle.get_string(key).filter(|key| key.len() <= MAX_KEY_BYTES)?,
            is_full_storage: view_metadata
                .first()
                .is_none_or(|&view_metadata| matches!(pickle.objects[view_metadata], Object::None)),
        })
    }

    fn dtype(&self) -> Option<DType> {
        DTYPES.iter().find(|entry| entry.1 == self.class).map(|entry| entry.0)
    }

    pub(super) fn element_size(&self) -> Option<usize> {
        let other = || {
            UNSUPPORTED_ELEMENT_SIZES
                .iter()
                .find(|entry| entry.0 == self.class)
                .map(|entry| entry.1)
        };
        self.dtype().map(DType::size).or_else(other)
    }
}

/// Returns the entry of the tensor that `function(*arguments)` would rebuild, if any.
pub(super) fn parse_rebuild_call(
    pickle: &Pickle,
    storages: &Storages,
    mut function: ObjectId,
    mut arguments: ObjectId,
) -> Option<Result<TensorEntry>> {
    // A parameter may wrap a tensor with attributes, which wraps a plain one. Devices such as XLA
    // wrap a CPU tensor.
    for _ in 0..4 {
        match (
            pickle.get_global_name(function)?.strip_prefix("torch.")?,
            pickle.get_list(arguments)?,
        ) {
            (
                "_utils._rebuild_parameter"
                | "_utils._rebuild_parameter_with_state"
                | "_utils._rebuild_device_tensor_from_cpu_tensor",
                &[data, ..],
            ) => {
                let Object::Call { callee, arguments: inner_arguments, .. } = pickle.objects[data]
                else {
                    return None;
                };
                (function, arguments) = (callee, inner_arguments);
            }
            (
                "_tensor._rebuild_from_type" | "_tensor._rebuild_from_type_v2",
                &[inner, _class, inner_arguments, ..],
            ) => {
                (function, arguments) = (inner, inner_arguments);
            }
            ("_utils._rebuild_tensor" | "_utils._rebuild_tensor_v2", tensor_arguments) => {
                return Some(parse_tensor_entry(
                    pickle,
                    storages,
                    tensor_arguments,
                    None,
                    tensor_arguments.get(6),
                ));
            }
            ("_utils._rebuild_tensor_v3", tensor_arguments) => {
                return Some(parse_tensor_entry(
                    pickle,
                    storages,
                    tensor_arguments,
                    Some(*tensor_arguments.get(6)?),
                    tensor_arguments.get(7),
                ));
            }
            _ => return None,
        }
    }
    None
}

/// `dtype` defaults to the storage's dtype. `flags` marks lazy negation or conjugation.
fn parse_tensor_entry(
    pickle: &Pickle,
    storages: &Storages,
    arguments: &[ObjectId],
    dtype: Option<ObjectId>,
    flags: Option<&ObjectId>,
) -> Result<TensorEntry> {
    let invalid_argument_error = |name: &str, expected: &str, actual: ObjectId| {
        Error::invalid(format!(
            "invalid `_rebuild_tensor` arguments: `{name}` must be {expected}, got {}",
            pickle.objects[actual]
        ))
    };
    let &[storage, offset, shape, strides, ..] = arguments else {
        let count = arguments.len();
        return Err(Error::invalid(format!("`_rebuild_tensor` needs 4 arguments, got {count}")));
    };
    let storage = StorageRef::from_persistent_id(pickle, storage)
        .ok_or_else(|| invalid_argument_error("storage", "a storage reference", storage))?;
    let dtype = match dtype
        .map(|dtype| {
            pickle
                .get_global_name(dtype)
                .ok_or_else(|| invalid_argument_error("dtype", "a dtype", dtype))
        })
        .transpose()?
    {
        Some(name) => DTYPES
            .iter()
            .find(|entry| name.strip_prefix("torch.") == Some(entry.2))
            .map(|entry| entry.0)
            .ok_or(name),
        None => storage.dtype().ok_or(storage.class),
    };
    let dtype = dtype.map_err(|name| {
        Error::unsupported(format!(
            "the dtype {} is not supported; cast the tensor to a standard dtype, such as f32 or \
             bf16, before saving it",
            quote_truncated(name)
        ))
    })?;
    let has_flags = flags.is_some_and(
        |&flags| matches!(&pickle.objects[flags], Object::Dictionary(set) if !set.is_empty()),
    );
    if has_flags {
        return Err(Error::unsupported(
            "negated and conjugated views are not supported; save a `clone()`",
        ));
    }
    if !storage.is_full_storage {
        return Err(Error::unsupported("sub-storage views are not supported; save a `clone()`"));
    }

    let parse_size = |name: &str, id: ObjectId| {
        let size = pickle.get_usize(id).filter(|&size| isize::try_from(size).is_ok());
        size.ok_or_else(|| invalid_argument_error(name, "a non-negative isize", id))
    };
    let parse_sizes = |name: &str, id: ObjectId| {
        let items =
            pickle.get_list(id).ok_or_else(|| invalid_argument_error(name, "a tuple", id))?;
        TensorEntry::check_rank(items.len())?;
        items.iter().map(|&item| parse_size(name, item)).collect::<Result<Vec<_>>>()
    };
    let strides: Vec<_> =
        parse_sizes("stride", strides)?.into_iter().map(usize::cast_signed).collect();
    let view =
        Layout::new(parse_sizes("size", shape)?, &strides, parse_size("storage_offset", offset)?)?;

    let missing_storage_error = || {
        Error::invalid(format!("storage {} is missing from the file", quote_truncated(storage.key)))
    };
    let range = storages.ranges.get(storage.key).ok_or_else(missing_storage_error)?;
    let len = range.len / dtype.size() as u64;
    if view.len() > MAX_EXPANDED_ELEMENTS && view.len() as u64 > len {
        return Err(Error::unsupported(format!(
            "an expanded view must have at most {MAX_EXPANDED_ELEMENTS} elements, got {}",
            view.len()
        )));
    }
    let mut entry = TensorEntry::new(dtype, &[len], range.offset)?;
    (entry.view, entry.big_endian) = (Some(view), storages.big_endian);
    entry.checksum = range.checksum.filter(|_| range.len.is_multiple_of(dtype.size() as u64));
    Ok(entry)
}
