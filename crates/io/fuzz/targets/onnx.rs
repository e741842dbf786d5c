#![no_main]

use tensor_graph::Graph;
use tensor_io::onnx::Model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (Ok(model), g) = (Model::from_bytes(bytes), Graph::new()) else { return };
    drop(model.build(&g).map(|values| g.program(values.outputs()).compile()));
});
