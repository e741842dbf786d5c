//! The parameter kinds that are inferred for initializers.

use prost::Message;
use tensor_graph::ParamKind::{self, Frozen, State, Trainable};

use super::text;
use crate::onnx::{Model, proto};

/// Checks the kind of the initializer `w` in each pair of its value and the nodes that use it.
#[track_caller]
fn assert_param_kinds(expected: ParamKind, cases: &[(&str, &str)]) {
    for (value, nodes) in cases {
        let source = format!("x: f32(n,2); ids: i64(n,1); c: bool(); w: {value}; {nodes}");
        assert_eq!(text::parse_model(23, &source).params().kind("w"), Some(expected), "{nodes}");
    }
}

const VECTOR: &str = "f32(2) = 0.5 2";

#[test]
fn batch_norm_statistics_are_state_behind_copies_and_in_subgraphs() {
    let norm = |stats| format!("z = BatchNormalization x x x {stats} {stats}");
    let sources = [
        format!("a = Identity w; b = Cast a to=1; s = Reshape b [2]; {}", norm("s")),
        format!("y = If c then_branch={{{}}} else_branch={{z = Neg x}}", norm("w")),
        format!("s = If c then_branch={{a = Identity w}} else_branch={{a = Neg x}}; {}", norm("s")),
        format!(
            "y = Loop 2 c w body={{i: i64(); d: bool(); s: f32(2); {}; return d s}}",
            norm("s")
        ),
    ];
    assert_param_kinds(State, &sources.each_ref().map(|nodes| (VECTOR, &**nodes)));
}

#[test]
fn batch_norm_statistics_are_state_in_functions() {
    let function = proto::Function {
        name: "Norm".into(),
        input: ["a", "scale", "stats"].map(String::from).into(),
        output: vec!["b".into()],
        node: text::parse_graph("b = BatchNormalization a scale scale stats stats").node,
        ..Default::default()
    };
    let graph =
        text::parse_graph("x: f32(n,1); v: f32(1) = 2; stats: f32(1) = 3; y = Norm x v stats");
    let stored = proto::Model::decode(&*text::encode_model(18, graph)).unwrap();
    let bytes = proto::Model { functions: vec![function], ..stored }.encode_to_vec();
    let params = Model::from_bytes(&bytes).unwrap().params();
    assert_eq!(["v", "stats"].map(|name| params.kind(name)), [Some(Trainable), Some(State)]);
}

#[test]
fn buffers_are_frozen() {
    assert_param_kinds(
        Frozen,
        &[
            // Rotary frequencies and tables.
            (VECTOR, "a = MatMul x w; b = Concat a a axis=0; s = Sin b; y = Cos b"),
            (VECTOR, "p = Cast ids to=1; f = Unsqueeze w [0]; a = Mul p f; y = Cos a"),
            ("f32(3,1) = 1 0.5403 -0.4161", "t = Gather w ids; y = Mul x t"),
            ("f32(1,3,2) = 0 1 0.8415 0.5403 0.9093 -0.4161", "y = Add x w"),
            (VECTOR, "y = RotaryEmbedding x w w"),
            // Masks.
            ("f32(2,2) = 0 -inf 0 0", "m = Slice w [0] [1]; y = Add x m"),
            ("f32(1) = -1e9", "y = Where c x w"),
            ("f32(2,2) = 1 0 1 1", "y = Mul x w"),
            ("f32(2,2) = 1 0 1 1", "m = Equal w 0.0; y = Where m 0.0 x"),
            // Normalisation constants.
            ("f32(1) = 1e-5", "a = Add x w; y = Sqrt a"),
            ("f32(1,1) = 1e-8", "a = Add w x; y = Div x a"),
            (VECTOR, "a = Sub x w; y = Div a x"),
            (VECTOR, "a = Sub x x; y = Div a w"),
            // Settings.
            ("f32(1) = 2", "y = Pow x w"),
            ("f32(1) = 6", "y = Clip x _ w"),
            (VECTOR, "s = Cast w to=1; y = DequantizeLinear ids s"),
            (VECTOR, "y = com.microsoft.MatMulNBits x ids w"),
        ],
    );
    let named =
        "x: f32(1); rope.inv_freq: f32(1) = 2; steps: f32(1) = 2; y = Sum x rope.inv_freq steps";
    let params = text::parse_model(18, named).params();
    assert_eq!(
        ["rope.inv_freq", "steps"].map(|name| params.kind(name)),
        [Some(Frozen), Some(Trainable)]
    );
}

#[test]
fn weights_that_resemble_buffers_are_trainable() {
    assert_param_kinds(
        Trainable,
        &[
            // A periodic activation, and the divisor of Snake.
            (VECTOR, "a = MatMul x w; y = Sin a"),
            ("f32(2) = 1 1", "a = Add w 1e-9; y = Reciprocal a"),
            // Newly initialized weights.
            ("f32(2) = 1 1", "y = Mul x w"),
            ("f32(2) = 0 0", "y = Add x w"),
            ("f32(2) = 1e-6 1e-6", "y = Mul x w"),
            ("f32(2,2) = 1 0 0 1", "y = MatMul x w"),
            // Biases and a learned positional embedding.
            ("f32(1) = 1e-3", "y = Add x w"),
            (VECTOR, "a = Add x w; y = Pow a 3.0"),
            ("f32(3,1) = 0.1 0.2 0.3", "t = Gather w ids; y = Add x t"),
        ],
    );
}
