//! Programs in checkpoints.

use std::sync::Arc;

use tensor_graph::prelude::*;

use tensor_io::{Archive, Format};

use crate::{
    arange_2x3, assert_bit_identical, assert_error_contains, round_trip_checkpoint,
    serialize_archive,
};

fn archive_with_program(program: &Program, params: &Params) -> Archive {
    let mut archive = Archive::from_params(params).unwrap();
    archive.set_program(program).unwrap();
    archive
}

/// Builds a program with nearly every primitive, where every attribute affects the result.
pub(crate) fn build_all_ops_program() -> (Program, Params) {
    let mut params = Params::seeded(3);
    let kernel = params.insert("kernel", test_tensor([4, 1, 2, 3]), ParamKind::Trainable).unwrap();
    let g = Graph::new();
    let x = g.input("x", F64, shape!["batch size", 2, 6, 7]);
    let w = g.parameter(&kernel);

    let sliding = Sliding::new().stride([1, 2]).dilation([2, 1]).padding([0, 1]);
    let images = x.conv(w, sliding.groups(2)).max_pool([2, 3], Sliding::new().stride(1));
    let heads = x.attention(x.sin(), x * 0.5, Attention::new().causal(true).scale(0.3));
    let rows = x.flatten(1).standardize(0.25).slice_step(1, 1..20, 3).flip(0);
    let order = rows.argsort_descending(1);
    let mixed = rows.gather(1, order).cumsum(1).softmax(0) + rows.log_softmax(1);
    let mixed = mixed.scatter(1, order, rows, ScatterMode::Add).take(1, rows.argmin(1));
    let (_, stacked) = (g.scan([g.ones(F64, [7])]).over([rows]).reverse(true))
        .run(|state, row| ([state[0] * row[0].tanh()], [state[0].exp()]))
        .unwrap();
    let noise = g.uniform(F64, [7]) + g.normal(F64, [7]) * g.bernoulli(F64, [7], 0.4);
    let ramp = g.arange(I32, 7).cast(F64) + g.constant(&test_tensor([7]));
    let joined = g.concat([stacked[0], rows.less(ramp).select(rows, noise.stop_gradient())], 0);

    let parts = [images, heads, mixed, joined.matmul(rows.t()), x.unfold(2, sliding)];
    let loss = parts.map(|part| part.square().mean(..)).into_iter().reduce(|a, b| a + b).unwrap();
    let gradient = g.group("slope", || loss.grad(x).unwrap());
    let update = Update::new().assign(w, w - 0.1 * gradient.square().sum(..).grad(w).unwrap());
    (
        g.program([loss, gradient, apply_all_named_ops(x.index(0, 0).variable())])
            .with(update)
            .compile()
            .unwrap(),
        params,
    )
}

