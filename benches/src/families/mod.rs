//! The model type and the shared layers of the model families. workload.py is the PyTorch
//! equivalent.
#![expect(clippy::missing_errors_doc, reason = "builders fail only if a parameter's name exists")]

mod large;

use std::collections::HashMap;

use tensor_graph::prelude::*;
use tensor_graph::{ProgramBuilder, Result};

pub use self::large::{LARGE_MODELS, LargeModel, ModelSize};

/// The learning rate of every model.
pub const LEARNING_RATE: f64 = 1e-3;

/// The inputs of a batch, by name.
pub type Inputs<'g> = HashMap<String, Expr<'g>>;
/// Adds the weights of a model, and returns it.
pub type ModelBuilder = fn(&mut Params) -> Result<Model>;
type Objective = dyn for<'g> Fn(&Inputs<'g>) -> Result<Expr<'g>>;
type OptimizerFn = for<'g> fn(Gradients<'g>, &mut Params) -> Result<Update<'g>>;

/// A loss function and the optimizer that minimizes it.
#[expect(missing_debug_implementations, reason = "it holds only functions")]
pub struct Model {
    /// Builds the loss of a batch.
    pub loss: Box<Objective>,
    /// Builds the update from the gradients.
    pub optimizer: OptimizerFn,
}

impl Model {
    /// Creates a model that minimizes `loss` with Adam.
    pub fn new(loss: impl for<'g> Fn(&Inputs<'g>) -> Result<Expr<'g>> + 'static) -> Self {
        Self {
            loss: Box::new(loss),
            optimizer: |gradients, params| Adam::new(LEARNING_RATE).apply(gradients, params),
        }
    }

    /// Builds a training step on `inputs`, whose one output is the loss before the update.
    pub fn build_train_step<'g>(
        &self,
        inputs: &Inputs<'g>,
        params: &mut Params,
    ) -> Result<ProgramBuilder<'g>> {
        let loss = (self.loss)(inputs)?;
        let update = (self.optimizer)(Gradients::of(loss, params)?, params)?;
        Ok(loss.graph().program([loss]).with(update))
    }

    /// Creates a model whose loss is the cross-entropy of `network(x)` against the labels `y`.
    pub fn from_classifier(network: Sequential) -> Self {
        Self::new(move |b| Ok(network.forward(b["x"]).cross_entropy(b["y"])))
    }
}

/// Returns the options of a layer that has no bias.
pub fn spec_without_bias(name: impl Into<String>) -> Spec {
    Spec::new(name).bias(false)
}

/// Builds a convolution with "same" padding, followed by a batch norm.
pub fn build_conv_batch_norm(
    p: &mut Params,
    spec: impl Into<Spec>,
    [inputs, outputs, size]: [usize; 3],
    sliding: Sliding,
) -> Result<Sequential> {
    let (spec, sliding) = (spec.into(), sliding.padding(size / 2));
    Ok(Sequential::new()
        .then(Conv2d::new(p, spec.part("0").bias(false), inputs, outputs, size, sliding)?)
        .then(BatchNorm::new(p, spec.part("1"), outputs)?))
}

/// Returns the options of a strided convolution or pooling.
pub fn sliding_with_stride(stride: usize) -> Sliding {
    Sliding::new().stride(stride)
}

/// Builds linear layers, numbered 0, 2, 4 and so on, with ReLU between them.
pub fn build_mlp(p: &mut Params, name: &str, widths: &[usize]) -> Result<Sequential> {
    let mut layers = Sequential::new();
    for (i, pair) in widths.windows(2).enumerate() {
        layers = if i > 0 { layers.map(|x| x.relu()) } else { layers };
        layers = layers.then(Linear::new(p, format!("{name}.{}", 2 * i), pair[0], pair[1])?);
    }
    Ok(layers)
}

/// Adds row `i` of `values` to row `index[i]` of a zero matrix with `rows` rows.
#[track_caller]
pub fn scatter_add_rows<'g>(rows: Dim, index: Expr<'g>, values: Expr<'g>) -> Expr<'g> {
    let zeros = values.graph().zeros(F32, shape![rows, values.dim(1)]);
    let index = index.unsqueeze(1).broadcast_to(shape![values.dim(0), values.dim(1)]);
    zeros.scatter(0, index, values, ScatterMode::Add)
}
