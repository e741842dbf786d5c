//! Recovers the modules of the weights that PyTorch's exporters leave anonymous, such as the
//! transposed weight of a linear layer.

use std::collections::{HashMap, HashSet};

use crate::onnx::proto;

/// The metadata in which `torch.export` lists a node's enclosing modules, and then the node itself.
const NAME_SCOPES_KEY: &str = "pkg.torch.onnx.name_scopes";

/// Maps each anonymous initializer to `MODULE.NAME`, with the module of its first reader.
pub(super) fn recover_param_names(graph: &proto::Graph) -> HashMap<String, String> {
    let initializers: HashSet<_> = graph.initializer.iter().map(|tensor| &*tensor.name).collect();
    let mut names = HashMap::new();
    for node in &graph.node {
        for name in node
            .input
            .iter()
            .filter(|name| is_anonymous(name) && initializers.contains(name.as_str()))
        {
            let qualified = find_module_path(node).map(|module| format!("{module}.{name}"));
            if let Some(qualified) =
                qualified.filter(|qualified| !initializers.contains(qualified.as_str()))
            {
                names.entry(name.clone()).or_insert(qualified);
            }
        }
    }
    names
}

/// Returns whether `name` is generated, like `val_81`, `onnx::MatMul_81` or `81`.
fn is_anonymous(name: &str) -> bool {
    let stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
    stem.len() < name.len() && (matches!(stem, "" | "val_") || stem.starts_with("onnx::"))
}

/// Returns the dotted path of the innermost module that contains `node`, unless that is the root.
fn find_module_path(node: &proto::Node) -> Option<String> {
    let path = match node.metadata_props.iter().find(|entry| entry.key == NAME_SCOPES_KEY) {
        // A Python list: `['', 'encoder', 'encoder.query', 'linear']`.
        Some(scopes) => scopes.value.rsplit('\'').skip(1).step_by(2).nth(1)?.to_owned(),
        // A TorchScript name: `/layer1/layer1.0/conv1/Conv`. The item of a container repeats the
        // container's name.
        None => {
            let scopes: Vec<_> =
                node.name.strip_prefix('/')?.rsplit_once('/')?.0.split('/').collect();
            let is_repeated = |index: usize| {
                let rest = scopes.get(index + 1).and_then(|next| next.strip_prefix(scopes[index]));
                rest.is_some_and(|rest| rest.starts_with('.'))
            };
            let distinct = (0..scopes.len()).filter(|&index| !is_repeated(index));
            distinct.map(|index| scopes[index]).collect::<Vec<_>>().join(".")
        }
    };
    (!path.is_empty()).then_some(path)
}
