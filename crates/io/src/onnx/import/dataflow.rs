//! Traces where the elements of a value come from, across subgraphs and function calls.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::function::FunctionTable;
use crate::onnx::proto::{Graph, Node, ValueInfo};

/// Operators whose outputs hold the elements of input 0, or for `Concat` of every input.
const COPYING_OPERATORS: [&str; 16] = [
    "Cast",
    "CastLike",
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "GatherND",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
];

/// A namespace and a name in it. Each function has a namespace, which all of its calls share.
pub(super) type Value<'a> = (usize, &'a str);
pub(super) type ValueSet<'a> = HashSet<Value<'a>>;

/// The namespace of the main graph and its subgraphs.
pub(super) const MAIN_NAMESPACE: usize = 0;

/// Operator names, separated by spaces, and a range of their input indices.
pub(super) type InputPattern = (&'static str, Range<usize>);

type Edges<'a> = HashMap<Value<'a>, Vec<Value<'a>>>;

#[derive(Default)]
pub(super) struct Dataflow<'a> {
    /// Every node with its namespace.
    nodes: Vec<(usize, &'a Node)>,
    /// The values from which each value copies elements.
    sources: Edges<'a>,
    /// The reverse of `sources`.
    copies: Edges<'a>,
}

impl<'a> Dataflow<'a> {
    pub(super) fn new(graph: &'a Graph, functions: &'a FunctionTable) -> Self {
        let (mut flow, mut namespaces) = (Self::default(), HashMap::new());
        let mut pending = vec![(MAIN_NAMESPACE, &graph.node)];
        while let Some((namespace, nodes)) = pending.pop() {
            for node in nodes {
                let (inputs, outputs) =
                    (to_values(namespace, &node.input), to_values(namespace, &node.output));
                if let Some(function) = functions.find_callee(node) {
                    let unused = namespaces.len() + 1;
                    let callee = *namespaces.entry(std::ptr::from_ref(function)).or_insert(unused);
                    pending.extend((callee == unused).then_some((callee, &function.node)));
                    flow.add_copy_edges(inputs, to_values(callee, &function.input));
                    flow.add_copy_edges(to_values(callee, &function.output), outputs);
                    continue;
                }
                for body in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
                    pending.push((namespace, &body.node));
                    let to_value = |info: &'a ValueInfo| (namespace, &*info.name);
                    // The first output of a `Loop` body is its condition.
                    let results = body.output.iter().skip(usize::from(node.op_type == "Loop"));
                    flow.add_copy_edges(inputs.clone(), body.input.iter().map(to_value));
                    flow.add_copy_edges(results.map(to_value), outputs.clone());
                }
                match &*node.op_type {
                    "Concat" => flow.add_copy_edges(inputs, outputs.take(1).cycle()),
                    op if COPYING_OPERATORS.contains(&op) => {
                        flow.add_copy_edges(inputs.take(1).cycle(), outputs);
                    }
                    _ => {}
                }
                flow.nodes.push((namespace, node));
            }
        }
        flow
    }

    fn add_copy_edges(
        &mut self,
        sources: impl Iterator<Item = Value<'a>>,
        copies: impl Iterator<Item = Value<'a>>,
    ) {
        for (source, copy) in
            sources.zip(copies).filter(|(a, b)| !a.1.is_empty() && !b.1.is_empty())
        {
            self.sources.entry(copy).or_default().push(source);
            self.copies.entry(source).or_default().push(copy);
        }
    }

    /// Returns the inputs that match `patterns`, and all values that they copy from.
    pub(super) fn trace_input_sources(&self, patterns: &[InputPattern]) -> ValueSet<'a> {
        self.trace_input_sources_if(patterns, |_, _| true)
    }

    /// Like [`trace_input_sources`](Self::trace_input_sources), for the nodes whose first output and inputs
    /// satisfy `predicate`.
    pub(super) fn trace_input_sources_if(
        &self,
        patterns: &[InputPattern],
        predicate: impl Fn(&Value<'a>, &[Value<'a>]) -> bool,
    ) -> ValueSet<'a> {
        let mut roots = Vec::new();
        for (operators, indices) in patterns {
            for (namespace, node) in self.find_nodes(operators) {
                let inputs: Vec<_> = to_values(namespace, &node.input).collect();
                if to_values(namespace, &node.output).take(1).any(|y| predicate(&y, &inputs)) {
                    roots.extend(inputs.into_iter().take(indices.end).skip(indices.start));
                }
            }
        }
        find_reachable_values(&self.sources, roots)
    }

    /// Returns `roots`, the outputs of `operators`, and all values that copy from either.
    pub(super) fn trace_output_copies(
        &self,
        operators: &str,
        mut roots: Vec<Value<'a>>,
    ) -> ValueSet<'a> {
        let nodes = self.find_nodes(operators);
        roots.extend(nodes.flat_map(|(namespace, node)| to_values(namespace, &node.output)));
        find_reachable_values(&self.copies, roots)
    }

    fn find_nodes(&self, operators: &str) -> impl Iterator<Item = (usize, &'a Node)> {
        let names: Vec<_> = operators.split_whitespace().collect();
        self.nodes.iter().copied().filter(move |(_, node)| names.contains(&&*node.op_type))
    }
}

fn to_values(namespace: usize, names: &[String]) -> impl Iterator<Item = Value<'_>> + Clone {
    names.iter().map(move |name| (namespace, &**name))
}

fn find_reachable_values<'a>(edges: &Edges<'a>, mut pending: Vec<Value<'a>>) -> ValueSet<'a> {
    let mut visited = ValueSet::new();
    while let Some(value) = pending.pop() {
        if visited.insert(value) {
            pending.extend(edges.get(&value).into_iter().flatten());
        }
    }
    visited
}
