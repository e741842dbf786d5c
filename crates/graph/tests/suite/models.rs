//! Small training programs, each large enough to trigger one of the compiler's fast paths.

use tensor_graph::Result;
use tensor_graph::prelude::*;

pub(crate) const MODEL_NAMES: [&str; 5] = ["dense", "images", "letters", "attention", "field"];

pub(crate) struct TrainingFixture {
    pub(crate) program: Program,
    pub(crate) params: Params,
    pub(crate) batch: [(&'static str, Tensor); 2],
}

impl TrainingFixture {
    pub(crate) fn run_train_step(&mut self, runner: &mut Runner) -> Result<Vec<Tensor>> {
        runner.step(&mut self.params, self.batch.iter().map(|(name, x)| (name, x)))
    }
}

fn random_tensor(dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let mut params = Params::seeded(1);
    params.add("x", dtype, shape, Init::Uniform { low: -1.0, high: 1.0 })?;
    Ok(params.value("x").unwrap())
}

fn generate_labels(shape: &[usize], step: usize) -> Result<Tensor> {
    let labels = (0..shape.iter().product()).map(|i: usize| (i * i / step % 7) as i64);
    Ok(Tensor::from_vec(labels.collect(), shape)?)
}

fn build_model(name: &str, p: &mut Params) -> Result<(Sequential, Tensor)> {
    let start = Sequential::new();
    Ok(match name {
        "dense" => {
            let hidden = start.then(Linear::new(p, "a", 300, 130)?).map(|x| x.relu());
            (
                hidden.then(Dropout::new(0.2)).then(Linear::new(p, "b", 130, 7)?),
                random_tensor(F32, &[50, 300])?,
            )
        }
        "images" => {
            let first = start
                .then(Conv2d::new(p, "a", 1, 18, 3, Sliding::new())?)
                .map(|x| x.relu().max_pool(2, Sliding::new()));
            let second = first
                .then(Conv2d::new(p, "b", 18, 20, 3, Sliding::new())?)
                .then(BatchNorm::new(p, "norm", 20)?);
            let head = Linear::new(p, "head", 20 * 14 * 14, 7)?;
            (second.map(|x| x.tanh().flatten(1)).then(head), random_tensor(F32, &[37, 1, 34, 34])?)
        }
        "letters" => {
            let states =
                start.then(Embedding::new(p, "embed", 7, 12)?).then(Lstm::new(p, "lstm", 12, 40)?);
            (states.then(Linear::new(p, "head", 40, 7)?), generate_labels(&[37, 37], 3)?)
        }
        "attention" => {
            let attend =
                MultiheadAttention::new(p, "attend", 24, 2)?.causal(true).batch_first(true);
            let block =
                Residual::new(Sequential::new().then(LayerNorm::new(p, "norm", 24)?).then(attend));
            (
                start.then(block).then(Linear::new(p, "head", 24, 7)?),
                random_tensor(F32, &[5, 45, 24])?,
            )
        }
        _ => {
            let first = start.then(Linear::new(p, "a", 2, 21)?).map(|x| x.tanh());
            let second = first.then(Linear::new(p, "b", 21, 21)?).map(|x| x.tanh());
            (second.then(Linear::new(p, "head", 21, 7)?), random_tensor(F32, &[2003, 2])?)
        }
    })
}

pub(crate) fn build_training_fixture(
    name: &str,
    optimizer: impl for<'g> Solver<'g>,
    optimize: bool,
) -> Result<TrainingFixture> {
    let (g, mut params) = (Graph::new(), Params::seeded(3));
    let (model, data) = build_model(name, &mut params)?;
    g.set_mode(Mode::Train);
    let x = g.input("x", data.dtype(), data.shape());
    let logits = model.forward(x);
    let targets = generate_labels(&data.shape()[..logits.rank()? - 1], 5)?;
    let mut loss = logits.cross_entropy(g.input("y", I64, targets.shape()));
    if name == "field" {
        loss += logits.index(1, 0).sum(..).grad(x)?.square().mean(..);
    }
    let update = optimizer.minimize(loss, &mut params)?;
    let program = g.program([loss]).with(update).optimize(optimize).compile()?;
    Ok(TrainingFixture { program, params, batch: [("x", data), ("y", targets)] })
}
