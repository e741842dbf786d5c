//! IDX, the format of MNIST: one big-endian array, often gzipped.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use tensor_core::DType;

use super::{FileIndex, ReadSeek, TensorEntry, expect_eof, read_and_check_magic, read_array};
use crate::archive::Archive;
use crate::error::{Error, Result};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) fn read_archive(source: &mut dyn ReadSeek) -> Result<Archive> {
    let gzipped = read_array(source)? == GZIP_MAGIC;
    source.rewind()?;
    if gzipped {
        let mut stream = MultiGzDecoder::new(source);
        let value = read_header(&mut stream)?.read_stream(&mut stream)?;
        expect_eof(&mut stream)?;
        Ok(Archive::from_single_value(value))
    } else {
        FileIndex::from_single_entry(read_header(source)?).load_archive(source)
    }
}

fn read_header(reader: &mut dyn Read) -> Result<TensorEntry> {
    read_and_check_magic(reader, &[0, 0], "an IDX file")?;
    let [code, rank] = read_array(reader)?;
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0b => DType::I16,
        0x0c => DType::I32,
        0x0d => DType::F32,
        0x0e => DType::F64,
        _ => {
            return Err(Error::invalid(format!(
                "unknown IDX element type {code:#04x}, expected 0x08, 0x09 or 0x0b to 0x0e"
            )));
        }
    };
    let dims = (0..rank).map(|_| Ok(u32::from_be_bytes(read_array(reader)?).into()));
    let shape = dims.collect::<Result<Vec<u64>>>()?;
    let mut entry = TensorEntry::new(dtype, &shape, 4 + 4 * u64::from(rank))?;
    entry.big_endian = true;
    Ok(entry)
}
