//! TensorBoard event files: `Event` protobuf messages in the TFRecord container.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result, with_file_context};

// A protobuf key is the field number, shifted left by 3, with the wire type.
const EVENT_WALL_TIME: u8 = 1 << 3 | 1;
const EVENT_STEP: u8 = 2 << 3;
const EVENT_FILE_VERSION: u8 = 3 << 3 | 2;
const EVENT_SUMMARY: u8 = 5 << 3 | 2;
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const VALUE_SIMPLE_VALUE: u8 = 2 << 3 | 5;

/// Logs scalars, such as the loss, for `tensorboard --logdir DIRECTORY`.
///
/// ```
/// # let directory = tempfile::tempdir()?;
/// let mut log = tensor_io::SummaryWriter::create(directory.path().join("runs/baseline"))?;
/// for step in 0..3 {
///     log.add_scalar("train/loss", 1.0 / (step + 1) as f64, step)?;
/// }
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "TensorBoard", alias = "tfevents")]
pub struct SummaryWriter {
    path: PathBuf,
    file: File,
}

impl SummaryWriter {
    /// Creates `directory` if it is missing, and a new event file in it. Earlier files are kept,
    /// and TensorBoard shows them all as one run.
    ///
    /// # Errors
    /// If the directory or the file cannot be created.
    pub fn create(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let mut writer = with_file_context(directory, || {
            fs::create_dir_all(directory)?;
            // TensorBoard reads the files of a run in the order of their names.
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let (seconds, nanoseconds, process) =
                (now.as_secs(), now.subsec_nanos(), std::process::id());
            let path =
                directory.join(format!("events.out.tfevents.{seconds}.{nanoseconds:09}.{process}"));
            Ok(Self { file: File::create_new(&path)?, path })
        })?;
        writer.write_event(0, &encode_bytes_field(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        Ok(writer)
    }

    /// Appends `value`, rounded to f32, to the series `tag`. It is written at once, so TensorBoard
    /// shows it during the run, and it survives a crash of the process.
    ///
    /// # Errors
    /// If `step` exceeds the range of i64, or writing fails.
    pub fn add_scalar(&mut self, tag: &str, value: impl Into<f64>, step: u64) -> Result<()> {
        if i64::try_from(step).is_err() {
            return Err(Error::invalid(format!("`step` must be below 2^63, got {step}")));
        }
        let mut entry = encode_bytes_field(VALUE_TAG, tag.as_bytes());
        entry.push(VALUE_SIMPLE_VALUE);
        entry.extend((value.into() as f32).to_le_bytes());
        let summary = encode_bytes_field(SUMMARY_VALUE, &entry);
        self.write_event(step, &encode_bytes_field(EVENT_SUMMARY, &summary))
    }

    /// Returns the path of the event file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn write_event(&mut self, step: u64, content: &[u8]) -> Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let event = [
            &[EVENT_WALL_TIME][..],
            &now.to_le_bytes(),
            &[EVENT_STEP],
            &encode_varint(step),
            content,
        ]
        .concat();
        let length = (event.len() as u64).to_le_bytes();
        let record =
            [&length[..], &compute_masked_crc(&length), &event, &compute_masked_crc(&event)]
                .concat();
        with_file_context(&self.path, || Ok(self.file.write_all(&record)?))
    }
}

fn encode_varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn encode_bytes_field(key: u8, bytes: &[u8]) -> Vec<u8> {
    [&[key], &encode_varint(bytes.len() as u64)[..], bytes].concat()
}

/// Returns the CRC-32C of `bytes`, rotated and offset as TFRecord requires.
fn compute_masked_crc(bytes: &[u8]) -> [u8; 4] {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    let shift_bit = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * POLYNOMIAL);
    let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift_bit));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
