//! Branches, loops, sequences, functions and data-dependent shapes.

use prost::Message;
use tensor_graph::GradientCheck;
use tensor_graph::prelude::*;

use super::text::{self, parse_tensor, parse_tensors};
use super::{assert_fails, assert_model_outputs, compile_model, run_model};
use crate::onnx::{Model, proto};

/// A model, with the inputs and expected outputs of each run.
type Case = (&'static str, &'static [(&'static str, &'static str)]);

pub(super) const CASES: &[Case] = &[
    // The branch that is not taken does not fail.
    (
        "x: f32(2); i: i64(); ok = Less i 2; y = If ok then_branch={a = Gather x i} else_branch={b = Neg 7.0}",
        &[("f32(2) 5 6, i64() 1", "f32() 6"), ("f32(2), i64() 9", "f32() -7")],
    ),
    (
        "x: f32(n); c: bool(); y = If c then_branch={a = Concat x x axis=0} else_branch={b = Compress x [0,1]}",
        &[("f32(2), bool() 1", "f32(4) 0 1 0 1"), ("f32(3), bool() 0", "f32(1) 1")],
    ),
    // A data-dependent trip count, and a slice that depends on the counter.
    (
        "x: f32(6); n: i64(); sum rows = Loop n _ [0.0,0.0] body={i: i64(); c: bool(); s: f32(2)
             j = Add i 1; from = Mul i [2]; to = Mul j [2]; w = Slice x from to; t = Add s w; return c t w}",
        &[("f32(6), i64() 2", "f32(2) 2 4, f32(2,2)"), ("f32(6), i64() -1", "f32(2) 0 0, f32(0,2)")],
    ),
    // A data-dependent condition, with and without a trip count.
    (
        "x: f32(); go = Less x 20.0; last all = Loop _ go x body={i: i64(); c: bool(); s: f32()
             t = Mul s 2.0; d = Less t 20.0; return d t t}",
        &[("f32() 3", "f32() 24, f32(3) 6 12 24"), ("f32() 50", "f32() 50, f32(0)")],
    ),
    (
        "x: f32(); y = Loop 3 _ x body={i: i64(); c: bool(); s: f32(); t = Mul s 2.0; d = Less t 20.0; return d t}",
        &[("f32() 1", "f32() 8"), ("f32() 6", "f32() 24")],
    ),
    // The inner count depends on the outer counter: 0 + 1 + 2 + 3 additions.
    (
        "x: f32(); y = Loop 4 _ x body={i: i64(); c: bool(); s: f32()
             t = Loop i _ s body={j: i64(); d: bool(); u: f32(); v = Add u 1.0; return d v}; return c t}",
        &[("f32() 1", "f32() 7")],
    ),
    // Loops with growing carries or sequence carries are unrolled.
    (
        "x: f32(1); y = Loop 2 _ x body={i: i64(); c: bool(); s: f32(n); t = Concat s x axis=0; return c t}",
        &[("f32(1) 4", "f32(3) 4 4 4")],
    ),
    (
        "x: f32(3); none = SequenceEmpty; all = Loop 3 _ none body={i: i64(); c: bool(); s: f32()
             item = Gather x i; t = SequenceInsert s item 0; return c t}; y = ConcatFromSequence all axis=0 new_axis=1",
        &[("f32(3)", "f32(3) 2 1 0")],
    ),
    (
        "x: f32(5); i: i64(); s = SplitToSequence x 2; t = SequenceErase s; u = SequenceMap t x body={
             a: f32(2); b: f32(5); m = ReduceMax b; c = Add a m}
         item = SequenceAt u i; n = SequenceLength s; pair = SequenceConstruct x x; o = Optional pair
         has = OptionalHasElement o; same = OptionalGetElement o; last = SequenceAt same -1; return item n has last",
        &[("f32(5), i64() -1", "f32(2) 6 7, i64() 3, bool() 1, f32(5)")],
    ),
    // The static elements of a partly dynamic shape stay static.
    (
        "x: f32(n); rows: i64(1); to = Concat rows [2] axis=0; m = Reshape x to; y z = Split m [1,1] axis=1; return y",
        &[("f32(4), i64(1) 2", "f32(2,1) 0 2"), ("f32(2), i64(1) -1", "f32(1,1)")],
    ),
    ("a: f32(n); b: f32(k); y = Add a b", &[("f32(0), f32(1)", "f32(0)")]),
    (
        "x: f32(n); s = Shape x; f = Cast s to=1; part = Mul f 0.2857; end = Cast part to=7; y = Slice x [0] end",
        &[("f32(20)", "f32(5)")],
    ),
];

#[test]
fn data_dependent_branches_loops_and_shapes_are_imported() {
    CASES.iter().for_each(|(source, runs)| assert_model_outputs(source, runs));
}

#[test]
fn gradients_flow_through_if_loop_and_compress() {
    let doubling = "body={i: i64(); c: bool(); s: f64(2); t = Mul s x; m = ReduceMax t keepdims=0; d = Less m far; return d t}";
    for nodes in [
        "m = ReduceMax x keepdims=0; c = Less m far; y = If c then_branch={a = Sin x} else_branch={b = Log x}",
        &format!("y = Loop 9 _ x {doubling}"),
        &format!("y = Loop _ _ x {doubling}"),
        "e = Exp x; big = Greater e far; y = Compress e big",
    ] {
        let model = text::parse_model(18, &format!("x: f64(2); far = Cast 7.0 to=11; {nodes}"));
        let result = GradientCheck::new().run(&[parse_tensor("f64(2) 0.7 2.2")], |x| {
            model.build_with(x[0].graph(), [("x", x[0])]).unwrap().outputs()[0]
        });
        result.unwrap_or_else(|error| panic!("{nodes}: {error}"));
    }
}

