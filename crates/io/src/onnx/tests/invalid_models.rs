//! Models that are unsupported, invalid or corrupt, and external data.

use std::fs;
use std::path::Path;

use prost::Message;
use tensor_core::Rng;

use super::text::{self, parse_tensor};
use super::{assert_fails, compile_model, control, operators};
use crate::onnx::{Model, proto};

#[test]
fn error_lists_every_unsupported_feature() {
    let source =
        "x: f32(2); a = Novel x; b = Novel a; c = com.example.Relu b; d = Resize c mode=area
        e = Relu d slope=2; y = Cast e to=17";
    let error = Model::from_bytes(&text::encode_model(29, text::parse_graph(source))).unwrap_err();
    assert_eq!(
        error.to_string(),
        "not supported: Cast with element type float8e4m3fn; Relu with attribute slope; \
         Resize with mode=area; operator Novel; operator com.example.Relu"
    );
}

#[test]
fn operators_of_later_opsets_are_rejected_by_name() {
    let graph = || text::parse_graph("x: f32(2); a = Relu x; y = com.microsoft.Gelu a");
    assert_fails(
        Model::from_bytes(&text::encode_model(30, graph())),
        "not supported: Relu of opset 30 (implemented up to 29)",
    );
    let opset_import = [("", 29), ("com.microsoft", 2)]
        .map(|(domain, version)| proto::OperatorSet { domain: domain.into(), version });
    let model = proto::Model {
        graph: Some(graph()),
        opset_import: opset_import.into(),
        ..Default::default()
    };
    assert_fails(
        Model::from_bytes(&model.encode_to_vec()),
        "not supported: com.microsoft.Gelu of opset 2 (implemented up to 1)",
    );
}

#[test]
fn invalid_node_error_names_node_and_cause() {
    for (nodes, expected) in [
        ("y = Add x [1.0,2.0]", "Add node `y`: shapes (2,3) and (2) do not broadcast"),
        ("y = Add x", "expected input 1"),
        ("y = Neg z", "`z` is used before it is defined"),
        ("x = Neg x", "`x` is defined twice"),
        ("y z = Neg x", "output 1 is out of range"),
        ("y = Softmax x axis=1.0", "`axis` must be of type Int"),
        ("y = Softmax x axis=2", "axis 2 is out of range for shape (2,3)"),
        ("s: i64(1); y = Unsqueeze x s", "`s` must depend only on constants"),
        ("y = Relu x x", "input 1 is not supported"),
        ("s = SequenceEmpty; y = Relu s", "expected tensor inputs, got a sequence"),
        ("y = Tile x [4611686018427387904,4]", "too many elements"),
        ("y = Pack x bits=2 radix=3", "expected either `bits`"),
        ("y = Slice x [0] [1] [0] [0]", "`steps[0]` must be non-zero"),
    ] {
        assert_fails(
            compile_model(&text::parse_model(18, &format!("x: f32(2,3); {nodes}"))),
            expected,
        );
    }
}

fn encode_model_with_weight(weight: proto::Tensor) -> Vec<u8> {
    let initializer = vec![proto::Tensor { name: "w".into(), ..weight }];
    text::encode_model(18, proto::Graph { initializer, ..text::parse_graph("y = Neg w") })
}

#[test]
fn tensors_are_read_from_typed_fields_and_checked_against_their_shape() {
    let pair = |data_type| proto::Tensor { dims: vec![2], data_type, ..Default::default() };
    let read = |weight| {
        Model::from_bytes(&encode_model_with_weight(weight))
            .map(|model| model.params().value("w").ok())
    };
    let f16_weight = proto::Tensor { int32_data: vec![0x3c00, 0xc000], ..pair(10) };
    assert_eq!(read(f16_weight).unwrap(), Some(parse_tensor("f16(2) 1 -2")));
    assert_eq!(
        read(proto::Tensor { double_data: vec![0.0, 1.0], ..pair(11) }).unwrap(),
        Some(parse_tensor("f64(2)"))
    );
    for raw_data in [None, Some(vec![0; 8])] {
        assert_fails(
            read(proto::Tensor { dims: vec![1 << 40], raw_data, ..pair(1) }),
            "tensor \"w\"",
        );
    }
    assert_fails(read(proto::Tensor { dims: vec![-1], ..pair(1) }), "`dims` must be non-negative");
}

