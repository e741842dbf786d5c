//! Loading archives into models.

use tensor_core::{QuantizedTensor, Scheme};
use tensor_graph::prelude::*;
use tensor_io::{Archive, ErrorKind};

use crate::{arange_2x3, assert_bit_identical, assert_error_contains};

fn create_zero_params(names: &[&str]) -> Params {
    let mut params = Params::seeded(1);
    for name in names {
        params.add(name, F32, [2, 3], Init::Zeros).unwrap();
    }
    params
}

#[test]
fn formats_with_named_tensors_preserve_order_kinds_seed_and_step_count() {
    let slots = [("z", ParamKind::Trainable), ("a", ParamKind::Frozen), ("m", ParamKind::State)];
    let mut saved = Params::seeded(u64::MAX);
    for (name, kind) in slots {
        saved.insert(name, arange_2x3(F32), kind).unwrap();
    }
    saved.set_steps(12);
    let (saved, directory) = (Archive::from_params(&saved).unwrap(), tempfile::tempdir().unwrap());
    let whole_files = ["run.ckpt", "run.safetensors", "run.gguf", "run.npz"].map(|name| {
        let path = directory.path().join(name);
        saved.save(&path).map(|()| path).unwrap()
    });
    let sharded_files = ["sharded.safetensors.index.json", "sharded.gguf"]
        .map(|name| saved.save_shards(directory.path().join(name), 1).unwrap());

    for path in whole_files.into_iter().chain(sharded_files) {
        let archive = Archive::load(&path).unwrap();
        assert!(archive.metadata().is_empty(), "{path:?}");
        // The model has no state parameter yet, like a model before its optimizer is created.
        let mut restored = create_zero_params(&["z", "a"]);
        restored.freeze(|name| name == "a");
        archive.restore(&mut restored).unwrap();
        for params in [restored, archive.to_params().unwrap()] {
            assert_eq!((params.seed(), params.steps()), (u64::MAX, 12), "{path:?}");
            let values = params.values().unwrap();
            assert!(values.iter().map(|(name, _)| (*name, params.kind(name).unwrap())).eq(slots));
            values.iter().for_each(|(_, tensor)| assert_bit_identical(tensor, &arange_2x3(F32)));
        }
    }
}

#[test]
fn selections_that_match_nothing_are_rejected() {
    let mut params = create_zero_params(&["head.weight"]);
    let archive = Archive::from_iter([("model.head.weight", arange_2x3(F32))]);
    assert_error_contains(archive.restore_partly(&mut params), "unexpected \"model.head.weight\"");
    assert_error_contains(
        archive.under("modle.").restore_partly(&mut params),
        "missing \"head.weight\"",
    );
    let subset = params.model_part(|name| name.contains(".lora_"));
    assert_error_contains(Archive::from_params(&subset), "`model_part` matches no parameter");
}

#[test]
fn restore_converts_half_and_quantized_weights_to_model_dtype() {
    let weights = Tensor::from_fn([1, 32], |index| index as f32 * 4.0 + 3.0).unwrap();
    let mut archive = Archive::from_iter([("half", arange_2x3(BF16))]);
    // The largest weight is 127, so the scale is 1 and nothing is rounded.
    archive.insert("blocks", QuantizedTensor::quantize(&weights, Scheme::Q8_0).unwrap());
    let mut params = create_zero_params(&["half"]);
    params.add("blocks", F64, [1, 32], Init::Zeros).unwrap();
    archive.restore(&mut params).unwrap();
    assert_bit_identical(&params.value("half").unwrap(), &arange_2x3(F32));
    assert_bit_identical(&params.value("blocks").unwrap(), &weights.cast(F64).unwrap());
    assert_eq!(params.seed(), 1);
}

#[test]
fn failed_restore_reports_all_mismatches_and_changes_nothing() {
    let archive = Archive::from_iter([
        ("matching", arange_2x3(F32)),
        ("transposed", arange_2x3(F32).t()),
        ("integer", arange_2x3(I64)),
        ("extra", arange_2x3(F32)),
    ]);
    let mut params = create_zero_params(&["matching", "absent", "transposed", "integer"]);
    let error = archive.restore(&mut params).unwrap_err();
    assert_error_contains(
        Err::<(), _>(&error),
        "missing \"absent\"; unexpected \"extra\"; \
         mismatched \"transposed\" (f32(3,2), expected f32(2,3)), \
         \"integer\" (i64(2,3), expected f32(2,3))",
    );
    assert!(
        params
            .values()
            .unwrap()
            .iter()
            .all(|(_, tensor)| tensor.to_vec::<f32>().unwrap() == [0.0; 6])
    );

    let mismatch = archive.restore_partly(&mut params).unwrap();
    assert!(matches!(error.kind(), ErrorKind::Mismatch(reported) if *reported == mismatch));
    assert!(mismatch.misshapen().eq(["transposed", "integer"]));
    assert_bit_identical(&params.value("matching").unwrap(), &arange_2x3(F32));
}

#[test]
fn restore_rejects_values_that_overflow_the_parameter_dtype() {
    let mut params = Params::new();
    params.add("w", F16, [2], Init::Zeros).unwrap();
    let mut restore = |values: [f32; 2]| {
        let mut archive = Archive::new();
        archive.insert("w", Tensor::from_slice(&values, [2]).unwrap());
        archive.restore(&mut params)
    };
    restore([f32::NEG_INFINITY, 0.1]).unwrap();
    assert_error_contains(restore([1.0, 70000.0]), "70000 overflows the parameter's dtype f16");
}

#[test]
fn renamed_archive_keeps_kinds_and_errors_suggest_closest_name() -> tensor_io::Result<()> {
    let (mut saved, mut model) = (Params::new(), Params::new());
    saved.insert("module.scale", Tensor::scalar(2.0), ParamKind::Frozen)?;
    saved.insert("module.shift", Tensor::scalar(3.0), ParamKind::State)?;
    model.insert("scale", Tensor::scalar(0.0), ParamKind::Trainable)?;
    let archive = Archive::from_params(&saved)?;
    assert_error_contains(archive.tensor("module.scal"), "the closest name is \"module.scale\"");
    assert_error_contains(
        archive.restore(&mut model),
        "closest name to \"scale\" is \"module.scale\"",
    );
    assert_error_contains(archive.renamed(|_| "x".into()), "\"module.scale\" and \"module.shift\"");

    let renamed = archive.renamed(|name| name.replace("module.", ""))?;
    assert_eq!(renamed.to_params()?.kind("scale"), Some(ParamKind::Frozen));
    renamed.restore(&mut model)?;
    assert_eq!(model.value("scale")?.item::<f64>()?, 2.0);
    assert_eq!(model.kind("shift"), Some(ParamKind::State));
    Ok(())
}
