//! Fused attention and its gradients, compared with the decomposition in f64, which in turn is
//! compared with the softmax formula.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, is_cpu_default_device, max_relative_error,
    run_and_cross_check, test_tensor, to_f64_vec,
};

/// The shapes and the options of one attention op.
#[derive(Clone, Copy, Debug)]
struct Case {
    /// Of the queries, and of the keys and values.
    heads: [usize; 2],
    lengths: [usize; 2],
    head_dim: usize,
    configure: for<'g> fn(Attention<'g>) -> Attention<'g>,
    has_bias: bool,
    /// Overrides the default device.
    device: Option<Device>,
}

const PLAIN: Case = Case {
    heads: [2, 2],
    lengths: [37, 37],
    head_dim: 32,
    configure: |x| x,
    has_bias: false,
    device: None,
};

const CASES: [Case; 9] = [
    Case { lengths: [70, 133], head_dim: 64, heads: [1, 1], ..PLAIN },
    Case { lengths: [133, 133], heads: [2, 1], configure: |x| x.causal(true), ..PLAIN },
    Case { lengths: [40, 9], head_dim: 24, configure: |x| x.causal_from_end(true), ..PLAIN },
    Case { lengths: [270, 300], heads: [1, 1], configure: |x| x.causal_window(70), ..PLAIN },
    Case { heads: [4, 2], has_bias: true, configure: |x| x.scale(-0.2), ..PLAIN },
    Case { head_dim: 128, heads: [1, 1], configure: |x| x.soft_cap(0.8).causal(true), ..PLAIN },
    Case { lengths: [35, 70], head_dim: 80, configure: |x| x.dropout(0.3), ..PLAIN },
    Case {
        lengths: [263, 263],
        heads: [2, 1],
        has_bias: true,
        configure: |x| x.dropout(0.1).soft_cap(2.0).causal_window(20),
        ..PLAIN
    },
    Case { lengths: [1, 5], head_dim: 3, configure: |x| x.causal_window(2).soft_cap(0.5), ..PLAIN },
];

impl Case {
    /// Returns the queries, keys, values, output gradient and bias, all representable in `dtype`.
    fn create_inputs(&self, dtype: DType) -> Result<Vec<Tensor>> {
        let Self { heads: [heads, kv_heads], lengths: [queries, keys], head_dim, .. } = *self;
        let [query_shape, key_shape] =
            [[1, heads, queries, head_dim], [1, kv_heads, keys, head_dim]];
        let shapes = [query_shape, key_shape, key_shape, query_shape, [1, 1, queries, keys]];
        let inputs = shapes.iter().take(4 + usize::from(self.has_bias)).enumerate();
        inputs.map(|(phase, shape)| Ok(test_tensor(shape, phase).cast(dtype)?)).collect()
    }

    /// Returns the output and the gradients. The reference runs the decomposition in f64.
    fn run(&self, inputs: &[Tensor], is_reference: bool) -> Result<Vec<Tensor>> {
        let g = Graph::new();
        g.set_mode(Mode::Train);
        let feed = inputs.iter().enumerate().map(|(index, x)| {
            Ok((format!("x{index}"), if is_reference { x.cast(F64)? } else { x.clone() }))
        });
        let feed = feed.collect::<Result<Vec<_>>>()?;
        let mut xs: Vec<_> =
            feed.iter().map(|(name, x)| g.input(name, x.dtype(), x.shape())).collect();
        let output_gradient = xs.remove(3);
        let options = xs.get(3).copied().into_iter().fold(Attention::new(), Attention::mask);
        let output = xs[0].attention(xs[1], xs[2], (self.configure)(options));
        let results = [vec![output], (output * output_gradient).sum(..).grads(&xs)?].concat();
        let program = g.program(results).optimize(!is_reference).compile()?;
        let program = self.device.map_or(Ok(program.clone()), |device| program.on(device))?;
        program.runner().run(&Params::seeded(1), feed.iter().map(|(name, x)| (name.as_str(), x)))
    }

    #[track_caller]
    fn assert_matches_reference(&self, inputs: &[Tensor]) -> Result<()> {
        let dtype = inputs[0].dtype();
        let tolerance = match dtype {
            BF16 => 1.5e-2,
            F16 => 2e-3,
            F32 => 1e-5,
            _ => 1e-12,
        };
        let pairs = self.run(inputs, false)?.into_iter().zip(self.run(inputs, true)?);
        for (index, (actual, expected)) in pairs.enumerate() {
            let error = max_relative_error(&actual, &expected);
            assert!(error <= tolerance, "result {index} in {dtype} has error {error}: {self:?}");
        }
        Ok(())
    }
}

#[test]
fn fused_kernels_match_decomposition() -> Result<()> {
    CASES.iter().try_for_each(|case| case.assert_matches_reference(&case.create_inputs(F32)?))
}

