//! Compares language model components with reference implementations.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, max_relative_error, run_in_all_modes, test_tensor,
    to_f64_vec,
};

/// Computes causal attention on `[heads, time, width]`, aligning the last query with the last key.
fn compute_reference_attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    window: usize,
) -> Result<Tensor> {
    let (&[heads, queries, width], &[kv_heads, keys, value_width]) =
        (&q.shape()[..], &v.shape()[..])
    else {
        unreachable!()
    };
    let ([q, k, v], mut out) = ([q, k, v].map(to_f64_vec), Vec::new());
    for (head, query) in (0..heads * queries).map(|row| (row / queries, row % queries)) {
        let (first, end) =
            (head / (heads / kv_heads) * keys, (keys + query + 1).saturating_sub(queries));
        let visible = first + end.saturating_sub(window)..first + end;
        let score = |key: usize| {
            (0..width)
                .map(|d| q[(head * queries + query) * width + d] * k[key * width + d])
                .sum::<f64>()
        };
        let weights: Vec<_> =
            visible.clone().map(|key| (score(key) / (width as f64).sqrt()).exp()).collect();
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        out.extend((0..value_width).map(|d| {
            visible.clone().zip(&weights).map(|(key, w)| w * v[key * value_width + d]).sum::<f64>()
                / total
        }));
    }
    Ok(Tensor::from_vec(out, [heads, queries, value_width])?)
}

#[test]
fn grouped_query_and_sliding_window_attention_match_reference() -> Result<()> {
    // Query heads, KV heads, queries, keys, head width and window size.
    for [heads, kv_heads, queries, keys, width, window] in [
        [6, 2, 1, 70, 64, 99],
        [2, 2, 3, 41, 5, 7],
        [4, 1, 5, 3, 80, 9],
        [2, 1, 37, 50, 19, 11],
        [2, 1, 270, 260, 4, 40],
    ] {
        let shapes =
            [[heads, queries, width], [kv_heads, keys, width], [kv_heads, keys, width + 3]];
        let [q, k, v] =
            [0, 1, 2].map(|index| test_tensor(&shapes[index], index).cast(F32).unwrap());
        let all = run_in_all_modes(&[&q, &k, &v], |x| {
            let (causal, windowed) =
                (Attention::new().causal_from_end(true), Attention::new().causal_window(window));
            Ok([causal, windowed, windowed.mask(x[0].graph().scalar(Bool, true))]
                .map(|options| x[0].attention(x[1], x[2], options))
                .into())
        })?;
        for (actual, window) in
            all.iter().flat_map(|actual| actual.iter().zip([keys, window, window]))
        {
            assert!(
                max_relative_error(actual, &compute_reference_attention(&q, &k, &v, window)?)
                    < 1e-5,
                "{shapes:?}, window {window}"
            );
        }
    }
    Ok(())
}

/// Builds cached attention on `x [2, 4, tokens, 24]`: heads 0..2 are keys, and 2..4 are values.
fn build_cached_attention(
    params: &mut Params,
    dtype: DType,
    capacity: usize,
) -> Result<(KeyValueCache, Program)> {
    let cache =
        KeyValueCache::new(params, Spec::new("cache").dtype(dtype), 1, [2, 2, capacity, 24])?;
    let g = Graph::new();
    let x = g.input("x", F32, shape![2, 4, "tokens", 24]);
    let mixed = cache.attend(
        0,
        [x, x.narrow(1, 0, 2), x.narrow(1, 2, 2)],
        Attention::new().causal_window(30),
    );
    let program = g.program([mixed, mixed.argmax(-1)]).with(g.assignments()).compile()?;
    Ok((cache, program))
}

