//! Low-rank adapters over float and quantized weights.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, make_tensor, max_relative_error, test_tensor};

fn run_layer_eagerly(layer: &impl Layer, params: &Params, x: &Tensor) -> Result<Tensor> {
    layer.forward(Graph::eager(params).constant(x)).value()
}

#[test]
fn lora_update_is_scaled_by_alpha_over_rank() -> Result<()> {
    let mut params = Params::new();
    let base = Linear::new(&mut params, Spec::new("l").dtype(F64).init(Init::Ones), 1, 1)?;
    let layer = Lora::new(&mut params, base, 2)?.alpha(6.0);
    params.set("l.lora_A.weight", make_tensor(&[1.0, 2.0], [2, 1]))?;
    params.set("l.lora_B.weight", make_tensor(&[10.0, 100.0], [1, 2]))?;
    assert_close(
        &run_layer_eagerly(&layer, &params, &make_tensor(&[1.0], [1]))?,
        &[1.0 + 3.0 * 210.0],
        0.0,
    );
    Ok(())
}

#[test]
fn lora_trains_with_frozen_base_and_merges_into_it() -> Result<()> {
    for scheme in [None, Some(Scheme::Q4_0)] {
        let (mut params, x) = (Params::seeded(1), test_tensor(&[4, 32], 0).cast(F32)?);
        let base = Linear::new(&mut params, "base", 32, 3)?;
        BatchNorm::new(&mut params, "norm", 3)?;
        scheme.into_iter().try_for_each(|scheme| params.quantize("base.weight", scheme))?;
        let (before, start) =
            (params.value("base.weight")?, run_layer_eagerly(&base, &params, &x)?);
        let layer = Lora::new(&mut params, base, 3)?.alpha(6.0);
        assert_eq!(run_layer_eagerly(&layer, &params, &x)?, start);

        let g = Graph::new();
        let loss = (layer.forward(g.constant(&x)) - 1.0).square().mean(..);
        let update = Adam::new(0.01).minimize(loss, &mut params)?;
        let mut runner = g.program([]).with(update).compile()?.runner();
        (0..200).try_for_each(|_| runner.step(&mut params, NO_INPUTS).map(drop))?;
        let trained = run_layer_eagerly(&layer, &params, &x)?;
        assert_close(&trained, &[1.0; 12], 0.02);
        assert_eq!(params.value("base.weight")?, before);

        let adapter = params.model_part(|name| name.contains("lora"));
        assert!(adapter.iter().map(Param::name).eq(["base.lora_A.weight", "base.lora_B.weight"]));
        assert!(params.model_part(|_| true).contains("norm.running_var"));
        let merged = layer.merge(&mut params)?;
        assert!(max_relative_error(&run_layer_eagerly(&merged, &params, &x)?, &trained) < 1e-5);
        assert!(params.iter().all(|param| !param.name().contains("lora")));
    }
    Ok(())
}

#[test]
fn merge_leaves_tied_embedding_unchanged() -> Result<()> {
    let mut params = Params::seeded(1);
    let embedding = Embedding::new(&mut params, Spec::new("tokens").dtype(F64), 5, 3)?;
    let head = Linear::from_params(&params, "tokens")?;
    let head = Lora::new(&mut params, head, 2)?;
    params.set("tokens.lora_B.weight", test_tensor(&[5, 2], 0))?;
    let table = params.value("tokens.weight")?;
    let correction = test_tensor(&[5, 2], 0).matmul(params.value("tokens.lora_A.weight")?)?;

    let model = Sequential::new().then(embedding).then(head.merge(&mut params)?);
    let logits = run_layer_eagerly(&model, &params, &Tensor::from_fn([5], |index| index as i64)?)?;
    assert!(max_relative_error(&logits, &table.matmul(table.add(correction)?.t())?) < 1e-12);
    assert_eq!(params.value("tokens.weight")?, table);
    Ok(())
}

#[test]
fn merge_unties_weight_only_if_graph_has_another_use_of_it() -> Result<()> {
    // Each entry selects the adapted layer (true) or the plain layer with the same weight.
    for is_adapted in [[true, false], [false, true], [true, true]] {
        let (mut params, x) = (Params::seeded(1), test_tensor(&[4, 3], 0));
        let plain = Linear::new(&mut params, Spec::new("tied").dtype(F64), 3, 3)?;
        let adapted = Lora::new(&mut params, plain.clone(), 2)?;
        params.set("tied.lora_B.weight", test_tensor(&[3, 2], 1))?;
        let run_model = |adapted: &dyn Layer, params: &Params| {
            let g = Graph::eager(params);
            let layers = is_adapted.map(|is_adapted| if is_adapted { adapted } else { &plain });
            layers.iter().fold(g.constant(&x), |x, layer| layer.forward(x)).value()
        };
        let expected = run_model(&adapted, &params)?;
        let merged = adapted.merge(&mut params)?;
        assert!(max_relative_error(&run_model(&merged, &params)?, &expected) < 1e-12);
        assert_eq!(params.contains("tied.merged.weight"), is_adapted.contains(&false));
    }
    Ok(())
}
