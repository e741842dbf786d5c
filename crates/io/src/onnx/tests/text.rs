//! Models and tensors from text.
//!
//! A tensor is `f32(2,2) 1 2 3 4`, or `f32(2,2)` for 0, 1, 2, 3. A model has a statement on each
//! line or between semicolons, and its outputs are those of its last node:
//!
//! - `x: f32(batch,3)` is an input, and `w: f32(3) = 1 2 3` an initializer.
//! - `y z = Split x [1,2] axis=1` is a node. Among its inputs, `_` is omitted, and `1`, `0.5`,
//!   `[1,2]` and `[0.5]` are constants. An attribute may be a subgraph in braces or, in a
//!   function, `@name`: a reference to the caller's attribute.
//! - `return y z` names other outputs.

use prost::Message;
use tensor_core::{Shape, Tensor};

use crate::onnx::proto::{self, Attribute, AttributeKind};
use crate::onnx::{Model, tensors};

pub(super) fn parse_tensor(text: &str) -> Tensor {
    let (dtype, rest) = text.trim().split_once('(').unwrap();
    let (shape, values) = rest.split_once(')').unwrap();
    let shape: Shape = split_list(shape).map(|len| len.parse().unwrap()).collect();
    let values: Vec<f64> = values.split_whitespace().map(|value| value.parse().unwrap()).collect();
    let values = match values.len() {
        0 => Tensor::from_fn(shape, |index| index as f64),
        _ => Tensor::from_vec(values, shape),
    };
    values.unwrap().cast(dtype.parse().unwrap()).unwrap()
}

/// Parses tensors that are separated by a comma and a space.
pub(super) fn parse_tensors(text: &str) -> Vec<Tensor> {
    text.split(", ").filter(|part| !part.trim().is_empty()).map(parse_tensor).collect()
}

pub(super) fn parse_model(opset: i64, text: &str) -> Model {
    Model::from_bytes(&encode_model(opset, parse_graph(text)))
        .unwrap_or_else(|error| panic!("{text}: {error}"))
}

pub(super) fn encode_model(version: i64, graph: proto::Graph) -> Vec<u8> {
    let opset_import = vec![proto::OperatorSet { version, ..Default::default() }];
    proto::Model { graph: Some(graph), opset_import, ..Default::default() }.encode_to_vec()
}

pub(super) fn parse_graph(text: &str) -> proto::Graph {
    let mut graph = proto::Graph::default();
    for statement in split_outside_braces(text, &[';', '\n']) {
        if let Some(names) = statement.strip_prefix("return ") {
            graph.output = names.split(' ').map(make_output_info).collect();
            return graph;
        }
        match statement.split_once(": ").filter(|(name, _)| !name.contains('=')) {
            Some((name, value)) if value.contains('=') => {
                graph
                    .initializer
                    .push(tensors::to_proto(name, &parse_tensor(&value.replace('=', ""))).unwrap());
            }
            Some((name, ty)) => graph.input.push(parse_input(name, ty)),
            None => parse_node(&mut graph, statement),
        }
    }
    graph.output =
        graph.node.last().unwrap().output.iter().map(|name| make_output_info(name)).collect();
    graph
}

fn make_output_info(name: &str) -> proto::ValueInfo {
    proto::ValueInfo { name: name.into(), ty: None }
}

/// Splits `text` at the `separators` that are outside all braces.
fn split_outside_braces<'a>(text: &'a str, separators: &[char]) -> impl Iterator<Item = &'a str> {
    let mut depth = 0;
    let separates = move |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0 && separators.contains(&c)
    };
    text.split(separates).map(str::trim).filter(|token| !token.is_empty())
}

fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.trim_matches(['[', ']', ')']).split(',').filter(|item| !item.is_empty())
}

fn parse_input(name: &str, ty: &str) -> proto::ValueInfo {
    let (dtype, shape) = ty.split_once('(').unwrap();
    let dimension =
        |len: &str| proto::Dimension { value: len.parse().ok(), name: Some(len.into()) };
    let shape = Some(proto::Shape { dim: split_list(shape).map(dimension).collect() });
    let tensor = Some(proto::TensorType {
        elem_type: tensors::dtype_to_code(dtype.parse().unwrap()),
        shape,
    });
    proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor }) }
}

fn parse_node(graph: &mut proto::Graph, statement: &str) {
    let (outputs, call) = statement.split_once(" = ").unwrap();
    let mut tokens = split_outside_braces(call, &[' ']);
    let op = tokens.next().unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    let output = outputs.split(' ').map(String::from).collect();
    let mut node =
        proto::Node { op_type: op.into(), domain: domain.into(), output, ..Default::default() };
    for token in tokens {
        if let Some((name, value)) = token.split_once('=') {
            node.attribute.push(parse_attribute(name, value));
        } else if token.starts_with(char::is_alphabetic) || token == "_" {
            node.input.push(token.trim_matches('_').into());
        } else {
            let name = format!("constant{}", graph.node.len());
            let (kind, list) =
                (if token.contains('.') { "float" } else { "int" }, token.starts_with('['));
            parse_node(
                graph,
                &format!("{name} = Constant value_{kind}{}={token}", if list { "s" } else { "" }),
            );
            node.input.push(name);
        }
    }
    graph.node.push(node);
}

pub(super) fn parse_attribute(name: &str, value: &str) -> Attribute {
    let ints: Option<Vec<i64>> = split_list(value).map(|item| item.parse().ok()).collect();
    let floats: Option<Vec<f32>> = split_list(value).map(|item| item.parse().ok()).collect();
    let with_kind = |kind: AttributeKind| Attribute {
        name: name.into(),
        kind: kind as i32,
        ..Default::default()
    };
    match (value.starts_with('['), ints, floats) {
        _ if let Some(body) = value.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) => {
            Attribute { g: Some(Box::new(parse_graph(body))), ..with_kind(AttributeKind::Graph) }
        }
        _ if let Some(reference) = value.strip_prefix('@') => {
            Attribute { reference: reference.into(), ..with_kind(AttributeKind::Float) }
        }
        (true, Some(ints), _) => Attribute { ints, ..with_kind(AttributeKind::Ints) },
        (true, _, Some(floats)) => Attribute { floats, ..with_kind(AttributeKind::Floats) },
        (true, ..) => Attribute {
            strings: split_list(value).map(Into::into).collect(),
            ..with_kind(AttributeKind::Strings)
        },
        (_, Some(ints), _) => Attribute { i: Some(ints[0]), ..with_kind(AttributeKind::Int) },
        (_, _, Some(floats)) => Attribute { f: Some(floats[0]), ..with_kind(AttributeKind::Float) },
        _ => Attribute { s: Some(value.into()), ..with_kind(AttributeKind::String) },
    }
}
