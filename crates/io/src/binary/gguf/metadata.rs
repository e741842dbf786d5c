//! Conversion between typed GGUF metadata and text. Non-string values are JSON, with `NaN` and
//! `Infinity` spelled as in Python.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use tensor_core::DType::{self, Bool, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};

use super::header::{HeaderReader, write_string};
use super::key_types::get_required_type;
use crate::binary::format_float;
use crate::error::{Error, Result, quote_truncated};

const STRING_TYPE: u32 = 8;
const ARRAY_TYPE: u32 = 9;
#[rustfmt::skip]
const NUMERIC_TYPES: [(u32, DType); 11] = [
    (0, U8), (1, I8), (2, U16), (3, I16), (4, U32), (5, I32), (6, F32), (7, Bool), (10, U64),
    (11, I64), (12, F64),
];
const MAX_NESTING: usize = 8;

pub(crate) type MetadataTypes = BTreeMap<String, MetadataType>;

/// The known type of a metadata key.
#[derive(Clone, Debug)]
pub(crate) enum MetadataType {
    /// The type tag and value as read from a file. The text form is lossy, for example for a token
    /// that is not valid UTF-8.
    Stored(Arc<[u8]>),
    /// The element type that the user set, with `None` for strings.
    Explicit(Option<DType>),
}

fn dtype_from_code(code: u32) -> Option<DType> {
    NUMERIC_TYPES.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}

/// Reads a type tag and a value.
pub(super) fn read_typed_value(header: &mut HeaderReader<'_>) -> Result<(String, MetadataType)> {
    let (start, mut text) = (header.bytes_read(), String::new());
    match header.read_u32()? {
        STRING_TYPE => text = header.read_string()?,
        code => read_value_as_json(header, code, 0, &mut text)?,
    }
    Ok((text, MetadataType::Stored(header.bytes_since(start).into())))
}

fn read_value_as_json(
    header: &mut HeaderReader<'_>,
    code: u32,
    depth: usize,
    text: &mut String,
) -> Result<()> {
    macro_rules! number {
        ($type:ty) => {
            <$type>::from_le_bytes(header.read_array()?)
        };
    }
    let item = match (code, dtype_from_code(code)) {
        (STRING_TYPE, _) => json!(header.read_string()?).to_string(),
        (ARRAY_TYPE, _) if depth < MAX_NESTING => {
            let code = header.read_u32()?;
            text.push('[');
            for index in 0..header.read_count("items in an array")? {
                text.push_str(if index == 0 { "" } else { "," });
                read_value_as_json(header, code, depth + 1, text)?;
            }
            "]".to_owned()
        }
        (ARRAY_TYPE, _) => {
            return Err(Error::invalid(format!("array nesting depth exceeds {MAX_NESTING}")));
        }
        (_, Some(U8)) => number!(u8).to_string(),
        (_, Some(I8)) => number!(i8).to_string(),
        (_, Some(U16)) => number!(u16).to_string(),
        (_, Some(I16)) => number!(i16).to_string(),
        (_, Some(U32)) => number!(u32).to_string(),
        (_, Some(I32)) => number!(i32).to_string(),
        (_, Some(U64)) => number!(u64).to_string(),
        (_, Some(I64)) => number!(i64).to_string(),
        (_, Some(F32)) => format_float(number!(f32).into()),
        (_, Some(F64)) => format_float(number!(f64)),
        (_, Some(Bool)) => (number!(u8) != 0).to_string(),
        _ => {
            return Err(Error::invalid(format!(
                "unknown GGUF metadata type {code}, expected 0 to 12"
            )));
        }
    };
    text.push_str(&item);
    Ok(())
}

/// Writes a type tag and a value.
pub(super) fn write_typed_value(
    key: &str,
    text: &str,
    known_type: Option<&MetadataType>,
    header: &mut Vec<u8>,
) -> Result<()> {
    let encode_as = |dtype: DType| encode_numbers(text, dtype).ok_or(dtype.name());
    let value = match known_type {
        Some(MetadataType::Stored(bytes)) => {
            if read_typed_value(&mut HeaderReader::new(&mut &bytes[..]))?.0 == text {
                header.extend_from_slice(bytes);
                return Ok(());
            }
            let mut stored = &bytes[..];
            let mut stored = HeaderReader::new(&mut stored);
            match stored.read_u32()? {
                STRING_TYPE => Ok(encode_string(text)),
                ARRAY_TYPE => dtype_from_code(stored.read_u32()?)
                    .map_or_else(|| encode_string_array(text).ok_or("a string array"), encode_as),
                code => dtype_from_code(code).map_or(Err("unknown"), encode_as),
            }
        }
        Some(&MetadataType::Explicit(Some(dtype))) => encode_as(dtype),
        Some(MetadataType::Explicit(None)) => Ok(encode_string(text)),
        None => match get_required_type(key) {
            Some(Some(dtype)) => encode_as(dtype),
            Some(None) => Ok(encode_string_or_array(text)),
            None => {
                Ok(infer_and_encode_numbers(text).unwrap_or_else(|| encode_string_or_array(text)))
            }
        },
    };
    header.extend(value.map_err(|type_name| {
        Error::unsupported(format!(
            "metadata key {} cannot represent {}: its type is {type_name}",
            quote_truncated(key),
            quote_truncated(text)
        ))
    })?);
    Ok(())
}