#[test]
fn half_precision_kernels_match_decomposition() -> Result<()> {
    let mut cases = CASES.iter().zip([BF16, BF16, F16].into_iter().cycle());
    cases.try_for_each(|(case, dtype)| case.assert_matches_reference(&case.create_inputs(dtype)?))
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU of compute capability 8.0"]
fn attention_runs_without_wgmma() -> Result<()> {
    for (index, dtype) in [(1, BF16), (5, F16), (6, BF16)] {
        let case = Case { device: Some(Device::cuda(0)), ..CASES[index] };
        case.assert_matches_reference(&case.create_inputs(dtype)?)?;
    }
    Ok(())
}

#[test]
fn masked_non_finite_keys_and_values_have_no_effect() -> Result<()> {
    let case = Case { lengths: [40, 70], configure: |x| x.causal(true), ..PLAIN };
    let with_bias = Case { has_bias: true, configure: |x| x.soft_cap(3.0), ..case };
    for (case, dtype) in [(case, F32), (case, BF16), (with_bias, F32), (with_bias, BF16)] {
        let mut inputs = case.create_inputs(dtype)?;
        if let Some(bias) = inputs.get_mut(4) {
            bias.view_mut()?.slice(3, 40..)?.fill(f64::NEG_INFINITY)?;
        }
        let expected = case.run(&inputs, false)?;
        inputs[1].view_mut()?.slice(2, 40..50)?.fill(f64::NAN)?;
        inputs[2].view_mut()?.slice(2, 45..60)?.fill(f64::INFINITY)?;
        for (actual, expected) in case.run(&inputs, false)?.iter().zip(&expected) {
            assert!(max_relative_error(actual, expected) < 1e-2, "{dtype}: {case:?}");
        }
    }
    Ok(())
}

#[test]
fn gradients_survive_a_bias_that_absorbs_the_log_sum() -> Result<()> {
    let case = Case { has_bias: true, ..PLAIN };
    for dtype in [F32, BF16] {
        let mut inputs = case.create_inputs(dtype)?;
        inputs[4].view_mut()?.slice(2, ..3)?.fill(-1e30)?;
        case.assert_matches_reference(&inputs)?;
    }
    Ok(())
}

#[test]
fn empty_sequences_give_zeros() -> Result<()> {
    for (lengths, dtype) in [([3, 0], F32), ([0, 3], F32), ([3, 0], BF16), ([0, 3], BF16)] {
        let case = Case { lengths, heads: [2, 1], configure: |x| x.causal(true), ..PLAIN };
        let results = case.run(&case.create_inputs(dtype)?, false)?;
        assert!(results.iter().flat_map(to_f64_vec).all(|x| x == 0.0), "{dtype}: {case:?}");
    }
    Ok(())
}

#[test]
#[cfg(feature = "cuda")]
fn gpu_reads_and_writes_packed_projections_without_copies() -> Result<()> {
    let g = Graph::new();
    let (x, weight) = (g.input("x", F32, [4, 197, 128]), g.input("weight", F32, [128, 384]));
    let [q, k, v] = x.matmul(weight).chunks(2).map(|x| x.reshape([4, 197, 2, 64]).transpose(1, 2));
    let y = q.attention(k, v, Attention::new().causal(true)).transpose(1, 2).flatten(2);
    let gradient = y.matmul(weight).square().sum(..).grad(weight)?;
    let device = "cuda:bf16".parse::<Device>()?;
    let plan = g.program([gradient]).compile()?.on(device)?.plan(&[])?.to_string();
    assert_eq!(plan.matches("tensor_core_attention").count(), 3, "{plan}");
    assert!(!plan.contains("copy"), "{plan}");
    Ok(())
}

#[test]
fn soft_cap_window_and_bias_match_formula() -> Result<()> {
    let g = Graph::new();
    let [q, k, v] = [(3, 0), (6, 1), (6, 2)]
        .map(|(len, phase)| g.constant(&test_tensor(&[len, 4], phase)).variable());
    let bias = g.constant(&test_tensor(&[3, 6], 3)).variable();
    let distance = g.arange(I64, 3).unsqueeze(1) + 3 - g.arange(I64, 6);
    let scores = (q.matmul(k.t()) * 0.5 / 0.7).tanh() * 0.7 + bias;
    let is_visible = distance.greater_equal(0) & distance.less(3);
    let expected = is_visible.select(scores, f64::NEG_INFINITY).softmax(1).matmul(v);
    let actual = q.attention(k, v, Attention::new().soft_cap(0.7).causal_window(3).mask(bias));
    let [actual, expected] = [actual, expected].map(|y| {
        let gradients = y.sin().sum(..).grads([q, k, v, bias]).unwrap();
        run_and_cross_check(&[vec![y], gradients].concat(), &[])
    });
    actual.iter().zip(&expected).for_each(|(a, b)| assert_close(a, &to_f64_vec(b), 1e-12));
    Ok(())
}

#[test]
fn cached_attention_and_its_gradient_apply_soft_cap() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let cache = KeyValueCache::new(&mut params, Spec::new("cache").dtype(F64), 1, [1, 1, 32, 4])?;
    let (tokens, options) = (test_tensor(&[1, 1, 20, 4], 0), Attention::new().soft_cap(0.4));
    let (x, all) = (g.input("x", F64, shape![1, 1, "tokens", 4]), g.constant(&tokens));
    let queries = all.variable();
    let expected = queries.attention(all, all, options.causal(true));
    let expected = [expected.value()?, expected.sin().sum(..).grad(queries)?.value()?];
    let queries = x.variable();
    let output = cache.attend(0, [queries, x, x], options);
    let mut runner = g
        .program([output, output.sin().sum(..).grad(queries)?])
        .with(g.assignments())
        .compile()?
        .runner();
    for range in [0..18, 18..20] {
        let actual = runner.step(&mut params, [("x", &tokens.slice(2, range.clone())?)])?;
        for (actual, expected) in actual.iter().zip(&expected) {
            assert_close(actual, &to_f64_vec(&expected.slice(2, range.clone())?), 1e-12);
        }
    }
    Ok(())
}