#[test]
fn kv_cache_matches_full_sequence_attention() -> Result<()> {
    let text = test_tensor(&[2, 4, 60, 24], 0).cast(BF16)?.cast(F32)?;
    let attend_full_sequence = |item: usize| {
        let x = text.index(0, item)?;
        compute_reference_attention(&x, &x.narrow(0, 0, 2)?, &x.narrow(0, 2, 2)?, 30)
    };
    let expected = tensor_ops::stack(&[attend_full_sequence(0)?, attend_full_sequence(1)?], 0)?;
    for dtype in [F32, F16, BF16] {
        let mut params = Params::new();
        let (cache, program) = build_cached_attention(&mut params, dtype, 64)?;
        // The contents of unused cache slots must not affect the result.
        params.fill("cache.0.values", f64::NAN)?;
        let mut runner = program.runner();
        for (start, len) in [(0, 19), (19, 1), (20, 3), (23, 36), (59, 1)] {
            let actual =
                runner.step(&mut params, [("x", &text.narrow(2, start, len)?.contiguous()?)])?;
            assert!(
                max_relative_error(&actual[0], &expected.narrow(2, start, len)?) < 1e-5,
                "{dtype} at {start}"
            );
        }

        cache.truncate(&mut params, 1, 7)?;
        assert_eq!(cache.lengths(&params)?, [60, 7]);
        let next = tensor_ops::stack(
            &[text.index(0, 0)?.narrow(1, 0, 1)?, text.index(0, 1)?.narrow(1, 7, 1)?],
            0,
        )?;
        let actual = runner.run(&params, [("x", &next)])?;
        assert!(
            max_relative_error(&actual[0].index(0, 1)?, &expected.index(0, 1)?.narrow(1, 7, 1)?)
                < 1e-5
        );
    }
    Ok(())
}

#[test]
fn kv_cache_updates_in_place_and_is_unchanged_on_overflow() -> Result<()> {
    let mut params = Params::new();
    let (cache, program) = build_cached_attention(&mut params, F32, 500)?;
    if crate::support::is_cpu_default_device() {
        assert!(program.plan(&[("tokens", 1)])?.arena_bytes() < 2 * 2 * 500 * 24);
    }
    let (mut runner, x) = (program.runner(), test_tensor(&[2, 4, 251, 24], 0).cast(F32)?);
    runner.step(&mut params, [("x", &x)])?;
    let before = params.value("cache.0.keys")?;
    assert_error_contains(
        runner.step(&mut params, [("x", &x)]),
        &[
            "KV cache `cache` cannot fit the new tokens",
            "holds 251 tokens, and its capacity is 500",
        ],
    );
    assert_eq!((cache.lengths(&params)?, params.value("cache.0.keys")?), (vec![251; 2], before));
    cache.clear(&mut params)?;
    runner.step(&mut params, [("x", &x)]).map(drop)
}

