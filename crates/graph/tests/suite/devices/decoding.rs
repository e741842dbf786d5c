//! A Llama with a KV cache: its results, and its CUDA plans.

use std::collections::BTreeSet;

use tensor_core::Scheme;
use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{max_relative_error, test_tensor};

const HEAD_DIM: usize = 64;
const LAYER_COUNT: usize = 2;
const VOCABULARY_SIZE: usize = 1024;

/// Builds the logits of `tokens`, with a quarter as many KV heads as query heads.
fn build_llama<'g>(
    params: &mut Params,
    tokens: Expr<'g>,
    width: usize,
    cache: Option<&KeyValueCache>,
) -> Result<Expr<'g>> {
    let g = tokens.graph();
    let positions =
        cache.map_or(g.arange(I64, tokens.dim(1)), |cache| cache.positions(g, tokens.dim(1)));
    let mut x = Embedding::new(params, "embedding", VOCABULARY_SIZE, width)?.forward(tokens);
    for layer in 0..LAYER_COUNT {
        let spec = Spec::new(format!("layer{layer}")).init(Init::Zeros);
        let [norm1, norm2] =
            ["norm1", "norm2"].map(|name| RmsNorm::new(params, &*format!("{name}.{layer}"), width));
        let mut project = |name, x: Expr<'g>, [inputs, outputs]: [usize; 2]| {
            Linear::new(params, spec.part(name), inputs, outputs).unwrap().forward(x)
        };
        let hidden = norm1?.forward(x);
        let [q, k, v] =
            [("q", width), ("k", width / 4), ("v", width / 4)].map(|(name, outputs)| {
                let heads = shape![x.dim(0), x.dim(1), outputs / HEAD_DIM, HEAD_DIM];
                project(name, hidden, [width, outputs]).reshape(heads).transpose(1, 2)
            });
        let [q, k] = [q, k].map(|x| Rotary::new(HEAD_DIM, 1e4).turn(x, positions));
        let attended = match cache {
            Some(cache) => cache.attend(layer, [q, k, v], Attention::new()),
            None => q.attention(k, v, Attention::new().causal(true)),
        };
        x += project("o", attended.transpose(1, 2).flatten(2), [width; 2]);
        let hidden = norm2?.forward(x);
        let [gate, up] = ["gate", "up"].map(|name| project(name, hidden, [width, 2 * width]));
        x += project("down", gate.silu() * up, [2 * width, width]);
    }
    Ok(Linear::new(params, Spec::new("head").init(Init::Zeros), width, VOCABULARY_SIZE)?.forward(x))
}

/// Returns the number that precedes `suffix` last in `plan`.
fn parse_number_before(plan: &str, suffix: &str) -> usize {
    let (before, _) = plan.rsplit_once(suffix).unwrap_or_else(|| panic!("no `{suffix}` in {plan}"));
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn decoded_token_moves_only_its_quantized_weights_and_filled_cache() -> Result<()> {
    let (g, mut params, width) = (Graph::new(), Params::new(), 512);
    let cache = KeyValueCache::new(&mut params, "cache", LAYER_COUNT, [1, 2, 4096, HEAD_DIM])?;
    let logits = build_llama(&mut params, g.input("tokens", I64, [1, 1]), width, Some(&cache))?;
    let token = Sampler::new(0.8).top_k(40).top_p(0.9).forward(logits);
    let program = g.program([token]).with(g.assignments()).device(Device::cuda(0)).compile()?;
    let matrices = ["q", "k", "v", "o", "gate", "up", "down"];
    let names = (0..LAYER_COUNT)
        .flat_map(|layer| matrices.map(|name| format!("layer{layer}.{name}.weight")));
    let mut weight_bytes = 0;
    for name in names.chain(["head.weight".into()]) {
        weight_bytes += Scheme::Q4_0.byte_count(params.param(&name)?.shape())?;
        params.quantize(&name, Scheme::Q4_0)?;
    }
    params.quantize("embedding.weight", Scheme::Q4_0)?;

    let plan = program.plan_for(&params, &[])?.to_string();
    assert!(plan.contains("all in one graph"), "{plan}");
    let bytes = parse_number_before(&plan, " bytes; ");
    assert!(
        (weight_bytes..weight_bytes * 13 / 10).contains(&bytes),
        "{weight_bytes} bytes of weights:\n{plan}"
    );
    let bytes_per_token = LAYER_COUNT * 2 * 2 * HEAD_DIM * size_of::<f32>();
    assert_eq!(parse_number_before(&plan, " more for each token"), bytes_per_token);
    Ok(())
}

#[test]
fn new_sequence_lengths_compile_no_kernels() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let tokens = g.input("tokens", I64, shape![4, "time"]);
    let logits = build_llama(&mut params, tokens, 256, None)?;
    let loss = logits.cross_entropy(tokens);
    let update = Sgd::new(1e-3).minimize(loss, &mut params)?;
    let program = g.program([loss]).with(update).device(Device::cuda(0)).compile()?;
    let mut compiled = BTreeSet::new();
    let mut list_new_kernels = |length| {
        let plan = program.plan(&[("time", length)]).unwrap().to_string();
        let launches =
            plan.split(", code ").skip(1).map(|rest| rest.lines().take(2).collect::<String>());
        launches.filter(|launch| compiled.insert(launch[..8].to_owned())).collect::<Vec<_>>()
    };
    assert!([300, 333, 512, 700].into_iter().flat_map(&mut list_new_kernels).count() > 10);
    let new_kernels: Vec<_> = (301..).step_by(7).take(50).flat_map(list_new_kernels).collect();
    assert!(new_kernels.is_empty(), "{new_kernels:#?}");
    Ok(())
}

#[test]
fn long_caches_are_split_among_blocks_at_any_fill() -> Result<()> {
    let mut params = Params::new();
    let cache =
        KeyValueCache::new(&mut params, Spec::new("cache").dtype(BF16), 1, [3, 1, 1100, 40])?;
    for (seed, name) in ["cache.0.keys", "cache.0.values"].into_iter().enumerate() {
        params.set(name, test_tensor(&[3, 1, 1100, 40], seed).cast(BF16)?)?;
    }
    params.set("cache.lengths", Tensor::from_vec(vec![0_i64, 37, 1099], [3])?)?;
    let g = Graph::new();
    let x = g.constant(&test_tensor(&[3, 4, 1, 40], 2).cast(F32)?);
    let attended = cache.attend(0, [x, x.narrow(1, 0, 1), x.narrow(1, 1, 1)], Attention::new());
    let [actual, expected] = [true, false].map(|optimize| {
        let program = g.program([attended]).optimize(optimize).compile().unwrap();
        program.runner().run(&params, NO_INPUTS).unwrap()
    });
    assert!(max_relative_error(&actual[0], &expected[0]) < 1e-5);
    Ok(())
}
