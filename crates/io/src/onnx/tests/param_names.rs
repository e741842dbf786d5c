//! The module names that are recovered for anonymous initializers.

use tensor_graph::Graph;

use super::{assert_close, compile_model, run_model, text};
use crate::onnx::{Model, proto};

#[test]
fn anonymous_weights_get_module_prefix() {
    let mut graph = text::parse_graph(
        "x: f32(1); val_81: f32(1) = 2; val_82: f32(1) = 3; val_83: f32(1) = 5; w: f32(1) = 7
         a = Mul x val_81; b = Mul a val_82; c = Mul b val_83; y = Mul c w",
    );
    let (key, value) = ("pkg.torch.onnx.name_scopes", "['', 'encoder', 'encoder.query', 'linear']");
    graph.node[0]
        .metadata_props
        .push(proto::KeyValueEntry { key: key.into(), value: value.into() });
    for (node, name) in
        graph.node[1..].iter_mut().zip(["/layer1/layer1.0/fc/Mul", "/Mul", "/head/Mul"])
    {
        node.name = name.into();
    }
    let model = Model::from_bytes(&text::encode_model(18, graph)).unwrap();
    let params = model.params();
    let names: Vec<_> = params.iter().map(|param| param.name()).collect();
    assert_eq!(names, ["encoder.query.val_81", "layer1.0.fc.val_82", "val_83", "w"]);

    let outputs =
        run_model(&model, &compile_model(&model).unwrap(), &text::parse_tensors("f32(1) 1"));
    assert_close(&outputs.unwrap(), &text::parse_tensors("f32(1) 210"), "the product");
    let g = Graph::new();
    let values = model.build(&g).unwrap();
    assert!(values.get("val_81").unwrap().is(values.get(names[0]).unwrap()));
}
