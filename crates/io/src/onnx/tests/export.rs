//! Round-trip tests: a reimported export must match the original program.

use std::sync::Arc;

use prost::Message;
use tensor_core::TensorViewMut;
use tensor_graph::ir::{BinaryOp, CompareOp, LinalgOp, Op, ReduceOp, UnaryOp};
use tensor_graph::prelude::*;
use tensor_graph::{CustomOp, Type};

use super::text::parse_tensor;
use super::{assert_close, assert_fails, compile_model, run_model};
use crate::onnx::{Export, Model, proto};

type ExprFn = for<'g> fn(Expr<'g>) -> Expr<'g>;

fn export_and_import(program: &Program, params: &Params) -> (Model, Program) {
    let model = Model::from_bytes(&Export::new(program, params).to_bytes().unwrap()).unwrap();
    let program = compile_model(&model).unwrap();
    (model, program)
}

/// Returns a deterministic tensor of distinct values between 0.1 and 0.9.
fn make_test_tensor(shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |i| (i as f32 * 1.7).sin() * 0.4 + 0.5).unwrap()
}

fn make_test_weights<'g>(x: Expr<'g>, shape: &[usize]) -> Expr<'g> {
    x.graph().constant(&make_test_tensor(shape)) - 0.5
}

/// Checks `function` and its first two derivatives on a symbolic NCHW input, at two sizes.
#[track_caller]
fn assert_round_trip(case: &str, function: impl for<'g> Fn(Expr<'g>) -> Expr<'g>) {
    let g = Graph::new();
    let x = g.input("x", F32, shape!["batch", 2, "height", "width"]);
    let mut outputs = vec![function(x)];
    while outputs.len() < 3 && outputs[0].dtype().unwrap() == F32 {
        outputs.push(outputs[outputs.len() - 1].sin().mean(..).grads_or_zeros([x]).unwrap()[0]);
    }
    let original = g.program(outputs).optimize(false).compile().unwrap();
    let (model, imported) = export_and_import(&original, &Params::new());
    for input in [[make_test_tensor(&[1, 2, 4, 5])], [make_test_tensor(&[2, 2, 5, 4])]] {
        let actual =
            run_model(&model, &imported, &input).unwrap_or_else(|error| panic!("{case}: {error}"));
        assert_close(&actual, &run_model(&model, &original, &input).unwrap(), case);
    }
}

