//! Quantized and file-backed parameters.

use tensor_core::Code;
use tensor_graph::prelude::*;
use tensor_io::{Archive, Format, MappedArchive, Value};

use crate::{assert_error_contains, fixture_path, round_trip_checkpoint, serialize_archive};

/// Large enough for only a few rows, so that each matrix is split into several panels.
const RESIDENT_LIMIT_BYTES: usize = 2000;

/// Builds a model that outputs its logits and a gradient with respect to the token embeddings.
fn build_model(seed: u64) -> (Params, Runner) {
    let mut params = Params::seeded(seed);
    let embedding = Embedding::new(&mut params, "embedding", 50, 32).unwrap();
    let head = Linear::new(&mut params, "head", 32, 41).unwrap();
    let g = Graph::new();
    let x = embedding.forward(g.input("tokens", I64, [3])).variable();
    let y = head.forward(x);
    (params, g.program([y, y.square().sum(..).grad(x).unwrap()]).compile().unwrap().runner())
}

fn run_model(params: &Params) -> tensor_graph::Result<Vec<Tensor>> {
    build_model(0).1.run(params, [("tokens", &Tensor::from_vec(vec![49_i64, 0, 7], [3])?)])
}

#[track_caller]
fn assert_outputs_close(actual: &Params, expected: &Params) {
    for (actual, expected) in run_model(actual).unwrap().iter().zip(run_model(expected).unwrap()) {
        assert!(actual.all_close(&expected, 1e-5, 1e-5), "{actual} is not {expected}");
    }
}

fn write_and_map(directory: &tempfile::TempDir, bytes: &[u8], format: Format) -> MappedArchive {
    let path = directory.path().join("model");
    std::fs::write(&path, bytes).unwrap();
    // SAFETY: the directory is private to this test, and the file is not modified after mapping.
    unsafe { MappedArchive::open_as(path, format) }.unwrap()
}

/// Pads a safetensors header by one byte, so that every float is misaligned.
fn misalign_safetensors(bytes: &[u8]) -> Vec<u8> {
    let (len, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    [&(header.len() as u64 + 1).to_le_bytes(), header, b" ", data].concat()
}

#[test]
fn quantized_params_stay_quantized_when_loaded_or_file_backed() {
    for scheme in [Scheme::Q4_0, Scheme::Q8_0, Scheme::PerChannel(Code::U4, 0)] {
        let mut params = build_model(1).0;
        params.quantize("embedding.weight", scheme).unwrap();
        params.quantize("head.weight", scheme).unwrap();
        let (directory, saved) =
            (tempfile::tempdir().unwrap(), Archive::from_params(&params).unwrap());
        let file = write_and_map(
            &directory,
            &serialize_archive(&saved, Format::Checkpoint),
            Format::Checkpoint,
        );
        let [mut restored, mut file_backed] = [build_model(2).0, build_model(2).0];
        round_trip_checkpoint(&saved).restore(&mut restored).unwrap();
        file.restore_in_file(&mut file_backed, RESIDENT_LIMIT_BYTES).unwrap();
        let created = [
            round_trip_checkpoint(&saved).to_params().unwrap(),
            file.to_params_in_file(RESIDENT_LIMIT_BYTES).unwrap(),
        ];
        for loaded in created.into_iter().chain([restored, file_backed]) {
            assert_eq!(loaded.quantized("head.weight"), params.quantized("head.weight"));
            assert_eq!(loaded.kind("head.weight"), Some(ParamKind::Frozen));
            assert_outputs_close(&loaded, &params);
        }
    }
}

#[test]
fn gguf_blocks_load_as_quantized_params() {
    let archive = Archive::load(fixture_path("model.gguf")).unwrap();
    let params = archive.to_params().unwrap();
    let quantized = archive.iter().filter(|(_, value)| matches!(value, Value::Quantized(_)));
    let checked = quantized.inspect(|(name, value)| {
        assert!(params.quantized(name).is_some());
        assert_eq!(params.value(name).unwrap(), value.to_f32().unwrap());
    });
    assert!(checked.count() > 0);
}

#[test]
fn file_backed_floats_match_in_memory_floats() {
    for (dtype, aligned) in [(F32, true), (F32, false), (BF16, true), (BF16, false)] {
        let (mut loaded, mut file_backed) = (build_model(1).0, build_model(2).0);
        let cast = loaded
            .values()
            .unwrap()
            .into_iter()
            .map(|(name, tensor)| (name, tensor.cast(dtype).unwrap()));
        let (directory, archive) = (tempfile::tempdir().unwrap(), Archive::from_iter(cast));
        archive.restore(&mut loaded).unwrap();
        let bytes = serialize_archive(&archive, Format::Safetensors);
        let bytes = if aligned { bytes } else { misalign_safetensors(&bytes) };
        write_and_map(&directory, &bytes, Format::Safetensors)
            .restore_in_file(&mut file_backed, RESIDENT_LIMIT_BYTES)
            .unwrap();
        assert_outputs_close(&file_backed, &loaded);
        let saved_again = Archive::from_params(&file_backed).unwrap();
        assert_eq!(
            *saved_again.tensor("head.weight").unwrap(),
            loaded.value("head.weight").unwrap()
        );
    }
}

#[test]
fn file_backed_params_reject_low_limit_and_corrupt_data() {
    let mut bytes =
        serialize_archive(&Archive::from_params(&build_model(1).0).unwrap(), Format::Checkpoint);
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let file = write_and_map(&directories[0], &bytes, Format::Checkpoint);
    assert_error_contains(
        run_model(&file.to_params_in_file(200).unwrap()),
        "`head.weight` needs 384 bytes for one row",
    );

    let (g, params) = (Graph::new(), file.to_params_in_file(RESIDENT_LIMIT_BYTES).unwrap());
    let program = g.program([g.parameter(params.param("head.weight").unwrap()).exp()]).compile();
    assert_error_contains(
        program.unwrap().runner().run(&params, NO_INPUTS),
        "needs 5248 bytes to be fully decoded",
    );

    *bytes.last_mut().unwrap() ^= 1;
    assert_error_contains(
        write_and_map(&directories[1], &bytes, Format::Checkpoint)
            .to_params_in_file(RESIDENT_LIMIT_BYTES),
        "checksum",
    );
}

#[test]
#[cfg(target_os = "linux")]
fn file_backed_weights_are_not_resident_after_run() {
    let archive = Archive::from_iter([("w", Tensor::zeros(F32, [2048, 2048]).unwrap())]);
    let directory = tempfile::tempdir().unwrap();
    let file = write_and_map(
        &directory,
        &serialize_archive(&archive, Format::Checkpoint),
        Format::Checkpoint,
    );
    let (g, params) = (Graph::new(), file.to_params_in_file(1 << 20).unwrap());
    let y = g.ones(F32, [1, 2048]).matmul(g.parameter(params.param("w").unwrap()));
    g.program([y]).compile().unwrap().runner().run(&params, NO_INPUTS).unwrap();

    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let resident_kib = maps.split(directory.path().to_str().unwrap()).skip(1).map(|map| {
        let rss_field = map.split("Rss:").nth(1).and_then(|rest| rest.split_whitespace().next());
        rss_field.unwrap().parse::<usize>().unwrap()
    });
    // Reading the header may fault in one huge page of the 16 MiB file.
    assert!(matches!(resident_kib.collect::<Vec<_>>()[..], [0..=2048]));
}
