//! Detection of all the unsupported features that a model uses.
//!
//! A new opset can change an operator's results without changing its signature, so an operator of a
//! later opset than the implemented one is rejected.

use std::collections::{BTreeSet, HashSet};

use super::function::FunctionTable;
use super::operators;
use crate::error::{Error, Result};
use crate::onnx::proto::{Attribute, Graph, Node, OperatorSet};
use crate::onnx::tensors::dtype_from_code;

/// Operators whose semantics differ before an opset. Other changes are detectable by attribute.
const MIN_SUPPORTED_OPSETS: [(&str, i64); 5] =
    [("GRU", 7), ("LSTM", 7), ("PRelu", 7), ("RNN", 7), ("Scan", 9)];

/// Before opset 7, these run in training mode unless `is_test` is set.
const TRAINED_BY_DEFAULT: [&str; 2] = ["BatchNormalization", "Dropout"];

/// The attributes whose value is an element type.
const TYPE_ATTRIBUTES: [&str; 5] = ["dtype", "output_datatype", "output_dtype", "precision", "to"];

pub(super) const MICROSOFT_DOMAIN: &str = "com.microsoft";

pub(super) fn is_standard_domain(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// The opset version of each supported domain.
#[derive(Clone, Copy)]
pub(super) struct Opsets {
    pub(super) standard: i64,
    microsoft: i64,
}

impl Opsets {
    /// The latest versions that are implemented.
    const LATEST: Self = Self { standard: 29, microsoft: 1 };

    /// Returns the versions that a model imports, or `None` without a standard opset.
    pub(super) fn from_imports(imports: &[OperatorSet]) -> Option<Self> {
        let has_standard = imports.iter().any(|set| is_standard_domain(&set.domain));
        has_standard.then(|| Self::LATEST.with_imports(imports))
    }

    /// Overrides the version of each domain in `imports`.
    pub(super) fn with_imports(mut self, imports: &[OperatorSet]) -> Self {
        for set in imports.iter().rev() {
            match &*set.domain {
                MICROSOFT_DOMAIN => self.microsoft = set.version,
                domain if is_standard_domain(domain) => self.standard = set.version,
                _ => {}
            }
        }
        self
    }

    fn get_version(self, domain: &str) -> i64 {
        if domain == MICROSOFT_DOMAIN { self.microsoft } else { self.standard }
    }
}

/// Checks the graph, its subgraphs and the functions that they call.
pub(super) fn check_supported(
    graph: &Graph,
    opsets: Opsets,
    functions: &FunctionTable,
) -> Result<()> {
    let (mut unsupported, mut called) = (BTreeSet::new(), HashSet::new());
    let (mut graphs, mut bodies) = (vec![(graph, opsets)], Vec::new());
    loop {
        for (graph, opsets) in graphs.drain(..) {
            unsupported.extend(find_unsupported_types(graph));
            bodies.push((&graph.node, opsets));
        }
        let Some((nodes, opsets)) = bodies.pop() else { break };
        if opsets.standard < 1 {
            unsupported.insert(format!("opset {}", opsets.standard));
        }
        for node in nodes {
            let inner = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
            graphs.extend(inner.map(|graph| (graph, opsets)));
            let stored = node.attribute.iter().filter_map(|attribute| attribute.t.as_deref());
            unsupported.extend(stored.filter_map(|tensor| dtype_from_code(tensor.data_type).err()));
            match functions.find_callee(node) {
                Some(function) if called.insert(std::ptr::from_ref(function)) => {
                    bodies.push((&function.node, opsets.with_imports(&function.opset_import)));
                }
                Some(_) => {}
                None => unsupported.extend(find_unsupported_features(node, opsets)),
            }
        }
    }
    if unsupported.is_empty() {
        return Ok(());
    }
    Err(Error::unsupported(format!("not supported: {}", Vec::from_iter(unsupported).join("; "))))
}

fn find_unsupported_types(graph: &Graph) -> impl Iterator<Item = String> {
    let inputs = graph.input.iter().filter_map(|input| input.ty.as_ref()?.tensor.as_ref());
    // The inputs of a subgraph need not declare their type.
    let declared = inputs.map(|ty| ty.elem_type).filter(|&code| code != 0);
    let stored = graph.initializer.iter().map(|tensor| tensor.data_type);
    declared.chain(stored).filter_map(|code| dtype_from_code(code).err())
}

fn find_unsupported_features(node: &Node, opsets: Opsets) -> Vec<String> {
    let (name, domain) = (&*node.op_type, &*node.domain);
    let dot = if domain.is_empty() { "" } else { "." };
    let Some(operator) = operators::find_operator(node) else {
        return vec![format!("operator {domain:.80}{dot}{name:.80}")];
    };
    let (opset, latest) = (opsets.get_version(domain), Opsets::LATEST.get_version(domain));
    if opset > latest {
        return vec![format!("{domain}{dot}{name} of opset {opset} (implemented up to {latest})")];
    }
    if let Some((_, since)) =
        MIN_SUPPORTED_OPSETS.iter().find(|&&(old, since)| old == name && opset < since)
    {
        return vec![format!("{name} before opset {since}")];
    }
    let is_test = node.attribute.iter().any(|attribute| attribute.name == "is_test");
    if opset < 7 && TRAINED_BY_DEFAULT.contains(&name) && !is_test {
        return vec![format!("{name} without is_test before opset 7")];
    }
    // In opset 1, `consumed_inputs` was a hint about memory.
    let attributes = node.attribute.iter().filter(|attribute| attribute.name != "consumed_inputs");
    let rejected = attributes
        .filter_map(|attribute| describe_unsupported_attribute(attribute, operator.attributes));
    rejected.map(|feature| format!("{name} with {feature}")).collect()
}

/// Describes why the operator's [`attributes`](operators::Operator) reject `attribute`, if they do.
fn describe_unsupported_attribute(attribute: &Attribute, allowed: &str) -> Option<String> {
    let name = &*attribute.name;
    let mut rules =
        allowed.split_whitespace().map(|rule| rule.split_once('=').unwrap_or((rule, "")));
    let Some((_, choices)) = rules.find(|(rule_name, _)| *rule_name == name) else {
        return Some(format!("attribute {name:.80}"));
    };
    if TYPE_ATTRIBUTES.contains(&name) {
        // 0 selects the default.
        return dtype_from_code(attribute.i.filter(|&code| code != 0)?).err();
    }
    let texts =
        attribute.s.iter().chain(&attribute.strings).map(|text| String::from_utf8_lossy(text));
    let mut values = texts.chain(attribute.i.map(|number| number.to_string().into()));
    let allows =
        |value: &str| choices.is_empty() || choices.split('|').any(|choice| choice == value);
    values.find(|value| !allows(value)).map(|value| format!("{name}={value:.80}"))
}