/// Encodes `text` in the first of llama.cpp's usual types that keeps all its digits. Returns `None`
/// if it is not a number, a bool or a list of those.
fn infer_and_encode_numbers(text: &str) -> Option<Vec<u8>> {
    let is_number = |item: &str| {
        serde_json::from_str::<f64>(item).is_ok()
            || matches!(item, "true" | "false" | "NaN" | "Infinity" | "-Infinity")
    };
    let keeps_digits_in_f32 = |item: &str| match (item.parse::<f32>(), item.parse::<f64>()) {
        (Ok(narrow), Ok(wide)) => {
            wide.is_nan() || f64::from(narrow) == wide || narrow.to_string().parse() == Ok(wide)
        }
        _ => false,
    };
    let (mut items, is_list) = split_items(text);
    items.clone().all(is_number).then_some(())?;
    let integer_dtypes = if is_list { [I32, U32, I64, U64] } else { [U32, I32, I64, U64] };
    let float_dtype = if items.all(keeps_digits_in_f32) { F32 } else { F64 };
    integer_dtypes
        .into_iter()
        .chain([float_dtype, Bool])
        .find_map(|dtype| encode_numbers(text, dtype))
}

/// Returns whether `value`, the float nearest to `item`, is an acceptable rounding: an integer must
/// be exact, and any other number must neither overflow nor underflow to zero.
fn is_valid_rounding(item: &str, value: f64) -> bool {
    let significand = item.split(['e', 'E']).next().unwrap_or(item);
    let is_nonzero_number = significand.contains(|c| matches!(c, '1'..='9'));
    let digits = item.trim_start_matches(['-', '+', '0']);
    if is_nonzero_number && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return format!("{:.0}", value.abs()) == digits;
    }
    !is_nonzero_number || value.is_finite() && value != 0.0
}

/// Returns the items of a numeric list, or `text` as a single item, and whether it is a list.
fn split_items(text: &str) -> (impl Iterator<Item = &str> + Clone, bool) {
    let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).map(str::trim);
    let list_items = list.into_iter().flat_map(|list| list.split_terminator(',')).map(str::trim);
    (list_items.chain(list.is_none().then_some(text)), list.is_some())
}

fn encode_type_prefix(code: u32, count: Option<usize>) -> Vec<u8> {
    match count {
        Some(count) => {
            [&ARRAY_TYPE.to_le_bytes()[..], &code.to_le_bytes(), &(count as u64).to_le_bytes()]
                .concat()
        }
        None => code.to_le_bytes().into(),
    }
}

fn encode_string(text: &str) -> Vec<u8> {
    let mut bytes = encode_type_prefix(STRING_TYPE, None);
    write_string(text, &mut bytes);
    bytes
}

fn encode_string_or_array(text: &str) -> Vec<u8> {
    encode_string_array(text).unwrap_or_else(|| encode_string(text))
}

fn encode_string_array(text: &str) -> Option<Vec<u8>> {
    let items: Vec<String> = serde_json::from_str(text).ok()?;
    let mut bytes = encode_type_prefix(STRING_TYPE, Some(items.len()));
    items.iter().for_each(|item| write_string(item, &mut bytes));
    Some(bytes)
}

fn encode_numbers(text: &str, dtype: DType) -> Option<Vec<u8>> {
    let (code, (items, is_list)) =
        (NUMERIC_TYPES.iter().find(|entry| entry.1 == dtype)?.0, split_items(text));
    let mut bytes = encode_type_prefix(code, is_list.then(|| items.clone().count()));
    for item in items {
        macro_rules! put {
            ($type:ty) => {
                bytes.extend(item.parse::<$type>().ok()?.to_le_bytes())
            };
        }
        match dtype {
            U8 => put!(u8),
            I8 => put!(i8),
            U16 => put!(u16),
            I16 => put!(i16),
            U32 => put!(u32),
            I32 => put!(i32),
            U64 => put!(u64),
            I64 => put!(i64),
            F32 if !is_valid_rounding(item, item.parse::<f32>().ok()?.into()) => return None,
            F64 if !is_valid_rounding(item, item.parse().ok()?) => return None,
            F32 => put!(f32),
            F64 => put!(f64),
            _ => bytes.push(item.parse::<bool>().ok()?.into()),
        }
    }
    Some(bytes)
}
