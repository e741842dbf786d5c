//! Models of several nodes: shape arithmetic, patterns, subgraphs and parameters.

use tensor_graph::prelude::*;

use super::text::{self, parse_tensor, parse_tensors};
use super::{assert_close, assert_fails, assert_model_outputs, compile_model, run_model};

fn depends_on_op(x: Expr<'_>, op: &str) -> bool {
    x.dependencies().unwrap().iter().any(|x| x.op().unwrap() == op)
}

#[test]
fn shape_arithmetic_supports_symbolic_dims() {
    assert_model_outputs(
        "x: f32(b,t,4); s = Shape x; b = Gather s [0]; t = Gather s [1]; n = Mul b t
         to = Concat n [-1,2] axis=0; y = Reshape x to",
        &[("f32(1,3,4)", "f32(3,2,2)"), ("f32(2,2,4)", "f32(4,2,2)")],
    );
    // How PyTorch writes `expand(n, -1)`.
    assert_model_outputs(
        "x: f32(n); s = Shape x; to = Concat s [-1] axis=0; open = Equal to -1
         shape = Where open 1 to; y = Expand [7,8] shape",
        &[("f32(1)", "i64(1,2) 7 8"), ("f32(2)", "i64(2,2) 7 8 7 8")],
    );
    assert_model_outputs(
        "x: f32(n); n = Size x; f = Cast n to=1; part = Mul f 0.7; down = Floor part
         count = Cast down to=7; y = Range 0 count 1",
        &[("f32(10)", "i64(7)"), ("f32(3)", "i64(2)"), ("f32(1)", "i64(0)")],
    );
    // Division rounds towards zero, and a negative start counts from the end.
    assert_model_outputs(
        "x: f32(n); s = Shape x; less = Sub s 6; start = Div less 2; y = Slice x start [99]",
        &[("f32(3)", "f32(1) 2"), ("f32(5)", "f32(5)"), ("f32(8)", "f32(7) 1 2 3 4 5 6 7")],
    );
}

#[test]
fn reshape_resolves_symbolic_dims_that_are_zero_or_minus_one() {
    assert_model_outputs(
        "x: f32(n,3); like: f32(m,3); to = Shape like; y = Reshape x to",
        &[("f32(2,3), f32(0,3)", "f32(2,3)"), ("f32(2,3), f32(2,3)", "f32(2,3)")],
    );
    assert_model_outputs(
        "x: f32(2,3); like: f32(m,k); s = Shape like; to = Sub s 1; y = Reshape x to",
        &[
            ("f32(2,3), f32(1,4)", "f32(2,3)"),
            ("f32(2,3), f32(0,3)", "f32(3,2)"),
            ("f32(2,3), f32(1,0)", "f32(2,3)"),
            ("f32(2,3), f32(7,2)", "f32(6,1)"),
        ],
    );
}

#[test]
fn dequantize_packed_decodes_inputs_and_initializers() {
    // A `q8_0` block is the f16 scale 0.5, and then 32 codes.
    let join = |step: f64| (0..32).map(|i| format!(" {}", f64::from(i) * step)).collect::<String>();
    let (block, expected) = (format!("0 56{}", join(1.0)), format!("f32(1,32){}", join(0.5)));
    let node = "y = DequantizePacked x format=gguf:q8_0 shape=[1,32]";
    assert_model_outputs(&format!("x: u8(34); {node}"), &[(&format!("u8(34) {block}"), &expected)]);
    assert_model_outputs(&format!("x: u8(34) = {block}; {node}"), &[("", &expected)]);
}

#[test]
fn group_query_attention_rejects_lengths_beyond_the_cache() {
    let model = text::parse_model(
        21,
        "x: f32(1,1,3); past: f32(1,1,2,1); last: i32(1)
         y = com.microsoft.GroupQueryAttention x _ _ past past last 5 num_heads=1 kv_num_heads=1",
    );
    let inputs = parse_tensors("f32(1,1,3), f32(1,1,2,1), i32(1) 4");
    assert_fails(run_model(&model, &compile_model(&model).unwrap(), &inputs), "out of range");
}

#[test]
fn dim_equality_constraints_are_checked_at_run_time() {
    let positions =
        "x: f32(t); table: f32(3) = 10 20 30; t = Shape x; p = Slice table [0] t; y = Add x p";
    assert_model_outputs(positions, &[("f32(2)", "f32(2) 10 21"), ("f32(3)", "f32(3) 10 21 32")]);
    let sum = "a: f32(n); b: f32(m); y = Add a b";
    assert_model_outputs(
        sum,
        &[("f32(2), f32(2)", "f32(2) 0 2"), ("f32(1) 5, f32(2)", "f32(2) 5 6")],
    );
    assert_model_outputs(
        "x: f32(n); last = Slice x [-1] [9223372036854775807]
         rest = Slice x [0] [-1]; y = Mul last rest",
        &[("f32(4)", "f32(3) 0 3 6")],
    );
    for (source, inputs) in [(positions, "f32(4)"), (sum, "f32(2), f32(4)")] {
        let model = text::parse_model(18, source);
        assert_fails(
            run_model(&model, &compile_model(&model).unwrap(), &parse_tensors(inputs)),
            "in `y`",
        );
    }
}

