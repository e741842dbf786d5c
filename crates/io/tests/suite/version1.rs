//! Backward compatibility: `fixtures/version1.ckpt` is never regenerated and must always load.

use tensor_core::Code;
use tensor_graph::prelude::*;
use tensor_io::{Archive, Value};

use crate::programs::{
    build_all_ops_program, compile_stored_all_ops_program, run_one_step, test_tensor,
};
use crate::{arange_2x3, assert_bit_identical, fixture_path};

fn load_version1_archive() -> Archive {
    Archive::load(fixture_path("version1.ckpt")).unwrap()
}

/// Each scheme, with its maximum absolute error for values in [-1, 1].
const SCHEMES: [(Scheme, f64); 10] = [
    (Scheme::Q4_0, 0.13),
    (Scheme::Q8_0, 0.005),
    (Scheme::Q4_K, 0.07),
    (Scheme::Q6_K, 0.02),
    (Scheme::PerTensor(Code::I4), 0.07),
    (Scheme::PerChannel(Code::U4, 0), 0.07),
    (Scheme::PerTensor(Code::I8), 0.004),
    (Scheme::PerChannel(Code::U8, 0), 0.004),
    (Scheme::PerTensor(Code::I16), 2e-5),
    (Scheme::PerChannel(Code::U16, 0), 2e-5),
];

/// Adds any missing state of every optimizer to `params`.
fn add_all_optimizer_state(params: &mut Params) -> tensor_graph::Result<()> {
    let g = Graph::new();
    let loss = g.parameter(params.param("kernel")?).square().sum(..);
    let optimizers: [&dyn Solver; 5] = [
        &Sgd::new(0.1).momentum(0.9),
        &AdaGrad::new(0.1),
        &RmsProp::new(0.1).momentum(0.9).centered(true),
        &Adam::new(0.1),
        &BarzilaiBorwein::new(0.1),
    ];
    for optimizer in optimizers {
        _ = optimizer.apply(Gradients::of(loss, params)?.accumulate(2, params)?, params)?;
    }
    Lbfgs::new(loss, 1, params).map(drop)
}

#[test]
fn version1_tensors_have_expected_values() {
    let archive = load_version1_archive();
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_complex()) {
        assert_bit_identical(archive.tensor(dtype.name()).unwrap(), &arange_2x3(dtype));
    }
    let original = test_tensor([2, 256]).cast(F32).unwrap();
    for (index, (scheme, bound)) in SCHEMES.into_iter().enumerate() {
        let Some(Value::Quantized(tensor)) = archive.get(&format!("scheme {index}")) else {
            panic!("the archive has no quantized tensor for {scheme}");
        };
        assert_eq!(tensor.scheme(), scheme);
        assert!(tensor.dequantize().unwrap().all_close(&original, 0.0, bound), "{scheme}");
    }
    assert_eq!(archive.metadata()["note"], "größe");
}

#[test]
fn version1_preserves_param_kinds_and_optimizer_state() {
    let mut params = load_version1_archive().to_params().unwrap();
    assert_eq!((params.seed(), params.steps()), (3, 500));
    let kinds = ["kernel", "scheme 0", "adam.step.kernel"].map(|name| params.kind(name).unwrap());
    assert_eq!(kinds, [ParamKind::Trainable, ParamKind::Frozen, ParamKind::State]);
    assert_eq!(params.param("scheme 0").unwrap().dtype(), F64);
    let stored = params.len();
    add_all_optimizer_state(&mut params).unwrap();
    assert_eq!(params.len(), stored);
}

#[test]
fn version1_program_matches_rebuilt_program() {
    let (archive, (program, mut rebuilt)) = (load_version1_archive(), build_all_ops_program());
    rebuilt.set_steps(500);
    let stored =
        run_one_step(&compile_stored_all_ops_program(&archive), archive.to_params().unwrap());
    for (stored, built) in stored.iter().zip(&run_one_step(&program, rebuilt)) {
        assert!(stored.all_close(built, 1e-9, 1e-12), "{stored} is not {built}");
    }
}
