#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tensor_io_fuzz::check_load_round_trip(
    bytes,
    tensor_io::Format::Npy
));
