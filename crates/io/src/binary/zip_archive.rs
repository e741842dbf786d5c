//! Opening the zip archives of NumPy, SciPy and PyTorch.

use std::io::{Read, Seek};

use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;

use crate::error::{Error, Result};

/// Opens a zip archive that starts at byte 0 of `source`.
pub(crate) fn open_zip<R: Read + Seek>(source: R) -> Result<ZipArchive<R>> {
    // Offset detection overlooks the 76 bytes of zip64 records that PyTorch always writes, and
    // skips the first directory entry if that has the same length.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    ZipArchive::with_config(config, source).map_err(convert_zip_error)
}

pub(crate) fn convert_zip_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => error.into(),
        ZipError::CompressionMethodNotSupported(_) => Error::unsupported(error),
        other => Error::invalid(format!("{other}; the file may be truncated or corrupt")),
    }
}
