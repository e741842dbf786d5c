//! Model-local functions, which are inlined at their call sites.

use std::collections::HashMap;

use crate::onnx::proto::{Attribute, Function, Graph, Node, ValueInfo};

/// Keyed by domain, name and overload.
pub(super) struct FunctionTable(HashMap<[String; 3], Function>);

impl FunctionTable {
    pub(super) fn new(functions: Vec<Function>) -> Self {
        let keyed = |function: Function| {
            ([&function.domain, &function.name, &function.overload].map(String::clone), function)
        };
        Self(functions.into_iter().map(keyed).collect())
    }

    pub(super) fn find_callee(&self, node: &Node) -> Option<&Function> {
        self.0.get(&[&node.domain, &node.op_type, &node.overload].map(String::clone))
    }
}

impl Function {
    /// Returns the body, with attribute references replaced by the attributes of `call`.
    pub(super) fn instantiate_body(&self, call: &Node) -> Graph {
        let to_value_info = |name: &String| ValueInfo { name: name.clone(), ty: None };
        let mut graph = Graph {
            node: self.node.clone(),
            input: self.input.iter().map(to_value_info).collect(),
            output: self.output.iter().map(to_value_info).collect(),
            ..Default::default()
        };
        let attributes: HashMap<_, _> = self
            .defaults
            .iter()
            .chain(&call.attribute)
            .map(|attribute| (&*attribute.name, attribute))
            .collect();
        substitute_attributes(&mut graph, &attributes);
        graph
    }
}

/// Resolves attribute references, and removes those that are not in `attributes`.
fn substitute_attributes(graph: &mut Graph, attributes: &HashMap<&str, &Attribute>) {
    for node in &mut graph.node {
        node.attribute.retain_mut(|attribute| {
            if attribute.reference.is_empty() {
                attribute.g.iter_mut().for_each(|inner| substitute_attributes(inner, attributes));
                return true;
            }
            let Some(&value) = attributes.get(&*attribute.reference) else { return false };
            *attribute = Attribute { name: std::mem::take(&mut attribute.name), ..value.clone() };
            true
        });
    }
}
