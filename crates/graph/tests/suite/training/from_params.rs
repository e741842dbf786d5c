//! Layers that are created from existing parameters.

use tensor_graph::Result;
use tensor_graph::nn::MixtureOfExperts;
use tensor_graph::prelude::*;

use crate::support::{assert_error_contains, test_tensor};

/// Checks that `load` gives the layer of `new`, from parameters with the kinds of a file that
/// stores none.
fn assert_loads_same_layer<L: Layer>(
    x: &Tensor,
    new: impl FnOnce(&mut Params) -> Result<L>,
    load: impl FnOnce(&mut Params) -> Result<L>,
) -> Result<()> {
    let (mut original, mut loaded) = (Params::seeded(1), Params::new());
    let created = new(&mut original)?;
    for (phase, param) in original.clone().iter().enumerate() {
        let (name, is_float) = (param.name(), param.dtype().is_float());
        if is_float {
            original.set(name, test_tensor(param.shape(), phase).abs()?.cast(F32)?)?;
        }
        let kind = if is_float { ParamKind::Trainable } else { ParamKind::Frozen };
        loaded.insert(name, original.value(name)?, kind)?;
    }
    let restored = load(&mut loaded)?;
    let [expected, actual] = [(created, &original), (restored, &loaded)].map(|(layer, params)| {
        let g = Graph::eager(params);
        g.set_mode(Mode::Evaluate);
        layer.forward(g.constant(x)).value()
    });
    assert_eq!(actual?, expected?);
    assert!(original.iter().all(|param| original.kind(param.name()) == loaded.kind(param.name())));
    Ok(())
}

#[test]
fn every_layer_loads_from_params() -> Result<()> {
    let x = &test_tensor(&[2, 4, 4], 0).cast(F32)?;
    let (groups, no_bias) = (Sliding::new().groups(2), Spec::new("a").bias(false));
    assert_loads_same_layer(x, |p| Linear::new(p, no_bias, 4, 3), |p| Linear::from_params(p, "a"))?;
    assert_loads_same_layer(
        &x.argmax(-1)?,
        |p| Embedding::new(p, "a", 4, 3),
        |p| Embedding::from_params(p, "a"),
    )?;
    assert_loads_same_layer(
        x,
        |p| Conv1d::new(p, "a", 4, 6, 2, groups),
        |p| Conv1d::from_params(p, "a", groups),
    )?;
    assert_loads_same_layer(
        x,
        |p| Conv1d::transposed(p, "a", 4, 6, 2, groups),
        |p| Conv1d::transposed_from_params(p, "a", groups),
    )?;
    assert_loads_same_layer(x, |p| LayerNorm::new(p, "a", 4), |p| LayerNorm::from_params(p, "a"))?;
    assert_loads_same_layer(x, |p| RmsNorm::new(p, "a", 4), |p| RmsNorm::from_params(p, "a"))?;
    assert_loads_same_layer(
        x,
        |p| GroupNorm::new(p, "a", 2, 4),
        |p| GroupNorm::from_params(p, "a", 2),
    )?;
    assert_loads_same_layer(x, |p| BatchNorm::new(p, "a", 4), |p| BatchNorm::from_params(p, "a"))?;
    assert_loads_same_layer(
        x,
        |p| MultiheadAttention::new(p, "a", 4, 2),
        |p| MultiheadAttention::from_params(p, "a", 2),
    )?;
    assert_loads_same_layer(
        x,
        |p| Lstm::bidirectional(p, "a", 4, 3, 2),
        |p| Lstm::from_params(p, "a"),
    )?;
    assert_loads_same_layer(
        x,
        |p| MixtureOfExperts::new(p, "a", 4, 3, 5, 2),
        |p| MixtureOfExperts::from_params(p, "a", 2),
    )?;
    assert_loads_same_layer(
        x,
        |p| Linear::new(p, "a", 4, 3).and_then(|base| Lora::new(p, base, 2)),
        |p| Linear::from_params(p, "a").and_then(|base| Lora::from_params(p, base)),
    )
}

#[test]
fn errors_name_the_misshapen_or_closest_parameter() -> Result<()> {
    let mut params = Params::new();
    Gru::new(&mut params, "encoder.rnn", 4, 3)?;
    Linear::new(&mut params, "model.classifier", 4, 3)?;
    assert_error_contains(
        Lstm::from_params(&params, "encoder.rnn"),
        &["weight_ih_l0` must have shape", "12"],
    );
    assert_error_contains(LayerNorm::from_params(&params, "model.classifier"), &["rank 1"]);
    for name in ["model.clasifier", "classifier"] {
        assert_error_contains(
            Linear::from_params(&params, name),
            &["closest name is `model.classifier.weight`"],
        );
    }
    assert_eq!(params.value("z").unwrap_err().to_string(), "parameter `z` is missing");
    Ok(())
}
