//! GGUF, the format of ggml: typed metadata, a list of tensors, then their aligned data.

mod header;
mod key_types;
mod metadata;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Read, Write};

use tensor_core::{DType, Encoding, Scheme};

use self::header::{HeaderReader, write_string};
pub(crate) use self::metadata::{MetadataType, MetadataTypes};
use super::{FileIndex, MAX_HEADER_BYTES, TensorEntry, check_header_len, read_and_check_magic};
use crate::archive::{Archive, Value};
use crate::conversion::get_fallback_dtype;
use crate::error::{Error, Result, quote_truncated, with_tensor_context};

const MAGIC: &[u8] = b"GGUF";
/// The limits of ggml, which rejects a file that exceeds them.
const MAX_NAME_BYTES: usize = 63;
const MAX_RANK: usize = 4;
const ALIGNMENT_KEY: &str = "general.alignment";
/// The metadata keys that link the parts of a split file. The index is zero-based.
pub(crate) const SPLIT_INDEX_KEY: &str = "split.no";
pub(crate) const SPLIT_COUNT_KEY: &str = "split.count";
pub(crate) const SPLIT_TENSOR_COUNT_KEY: &str = "split.tensors.count";

const DTYPES: [(u32, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
];

const SCHEMES: [(u32, Scheme); 13] = [
    (2, Scheme::Q4_0),
    (3, Scheme::Q4_1),
    (6, Scheme::Q5_0),
    (7, Scheme::Q5_1),
    (8, Scheme::Q8_0),
    (10, Scheme::Q2_K),
    (11, Scheme::Q3_K),
    (12, Scheme::Q4_K),
    (13, Scheme::Q5_K),
    (14, Scheme::Q6_K),
    (20, Scheme::IQ4_NL),
    (23, Scheme::IQ4_XS),
    (39, Scheme::MXFP4),
];

/// Names of the unsupported types, for error messages.
#[rustfmt::skip]
const UNSUPPORTED_TYPES: [(u32, &str); 13] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"),
    (21, "IQ3_S"), (22, "IQ2_S"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"),
    (41, "Q1_0"),
];

pub(crate) fn read_header(reader: &mut dyn Read) -> Result<FileIndex> {
    read_and_check_magic(reader, MAGIC, "a GGUF file")?;
    let mut header = HeaderReader::new(reader);
    match header.read_u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 1..=3) => {
            return Err(Error::unsupported(
                "big-endian GGUF is not supported, expected little-endian",
            ));
        }
        version => {
            return Err(Error::unsupported(format!(
                "the GGUF version must be 2 or 3, got {version}"
            )));
        }
    }
    let (tensor_count, key_count) =
        (header.read_count("tensors")?, header.read_count("metadata keys")?);

    let mut index = FileIndex::default();
    for _ in 0..key_count {
        let key = header.read_string()?;
        let (text, stored) = metadata::read_typed_value(&mut header)?;
        index.metadata.insert(key.clone(), text);
        index.metadata_types.insert(key, stored);
    }
    for _ in 0..tensor_count {
        let name = header.read_string()?;
        index.insert_entry(&name, with_tensor_context(&name, || read_entry(&mut header))?)?;
    }
    let start = (MAGIC.len() as u64 + header.bytes_read())
        .next_multiple_of(parse_alignment(&index.metadata)?);
    for entry in index.entries.values_mut() {
        entry.offset = entry.offset.saturating_add(start);
    }
    Ok(index)
}

/// Reads a tensor record. An inner error affects only this tensor; parsing can continue.
fn read_entry(header: &mut HeaderReader<'_>) -> Result<Result<TensorEntry>> {
    let rank = header.read_u32()?;
    TensorEntry::check_rank(rank as usize)?;
    let mut shape = (0..rank).map(|_| header.read_u64()).collect::<Result<Vec<_>>>()?;
    // ggml lists the innermost axis first.
    shape.reverse();
    let (code, offset) = (header.read_u32()?, header.read_u64()?);
    Ok(encoding_from_code(code).and_then(|encoding| TensorEntry::new(encoding, &shape, offset)))
}

fn encoding_from_code(code: u32) -> Result<Encoding> {
    fn find_ggml_type_code<T: Copy>(table: &[(u32, T)], code: u32) -> Option<T> {
        table.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
    }
    let encoding = find_ggml_type_code(&DTYPES, code)
        .map(Encoding::from)
        .or(find_ggml_type_code(&SCHEMES, code).map(Encoding::from));
    encoding.ok_or_else(|| {
        let name = find_ggml_type_code(&UNSUPPORTED_TYPES, code)
            .map_or_else(|| code.to_string(), String::from);
        Error::unsupported(format!(
            "ggml type {name} is not supported; requantize the model to a supported type, such as \
             Q4_K or Q8_0"
        ))
    })
}

