//! TensorBoard event files.

use tensor_io::SummaryWriter;

#[test]
fn scalar_record_has_tensorboard_encoding() -> Result<(), Box<dyn std::error::Error>> {
    let directory = tempfile::tempdir()?;
    let mut log = SummaryWriter::create(directory.path().join("run"))?;
    let header_len = std::fs::read(log.path())?.len();
    log.add_scalar("loss", 0.5, 300)?;
    let record = std::fs::read(log.path())?.split_off(header_len);
    // From TensorBoard's own writer. The wall time, and the checksum that covers it, are omitted.
    assert_eq!(record[..13], *b"\x1b\x00\x00\x00\x00\x00\x00\x00\x1a\x0d\x9e\x13\x09");
    assert_eq!(
        record[21..record.len() - 4],
        *b"\x10\xac\x02\x2a\x0d\x0a\x0b\x0a\x04\x6c\x6f\x73\x73\x15\x00\x00\x00\x3f"
    );
    assert_ne!(SummaryWriter::create(directory.path().join("run"))?.path(), log.path());
    Ok(())
}
