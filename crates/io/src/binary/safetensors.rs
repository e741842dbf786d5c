//! safetensors: a JSON header followed by the tensor data, without padding.

use std::cmp::Reverse;
use std::io::{Read, Write};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value, json};
use tensor_core::DType;

use super::{
    FileIndex, MAX_HEADER_BYTES, TensorEntry, check_header_len, read_array, read_exact_vec,
};
use crate::archive::Archive;
use crate::error::{Error, Result};

const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(DType, Dtype); 14] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
    (DType::C64, Dtype::C64),
];

pub(crate) fn read_header(reader: &mut dyn Read) -> Result<FileIndex> {
    let len = u64::from_le_bytes(read_array(reader)?);
    check_header_len(len, MAX_HEADER_BYTES)?;
    let header: Metadata = serde_json::from_slice(&read_exact_vec(reader, len)?)
        .map_err(|error| Error::invalid(format!("invalid safetensors header: {error}")))?;

    let file_offset = |offset: usize| (8 + len).saturating_add(offset as u64);
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    let mut index =
        FileIndex { metadata, end: Some(file_offset(header.data_len())), ..FileIndex::default() };
    for (name, info) in header.tensors() {
        let shape: Vec<_> = info.shape.iter().map(|&dim| dim as u64).collect();
        let entry = match DTYPES.iter().find(|pair| pair.1 == info.dtype) {
            Some(&(dtype, _)) => TensorEntry::new(dtype, &shape, file_offset(info.data_offsets.0)),
            None => Err(Error::unsupported(format!(
                "the dtype {} is not supported; cast the tensor to a standard dtype, such as f32 \
                 or bf16, before saving it",
                info.dtype
            ))),
        };
        index.insert_entry(&name, entry)?;
    }
    Ok(index)
}

/// Replaces the `safetensors` crate's writer, which orders metadata by hash and needs either a path
/// or the whole file in memory.
pub(crate) fn write_archive(archive: &Archive, writer: &mut dyn Write) -> Result<()> {
    let tensors = archive.iter().map(|(name, value)| Ok((name, value.require_dense(name)?)));
    let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
    // The format allows no padding, so sorting by descending element size keeps tensors aligned.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));

    let mut header = Map::new();
    if !archive.metadata.is_empty() {
        header.insert(METADATA_KEY.to_owned(), json!(archive.metadata));
    }
    let mut end = 0;
    for &(name, tensor) in &tensors {
        let dtype_pair = DTYPES.iter().find(|pair| pair.0 == tensor.dtype());
        let Some(&(_, dtype)) = dtype_pair.filter(|_| name != METADATA_KEY) else {
            let dtype = tensor.dtype();
            return Err(Error::unsupported(if dtype_pair.is_some() {
                format!(
                    "safetensors cannot hold a tensor with the reserved name {name:?}; rename it"
                )
            } else {
                format!("safetensors cannot hold {dtype} {name:?}; cast it to c64")
            }));
        };
        let data_offsets = (end, end + tensor.len() * tensor.dtype().size());
        end = data_offsets.1;
        let info = TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets };
        header.insert(name.to_owned(), json!(info));
    }
    let mut text = Value::Object(header).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    check_header_len(text.len() as u64, MAX_HEADER_BYTES)?;

    writer.write_all(&(text.len() as u64).to_le_bytes())?;
    writer.write_all(&text)?;
    for (_, tensor) in tensors {
        writer.write_all(tensor.contiguous()?.as_bytes()?)?;
    }
    Ok(())
}