#[test]
fn dropout_zeroes_independent_weights_in_training_only() -> Result<()> {
    const LEN: usize = 64;
    let g = Graph::new();
    // With equal scores and these values, each output is a weight times `LEN`.
    let (x, values) = (g.zeros(F32, [LEN, 2]), g.eye(F32, LEN) * LEN as f64);
    let attend = || x.attention(x, values, Attention::new().dropout(0.25));
    assert_error_contains(attend().value(), &["the graph has no mode"]);
    g.set_mode(Mode::Evaluate);
    assert_close(&attend().value()?, &[1.0; LEN * LEN], 1e-6);
    g.set_mode(Mode::Train);
    let mapped = g.vmap([]).length(2).run(|_| Ok([attend()]))?[0];
    let (_, scanned) = g.scan([]).length(2).run(|_, _| ([], [attend()]))?;
    for weights in run_and_cross_check(&[mapped, scanned[0]], &[]) {
        let weights = to_f64_vec(&weights);
        assert!(weights.iter().all(|&weight| weight == 0.0 || (weight - 4.0 / 3.0).abs() < 1e-6));
        // Neighbors along keys, queries and calls are both dropped with probability 1/16.
        for (offset, expected) in [(0, 0.25), (1, 0.0625), (LEN, 0.0625), (LEN * LEN, 0.0625)] {
            let pairs = weights.iter().zip(&weights[offset..]);
            let rate =
                pairs.clone().filter(|&(a, b)| a + b == 0.0).count() as f64 / pairs.len() as f64;
            assert!((rate - expected).abs() < 0.015, "rate {rate} at offset {offset}");
        }
    }
    Ok(())
}

#[test]
fn derivatives_of_all_options_match_finite_differences() -> Result<()> {
    let shapes: [&[usize]; 4] = [&[2, 3, 2], &[1, 4, 2], &[1, 4, 1], &[3, 4]];
    let points: Vec<_> =
        shapes.iter().zip(0..).map(|(shape, phase)| test_tensor(shape, phase)).collect();
    GradientCheck::new().order(2).run(&points, |x| {
        x[0].graph().set_mode(Mode::Train);
        let options = Attention::new().soft_cap(0.9).dropout(0.3).causal_window(3).mask(x[3]);
        x[0].attention(x[1], x[2], options)
    })
}

#[test]
fn gradient_of_loop_reuses_saved_results() -> Result<()> {
    let (g, point) = (Graph::new(), test_tensor(&[2, 40, 8], 0));
    let x = g.input("x", F64, [2, 40, 8]);
    let attend = |x| Expr::attention(x, x, x, Attention::new().causal(true));
    let (last, _) = g.scan([x]).length(9).run(|x, _| ([attend(x[0])], []))?;
    let unrolled = (0..9).fold(x, |x, _| attend(x));
    let gradients = [last[0].sin().sum(..).grad(x)?, unrolled.sin().sum(..).grad(x)?];
    let results = run_and_cross_check(&gradients, &[("x", &point)]);
    assert!(max_relative_error(&results[0], &results[1]) < 1e-11);
    if is_cpu_default_device() {
        let plan = g.program([gradients[0]]).compile()?.plan(&[])?.to_string();
        assert_eq!(plan.matches("attention(").count(), 1, "{plan}");
    }
    Ok(())
}

#[test]
fn invalid_options_are_rejected() {
    let g = Graph::new();
    let x = g.ones(F32, [2, 2]);
    let attend = |options| x.attention(x, x, options).value();
    assert_error_contains(attend(Attention::new().soft_cap(0.0)), &["`soft_cap`", "got 0"]);
    assert_error_contains(attend(Attention::new().dropout(1.5)), &["`dropout`", "got 1.5"]);
}
