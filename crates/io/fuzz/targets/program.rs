#![no_main]

use tensor_io::{Archive, Format};

// The input is a serialized program, which is wrapped in a checkpoint with valid checksums.
libfuzzer_sys::fuzz_target!(|program: &[u8]| {
    let record = ("", "u8", None::<u8>, vec![program.len()], crc32fast::hash(program));
    let header = (0, 0, None::<u8>, Some(record));
    let header = bincode::encode_to_vec(header, bincode::config::standard()).unwrap();
    let len = (header.len() as u64).to_le_bytes();
    let mut file = [b"\x89TENSOR\n\x01\0\0\0\0\0\0\0", &len[..], &header].concat();
    tensor_io_fuzz::fix_header_checksum(&mut file);
    file.resize(64, 0);
    file.extend(program);
    drop(Archive::from_bytes(&file, Format::Checkpoint).unwrap().program().compile());
});
