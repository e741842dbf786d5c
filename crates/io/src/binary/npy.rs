//! NumPy's `.npy`: one array after a Python dictionary that describes it.
//!
//! The header is parsed here because the general Python literal parser in the npy crates recurses
//! without bound on malicious input, and NumPy only ever writes one small dictionary.

use std::io::{Read, Write};

use serde::Deserialize;
use tensor_core::{DType, Tensor};

use super::{TensorEntry, check_header_len, read_and_check_magic, read_array, read_exact_vec};
use crate::error::{Error, Result, quote_truncated};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER_BYTES: u64 = 1 << 20;

const DTYPE_CODES: [(DType, &str); 14] = [
    (DType::F64, "f8"),
    (DType::F32, "f4"),
    (DType::F16, "f2"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::Bool, "b1"),
    (DType::C64, "c8"),
    (DType::C128, "c16"),
];

/// Substitutions that turn the whitespace-free dictionary into JSON. Python 2 wrote `3L` for 3.
const PYTHON_TO_JSON: [(&str, &str); 8] = [
    ("'", "\""),
    ("(", "["),
    (")", "]"),
    ("L", ""),
    (",]", "]"),
    (",}", "}"),
    ("True", "true"),
    ("False", "false"),
];

#[derive(Deserialize)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<u64>,
}

/// Reads the header, and leaves `reader` positioned at the data.
pub(crate) fn read_header(reader: &mut dyn Read) -> Result<TensorEntry> {
    read_and_check_magic(reader, MAGIC, "an npy file")?;
    let (start, len) = match read_array(reader)? {
        [1, 0] => (10, u16::from_le_bytes(read_array(reader)?).into()),
        [2 | 3, 0] => (12, u32::from_le_bytes(read_array(reader)?).into()),
        [major, minor] => {
            return Err(Error::unsupported(format!(
                "npy version {major}.{minor} is unknown, expected 1.0, 2.0 or 3.0"
            )));
        }
    };
    check_header_len(len, MAX_HEADER_BYTES)?;
    let bytes = read_exact_vec(reader, len)?;
    let text = String::from_utf8_lossy(&bytes);
    let compact: String = text.split_whitespace().collect();
    if compact.contains("'descr':[") {
        return Err(Error::unsupported(
            "structured arrays (records) are not supported; save each field",
        ));
    }
    let json = PYTHON_TO_JSON
        .iter()
        .fold(compact, |json, (python, replacement)| json.replace(python, replacement));
    let header: Header = serde_json::from_str(&json).map_err(|_| {
        Error::invalid(format!(
            "invalid npy header {}, expected a dictionary with `descr`, `fortran_order` and \
             `shape`",
            quote_truncated(text.trim())
        ))
    })?;

    create_entry(&header.descr, &header.shape, header.fortran_order, start + len)
}

/// Creates the entry of an array whose NumPy dtype is `descr`, such as `<f4`.
pub(super) fn create_entry(
    descr: &str,
    shape: &[u64],
    column_major: bool,
    offset: u64,
) -> Result<TensorEntry> {
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let Some(&(dtype, _)) = DTYPE_CODES.iter().find(|(_, candidate)| *candidate == code) else {
        return Err(Error::unsupported(if code.starts_with('O') {
            "the array holds pickled Python objects, which are never loaded".to_owned()
        } else {
            format!(
                "the NumPy dtype {} is not supported; expected a bool, an integer, or a float or \
                 complex dtype with at most 64 bits per component",
                quote_truncated(descr)
            )
        }));
    };
    let mut entry = TensorEntry::new(dtype, shape, offset)?;
    entry.big_endian = descr.starts_with('>');
    entry.column_major = column_major;
    Ok(entry)
}

pub(crate) fn write_tensor(tensor: &Tensor, writer: &mut dyn Write) -> Result<()> {
    let dtype = tensor.dtype();
    let Some((_, code)) = DTYPE_CODES.iter().find(|(candidate, _)| *candidate == dtype) else {
        return Err(Error::unsupported(format!("NumPy has no {dtype}; cast it to f32")));
    };
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let dims: Vec<_> = tensor.shape().iter().map(usize::to_string).collect();
    let shape = dims.join(", ") + if dims.len() == 1 { "," } else { "" };
    let text =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");

    // The preamble is 10 bytes, and the data is 64-byte aligned. The rank limit keeps the header
    // length within 16 bits.
    let len = (10 + text.len() + 1).next_multiple_of(64) - 10;
    writer.write_all(&[MAGIC, &[1, 0], &(len as u16).to_le_bytes()].concat())?;
    writeln!(writer, "{text:0$}", len - 1)?;
    Ok(writer.write_all(tensor.contiguous()?.as_bytes()?)?)
}
