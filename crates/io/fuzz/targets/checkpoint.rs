#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut bytes = bytes.to_vec();
    tensor_io_fuzz::fix_header_checksum(&mut bytes);
    tensor_io_fuzz::check_load_round_trip(&bytes, tensor_io::Format::Checkpoint);
});
