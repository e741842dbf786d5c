//! Models at the sizes that are trained on one GPU, and small versions of them for checks.

use tensor_graph::prelude::*;
use tensor_graph::{ProgramBuilder, Result};

use super::{Model, sliding_with_stride};

const HEAD_DIM: usize = 64;
const PATCH_SIZE: usize = 16;

/// GPT-2 124M, a Llama of 250M parameters, ResNet-50 and ViT-B/16.
pub const LARGE_MODELS: &[LargeModel] = &[
    LargeModel {
        name: "gpt2",
        builder: build_gpt2,
        sizes: [
            Sizes { input: &[8, 1024], class_count: 50_304, width: 768, layer_count: 12 },
            Sizes { input: &[2, 128], class_count: 512, width: 128, layer_count: 2 },
        ],
    },
    LargeModel {
        name: "llama250m",
        builder: build_llama,
        sizes: [
            Sizes { input: &[4, 2048], class_count: 32_000, width: 1024, layer_count: 16 },
            Sizes { input: &[2, 128], class_count: 512, width: 256, layer_count: 1 },
        ],
    },
    LargeModel {
        name: "resnet50",
        builder: build_resnet,
        sizes: [
            Sizes { input: &[128, 3, 224, 224], class_count: 1000, width: 64, layer_count: 16 },
            Sizes { input: &[4, 3, 64, 64], class_count: 16, width: 32, layer_count: 2 },
        ],
    },
    LargeModel {
        name: "vit",
        builder: build_vit,
        sizes: [
            Sizes { input: &[64, 3, 224, 224], class_count: 1000, width: 768, layer_count: 12 },
            Sizes { input: &[8, 3, 128, 128], class_count: 16, width: 128, layer_count: 1 },
        ],
    },
];

/// The version of a [`LargeModel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelSize {
    /// The published size.
    Full,
    /// The same layers, just large enough to run in bf16 under autocast.
    Small,
}

#[derive(Debug)]
struct Sizes {
    /// The shape of a batch of tokens or of images.
    input: &'static [usize],
    /// The number of classes, or the size of the vocabulary.
    class_count: usize,
    width: usize,
    layer_count: usize,
}

/// A model with the inputs `x` and the labels `y`.
#[derive(Debug)]
pub struct LargeModel {
    /// The name of the workload.
    pub name: &'static str,
    builder: fn(&mut Params, &Spec, &Sizes) -> Result<Model>,
    /// Indexed by [`ModelSize`].
    sizes: [Sizes; 2],
}

impl LargeModel {
    /// Adds the weights to `params`. `init` replaces the default initializer of each layer.
    pub fn build(&self, params: &mut Params, size: ModelSize, init: Option<Init>) -> Result<Model> {
        let root = init.map_or_else(|| Spec::new(""), |init| Spec::new("").init(init));
        (self.builder)(params, &root, &self.sizes[size as usize])
    }

    /// Creates a seeded random batch.
    pub fn create_batch(&self, size: ModelSize) -> Result<[(&'static str, Tensor); 2]> {
        let (sizes, mut rng) = (&self.sizes[size as usize], Rng::seeded(1));
        let create_indices = |shape: &[usize], rng: &mut Rng| {
            let init = Init::Uniform { low: 0.0, high: sizes.class_count as f64 };
            init.tensor(F64, shape, rng)?.cast(I64)
        };
        let (x, label_shape) = match sizes.input {
            [_, _] => (create_indices(sizes.input, &mut rng)?, sizes.input),
            shape => {
                (Init::Uniform { low: -1.0, high: 1.0 }.tensor(F32, shape, &mut rng)?, &shape[..1])
            }
        };
        Ok([("x", x), ("y", create_indices(label_shape, &mut rng)?)])
    }

    /// Adds the weights to `params` as [`build`](Self::build) does, and builds a training step on
    /// batches like those of [`create_batch`](Self::create_batch).
    pub fn build_train_step<'g>(
        &self,
        g: &'g Graph,
        params: &mut Params,
        size: ModelSize,
        init: Option<Init>,
    ) -> Result<ProgramBuilder<'g>> {
        g.set_mode(Mode::Train);
        let shape = self.sizes[size as usize].input;
        let (dtype, label_shape) = if shape.len() == 2 { (I64, shape) } else { (F32, &shape[..1]) };
        let inputs = [("x", dtype, shape), ("y", I64, label_shape)]
            .map(|(name, dtype, shape)| (name.to_owned(), g.input(name, dtype, shape)));
        self.build(params, size, init)?.build_train_step(&inputs.into(), params)
    }
}

