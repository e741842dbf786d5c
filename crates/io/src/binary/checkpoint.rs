//! The native checkpoint format, specified in `docs/formats.md`.
//!
//! These records define the format: adding, removing or reordering a field breaks existing files.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use serde::{Deserialize, Serialize};
use tensor_core::{Code, DType, Encoding, Scheme};

use super::serialization::{decode_record, encode_record, from_stored_name, to_stored_name};
use super::{
    FileIndex, MAX_HEADER_BYTES, TensorEntry, check_header_len, read_and_check_magic, read_array,
    read_exact_vec, verify_checksum,
};
use crate::archive::{Archive, Value};
use crate::error::{Error, Result, with_tensor_context};

pub(crate) const MAGIC: &[u8] = b"\x89TENSOR\n";
const VERSION: u32 = 1;
/// The total size of the magic, version, header checksum and header length.
const PREAMBLE_BYTES: u64 = 24;
const ALIGNMENT: u64 = 64;

pub(crate) const BLOCK_SCHEMES: [(Scheme, &str); 13] = [
    (Scheme::Q4_0, "q4_0"),
    (Scheme::Q8_0, "q8_0"),
    (Scheme::Q4_K, "q4_k"),
    (Scheme::Q6_K, "q6_k"),
    (Scheme::Q4_1, "q4_1"),
    (Scheme::Q5_0, "q5_0"),
    (Scheme::Q5_1, "q5_1"),
    (Scheme::Q2_K, "q2_k"),
    (Scheme::Q3_K, "q3_k"),
    (Scheme::Q5_K, "q5_k"),
    (Scheme::IQ4_NL, "iq4_nl"),
    (Scheme::IQ4_XS, "iq4_xs"),
    (Scheme::MXFP4, "mxfp4"),
];

const AFFINE_CODES: [(Code, &str); 6] = [
    (Code::I4, "affine_i4"),
    (Code::U4, "affine_u4"),
    (Code::I8, "affine_i8"),
    (Code::U8, "affine_u8"),
    (Code::I16, "affine_i16"),
    (Code::U16, "affine_u16"),
];

/// Strings borrow from the header's bytes, so a corrupt length cannot cause an allocation.
#[derive(Serialize, Deserialize)]
struct Header<'a> {
    #[serde(borrow)]
    metadata: BTreeMap<&'a str, &'a str>,
    tensors: Vec<TensorRecord<'a>>,
    training: Option<TrainingState<&'a str>>,
    program: Option<TensorRecord<'a>>,
}

/// The non-tensor state of a parameter store. Its JSON form uses these field names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TrainingState<Text = String> {
    pub(crate) seed: u64,
    pub(crate) step: u64,
    /// Each slot's name, kind and dtype, in the store's order.
    pub(crate) slots: Vec<[Text; 3]>,
}

impl<A> TrainingState<A> {
    fn map_strings<'a, B>(&'a self, convert: impl Fn(&'a A) -> B) -> TrainingState<B> {
        let slots = self.slots.iter().map(|slot| slot.each_ref().map(&convert)).collect();
        TrainingState { seed: self.seed, step: self.step, slots }
    }
}

#[derive(Serialize, Deserialize)]
struct TensorRecord<'a> {
    name: &'a str,
    encoding: &'a str,
    channel_axis: Option<u8>,
    shape: Vec<u64>,
    checksum: u32,
}