#[test]
fn external_data_must_be_inside_model_directory() {
    let root = tempfile::tempdir().unwrap();
    let (directory, secret) = (root.path().join("model"), root.path().join("secret"));
    fs::create_dir_all(directory.join("data")).unwrap();
    for file in [&directory.join("data/w"), &secret] {
        fs::write(file, parse_tensor("f32(3)").as_bytes().unwrap()).unwrap();
    }
    let load = |location: &Path, len: i64| {
        let entries = [("location", location.to_str().unwrap()), ("offset", "4")];
        let external_data = entries
            .map(|(key, value)| proto::KeyValueEntry { key: key.into(), value: value.into() })
            .into();
        let weight = proto::Tensor {
            dims: vec![len],
            data_type: 1,
            is_external: true,
            external_data,
            ..Default::default()
        };
        fs::write(directory.join("m.onnx"), encode_model_with_weight(weight)).unwrap();
        Model::load(directory.join("m.onnx"))
    };
    assert_eq!(
        load("data/w".as_ref(), 2).unwrap().params().value("w").ok(),
        Some(parse_tensor("f32(2) 1 2"))
    );
    assert_fails(
        Model::from_bytes(&fs::read(directory.join("m.onnx")).unwrap()),
        "load the model from a path",
    );
    assert_fails(load("data/w".as_ref(), 1 << 40), "does not hold");
    assert_fails(load("data".as_ref(), 2), "not a regular file");
    assert_fails(load("missing".as_ref(), 2), "cannot be read");
    assert_fails(load("../secret".as_ref(), 2), "outside the model's directory");
    assert_fails(load(&secret, 2), "outside the model's directory");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&secret, directory.join("link")).unwrap();
        assert_fails(load("link".as_ref(), 2), "outside the model's directory");
    }
}

/// Randomly mutates the integer attributes, dims and node inputs of a graph and its subgraphs.
fn mutate_graph(graph: &mut proto::Graph, rng: &mut Rng) {
    const EDGE_CASES: [i64; 9] = [0, 1, -1, 2, 5, 1 << 31, 1 << 62, i64::MIN, i64::MAX];
    let mut numbers = Vec::new();
    for node in &mut graph.node {
        let last = node.input.len().saturating_sub(1);
        match rng.below(24) {
            0 => node.input.truncate(last),
            1 if last > 0 => node.input.swap(rng.below(last), last),
            _ => {}
        }
        for attribute in &mut node.attribute {
            attribute.g.iter_mut().for_each(|inner| mutate_graph(inner, rng));
            numbers.extend(attribute.i.iter_mut().chain(&mut attribute.ints));
        }
    }
    let inputs = graph.input.iter_mut();
    for shape in inputs.filter_map(|input| input.ty.as_mut()?.tensor.as_mut()?.shape.as_mut()) {
        shape.dim.truncate(if rng.below(4) == 0 { rng.below(4) } else { usize::MAX });
        numbers.extend(shape.dim.iter_mut().flat_map(|dim| &mut dim.value));
    }
    for number in numbers {
        *number = if rng.below(4) == 0 { EDGE_CASES[rng.below(EDGE_CASES.len())] } else { *number };
    }
}

#[test]
fn truncated_and_mutated_models_never_panic() {
    let (mut rng, mut valid_count) = (Rng::seeded(1), 0);
    let nodes = operators::load_cases()
        .flat_map(|case| [true, false].map(|symbolic| (case.opset, case.to_model_text(symbolic))));
    for (opset, source) in nodes.chain(control::CASES.iter().map(|case| (18, case.0.into()))) {
        let encoded = text::encode_model(opset, text::parse_graph(&source));
        assert!(Model::from_bytes(&encoded[..rng.below(encoded.len())]).is_err());
        for round in 0..15 {
            let mut graph = text::parse_graph(&source);
            mutate_graph(&mut graph, &mut rng);
            let mut bytes = text::encode_model(opset, graph);
            if round % 3 == 0 {
                let index = rng.below(bytes.len());
                bytes[index] ^= 1 << rng.below(8);
            }
            valid_count += usize::from(
                Model::from_bytes(&bytes).is_ok_and(|model| compile_model(&model).is_ok()),
            );
        }
    }
    assert!(valid_count > 1000, "expected more than 1000 valid mutated models, got {valid_count}");
}