const EMBEDDING_INIT: Init = Init::Normal { mean: 0.0, std: 0.02 };

/// Converts `[batch, tokens, heads * HEAD_DIM]` to `[batch, heads, tokens, HEAD_DIM]`.
fn split_heads(x: Expr<'_>) -> Expr<'_> {
    x.reshape(shape![x.dim(0), x.dim(1), -1, HEAD_DIM]).transpose(1, 2)
}

fn merge_heads(x: Expr<'_>) -> Expr<'_> {
    x.transpose(1, 2).flatten(2)
}

/// Builds pre-norm transformer blocks, and a final norm.
fn build_blocks(p: &mut Params, root: &Spec, sizes: &Sizes, is_causal: bool) -> Result<Sequential> {
    let (mut blocks, width) = (Sequential::new(), sizes.width);
    for index in 0..sizes.layer_count {
        let spec = root.part(&format!("blocks.{index}"));
        let attention = Sequential::new()
            .then(LayerNorm::new(p, spec.part("norm1"), width)?)
            .then(Linear::new(p, spec.part("qkv"), width, 3 * width)?)
            .map(move |x| {
                let [q, k, v] = x.chunks(-1).map(split_heads);
                merge_heads(q.attention(k, v, Attention::new().causal(is_causal)))
            })
            .then(Linear::new(p, spec.part("proj"), width, width)?);
        let mlp = Sequential::new()
            .then(LayerNorm::new(p, spec.part("norm2"), width)?)
            .then(Linear::new(p, spec.part("up"), width, 4 * width)?)
            .map(|x| x.gelu())
            .then(Linear::new(p, spec.part("down"), 4 * width, width)?);
        blocks = blocks.then(Residual::new(attention)).then(Residual::new(mlp));
    }
    Ok(blocks.then(LayerNorm::new(p, root.part("norm"), width)?))
}

fn build_gpt2(p: &mut Params, root: &Spec, sizes: &Sizes) -> Result<Model> {
    let table =
        root.add_weight(p, "embedding", [sizes.class_count, sizes.width], EMBEDDING_INIT)?;
    let position = root.add_weight(p, "position", [sizes.input[1], sizes.width], EMBEDDING_INIT)?;
    let blocks = build_blocks(p, root, sizes, true)?;
    Ok(Model::new(move |batch| {
        let g = batch["x"].graph();
        let table = g.parameter(&table);
        let hidden = blocks.forward(table.take(0, batch["x"]) + g.parameter(&position));
        Ok(hidden.matmul(table.t()).cross_entropy(batch["y"]))
    }))
}

fn build_vit(p: &mut Params, root: &Spec, sizes: &Sizes) -> Result<Model> {
    let (width, token_count) = (sizes.width, (sizes.input[2] / PATCH_SIZE).pow(2) + 1);
    let sliding = sliding_with_stride(PATCH_SIZE);
    let patches = Conv2d::new(p, root.part("patches"), 3, width, PATCH_SIZE, sliding)?;
    let class_token = root.add_weight(p, "class_token", [1, 1, width], EMBEDDING_INIT)?;
    let position = root.add_weight(p, "position", [token_count, width], EMBEDDING_INIT)?;
    let blocks = build_blocks(p, root, sizes, false)?;
    let head = Linear::new(p, root.part("head"), width, sizes.class_count)?;
    Ok(Model::new(move |batch| {
        let (g, tokens) = (batch["x"].graph(), patches.forward(batch["x"]).flatten(2).t());
        let first = g.parameter(&class_token).broadcast_to(shape![tokens.dim(0), 1, width]);
        let hidden = blocks.forward(g.concat([first, tokens], 1) + g.parameter(&position));
        Ok(head.forward(hidden.index(1, 0)).cross_entropy(batch["y"]))
    }))
}

fn build_llama(p: &mut Params, root: &Spec, sizes: &Sizes) -> Result<Model> {
    let (root, width) = (root.clone().bias(false), sizes.width);
    let (kv_width, hidden_width) = (width / 4, width * 11 / 4);
    let mut network = Sequential::new().then(Embedding::new(
        p,
        root.part("embedding"),
        sizes.class_count,
        width,
    )?);
    for index in 0..sizes.layer_count {
        let spec = root.part(&format!("blocks.{index}"));
        let mut add_norm = |part| RmsNorm::new(p, spec.part(part), width).map(|x| x.eps(1e-5));
        let (norm1, norm2) = (add_norm("norm1")?, add_norm("norm2")?);
        let mut add_linear = |part, from, to| Linear::new(p, spec.part(part), from, to);
        let [q, o] = [add_linear("q", width, width)?, add_linear("o", width, width)?];
        let [k, v] = [add_linear("k", width, kv_width)?, add_linear("v", width, kv_width)?];
        let gate = add_linear("gate", width, hidden_width)?;
        let up = add_linear("up", width, hidden_width)?;
        let down = add_linear("down", hidden_width, width)?;
        network = network.map(move |x| {
            let (rotary, positions) = (Rotary::new(HEAD_DIM, 1e4), x.graph().arange(I64, x.dim(1)));
            let hidden = norm1.forward(x);
            let [q, k, v] = [&q, &k, &v].map(|linear| split_heads(linear.forward(hidden)));
            let [q, k] = [q, k].map(|x| rotary.turn(x, positions));
            let x = x + o.forward(merge_heads(q.attention(k, v, Attention::new().causal(true))));
            let hidden = norm2.forward(x);
            x + down.forward(gate.forward(hidden).silu() * up.forward(hidden))
        });
    }
    let norm = RmsNorm::new(p, root.part("norm"), width)?.eps(1e-5);
    let head = Linear::new(p, root.part("head"), width, sizes.class_count)?;
    Ok(Model::from_classifier(network.then(norm).then(head)))
}

fn build_resnet(p: &mut Params, root: &Spec, sizes: &Sizes) -> Result<Model> {
    /// The width of each block of ResNet-50, in widths of the stem.
    const EXPANSIONS: [usize; 16] = [4, 4, 4, 8, 8, 8, 8, 16, 16, 16, 16, 16, 16, 32, 32, 32];
    let mut add_conv = |name: &str, sizes, stride| {
        super::build_conv_batch_norm(p, root.part(name), sizes, sliding_with_stride(stride))
    };
    let mut inputs = sizes.width;
    let mut network = add_conv("stem", [3, inputs, 7], 2)?
        .map(|x| x.relu().max_pool(3, sliding_with_stride(2).padding(1)));
    for (index, expansion) in EXPANSIONS.into_iter().take(sizes.layer_count).enumerate() {
        let outputs = expansion * sizes.width;
        let stride = if index > 0 && inputs != outputs { 2 } else { 1 };
        let (inner, name) = (outputs / 4, |part| format!("blocks.{index}.{part}"));
        let block = add_conv(&name("reduce"), [inputs, inner, 1], 1)?
            .map(|x| x.relu())
            .then(add_conv(&name("conv"), [inner, inner, 3], stride)?)
            .map(|x| x.relu())
            .then(add_conv(&name("expand"), [inner, outputs, 1], 1)?);
        let skip = match inputs == outputs {
            true => Sequential::new(),
            false => add_conv(&name("skip"), [inputs, outputs, 1], stride)?,
        };
        network = network.map(move |x| (block.forward(x) + skip.forward(x)).relu());
        inputs = outputs;
    }
    let head = Linear::new(p, root.part("head"), inputs, sizes.class_count)?;
    Ok(Model::from_classifier(network.map(|x| x.mean(2..)).then(head)))
}
