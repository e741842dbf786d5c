//! Helpers shared by the fuzz targets.

use tensor_io::{Archive, Format, Value};

/// Parses arbitrary `bytes`. If they load, the archive must round-trip through a checkpoint.
pub fn check_load_round_trip(bytes: &[u8], format: Format) {
    let Ok(mut archive) = Archive::from_bytes(bytes, format) else { return };
    archive.clone().unreadable().for_each(|(name, _)| drop(archive.remove(name)));
    // Views that alias one storage can have far more elements than the file does.
    let count = |value: &Value| value.shape().iter().map(|&len| len as f64).product::<f64>();
    if archive.iter().map(|(_, value)| count(value)).sum::<f64>() > 1e7 {
        return;
    }
    for (_, value) in archive.iter() {
        // Even an empty tensor can be too large as f32.
        assert!(value.to_f32().ok().is_none_or(|floats| floats.shape() == value.shape()));
    }
    let saved = serialize_checkpoint(&archive);
    assert_eq!(
        serialize_checkpoint(&Archive::from_bytes(&saved, Format::Checkpoint).unwrap()),
        saved
    );
    // Each tensor is padded to the alignment, which may be gigabytes.
    if format == Format::Gguf
        && archive.metadata().get("general.alignment").is_none_or(|bytes| bytes.len() < 5)
    {
        let mut written = Vec::new();
        archive.write(&mut written, format).unwrap();
        assert_eq!(serialize_checkpoint(&Archive::from_bytes(&written, format).unwrap()), saved);
    }
}

fn serialize_checkpoint(archive: &Archive) -> Vec<u8> {
    let mut bytes = Vec::new();
    archive.write(&mut bytes, Format::Checkpoint).unwrap();
    bytes
}

/// Recomputes a checkpoint's header checksum, which random mutation would never get right.
pub fn fix_header_checksum(bytes: &mut [u8]) -> Option<()> {
    let len = u64::from_le_bytes(bytes.get(16..24)?.try_into().ok()?);
    let checksum = crc32fast::hash(bytes[24..].get(..len.try_into().ok()?)?);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    Some(())
}
