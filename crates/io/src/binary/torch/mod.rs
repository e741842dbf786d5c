//! The `torch.save` format: a pickle, and the storages that its tensors are views of.
//!
//! Since PyTorch 1.6 they are members of a zip archive. The legacy format concatenates them.

mod flatten;
mod numpy;
mod pickle;
mod tensors;

use std::collections::HashMap;
use std::io::SeekFrom;

use zip::CompressionMethod;

use self::pickle::{Object, Pickle};
use self::tensors::{ByteRange, StorageRef, Storages};
use super::zip_archive::{convert_zip_error, open_zip};
use super::{FileIndex, ReadSeek, read_array};
use crate::error::{Error, Result, quote_truncated};

/// The magic number in the first pickle of the legacy format.
const MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;

pub(crate) fn read_header(source: &mut dyn ReadSeek) -> Result<FileIndex> {
    let magic = read_array(source)?;
    source.rewind()?;
    let (pickle, storages) = match magic {
        [b'P', b'K'] => read_zip_format(source)?,
        [0x80, 2..=5] => read_legacy_format(source)?,
        _ => {
            let actual = magic.escape_ascii();
            let reason = format!("expected a zip archive or a pickle, got the bytes \"{actual}\"");
            return Err(make_not_torch_file_error(reason));
        }
    };
    flatten::build_index(&pickle, &storages)
}

/// Returns whether `start`, the first bytes of a file, is a pickle of the magic number.
pub(crate) fn has_legacy_signature(mut start: &[u8]) -> bool {
    Pickle::parse(&mut start)
        .is_ok_and(|pickle| matches!(pickle.objects[pickle.root], Object::Integer(MAGIC)))
}

fn make_not_torch_file_error(reason: impl std::fmt::Display) -> Error {
    Error::invalid(format!("not a `torch.save` file: {reason}"))
}

fn read_zip_format(source: &mut dyn ReadSeek) -> Result<(Pickle, Storages)> {
    let mut zip = open_zip(&mut *source)?;
    let mut members = HashMap::new();
    for index in 0..zip.len() {
        let member = zip.by_index_raw(index).map_err(convert_zip_error)?;
        let name = member.name().map_err(convert_zip_error)?;
        if member.compression() != CompressionMethod::Stored && !member.is_dir() {
            return Err(Error::unsupported(format!(
                "{} is compressed; the file may be TorchScript or re-zipped `torch.save` output",
                quote_truncated(&name)
            )));
        }
        let offset = member.data_start().ok_or_else(|| {
            make_not_torch_file_error(format!("{} has no data offset", quote_truncated(&name)))
        })?;
        // PyTorch can be configured to write 0 instead of a checksum.
        let checksum = Some(member.crc32()).filter(|&checksum| checksum != 0);
        // All members are in one directory, named after the original file.
        let name = name.split_once('/').map_or(&*name, |(_, rest)| rest);
        members.insert(name.to_owned(), ByteRange { offset, len: member.size(), checksum });
    }
    drop(zip);
    if members.contains_key("constants.pkl") {
        return Err(Error::unsupported("this is TorchScript; save the module's `state_dict()`"));
    }
    let mut member = |name: &str| {
        members.get(name).map(|range| range.read_and_verify_checksum(source)).transpose()
    };
    let big_endian = member("byteorder")?.is_some_and(|order| order == b"big");
    let pickle =
        member("data.pkl")?.ok_or_else(|| make_not_torch_file_error("`data.pkl` is missing"))?;
    let pickle = Pickle::parse(&mut &pickle[..])?;
    let ranges = members.into_iter();
    let ranges =
        ranges.filter_map(|(name, range)| Some((name.strip_prefix("data/")?.into(), range)));
    Ok((pickle, Storages { ranges: ranges.collect(), big_endian }))
}

/// Reads pickles of the magic number, version, system info, contents and storage keys. Each
/// storage follows as an element count and the elements, all little-endian.
fn read_legacy_format(source: &mut dyn ReadSeek) -> Result<(Pickle, Storages)> {
    let magic = Pickle::parse(source)?;
    if !matches!(magic.objects[magic.root], Object::Integer(MAGIC)) {
        let actual = &magic.objects[magic.root];
        return Err(make_not_torch_file_error(format!("expected the magic number, got {actual}")));
    }
    let (_version, _system) = (Pickle::parse(source).map(drop)?, Pickle::parse(source).map(drop)?);
    let (pickle, keys) = (Pickle::parse(source)?, Pickle::parse(source)?);
    let storages =
        (0..pickle.objects.len()).filter_map(|id| StorageRef::from_persistent_id(&pickle, id));
    let sizes: HashMap<_, _> =
        storages.map(|storage| (storage.key, storage.element_size())).collect();

    let (mut ranges, mut offset) = (HashMap::new(), source.stream_position()?);
    let invalid_key_error = |id: usize| {
        Error::invalid(format!("expected unique keys of known storages, got {}", keys.objects[id]))
    };
    for &id in keys.get_list(keys.root).ok_or_else(|| invalid_key_error(keys.root))? {
        let (key, size) = keys
            .get_string(id)
            .and_then(|key| Some((key, (*sizes.get(key)?)?)))
            .ok_or_else(|| invalid_key_error(id))?;
        source.seek(SeekFrom::Start(offset))?;
        let len = u64::from_le_bytes(read_array(source)?).saturating_mul(size as u64);
        if ranges
            .insert(key.to_owned(), ByteRange { offset: offset + 8, len, checksum: None })
            .is_some()
        {
            return Err(invalid_key_error(id));
        }
        offset = (offset + 8).saturating_add(len);
    }
    drop(sizes);
    Ok((pickle, Storages { ranges, big_endian: false }))
}