pub(crate) fn read_header(reader: &mut dyn Read) -> Result<FileIndex> {
    read_and_check_magic(reader, MAGIC, "a checkpoint of this library")?;
    let version = u32::from_le_bytes(read_array(reader)?);
    if version != VERSION {
        return Err(Error::unsupported(format!(
            "the checkpoint has version {version}, and this release reads version {VERSION}"
        )));
    }
    let checksum = u32::from_le_bytes(read_array(reader)?);
    let len = u64::from_le_bytes(read_array(reader)?);
    check_header_len(len, MAX_HEADER_BYTES)?;
    let bytes = read_exact_vec(reader, len)?;
    verify_checksum("the header", checksum, crc32fast::hash(&bytes))?;
    let header: Header<'_> = decode_record(&bytes)?;

    let metadata = header.metadata.into_iter().map(|(k, v)| (k.to_owned(), v.to_owned())).collect();
    let training = header.training.map(|training| training.map_strings(|&text| text.to_owned()));
    let mut index = FileIndex { metadata, training, ..FileIndex::default() };
    // Offsets are derived from sizes, so tensors cannot overlap.
    let mut end = PREAMBLE_BYTES + len;
    let mut next_entry = |record: &TensorRecord<'_>| {
        let offset = end.checked_next_multiple_of(ALIGNMENT).ok_or_else(Error::truncated)?;
        let mut entry = TensorEntry::new(record.parse_encoding()?, &record.shape, offset)?;
        entry.checksum = Some(record.checksum);
        end = entry.end_offset();
        Ok::<_, Error>(entry)
    };
    for record in &header.tensors {
        // An unsupported tensor is fatal: its size is needed to locate the next one.
        index.insert_entry(
            record.name,
            Ok(with_tensor_context(record.name, || next_entry(record))?),
        )?;
    }
    index.program = header.program.as_ref().map(next_entry).transpose()?;
    Ok(FileIndex { end: Some(end), ..index })
}

pub(crate) fn write_archive(archive: &Archive, writer: &mut dyn Write) -> Result<()> {
    let tensors = archive.iter().map(|(name, value)| TensorRecord::new(name, value));
    let tensors = tensors.collect::<Result<_>>()?;
    let program = archive.program.as_ref().map(|bytes| TensorRecord::new("", bytes)).transpose()?;
    let metadata = archive.metadata.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
    let training = archive.training.as_ref().map(|training| training.map_strings(String::as_str));
    let header = encode_record(&Header { metadata, tensors, training, program })?;
    let len = header.len() as u64;
    check_header_len(len, MAX_HEADER_BYTES)?;
    let checksum = crc32fast::hash(&header);
    for part in
        [MAGIC, &VERSION.to_le_bytes(), &checksum.to_le_bytes(), &len.to_le_bytes(), &header]
    {
        writer.write_all(part)?;
    }
    let mut end = PREAMBLE_BYTES + len;
    for value in archive.values.values().chain(&archive.program) {
        let tensor = value.to_storage_tensor()?;
        let (offset, bytes) = (end.next_multiple_of(ALIGNMENT), tensor.as_bytes()?);
        writer.write_all(&[0; ALIGNMENT as usize][..(offset - end) as usize])?;
        writer.write_all(bytes)?;
        end = offset + bytes.len() as u64;
    }
    Ok(())
}

impl<'a> TensorRecord<'a> {
    fn new(name: &'a str, value: &Value) -> Result<Self> {
        let (encoding, channel_axis) = match value {
            Value::Dense(tensor) => (tensor.dtype().name(), None),
            Value::Quantized(tensor) => match tensor.scheme() {
                Scheme::PerTensor(code) => (to_stored_name(&AFFINE_CODES, code)?, None),
                Scheme::PerChannel(code, axis) => {
                    (to_stored_name(&AFFINE_CODES, code)?, Some(axis as u8))
                }
                blocks => (to_stored_name(&BLOCK_SCHEMES, blocks)?, None),
            },
        };
        let shape = value.shape().iter().map(|&len| len as u64).collect();
        let checksum = crc32fast::hash(value.to_storage_tensor()?.as_bytes()?);
        Ok(Self { name, encoding, channel_axis, shape, checksum })
    }

    fn parse_encoding(&self) -> Result<Encoding> {
        if let Ok(code) = from_stored_name(&AFFINE_CODES, self.encoding) {
            let per_channel = |axis: u8| Scheme::PerChannel(code, axis.into());
            return Ok(self.channel_axis.map_or(Scheme::PerTensor(code), per_channel).into());
        }
        match self.encoding.parse::<DType>() {
            Ok(dtype) => Ok(dtype.into()),
            Err(_) => from_stored_name(&BLOCK_SCHEMES, self.encoding).map(Encoding::from),
        }
    }
}
