//! Parses the input as an index of valid shards, and as part 1 of a two-part GGUF file.

#![no_main]

use std::fs;

use tensor_io::Archive;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    let second = include_bytes!("../../tests/fixtures/split-00002-of-00002.gguf");
    fs::write(path("m-00002-of-00002.gguf"), second).unwrap();
    fs::write(path("a.safetensors"), include_bytes!("../../tests/fixtures/plain.safetensors"))
        .unwrap();
    for first in ["m.index.json", "m-00001-of-00002.gguf"] {
        fs::write(path(first), bytes).unwrap();
        drop(Archive::load(path(first)));
    }
});