/// Applies every op that is serialized by name, and the other ops that cannot be part of a loss.
fn apply_all_named_ops(x: Expr<'_>) -> Expr<'_> {
    let (g, p, y) = (x.graph(), x.abs() * 0.5 + 0.1, x.flip(-1) + 3.0);
    let (a, b) = (x.less(0.2), x.greater(-0.4));
    let first = g.zeros(I64, x.shape().unwrap().with_dim(0, 1));
    #[rustfmt::skip]
    let all = [
        -x, x.sign(), x.relu(), x.ceil(), x.floor(), x.round(), p.recip(), p.sqrt(), p.rsqrt(),
        x.cbrt(), x.expm1(), p.log(), p.log2(), p.log10(), p.log1p(), x.cos(), x.tan(), p.asin(),
        p.acos(), x.atan(), x.sinh(), x.cosh(), x.asinh(), y.acosh(), p.atanh(), x.sigmoid(),
        x.softplus(), x.erf(), x.gelu(), x.gelu_tanh().sum(..).grad(x).unwrap(), x.gelu_tanh(),
        x - y, x / y, x % p, x.modulo(p), p.pow(y), x.minimum(p), x.maximum(p), !a, a & b, a | b,
        a ^ b, x.equal(0), x.not_equal(0), x.less_equal(0), x.greater_equal(0), x.prod(0), x.min(0),
        x.max(0), x.argmax(0), x.scatter(0, first, y.slice(0, 1..), ScatterMode::Replace),
        g.custom(Arc::new(Fill(2.0)), [x]),
    ];
    g.concat(all.map(|result| result.cast(F64).flatten(0)), 0)
}

pub(crate) fn test_tensor(shape: impl Into<Shape>) -> Tensor {
    Tensor::from_fn(shape, |index| (index * index % 101) as f64 / 50.0 - 1.0).unwrap()
}

pub(crate) fn compile_stored_all_ops_program(archive: &Archive) -> Program {
    archive.program().custom_op(Arc::new(Fill(2.0))).compile().unwrap()
}

/// Runs one step and returns its outputs, followed by the updated parameter.
pub(crate) fn run_one_step(program: &Program, mut params: Params) -> Vec<Tensor> {
    let x = test_tensor([3, 2, 6, 7]);
    let mut results = program.runner().step(&mut params, [("x", &x)]).unwrap().to_vec();
    results.push(params.value("kernel").unwrap());
    results
}

#[test]
fn loaded_program_is_bit_identical() {
    let (program, params) = build_all_ops_program();
    let archive = round_trip_checkpoint(&archive_with_program(&program, &params));
    let loaded =
        run_one_step(&compile_stored_all_ops_program(&archive), archive.to_params().unwrap());
    assert_eq!(loaded.len(), 4);
    loaded
        .iter()
        .zip(&run_one_step(&program, params))
        .for_each(|(a, b)| assert_bit_identical(a, b));
}

#[test]
fn while_loop_and_cond_round_trip_with_gradients() -> tensor_graph::Result<()> {
    // For each x above 1, its first power that reaches 100.
    let g = Graph::new();
    let xs = g.input("xs", F64, shape!["n"]);
    let powers = g.vmap([xs]).run(|x| {
        let repeat = g.while_loop(x).at_most(4);
        let power = || repeat.run(|y| y[0].less(100.0), |y| Ok([y[0] * x[0]]));
        g.cond(x[0].greater(1.0), power, || Ok([x[0]]))
    })?[0];
    let program = g.program([powers, powers.sum(0).grad(xs)?]).compile()?;
    let loaded = round_trip_checkpoint(&archive_with_program(&program, &Params::new()))
        .program()
        .compile()
        .unwrap();
    let run = |xs: &[f64]| {
        loaded.runner().run(&Params::new(), [("xs", &Tensor::from_slice(xs, [xs.len()])?)])
    };
    let outputs = run(&[3.0, 0.5, 10.0])?;
    assert_eq!(outputs[0].to_vec::<f64>()?, [243.0, 0.5, 100.0]);
    assert_eq!(outputs[1].to_vec::<f64>()?, [405.0, 1.0, 20.0]);
    assert!(run(&[2.0]).unwrap_err().to_string().contains("limit of 4 iterations"));
    Ok(())
}

#[test]
fn plain_scan_omits_steps_attribute_for_v0_1_compatibility() {
    let g = Graph::new();
    let x = g.input("x", F64, shape![]);
    let scanned = g.scan([x]).length(3).run(|x, _| ([x[0].cos()], [])).unwrap().0;
    let chosen = g.cond(x.greater(0.0), || Ok([x.log()]), || Ok([x])).unwrap();
    let has_attribute = |outputs: Vec<Expr<'_>>| {
        let archive = archive_with_program(&g.program(outputs).compile().unwrap(), &Params::new());
        serialize_archive(&archive, Format::Checkpoint).windows(5).any(|bytes| bytes == b"steps")
    };
    assert_eq!([scanned, chosen].map(has_attribute), [false, true]);
}

