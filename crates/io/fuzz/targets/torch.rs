#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tensor_io_fuzz::load(bytes, tensor_io::Format::Torch));