/// Returns the ggml type code of `value`.
pub(crate) fn get_ggml_type(value: &Value) -> Result<u32> {
    fn find_ggml_type_code<T: PartialEq + Display>(
        table: &[(u32, T)],
        target: T,
        fallback: DType,
    ) -> Result<u32> {
        let code = table.iter().find(|entry| entry.1 == target).map(|entry| entry.0);
        code.ok_or_else(|| match supports_dtype(fallback) {
            true => Error::unsupported(format!("GGUF has no {target}; convert it to {fallback}")),
            false => {
                Error::unsupported(format!("GGUF has no {target}; save as a checkpoint instead"))
            }
        })
    }
    match value {
        Value::Dense(tensor) => {
            find_ggml_type_code(&DTYPES, tensor.dtype(), get_fallback_dtype(tensor.dtype()))
        }
        Value::Quantized(tensor) => find_ggml_type_code(&SCHEMES, tensor.scheme(), DType::F32),
    }
}

pub(crate) fn supports_dtype(dtype: DType) -> bool {
    DTYPES.iter().any(|entry| entry.1 == dtype)
}

/// Checks that ggml accepts a tensor's `name` and `rank`.
fn check_tensor_limits(name: &str, rank: usize) -> Result<()> {
    Err(Error::unsupported(match name.len() {
        len if len > MAX_NAME_BYTES => {
            format!("a GGUF tensor name must have at most {MAX_NAME_BYTES} bytes, got {len}")
        }
        _ if name.contains('\0') => "a GGUF tensor name must not contain NUL".to_owned(),
        _ if rank > MAX_RANK => {
            format!("a GGUF tensor's rank must be at most {MAX_RANK}, got {rank}")
        }
        _ => return Ok(()),
    }))
}

fn parse_alignment(metadata: &BTreeMap<String, String>) -> Result<u64> {
    match metadata.get(ALIGNMENT_KEY).map_or(Ok(32), |text| text.parse::<u32>()) {
        Ok(bytes @ 1..) if bytes.is_power_of_two() || bytes.is_multiple_of(8) => Ok(bytes.into()),
        _ => Err(Error::invalid(format!(
            "`{ALIGNMENT_KEY}` must be a power of 2 or a positive multiple of 8, got {}",
            quote_truncated(metadata.get(ALIGNMENT_KEY).map_or("", String::as_str))
        ))),
    }
}

/// Returns the number of parts of the split file, or 1 if the file is not split.
pub(crate) fn parse_split_count(metadata: &BTreeMap<String, String>) -> Result<usize> {
    let Some(text) = metadata.get(SPLIT_COUNT_KEY) else { return Ok(1) };
    let count = text.parse::<u16>().map_err(|_| {
        Error::invalid(format!("`{SPLIT_COUNT_KEY}` must be a u16, got {}", quote_truncated(text)))
    });
    // llama.cpp writes 0 when it merges parts.
    Ok(count?.max(1).into())
}

pub(crate) fn write_archive(archive: &Archive, writer: &mut dyn Write) -> Result<()> {
    let alignment = parse_alignment(&archive.metadata)?;
    if !alignment.is_power_of_two() {
        let reason = format!("`{ALIGNMENT_KEY}` must be a power of 2, got {alignment}");
        return Err(Error::unsupported(reason));
    }
    let counts = [archive.len(), archive.metadata.len()].map(|count| (count as u64).to_le_bytes());
    let mut header = [MAGIC, &3_u32.to_le_bytes(), counts.as_flattened()].concat();
    for (key, text) in &archive.metadata {
        if key.is_empty() {
            let reason = format!("the metadata value {} has an empty key", quote_truncated(text));
            return Err(Error::unsupported(reason));
        }
        write_string(key, &mut header);
        metadata::write_typed_value(key, text, archive.metadata_types.get(key), &mut header)?;
    }
    let mut offset = 0_u64;
    for (name, value) in archive.iter() {
        with_tensor_context(name, || check_tensor_limits(name, value.shape().len()))?;
        write_string(name, &mut header);
        header.extend((value.shape().len() as u32).to_le_bytes());
        header.extend(value.shape().iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
        header.extend(with_tensor_context(name, || get_ggml_type(value))?.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset = offset.saturating_add((value.byte_count() as u64).next_multiple_of(alignment));
    }
    check_header_len(header.len() as u64, MAX_HEADER_BYTES)?;

    let mut write_padded = |bytes: &[u8]| {
        let padding = (bytes.len() as u64).next_multiple_of(alignment) - bytes.len() as u64;
        writer.write_all(bytes)?;
        io::copy(&mut io::repeat(0).take(padding), writer).map(drop)
    };
    write_padded(&header)?;
    archive
        .iter()
        .try_for_each(|(_, value)| Ok(write_padded(value.to_storage_tensor()?.as_bytes()?)?))
}