#[test]
fn kv_cache_reorders_sequences_after_appending() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let cache = KeyValueCache::new(&mut params, "cache", 1, [3, 1, 3, 1])?;
    params.set("cache.lengths", Tensor::from_vec(vec![0_i64, 1, 2], [3])?)?;
    let x = (g.arange(F32, 3) + 1.0).reshape([3, 1, 1, 1]);
    let attended = cache.attend(0, [x; 3], Attention::new());
    cache.reorder(g.constant(&Tensor::from_vec(vec![2_i64, 0, 0], [3])?));
    g.program([attended]).with(g.assignments()).compile()?.runner().step(&mut params, NO_INPUTS)?;
    assert_eq!(cache.lengths(&params)?, [3, 1, 1]);
    let keys = params.value("cache.0.keys")?.to_vec::<f32>()?;
    assert_eq!(keys, [0.0, 0.0, 3.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn full_kv_cache_reports_row_length_and_capacity() -> Result<()> {
    let mut params = Params::new();
    let cache = KeyValueCache::new(&mut params, "cache", 1, [3, 1, 80, 4])?;
    params.set("cache.lengths", Tensor::from_vec(vec![5_i64, 79, 80], [3])?)?;
    let expected = ["KV cache `cache` is full: row 2 holds 80 tokens, and its capacity is 80"];
    let (g, eager) = (Graph::new(), Graph::eager(&params));
    let [attended, _] =
        [&g, &eager].map(|g| cache.attend(0, [g.ones(F32, [3, 1, 1, 4]); 3], Attention::new()));
    assert_error_contains(eager.assignments().apply(&mut params), &expected);
    for optimize in [true, false] {
        let program = g.program([attended]).with(g.assignments()).optimize(optimize).compile()?;
        assert_error_contains(program.runner().step(&mut params, NO_INPUTS), &expected);
    }
    assert_eq!(cache.lengths(&params)?, [5, 79, 80]);
    Ok(())
}

#[test]
fn masked_kv_cache_matches_masked_attention_without_copying_the_cache() -> Result<()> {
    const CAPACITY: usize = 2000;
    let (g, mut params) = (Graph::new(), Params::new());
    let cache = KeyValueCache::new(&mut params, "cache", 1, [2, 2, CAPACITY, 24])?;
    let (q, kv) = (
        g.input("q", F32, shape![2, 4, "tokens", 24]),
        g.input("kv", F32, shape![2, 2, "tokens", 24]),
    );
    let mask = g.input("mask", F32, shape![2, 4, "tokens", q.dim(2) + CAPACITY]);
    let output = cache.attend(0, [q, kv, kv], Attention::new().causal_window(30).mask(mask));
    let builder = || g.program([output]).with(g.assignments());

    // Token 17 is masked for every query.
    let to_f32 = |shape: &[usize], phase| test_tensor(shape, phase).cast(F32);
    let (queries, text) = (to_f32(&[2, 4, 60, 24], 0)?, to_f32(&[2, 2, 60, 24], 1)?);
    let at_token =
        |value: f32| Tensor::from_fn([60], |token| if token == 17 { value } else { 0.0 });
    let bias = to_f32(&[2, 4, 60, 60], 2)?.add(&at_token(f32::NEG_INFINITY)?)?;
    let reference = Graph::new();
    let outside_window = reference.full(F32, [60, 60], f64::NEG_INFINITY).tril(-30);
    let options = Attention::new().causal(true).mask(reference.constant(&bias) + outside_window);
    let expected = reference.constant(&queries);
    let expected = expected
        .attention(reference.constant(&text), reference.constant(&text), options)
        .value()?;

    let text = text.add(&at_token(f32::NAN)?.reshape([60, 1])?)?;
    let mut runner = builder().compile()?.runner();
    for (start, len) in [(0, 2), (2, 19), (21, 1), (22, 3), (25, 31), (56, 4)] {
        let rows = bias.narrow(2, start, len)?;
        let empty_slots = Tensor::full(F32, [2, 4, len, CAPACITY - start], f32::NAN)?;
        let columns = [rows.narrow(3, 0, start)?, empty_slots, rows.narrow(3, start, len)?];
        let (q, kv) = (queries.narrow(2, start, len)?, text.narrow(2, start, len)?);
        let inputs = [("q", &q), ("kv", &kv), ("mask", &tensor_ops::concat(&columns, 3)?)];
        let actual = runner.step(&mut params, inputs)?;
        assert!(max_relative_error(&actual[0], &expected.narrow(2, start, len)?) < 1e-5, "{start}");
    }
    let plan = builder().device(Device::CPU).compile()?.plan(&[("tokens", 1)])?;
    assert!(plan.arena_bytes() < CAPACITY, "{plan}");
    Ok(())
}

#[test]
fn masked_window_attention_is_differentiable_in_its_mask() -> Result<()> {
    let point = [test_tensor(&[2, 3, 4], 0), test_tensor(&[1, 5, 4], 1), test_tensor(&[3, 5], 2)];
    tensor_graph::GradientCheck::new()
        .order(2)
        .run(&point, |x| x[0].attention(x[1], x[1], Attention::new().causal_window(2).mask(x[2])))
}

#[test]
fn kv_cache_requires_assignment_and_is_excluded_from_model_params() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    params.add("weight", F32, [2], Init::Zeros)?;
    let cache = KeyValueCache::new(&mut params, "cache", 1, [1, 2, 8, 4])?;
    let mixed = cache.attend(0, [g.ones(F32, [1, 2, 3, 4]); 3], Attention::new());
    let mut runner = g.program([mixed]).compile()?.runner();
    runner.run(&params, NO_INPUTS)?;
    assert_error_contains(runner.step(&mut params, NO_INPUTS), &["`cache.", "g.assignments()"]);
    let model = params.clone().model_part(|_| true);
    assert!(model.contains("weight") && !model.contains("cache.0.keys"));
    Ok(())
}

#[test]
fn invalid_cache_rope_and_sampler_arguments_are_reported() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let cache = KeyValueCache::new(&mut params, "cache", 2, [1, 2, 8, 4])?;
    let [x, longer, mismatched] =
        [[1, 2, 3, 4], [1, 2, 5, 4], [1, 3, 3, 4]].map(|shape| g.zeros(F32, shape));
    let attend = |layer, x| cache.attend(layer, [x; 3], Attention::new()).shape();
    assert_error_contains(attend(2, x), &["layer count 2, got 2"]);
    assert_error_contains(attend(0, mismatched), &["(1,3,3,4)", "(1,2,8,4)"]);
    attend(0, x)?;
    assert_error_contains(attend(0, x), &["layer 0", "already"]);
    assert_error_contains(attend(1, longer), &["same number of tokens"]);
    assert_error_contains(mismatched.attention(x, x, Attention::new()).shape(), &["attention"]);
    assert_error_contains(
        x.attention(x, x, Attention::new().causal_window(0)).shape(),
        &["window"],
    );
    assert_error_contains(Rotary::new(3, 1e4).turn(x, g.arange(I64, 3)).shape(), &["even"]);
    assert_error_contains(Rotary::new(4, 1e4).turn(x, g.arange(I64, 4)).shape(), &["rotary"]);
    assert_error_contains(Rotary::new(4, 0.0).turn(x, g.arange(I64, 3)).shape(), &["base"]);
    assert_error_contains(Sampler::new(-1.0).forward(x).shape(), &["temperature"]);
    assert_error_contains(Sampler::new(1.0).top_p(0.0).forward(x).shape(), &["`top_p`"]);
    Ok(())
}

