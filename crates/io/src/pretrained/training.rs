//! Fine-tuning and evaluation with common settings.

use tensor_graph::Batch;
use tensor_graph::data::DataLoader;
use tensor_graph::metrics::Classification;
use tensor_graph::prelude::*;
use tensor_graph::pretrained::IGNORED_LABEL;

use super::{Head, Inputs, Model, Pretrained};
use crate::error::{Error, Result};

const LEARNING_RATE_INPUT: &str = "learning_rate";
const MAX_GRADIENT_NORM: f64 = 1.0;

/// The options of [`Pretrained::fine_tune`].
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "TrainingArguments")]
pub struct TrainOptions {
    epoch_count: u64,
    learning_rate: f64,
    device: Option<Device>,
}

impl TrainOptions {
    /// Creates options for `epoch_count` epochs, at a learning rate of 5e-5 on the default device.
    pub fn new(epoch_count: u64) -> Self {
        Self { epoch_count, learning_rate: 5e-5, device: None }
    }

    /// Sets the learning rate of the first step.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// Sets the device.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }
}

impl Pretrained {
    /// Trains the trainable weights, such as adapters, on the batches of `loader`, and calls
    /// `report_loss` after each step. The batches have the names of [`Inputs`], including `labels`.
    ///
    /// As in transformers' `Trainer`, the optimizer is Adam, the learning rate decays linearly to 0,
    /// and the gradient norm is clipped to 1. Each call starts with new optimizer state. For other
    /// settings, or to resume from a checkpoint, build the step from [`Model::forward`].
    ///
    /// # Errors
    /// If a batch cannot be loaded or does not match the model, the learning rate is not positive, or
    /// a loss or a gradient is not finite. The weights keep the steps whose gradients were finite.
    #[doc(alias = "Trainer", alias = "train", alias = "fit")]
    pub fn fine_tune(
        &mut self,
        loader: &DataLoader,
        options: TrainOptions,
        report_loss: impl FnMut(f32),
    ) -> Result<()> {
        let rate = options.learning_rate;
        if !(rate > 0.0 && rate.is_finite()) {
            let message = format!("`learning_rate` must be finite and positive, got {rate}");
            return Err(Error::invalid(message));
        }
        self.params = self.params.model_part(|_| true);
        let result = self.run_training_steps(loader, options, report_loss);
        // This frees the optimizer state, which is twice as large as the weights.
        self.params = self.params.model_part(|_| true);
        result
    }

    fn run_training_steps(
        &mut self,
        loader: &DataLoader,
        options: TrainOptions,
        mut report_loss: impl FnMut(f32),
    ) -> Result<()> {
        let step_count = options.epoch_count.saturating_mul(loader.per_epoch());
        let mut batches = loader.steps(0..step_count);
        let Some(first_batch) = batches.next().transpose()? else { return Ok(()) };

        let g = Graph::new();
        g.set_mode(Mode::Train);
        let outputs = self.model.forward(declare_labeled_inputs(&self.model, &g, &first_batch)?)?;
        let loss = outputs.loss.expect("the inputs have labels");
        let gradients = Gradients::of(loss, &self.params)?.skip_non_finite();
        let (norm, gradients) = (gradients.norm(), gradients.clip_norm(MAX_GRADIENT_NORM));
        let optimizer = Adam::new(g.input(LEARNING_RATE_INPUT, F64, shape![]));
        let mut program =
            g.program([loss, norm]).with(optimizer.apply(gradients, &mut self.params)?);
        if let Some(device) = options.device {
            program = program.device(device);
        }
        let mut runner = program.compile()?.runner();

        let mut check_and_report = |outputs: Option<Vec<Tensor>>| {
            let Some(outputs) = outputs else { return Ok(()) };
            let (loss, norm) = (outputs[0].item::<f32>()?, outputs[1].item::<f64>()?);
            report_loss(loss);
            match loss.is_finite() && norm.is_finite() {
                true => Ok(()),
                false => Err(Error::invalid(format!(
                    "the loss and the gradient norm must be finite, got {loss} and {norm}; check the \
                     labels, or lower `learning_rate`"
                ))),
            }
        };
        let get_rate = schedule::linear(options.learning_rate, 0.0, step_count);
        let mut queue = runner.queue(&mut self.params);
        for (batch, step) in std::iter::chain([Ok(first_batch)], batches).zip(0..) {
            let batch = batch?.with(LEARNING_RATE_INPUT, Tensor::scalar(get_rate(step)));
            check_and_report(queue.step(&batch)?)?;
        }
        check_and_report(queue.finish()?)
    }

    /// Returns the accuracy and F1 of a sequence, token or image classifier on labeled `batches`.
    ///
    /// # Errors
    /// If the model has another head, or a batch cannot be loaded or does not match the model.
    pub fn evaluate_classifier(
        &self,
        batches: impl IntoIterator<Item = tensor_graph::Result<Batch>>,
        device: Device,
    ) -> Result<Classification> {
        let head = self.model.head();
        if matches!(head, Head::None | Head::LanguageModel | Head::QuestionAnswering) {
            return Err(Error::invalid(format!("expected a classification head, got {head:?}")));
        }
        let mut scores = Classification::new(self.labels().len()).ignore(IGNORED_LABEL);
        let mut batches = batches.into_iter();
        let Some(first_batch) = batches.next().transpose()? else { return Ok(scores) };

        let g = Graph::new();
        g.set_mode(Mode::Evaluate);
        let inputs = declare_labeled_inputs(&self.model, &g, &first_batch)?;
        let outputs = [self.model.forward(inputs)?.logits, inputs.labels];
        let outputs = outputs.map(|x| x.expect("a classifier has logits, and its inputs labels"));
        let mut runner = g.program(outputs).device(device).compile()?.runner();
        for batch in std::iter::chain([Ok(first_batch)], batches) {
            let outputs = runner.run(&self.params, &batch?)?;
            scores.add(&outputs[0], &outputs[1])?;
        }
        Ok(scores)
    }
}

/// Declares an input for each tensor of `batch`.
fn declare_labeled_inputs<'g>(model: &Model, g: &'g Graph, batch: &Batch) -> Result<Inputs<'g>> {
    let names = Vec::from_iter(batch.into_iter().map(|(name, _)| name));
    if !names.contains(&"labels") {
        return Err(Error::invalid(format!("a batch must have `labels`, got {names:?}")));
    }
    Ok(model.declare_inputs(g, names)?)
}