#[test]
fn elementwise_ops_and_reductions_round_trip() {
    fn to_i8(x: Expr<'_>) -> Expr<'_> {
        (x * 20.0 - 10.0).cast(DType::I8)
    }
    for &op in UnaryOp::ALL {
        match op {
            UnaryOp::Acosh => assert_round_trip(op.name(), |x| (x + 1.0).acosh()),
            _ if op.special_function().is_some() => {}
            UnaryOp::Not => assert_round_trip(op.name(), |x| !x.greater(0.5)),
            _ => assert_round_trip(op.name(), |x| x.apply_unary(op)),
        }
        if op.supports(DType::I8) {
            assert_round_trip(op.name(), |x| to_i8(x).apply_unary(op));
        }
    }
    for &op in BinaryOp::ALL {
        if op.supports(F32) && op.special_function().is_none() {
            assert_round_trip(op.name(), |x| x.apply_binary(op, x.flip(-1) - 1.05));
        }
        if op.supports(DType::I8) {
            assert_round_trip(op.name(), |x| to_i8(x).apply_binary(op, 3));
        }
    }
    for &op in CompareOp::ALL {
        assert_round_trip(op.name(), |x| x.greater(0.5).compare(op, x.flip(-1).greater(0.5)));
    }
    for &op in ReduceOp::ALL {
        let reduce = Op::Reduce { op, axes: [1].into_iter().collect() };
        let ty = Type::new(F32, shape!["batch", 1, "height", "width"]);
        assert_round_trip(op.name(), |x| {
            x.graph().add_node(reduce.clone(), &[x], ty.clone()).unwrap()
        });
    }
}

#[test]
fn other_primitives_and_their_gradients_round_trip() {
    macro_rules! check {
        ($($formula:expr,)*) => {$(assert_round_trip(stringify!($formula), $formula as ExprFn);)*};
    }
    check! {
        |x| x.argmin(-1) + x.argmax(-1),
        |x| {
            let rows = x.move_axis(1, -1).reshape(shape![-1, 2]);
            let group_sizes = x.graph().arange(I64, 3) * 4;
            rows.grouped_matmul(rows.narrow(0, 0, 6).reshape([3, 2, 2]).t(), group_sizes)
        },
        |x| x.cumprod(2) + x.cummax(3) * x.cummin(1).roll(2, 1),
        |x| x.scatter(1, x.argmax(keep(1)), x.sum(keep(1)) - 0.5, ScatterMode::Max),
        |x| x.resize([3, 7], Interpolation::cubic().antialias(true)) * x.median(..),
        |x| x.grid_sample(x.move_axis(1, -1) * 2.5 - 1.3, Interpolation::linear()),
        |x| x.complex(x.flip(2)).variable().exp().sqrt().angle(),
        |x| x.cumsum(2).sort_descending(-1),
        |x| x.slice_step(3, 1.., 2).pad(2, 1, 2, Padding::Reflect).flip(2),
        |x| x.graph().concat([x, x.stop_gradient().variable()], 2).tile(0, 2).mean([0, 3]),
        |x| x.scatter(1, x.argmax(keep(1)), x.sum(keep(1)), ScatterMode::Add),
        |x| x.scatter(1, x.argmax(keep(1)), x.sum(keep(1)), ScatterMode::Replace),
        |x| x.matmul(x.t()).softmax(2) + x.log_softmax(1).standardize(1e-2).max(keep(3)),
        |x| x.attention(x.cos(), x.sin(), Attention::new().causal(true)),
        |x| x.conv(make_test_weights(x, &[4, 1, 3, 2]), Sliding::new().groups(2).stride(2).padding(1)),
        |x| x.conv(make_test_weights(x, &[1, 2, 2, 2]), Sliding::new().dilation(2).uneven_padding(3, 0)),
        |x| x.conv_transpose(make_test_weights(x, &[2, 3, 2, 2]), Sliding::new().stride(2).output_padding(1)),
        |x| x.conv(make_test_weights(x, &[4, 1, 2, 3]) * x.mean(..), Sliding::new().groups(2).stride(2).padding(1)),
        |x| x.max_pool(3, Sliding::new().stride(1).padding(1)),
        |x| x.max_pool(2, Sliding::new().ceil(true)),
        |x| x.avg_pool(2, Sliding::new().padding(1).count_padding(false)),
        |x| {
            let scan = x.graph().scan([x.sum(3)]).over([x.move_axis(3, 0)]).reverse(true);
            scan.run(|h, row| ([(h[0] * row[0] + x.mean(3)).tanh()], [h[0] - row[0]])).unwrap().1[0]
        },
        |x| x.graph().scan([x]).length(x.dim(2)).run(|h, _| ([h[0].cos() * x.dim(0)], [])).unwrap().0[0],
    }
}

#[test]
fn linalg_ops_export_as_scans() {
    let g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, F32, shape!["batch", "n", "n"]));
    let linalg = |op, operands: &[_], shape| {
        g.add_node(Op::Linalg(op), operands, Type::new(F32, shape)).unwrap()
    };
    let outputs = [
        linalg(LinalgOp::Solve, &[a, b], a.shape().unwrap()),
        linalg(LinalgOp::LogDet, &[a], shape!["batch"]),
        linalg(LinalgOp::Cholesky, &[b], a.shape().unwrap()),
    ];
    let (model, program) =
        export_and_import(&g.program(outputs).compile().unwrap(), &Params::new());
    let inputs = ["f32(1,2,2) 0 2 1 1", "f32(1,2,2) 4 2 2 10"].map(parse_tensor);
    let expected =
        ["f32(1,2,2) 0 9 2 1", "f32(1) 0.693147", "f32(1,2,2) 2 0 1 3"].map(parse_tensor);
    assert_close(&run_model(&model, &program, &inputs).unwrap(), &expected, "linalg");
}