#[test]
fn rope_rotates_each_pair_by_its_angle() -> Result<()> {
    let x = Tensor::from_vec(vec![1.0, 2.0, 3.0, 4.0, 5.0], [1, 5])?;
    let rotate = |a: f64, b: f64, angle: f64| {
        [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()]
    };
    let rotary = Rotary::new(4, 100.0);
    let both =
        [rotary.clone(), rotary.interleaved(true).map_frequencies(|_, frequency| frequency / 2.0)];
    for actual in run_in_all_modes(&[&x], |x| {
        Ok(both.iter().map(|rope| rope.turn(x[0], x[0].graph().full(I64, [1], 7))).collect())
    })? {
        let ([a, c], [b, d]) = (rotate(1.0, 3.0, 7.0), rotate(2.0, 4.0, 0.7));
        assert_close(&actual[0], &[a, b, c, d, 5.0], 1e-12);
        let ([a, b], [c, d]) = (rotate(1.0, 2.0, 3.5), rotate(3.0, 4.0, 0.35));
        assert_close(&actual[1], &[a, b, c, d, 5.0], 1e-12);
    }
    Ok(())
}

#[test]
fn sampler_follows_temperature_top_k_and_top_p() -> Result<()> {
    const SAMPLE_COUNT: usize = 4000;
    let g = Graph::new();
    let logits = g
        .constant(&Tensor::from_vec(vec![0.1_f32, 0.4, 0.2, 0.3], [4])?)
        .log()
        .broadcast_to([SAMPLE_COUNT, 4]);
    for (sampler, weights) in [
        (Sampler::new(0.0), [0.0, 1.0, 0.0, 0.0]),
        (Sampler::new(0.5), [1.0, 16.0, 4.0, 9.0]),
        (Sampler::new(1.0).top_k(3), [0.0, 4.0, 2.0, 3.0]),
        (Sampler::new(1.0).top_k(9).top_p(0.65), [0.0, 4.0, 0.0, 3.0]),
        (Sampler::new(1.0).top_k(2).top_p(0.5), [0.0, 1.0, 0.0, 0.0]),
    ] {
        let frequencies = sampler.forward(logits).one_hot(F64, 4).mean(0);
        let actual =
            &g.program([frequencies]).compile()?.runner().run(&Params::seeded(1), NO_INPUTS)?[0];
        let total: f64 = weights.iter().sum();
        assert_close(actual, &weights.map(|weight| weight / total), 0.03);
        assert!(
            to_f64_vec(actual)
                .iter()
                .zip(weights)
                .all(|(&frequency, weight)| (frequency == 0.0) == (weight == 0.0))
        );
    }
    Ok(())
}

