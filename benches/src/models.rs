//! The model and loss function of each workload. All sizes come from the workload's file.

use std::f64::consts::PI;

use tensor_graph::prelude::*;

use crate::Result;
use crate::weights::WeightLoader;

/// The number of attention heads if the file has no `heads` tensor.
const GPT_HEADS: usize = 4;
const VISCOSITY: f64 = 0.01 / PI;

/// Computes the loss from a model and its inputs: `x`, followed by the labels `y` if it has any.
pub(crate) type Objective = for<'g> fn(&Sequential, &[Expr<'g>]) -> tensor_graph::Result<Expr<'g>>;

pub(crate) fn build_model(
    name: &str,
    weights: &mut WeightLoader,
) -> Result<(Sequential, Objective)> {
    let classify: Objective =
        |model, batch| Ok(model.forward(batch[0]).cross_entropy(batch[batch.len() - 1]));
    let time_first: Objective =
        |model, batch| Ok(model.forward(batch[0].t()).cross_entropy(batch[batch.len() - 1].t()));
    Ok(match name {
        "tiny" | "mlp" => (build_mlp(weights, |x| x.relu())?, classify),
        "cnn" => (build_cnn(weights)?, classify),
        "lstm" => (build_lstm(weights)?, time_first),
        "gpt" => (build_gpt(weights)?, classify),
        "pinn" => (build_mlp(weights, |x| x.tanh())?, burgers_residual),
        _ => {
            return Err(format!(
                "unknown workload `{name}`, expected tiny, mlp, cnn, lstm, gpt or pinn"
            )
            .into());
        }
    })
}

fn build_mlp(
    weights: &mut WeightLoader,
    activation: fn(Expr<'_>) -> Expr<'_>,
) -> Result<Sequential> {
    let mut model = Sequential::new().then(weights.load_linear("fc0")?);
    let depth = (1..).take_while(|i| weights.has_layer(&format!("fc{i}"))).count();
    for i in 1..=depth {
        model = model.map(activation).then(weights.load_linear(&format!("fc{i}"))?);
    }
    Ok(model)
}

fn build_cnn(weights: &mut WeightLoader) -> Result<Sequential> {
    let mut model = Sequential::new();
    let depth = (0..).take_while(|i| weights.has_layer(&format!("conv{i}"))).count();
    for i in 0..depth {
        model = model
            .then(weights.load_conv2d(&format!("conv{i}"))?)
            .map(|x| x.relu().max_pool(2, Sliding::new()));
    }
    Ok(model.map(|x| x.flatten(1)).then(build_mlp(weights, |x| x.relu())?))
}

fn build_lstm(weights: &mut WeightLoader) -> Result<Sequential> {
    Ok(Sequential::new()
        .then(weights.load_embedding("embed")?)
        .then(weights.load_lstm()?)
        .then(weights.load_linear("head")?))
}

fn build_gpt(weights: &mut WeightLoader) -> Result<Sequential> {
    let heads =
        weights.file.tensor("heads").map_or(Ok(GPT_HEADS as i64), Tensor::item)?.try_into()?;
    let position = weights.take_tensor("position")?;
    let position = weights.params.insert("position", position, ParamKind::Trainable)?;
    let mut model = Sequential::new()
        .then(weights.load_embedding("embed")?)
        .map(move |x| x + x.graph().parameter(&position));
    let depth = (0..).take_while(|i| weights.has_layer(&format!("{i}.qkv"))).count();
    for i in 0..depth {
        let attention = Sequential::new()
            .then(weights.load_layer_norm(&format!("{i}.ln0"))?)
            .then(weights.load_attention(i, heads)?.causal(true).batch_first(true));
        let feed_forward = Sequential::new()
            .then(weights.load_layer_norm(&format!("{i}.ln1"))?)
            .then(weights.load_linear(&format!("{i}.up"))?)
            .map(|x| x.gelu_tanh())
            .then(weights.load_linear(&format!("{i}.down"))?);
        model = model.then(Residual::new(attention)).then(Residual::new(feed_forward));
    }
    Ok(model.then(weights.load_layer_norm("ln")?).then(weights.load_linear("head")?))
}

/// Returns the mean squared residual of Burgers' equation at the points `(x, t)`.
fn burgers_residual<'g>(model: &Sequential, batch: &[Expr<'g>]) -> tensor_graph::Result<Expr<'g>> {
    let points = batch[0];
    let u = model.forward(points).index(1, 0);
    let du = u.sum(..).grad(points)?;
    let (u_x, u_t) = (du.index(1, 0), du.index(1, 1));
    let u_xx = u_x.sum(..).grad(points)?.index(1, 0);
    Ok((u_t + u * u_x - VISCOSITY * u_xx).square().mean(..))
}