#[test]
fn decomposed_gelu_and_attention_are_fused_with_equal_gradients() {
    type ExprFn = for<'g> fn(Expr<'g>) -> Expr<'g>;
    let erf = "d = Div x 1.4142135; e = Erf d; s = Add e 1.0";
    let scores = "k = Transpose x perm=[0,2,1]; p = MatMul x k";
    let gelu: ExprFn = |x| x * ((x / 2_f64.sqrt()).erf() + 1.0) * 0.5;
    let masked = "r = Sqrt 4.0; s = Div p r; m = ReduceSum k [1]; a = Add m s; w = Softmax a";
    let mix = "y = MatMul w x";
    let cases: [(String, &str, bool, ExprFn); 6] = [
        (format!("{erf}; m = Mul x s; y = Mul m 0.5"), "gelu", true, gelu),
        (format!("{erf}; m = Mul 0.5 s; y = Mul x m"), "gelu", true, gelu),
        (format!("{erf}; m = Mul d s; y = Mul m 0.5"), "gelu", false, |x| x.gelu() / 2_f64.sqrt()),
        (format!("{scores}; w = Softmax p; {mix}"), "attention", true, |x| {
            x.matmul(x.t()).softmax(-1).matmul(x)
        }),
        (format!("{scores}; w = Softmax p axis=1; {mix}"), "attention", false, |x| {
            x.matmul(x.t()).softmax(1).matmul(x)
        }),
        (format!("{scores}; {masked}; {mix}"), "attention", true, |x| {
            (x.matmul(x.t()) / 2.0 + x.t().sum(keep(1))).softmax(-1).matmul(x)
        }),
    ];
    let input = Tensor::from_fn([2, 3, 4], |i| (i as f32).sin()).unwrap();
    for (source, primitive, is_fused, reference) in cases {
        let (model, g) = (text::parse_model(18, &format!("x: f32(b,t,4); {source}")), Graph::new());
        let values = model.build(&g).unwrap();
        let (x, y) = (values.get("x").unwrap(), values.outputs()[0]);
        assert_eq!(depends_on_op(y, primitive), is_fused, "{source}");
        let both = [y, reference(x)].map(|y| [y, y.square().sum(..).grad(x).unwrap()]);
        let outputs = run_model(
            &model,
            &g.program(both.as_flattened()).compile().unwrap(),
            std::slice::from_ref(&input),
        )
        .unwrap();
        assert_close(&outputs[..2], &outputs[2..], &source);
    }
}

#[test]
fn row_masked_with_f32_min_attends_uniformly() {
    assert_model_outputs(
        "x: f32(1,2,2); k = Transpose x perm=[0,2,1]; p = MatMul x k; a = Add p -3.4028235e38
         w = Softmax a; y = MatMul w x",
        &[("f32(1,2,2)", "f32(1,2,2) 1 2 1 2")],
    );
}

#[test]
fn constant_condition_selects_branch_at_import() {
    for (width, expected) in [(1, "f32(2)"), (2, "f32(2,2) 0 -1 -2 -3")] {
        let source = format!(
            "x: f32(n,{width}); s = Shape x start=1; thin = Equal s 1
             y = If thin then_branch={{z = Squeeze x [1]}} else_branch={{z = Neg x}}"
        );
        let model = text::parse_model(18, &source);
        let outputs = run_model(
            &model,
            &compile_model(&model).unwrap(),
            &[parse_tensor(&format!("f32(2,{width})"))],
        );
        assert_close(&outputs.unwrap(), &parse_tensors(expected), &source);
    }
}

const LAYERS: &str = "x: f32(n,1); scale: f32(1) = 2; shift: f32(1) = 0; mean: f32(1) = 0
    variance: f32(1) = 1; half: f32() = 0.5; shape: i64(1) = -1
    normal = BatchNormalization x scale shift mean variance epsilon=0.0
    halved = Mul normal half; y = Reshape halved shape";

#[test]
fn training_updates_only_trainable_weights() {
    let (model, g) = (text::parse_model(18, LAYERS), Graph::new());
    let mut params = model.params();
    params.freeze(|name| name == "shift");
    let loss = model.build(&g).unwrap().outputs()[0].sum(..);
    let update = Sgd::new(1.0).minimize(loss, &mut params).unwrap();
    let mut runner = g.program([loss]).with(update).compile().unwrap().runner();
    runner.step(&mut params, [("x", &parse_tensor("f32(3,1)"))]).unwrap();
    let value = |name| params.value(name).unwrap().item::<f32>().unwrap();
    assert_eq!(
        ["scale", "shift", "mean", "variance", "half"].map(value),
        [0.5, 0.0, 0.0, 1.0, 0.5]
    );
    assert_eq!(model.params().value("scale").ok(), Some(parse_tensor("f32(1) 2")));
}

#[test]
fn build_with_replaces_inputs_and_weights() {
    let (model, g) = (text::parse_model(18, LAYERS), Graph::new());
    let constant = |text| g.constant(&parse_tensor(text));
    let values = model
        .build_with(&g, [("x", constant("f32(2,1)")), ("scale", constant("f32(1) 6"))])
        .unwrap();
    let program = g.program([values.get("normal").unwrap()]).compile().unwrap();
    assert_eq!(
        program.runner().run(&model.params(), NO_INPUTS).unwrap(),
        parse_tensors("f32(2,1) 0 6")
    );

    assert_fails(values.get("nothing"), "no tensor is named \"nothing\"");
    assert_fails(
        model.build_with(&g, [("x", constant("f32(2,2)"))]),
        "must be f32(n,1), got f32(2,2)",
    );
    assert_fails(
        model.build_with(&g, [("z", constant("f32(1)"))]),
        "no input or initializer is named \"z\"",
    );
}