#[test]
fn stored_program_keeps_shape_only_inputs_and_drops_watches() {
    let g = Graph::new();
    _ = g.input("rows", F32, shape!["n", 3]);
    let count = g.arange(I64, "n");
    let program = g.program([count]).watch(count + 1, |_| ()).compile().unwrap();
    let loaded = archive_with_program(&program, &Params::new()).program().compile().unwrap();
    let outputs =
        loaded.runner().run(&Params::new(), [("rows", &arange_2x3(F32))]).unwrap().to_vec();
    assert_eq!(outputs, [Tensor::from_vec(vec![0_i64, 1], [2]).unwrap()]);
}

#[derive(Debug)]
struct Fill(f32);

impl CustomOp for Fill {
    fn name(&self) -> &str {
        "fill"
    }

    fn result_type(&self, operands: &[Type]) -> tensor_graph::Result<Type> {
        Ok(operands[0].clone())
    }

    fn run(&self, _: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> tensor_graph::Result<()> {
        Ok(out.fill(self.0)?)
    }
}

#[test]
fn stored_custom_op_requires_matching_registration() {
    let g = Graph::new();
    let fills = [2.0, 5.0].map(|value| g.custom(Arc::new(Fill(value)), [g.scalar(F32, 0)]));
    let archive = round_trip_checkpoint(&archive_with_program(
        &g.program(fills).compile().unwrap(),
        &Params::new(),
    ));
    let with_two = || archive.program().custom_op(Arc::new(Fill(2.0)));
    assert_error_contains(
        with_two().compile(),
        "no custom op \"fill\" with settings \"Fill(5.0)\"",
    );
    let mut runner = with_two().custom_op(Arc::new(Fill(5.0))).compile().unwrap().runner();
    assert_eq!(runner.run(&Params::new(), NO_INPUTS).unwrap(), [2_f32, 5.0].map(Tensor::scalar));
}

#[test]
fn stored_program_respects_arena_budget() {
    let g = Graph::new();
    let x = g.input("x", F32, [64, 64]);
    let archive = archive_with_program(
        &g.program([x.matmul(x).matmul(x)]).compile().unwrap(),
        &Params::new(),
    );
    assert_error_contains(
        archive.program().arena_budget(64).compile().unwrap().plan(&[]),
        "`arena_budget` is 64 bytes",
    );
}

/// Replaces `from` with `to` in a checkpoint's program, and recomputes the checksums.
fn patch_program_bytes(archive: &Archive, from: &[u8], to: &[u8]) -> Archive {
    let bytes = serialize_archive(archive, Format::Checkpoint);
    // With no tensors and no training state, the program starts at byte 64.
    let index = bytes.windows(from.len()).position(|window| window == from).unwrap();
    let program = [&bytes[64..index], to, &bytes[index + from.len()..]].concat();
    let sizes = (program.len(), crc32fast::hash(&program));
    let sizes = bincode::serde::encode_to_vec(sizes, bincode::config::standard()).unwrap();
    let mut file =
        crate::invalid_files::build_checkpoint(&[b"\0\0\0\x01\0\x02u8\0\x01", &sizes[..]].concat());
    file.resize(64, 0);
    Archive::from_bytes(&[file, program].concat(), Format::Checkpoint).unwrap()
}

#[test]
fn malformed_stored_program_is_rejected() {
    let g = Graph::new();
    let x = g.input("x", F32, [2]);
    let (last, _) = g.scan([x.sin()]).length(3).run(|state, _| ([state[0].cos()], [])).unwrap();
    let mut archive = Archive::new();
    archive.set_program(&g.program(last).compile().unwrap()).unwrap();
    for (from, to, expected) in [
        (&b"sin\x01\x00"[..], &b"sin\x01\x01"[..], "must come after its operands"),
        (b"cos\x01\x00", b"cos\x01\x09", "the loop body does not match"),
        (b"body\0\x01\x00", b"body\0\x01\x01", "graph record 1 is missing, or is used twice"),
        (
            b"sin\x01\x00\x03f32",
            b"sin\x01\x00\x03f64",
            "sin does not accept operands [f32(2)] with result type f64(2)",
        ),
        (b"\x03sin", b"\x04sinc", "\"sinc\" is unknown"),
        (b"\x05unary", b"\x04nary", "\"nary\" is unknown"),
        (b"unary\x01", b"unary\x02\x04fast\0\0", "\"fast\" is unknown"),
        (b"carries", b"carried", "\"carries\" is missing"),
        (b"\x03sin", b"\xfd\0\0\0\0\0\x01\0\0", "cannot be decoded"),
    ] {
        assert_error_contains(
            patch_program_bytes(&archive, from, to).program().compile(),
            expected,
        );
    }
}

#[test]
fn stored_scan_nesting_is_limited_to_32() {
    fn build_nested_scan<'g>(g: &'g Graph, x: Expr<'g>, depth: usize) -> Expr<'g> {
        let step =
            |state: &[Expr<'g>], _: &[Expr<'g>]| ([build_nested_scan(g, state[0], depth - 1)], []);
        if depth == 0 { x.sin() } else { g.scan([x]).length(1).run(step).unwrap().0[0] }
    }
    let g = Graph::new();
    let program = |depth| {
        g.program([build_nested_scan(&g, g.input("x", F32, [1]), depth)]).compile().unwrap()
    };
    Archive::new().set_program(&program(32)).unwrap();
    assert_error_contains(
        Archive::new().set_program(&program(33)),
        "scan nesting depth exceeds 32",
    );
}

#[test]
fn loaded_program_preserves_custom_vjp() {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let y = g.with_gradient([x], |x| Ok(x[0].round()), |_, _, dy| Ok([dy * x.dim(0)]));
    let stored = round_trip_checkpoint(&archive_with_program(
        &g.program([y]).compile().unwrap(),
        &Params::new(),
    ));
    let (new_graph, program) = (Graph::new(), stored.program().compile().unwrap());
    let y = new_graph.import(program.ir_graph()).unwrap().0[0];
    let gradient =
        new_graph.program([y.sum(..).grad(new_graph.inputs()[0]).unwrap()]).compile().unwrap();
    let actual = gradient.runner().run(&Params::new(), [("x", &test_tensor([2]))]).unwrap();
    assert_eq!(actual[0].to_vec::<f64>().unwrap(), [2.0; 2]);
}

#[test]
fn stored_program_preserves_output_names() {
    let g = Graph::new();
    let x = g.input("x", F64, [2]);
    let outputs = [x.sin(), x.cos().named("b").named("also b"), x.exp().named("a")];
    let stored = round_trip_checkpoint(&archive_with_program(
        &g.program(outputs).compile().unwrap(),
        &Params::new(),
    ));
    let program = stored.program().compile().unwrap();
    assert!(program.named_outputs().eq([("a", 2), ("also b", 1), ("b", 1)]));
    assert_eq!(program.output_position("b").unwrap(), 1);
    assert!(program.output_position("x").unwrap_err().to_string().contains("[`a`, `also b`, `b`]"));
}

#[test]
fn complex_and_fft_ops_round_trip() {
    let g = Graph::new();
    let z = g.input("z", C64, shape!["n", 4]);
    let spectra = (z * c64::new(1.0, 2.0)).fft(0).ifft(1).irfft(1, 7).lgamma().rfft(1);
    let program = g.program([spectra, spectra.abs().sum(..).grad(z).unwrap()]).compile().unwrap();
    let loaded = round_trip_checkpoint(&archive_with_program(&program, &Params::new()))
        .program()
        .compile()
        .unwrap();
    assert_eq!(loaded.to_string(), program.to_string());
}

#[test]
fn data_dependent_shapes_round_trip() {
    let g = Graph::new();
    let x = g.input("x", F32, shape!["n"]);
    let program = g.program([x.masked_select(x.greater(0.0)).unique()]).compile().unwrap();
    let mut archive = Archive::new();
    archive.set_program(&program).unwrap();
    let x = Tensor::from_vec(vec![3.0_f32, -1.0, 2.0, 3.0], [4]).unwrap();
    let actual = archive.program().compile().unwrap().runner().run(&Params::new(), [("x", &x)]);
    assert_eq!(actual.unwrap()[0].to_vec::<f32>().unwrap(), [2.0, 3.0]);
}