/// Encodes a model with `functions`, given as name and body, in the domain `own` with input `a`.
fn encode_model_with_functions(source: &str, functions: &[(&str, &str)]) -> Vec<u8> {
    let function = |&(name, body): &(&str, &str)| {
        let proto::Graph { node, output, .. } = text::parse_graph(body);
        proto::Function {
            name: name.into(),
            domain: "own".into(),
            input: vec!["a".into(), "spare".into()],
            output: output.into_iter().map(|output| output.name).collect(),
            defaults: vec![text::parse_attribute("slope", "0.5")],
            node,
            ..Default::default()
        }
    };
    let model = proto::Model::decode(&*text::encode_model(18, text::parse_graph(source))).unwrap();
    proto::Model { functions: functions.iter().map(function).collect(), ..model }.encode_to_vec()
}

#[test]
fn functions_take_attributes_defaults_and_absent_inputs() {
    let bytes = encode_model_with_functions(
        "x: f32(1); a = own.Leak x; b = own.Leak x slope=0.25; c = own.Outer x gain=2.0; d = own.Outer x; return a b c d",
        &[
            ("Leak", "b = LeakyRelu a alpha=@slope; c = Clip b _ spare"),
            ("Outer", "b = own.Leak a slope=@gain"),
            ("Unused", "b = Nonsense a"),
        ],
    );
    let model = Model::from_bytes(&bytes).unwrap();
    let actual =
        run_model(&model, &compile_model(&model).unwrap(), &parse_tensors("f32(1) -4")).unwrap();
    assert_eq!(actual, parse_tensors("f32(1) -2, f32(1) -1, f32(1) -8, f32(1) -2"));
    let unsupported =
        encode_model_with_functions("x: f32(1); y = own.F x", &[("F", "b = Nonsense a")]);
    assert_fails(Model::from_bytes(&unsupported), "operator Nonsense");
}

#[test]
fn unbounded_recursion_loops_and_expansion_are_rejected() {
    let build = |bytes: Vec<u8>| compile_model(&Model::from_bytes(&bytes).unwrap());
    let call = "x: f32(1); y = own.F x";
    assert_fails(
        build(encode_model_with_functions(call, &[("F", "b = own.F a")])),
        "nesting depth exceeds 24",
    );
    // The constant makes each call count as many nodes, so that the limit is reached quickly.
    let large_body =
        format!("c = Constant value_ints=[{}]; b = Neg a", vec!["-1"; 40_000].join(","));
    let fan_out = |callee| {
        vec![format!("own.{callee} a"); 100]
            .iter()
            .zip(0..)
            .map(|(call, i)| format!("b{i} = {call};"))
            .collect::<String>()
    };
    let large_body = format!("b = If 1 then_branch={{b = Neg a}} else_branch={{{large_body}}}");
    let exponential = encode_model_with_functions(
        call,
        &[("F", &fan_out("G")), ("G", &fan_out("H")), ("H", &large_body)],
    );
    assert_fails(build(exponential), "expand to more than");

    let infinite_loop =
        "x: f32(); y = Loop _ _ x body={i: i64(); c: bool(); s: f32(); t = Neg s; return c t}";
    assert_fails(
        compile_model(&text::parse_model(18, infinite_loop)),
        "trip count must be at most 16777216",
    );
    let huge_split = "x: f32(1000000000); s = SplitToSequence x; y = SequenceLength s";
    assert_fails(compile_model(&text::parse_model(18, huge_split)), "expand to more than");
}

#[test]
fn initializer_is_input_default_and_may_be_sparse() {
    let mut graph =
        text::parse_graph("x: f32(2,2); w: f32(n); w: f32(2) = 1 2; a = Mul x w; y = Add a s");
    let to_proto = |name, text| crate::onnx::tensors::to_proto(name, &parse_tensor(text)).ok();
    for indices in ["i64(1) 2", "i64(1,2) 1 0"] {
        let (values, indices) = (to_proto("s", "f32(1) 7"), to_proto("", indices));
        graph.sparse_initializer = vec![proto::SparseTensor { values, indices, dims: vec![2, 2] }];
        let (model, g) =
            (Model::from_bytes(&text::encode_model(18, graph.clone())).unwrap(), Graph::new());
        assert!(model.inputs().eq(["x"]) && model.optional_inputs().eq(["w"]));
        let x = parse_tensors("f32(2,2)");
        assert_eq!(
            run_model(&model, &compile_model(&model).unwrap(), &x).unwrap(),
            parse_tensors("f32(2,2) 0 2 9 6")
        );
        let values = model.build_with(&g, [("w", g.ones(F32, [1]))]).unwrap();
        let program = g.program(values.outputs()).compile().unwrap();
        assert_eq!(run_model(&model, &program, &x).unwrap(), parse_tensors("f32(2,2) 0 1 9 3"));
    }
    graph.sparse_initializer[0].dims = vec![1 << 20, 1 << 20];
    assert_fails(Model::from_bytes(&text::encode_model(18, graph)), "over 2 GiB");
}
