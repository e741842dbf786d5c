//! Fine-tuning and evaluation.

use tensor_graph::Batch;
use tensor_graph::data::DataLoader;
use tensor_io::pretrained::TrainOptions;

use super::*;
use crate::assert_error_contains;

fn create_loader(inputs: &[(&str, Tensor)]) -> Result<DataLoader> {
    Ok(DataLoader::new(Batch::new(inputs.iter().map(|(name, x)| (*name, x)))?, 2)?)
}

#[test]
fn fine_tuning_matches_transformers() -> Result {
    let case = get_case("distilbert").with_config(serde_json::json!({
        "dropout": 0, "attention_dropout": 0,
    }));
    let (mut pretrained, inputs) = (case.load(&LoadOptions::new())?, case.create_inputs());
    let (loader, weight_count) = (create_loader(&inputs)?, pretrained.params.len());
    let (options, mut losses) = (TrainOptions::new(4).learning_rate(0.01), Vec::new());
    pretrained.fine_tune(&loader, options, |loss| losses.push(loss))?;
    assert_close(&losses, &case.losses, 1e-4);
    assert_eq!(pretrained.params.len(), weight_count);
    let scores = pretrained.evaluate_classifier(loader.epoch(0), Device::CPU)?;
    assert_eq!(Some(scores.accuracy()), case.accuracy);

    let result = pretrained.fine_tune(&loader, options.learning_rate(-1.0), drop);
    assert_error_contains(result, "`learning_rate` must be finite and positive, got -1");
    let result = pretrained.fine_tune(&create_loader(&inputs[..2])?, options, drop);
    assert_error_contains(result, "must have `labels`");

    // The first step makes the activations of the second overflow.
    let result = pretrained.fine_tune(&loader, options.learning_rate(1e30), drop);
    assert_error_contains(result, "the gradient norm must be finite");
    for param in pretrained.params.iter() {
        assert!(pretrained.params.value(param.name())?.all_finite()?, "{}", param.name());
    }
    Ok(())
}
