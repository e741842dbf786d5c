//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::io::{Read, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, System, ZipWriter};

use super::checkpoint::TrainingState;
use super::zip_archive::{convert_zip_error, open_zip};
use super::{ReadSeek, expect_eof, npy};
use crate::archive::{Archive, Value};
use crate::error::{Error, Result, with_tensor_context};

pub(crate) fn read_archive(source: &mut dyn ReadSeek) -> Result<Archive> {
    let mut zip = open_zip(source)?;
    if zip.has_overlapping_files().map_err(convert_zip_error)? {
        return Err(Error::invalid("the members of the zip archive overlap"));
    }
    let training = TrainingState::from_zip_comment(zip.comment())?;
    let mut archive = Archive { training, ..Archive::new() };
    for index in 0..zip.len() {
        let member = zip.by_index_raw(index).map_err(convert_zip_error)?;
        let file_name = member.name().map_err(convert_zip_error)?.into_owned();
        let is_directory = member.is_dir();
        drop(member);
        if !is_directory {
            let value = zip
                .by_index(index)
                .map_err(convert_zip_error)
                .and_then(|mut x| read_member(&mut x));
            let name = file_name.strip_suffix(".npy").unwrap_or(&file_name);
            archive.unreadable.record_read_result(name, value, &mut archive.values)?;
        }
    }
    archive.ensure_any_readable()
}

fn read_member(member: &mut dyn Read) -> Result<Value> {
    let mut magic = Vec::new();
    member.take(npy::MAGIC.len() as u64).read_to_end(&mut magic)?;
    if magic != npy::MAGIC {
        return Err(Error::unsupported(format!(
            "the zip member is not an npy file: expected the magic bytes \\x93NUMPY, got \"{}\"",
            magic.escape_ascii()
        )));
    }
    let member = &mut npy::MAGIC.chain(member);
    let value = npy::read_header(member)?.read_stream(member)?;
    expect_eof(member).map(|()| value)
}

pub(crate) fn write_archive(
    archive: &Archive,
    compress: bool,
    writer: &mut dyn Write,
) -> Result<()> {
    write_with_extra_members(archive, &[], compress, writer)
}

/// Writes the archive's tensors, followed by `extra_members` verbatim.
pub(crate) fn write_with_extra_members(
    archive: &Archive,
    extra_members: &[(&str, &[u8])],
    compress: bool,
    writer: &mut dyn Write,
) -> Result<()> {
    let method = if compress { CompressionMethod::Deflated } else { CompressionMethod::Stored };
    // A fixed timestamp and system make the output deterministic. NumPy also always uses zip64.
    let options = SimpleFileOptions::default()
        .compression_method(method)
        .last_modified_time(DateTime::default())
        .system(System::Unix)
        .large_file(true);
    let mut zip = ZipWriter::new_stream(writer);
    if let Some(training) = &archive.training {
        zip.set_raw_comment(training.to_zip_comment()?.into()).map_err(convert_zip_error)?;
    }
    for (name, value) in archive.iter() {
        with_tensor_context(name, || {
            zip.start_file(format!("{name}.npy"), options).map_err(convert_zip_error)?;
            npy::write_tensor(value.require_dense(name)?, &mut zip)
        })?;
    }
    for &(name, bytes) in extra_members {
        zip.start_file(name, options).map_err(convert_zip_error)?;
        zip.write_all(bytes)?;
    }
    zip.finish().map(drop).map_err(convert_zip_error)
}