#[test]
fn random_nodes_keep_their_distributions() {
    let g = Graph::new();
    let samples = [
        g.uniform(F32, [10_000]),
        g.normal(F32, [10_000]).square(),
        g.bernoulli(F32, [10_000], 0.2),
    ];
    let (model, program) = export_and_import(
        &g.program(samples.map(|x| x.mean(..))).compile().unwrap(),
        &Params::new(),
    );
    let means = program.runner().run_seeded(&model.params(), 0, tensor_graph::NO_INPUTS).unwrap();
    for (mean, expected) in means.iter().zip([0.5, 1.0, 0.2]) {
        assert!(
            (mean.item::<f32>().unwrap() - expected).abs() < 0.05,
            "expected mean {expected}, got {mean}"
        );
    }
}

#[test]
fn export_preserves_names_dims_weights_and_assignments() {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g
        .parameter(&params.insert("v1", parse_tensor("f32(2) 3 4"), ParamKind::Trainable).unwrap());
    let x = g.input("x", F32, shape!["batch", Dim::from("half") * 2]);
    let y = x.reshape(shape!["batch", "half", 2]).matmul(w);
    let program = g.program([y]).with(Update::new().assign(w, w + 1.0)).compile().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    Export::new(&program, &params).outputs(["y"]).save(&path).unwrap();

    let model = Model::load(&path).unwrap();
    assert!(model.outputs().eq(["y", "next/v1"]));
    assert_eq!(model.params().values().unwrap(), params.values().unwrap());
    let imported = compile_model(&model).unwrap();
    assert_eq!(imported.inputs().next().unwrap().1.shape, shape!["batch", "2*half"]);
    let expected = ["f32(1,2) 4 18", "f32(2) 4 5"].map(parse_tensor);
    assert_close(
        &run_model(&model, &imported, &[parse_tensor("f32(1,4)")]).unwrap(),
        &expected,
        "pairs",
    );

    assert_fails(
        Export::new(&program, &params).outputs(["x"]).to_bytes(),
        "\"x\" is empty or used twice",
    );
    assert_fails(
        Export::new(&program, &params).outputs(["y", "z"]).to_bytes(),
        "expected 1 output names, got 2",
    );
    assert_fails(Export::new(&program, &Params::new()).to_bytes(), "`v1` is missing");
}

#[test]
fn export_preserves_output_names_and_param_kinds() {
    let (g, mut params) = (Graph::new(), Params::new());
    let kinds = [ParamKind::Trainable, ParamKind::Frozen, ParamKind::State];
    let names = ["temperature", "weight", "average"];
    let mut y = g.input("x", F32, [2]);
    for ((name, kind), value) in names.into_iter().zip(kinds).zip(["f32()", "f32(2)", "f32(2)"]) {
        y += g.parameter(&params.insert(name, parse_tensor(value), kind).unwrap());
    }
    let outputs = [y.sin(), y.named("logits"), y.cos().named("weight")];
    let (model, _) = export_and_import(&g.program(outputs).compile().unwrap(), &params);
    assert_eq!(Vec::from_iter(model.outputs()), ["output_0", "logits", "output_2"]);
    assert_eq!(names.map(|name| model.params().kind(name)), kinds.map(Some));
}