#[test]
fn samplers_reject_nan_and_fully_masked_logits() -> Result<()> {
    const INF: f32 = f32::INFINITY;
    let samplers = [
        None,
        Some(Sampler::new(0.0)),
        Some(Sampler::new(1.0)),
        Some(Sampler::new(1.0).top_k(1)),
        Some(Sampler::new(1.0).top_p(0.5)),
    ];
    for (row, expected_token) in [
        ([-INF, 9.0, f32::NAN, -INF], None),
        ([-INF; 4], None),
        ([-INF, 9.0, -INF, -INF], Some(1)),
        ([-INF, 9.0, INF, -INF], Some(2)),
    ] {
        let logits = Tensor::from_vec([[0.0, -INF, -INF, -INF], row].concat(), [2, 4])?;
        for (sampler, dtype) in samplers.into_iter().zip([F32, F16].into_iter().cycle()) {
            let (logits, params) = (logits.cast(dtype)?, Params::seeded(0));
            let (g, eager) = (Graph::new(), Graph::eager(&params));
            let [tokens, eager_tokens] = [g.input("x", dtype, [2, 4]), eager.constant(&logits)]
                .map(|x| {
                    sampler.map_or_else(|| x.graph().categorical(x), |sampler| sampler.forward(x))
                });
            let compiled = [true, false].map(|optimize| {
                let program = g.program([tokens]).optimize(optimize).compile()?;
                Ok(program.runner().run(&params, [("x", &logits)])?.remove(0))
            });
            for result in compiled.into_iter().chain([eager_tokens.value()]) {
                match expected_token {
                    Some(token) => assert_eq!(result?.to_vec::<i64>()?, [0, token]),
                    None => assert_error_contains(result, &["`logits`", "no NaN"]),
                }
            }
        }
    }
    Ok(())
}

#[test]
fn sampler_draws_new_tokens_in_each_run() -> Result<()> {
    let (g, params) = (Graph::new(), Params::seeded(0));
    let tokens = Sampler::new(1.0).forward(g.zeros(F32, [16, 100]));
    let mut runner = g.program([tokens]).compile()?.runner();
    assert_ne!(runner.run(&params, NO_INPUTS)?, runner.run(&params, NO_INPUTS)?);
    Ok(())
}

#[test]
fn low_precision_weights_support_matmul_gather_and_gradients() -> Result<()> {
    for (dtype, rows) in [(F16, 2), (BF16, 20), (F32, 1), (F64, 3)] {
        let stored = test_tensor(&[21, 40], 1).cast(dtype)?;
        let (mut low_precision, mut full_precision) = (Params::new(), Params::new());
        low_precision.insert_as_stored("layer.weight", &stored)?;
        let weight = full_precision.insert("layer.weight", stored.cast(F32)?, ParamKind::Frozen)?;
        let g = Graph::new();
        let x = g.input("x", F32, [rows, 40]);
        let y = Linear::from_params(&low_precision, "layer")?
            .forward(x + g.parameter(&weight).take(0, g.arange(I64, rows)));
        let program = g.program([y, y.square().sum(..).grad(x)?]).compile()?;
        let x = test_tensor(&[rows, 40], 2).cast(F32)?;
        let [actual, expected] = [&low_precision, &full_precision]
            .map(|params| program.runner().run(params, [("x", &x)]).unwrap());
        assert!(
            actual.iter().zip(&expected).all(|(a, b)| max_relative_error(a, b) < 1e-5),
            "{dtype}"
        );
    }
    Ok(())
}