/// Exports `function` of an input like `input`, and runs the imported model.
fn export_and_run(
    input: &str,
    function: impl Fn(Expr<'_>) -> Expr<'_>,
) -> tensor_graph::Result<Tensor> {
    let (g, input) = (Graph::new(), parse_tensor(input));
    let program = g.program([function(g.input("x", input.dtype(), input.shape()))]).compile()?;
    let (model, program) = export_and_import(&program, &Params::new());
    Ok(run_model(&model, &program, &[input])?.remove(0))
}

#[test]
fn exported_while_loop_fails_at_its_iteration_limit() {
    let halve = |input, limit: usize| {
        export_and_run(input, |x| {
            let halving = x.graph().while_loop([x]).at_most(limit);
            halving.run(|y| y[0].greater(1.0), |y| Ok([y[0] * 0.5])).unwrap()[0]
        })
    };
    for (input, limit) in [("f32() 8", 3), ("f32() 1", 0)] {
        assert_eq!(halve(input, limit).unwrap(), parse_tensor("f32() 1"));
    }
    for (input, limit) in [("f32() 9", 3), ("f32() 2", 0)] {
        assert_fails(halve(input, limit), "iteration limit");
    }
}

#[test]
fn exported_indexing_rejects_negative_indices() {
    let functions: [ExprFn; 3] = [
        |i| make_test_weights(i, &[3]).take(0, i),
        |i| make_test_weights(i, &[3]).gather(0, i),
        |i| make_test_weights(i, &[3]).scatter(0, i, i.cast(F32), ScatterMode::Add),
    ];
    for function in functions {
        export_and_run("i64(2) 0 2", function).unwrap();
        assert_fails(export_and_run("i64(2) 0 -1", function), "out of range");
    }
}

#[test]
fn exported_ops_keep_their_results_for_nan_and_overflow() {
    let cases: [(ExprFn, &str); 8] = [
        (
            |x| x.flip(0).scatter(0, x.graph().arange(I64, 4), x, ScatterMode::Max).is_nan(),
            "bool(4) 0 1 1 0",
        ),
        (|x| x.max(0).is_nan() & x.min(0).is_nan(), "bool() 1"),
        (|x| x.argmax(0) + x.argmin(0), "i64() 2"),
        (|x| x.argsort(0), "i64(4) 3 0 2 1"),
        (|x| x.argsort_descending(0), "i64(4) 1 2 0 3"),
        (|x| x.cast(I8), "i8(4) 1 0 127 -128"),
        (|x| x.cast(I64), "i64(4) 1 0 1e30 -300"),
        (|x| x.cast(DType::U64), "u64(4) 1 0 1e30 0"),
    ];
    for (function, expected) in cases {
        let actual = export_and_run("f32(4) 1.5 NaN inf -300", function).unwrap();
        assert_eq!(actual, parse_tensor(expected));
    }
}

#[test]
fn exported_factorizations_reject_invalid_matrices() {
    assert_fails(export_and_run("f32(2,2) 1 1 1 1", |x| x.solve(x)), "out of range");
    assert_fails(export_and_run("f32(2,2) 1 2 2 1", |x| x.cholesky()), "out of range");
    let triangular = export_and_run("f32(2,2) 2 9 1 1", |x| x.solve_lower(x)).unwrap();
    assert_close(&[triangular], &[parse_tensor("f32(2,2) 1 4.5 0 -3.5")], "solve_lower");
    let fallback = export_and_run("f32(2,2) 1 1 1 1", |x| x.solve_or_nan(x).is_nan().all(..));
    assert_eq!(fallback.unwrap(), parse_tensor("bool() 1"));
}

#[test]
fn exported_attention_ignores_masked_nan() {
    let actual = export_and_run("f32(1,3,1) 2 4 NaN", |values| {
        let zeros = values.zeros_like();
        zeros.attention(zeros, values, Attention::new().causal(true)).narrow(1, 0, 2)
    });
    assert_eq!(actual.unwrap(), parse_tensor("f32(1,2,1) 2 3"));
}

#[test]
fn custom_op_is_rejected_by_name() {
    #[derive(Debug)]
    struct Duplicate;

    impl CustomOp for Duplicate {
        fn name(&self) -> &str {
            "duplicate"
        }

        fn result_type(&self, operands: &[Type]) -> tensor_graph::Result<Type> {
            Ok(operands[0].clone())
        }

        fn run(
            &self,
            operands: &[TensorView<'_>],
            out: &mut TensorViewMut<'_>,
        ) -> tensor_graph::Result<()> {
            Ok(out.assign(&operands[0])?)
        }
    }

    let g = Graph::new();
    let program =
        g.program([g.custom(Arc::new(Duplicate), [g.input("x", F32, [2])])]).compile().unwrap();
    assert_fails(
        Export::new(&program, &Params::new()).to_bytes(),
        "`duplicate` has no ONNX equivalent",
    );
}

#[test]
fn vmap_and_jacobians_round_trip() {
    assert_round_trip("vmap", |x| {
        let each = |image: &[_]| Ok([Expr::matmul(image[0], image[0].t()).tanh()]);
        x.graph().vmap([x]).axes([-1]).block(3).run(each).unwrap()[0]
    });
    assert_round_trip("jacobian", |x| x.softmax(2).sum(3).sin().jacobian(x).unwrap());
}

#[test]
fn while_loops_branches_and_dynamic_shapes_round_trip() {
    assert_round_trip("cond", |x| {
        let is_batch = x.graph().scalar(F32, x.dim(0)).greater(x.mean(..) + 1.0);
        x.graph().cond(is_batch, || Ok([x.log()]), || Ok([x * x])).unwrap()[0]
    });
    assert_round_trip("while", |x| {
        let halving = x.graph().while_loop([x]).at_most(40);
        halving.run(|y| y[0].sum(..).greater(5.0), |y| Ok([y[0] * x])).unwrap()[0]
    });
    assert_round_trip("unbounded", |x| {
        let counting = x.graph().while_loop([(x * 9.0).cast(I64)]);
        counting.run(|y| y[0].max(..).less(99), |y| Ok([y[0] * 2])).unwrap()[0]
    });
    assert_round_trip("selection", |x| x.masked_select(x.greater(0.5)).unique().cumsum(0));
    assert_round_trip("integers", |x| {
        let (a, b) = ((x * 300.0).cast(U8), (x.index(0, 0).index(0, 0).t() * 99.0).cast(I8));
        a.integer_matmul(b, [a.index(-1, 0), b.index(0, 0)])
    });
}

#[test]
fn zero_length_scan_returns_initial_carries() {
    let g = Graph::new();
    let scan = g.scan([g.ones(F32, [2])]).over([g.input("x", F32, shape!["n", 2])]);
    let (last, all) = scan.run(|sum, x| ([sum[0] + x[0]], [sum[0]])).unwrap();
    let (model, program) =
        export_and_import(&g.program([last[0], all[0]]).compile().unwrap(), &Params::new());
    let expected = ["f32(2) 1 1", "f32(0,2)"].map(parse_tensor);
    assert_close(
        &run_model(&model, &program, &[parse_tensor("f32(0,2)")]).unwrap(),
        &expected,
        "no rows",
    );
}

#[test]
fn unsupported_operand_dtypes_are_upcast_or_rejected() {
    type Typed = (DType, ExprFn, &'static str);
    let pool: ExprFn = |x| x.max_pool(2, Sliding::new().padding(1));
    let cases: [Typed; 4] = [
        (BF16, |x| x.sin(), "Sin"),
        (BF16, pool, "MaxPool"),
        (I32, pool, "MaxPool"),
        (U32, |x| x.pow(x), "Pow"),
    ];
    let export = |dtype, function: ExprFn| {
        let g = Graph::new();
        let program = g.program([function(g.input("x", dtype, [1, 1, 2, 2]))]).compile().unwrap();
        Export::new(&program, &Params::new()).to_bytes()
    };
    for (dtype, function, op) in cases {
        let bytes = export(dtype, function).unwrap();
        let nodes = proto::Model::decode(&*bytes).unwrap().graph.unwrap().node;
        let (model, g) = (Model::from_bytes(&bytes).unwrap(), Graph::new());
        let operand = &nodes.iter().find(|node| node.op_type == op).unwrap().input[0];
        assert_ne!(model.build(&g).unwrap().get(operand).unwrap().dtype().unwrap(), dtype);
        let x = parse_tensor(&format!("{dtype}(1,1,2,2)"));
        let actual =
            run_model(&model, &compile_model(&model).unwrap(), std::slice::from_ref(&x)).unwrap();
        assert_eq!(actual, [function(g.constant(&x)).value().unwrap()]);
    }
    assert_fails(export(I64, pool), "`max_pool` has no ONNX equivalent for i64");
}
