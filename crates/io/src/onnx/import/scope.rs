//! Name resolution and node traversal for a model, a subgraph or a function.

use std::cell::Cell;
use std::collections::HashMap;

use prost::Message;
use tensor_core::Tensor;
use tensor_graph::{Error, Expr, Graph, Result};

use super::const_eval::ConstEvaluator;
use super::context::NodeContext;
use super::support::Opsets;
use super::value::OnnxValue;
use super::{Model, operators, support};
use crate::onnx::{proto, tensors};

/// Without a limit, each node could double the rank.
const MAX_RANK: usize = 32;

/// The maximum nesting depth of subgraphs and function calls, which are lowered recursively.
const MAX_NESTING: usize = 24;

/// The maximum node count after expansion, since a small file can inline functions or unroll loops
/// without bound. [`BYTES_PER_NODE`] of subgraph or function data count as one node, as do 64
/// items of an output sequence.
const MAX_EXPANDED_NODES: usize = 1 << 19;
const BYTES_PER_NODE: usize = 4096;

/// The values that have been defined so far.
pub(super) struct Scope<'a, 'g> {
    pub(super) graph: &'g Graph,
    pub(super) evaluator: &'a ConstEvaluator<'a>,
    pub(super) opsets: Opsets,
    model: &'a Model,
    values: HashMap<String, OnnxValue<'g>>,
    parent: Option<&'a Scope<'a, 'g>>,
    depth: usize,
    expanded_node_count: &'a Cell<usize>,
}

impl<'a, 'g> Scope<'a, 'g> {
    pub(super) fn new(
        model: &'a Model,
        graph: &'g Graph,
        evaluator: &'a ConstEvaluator<'a>,
        expanded_node_count: &'a Cell<usize>,
    ) -> Self {
        let (opsets, values) = (model.opsets, HashMap::new());
        Self {
            graph,
            evaluator,
            opsets,
            model,
            values,
            parent: None,
            depth: 0,
            expanded_node_count,
        }
    }

    pub(super) fn into_tensors(self) -> HashMap<String, Expr<'g>> {
        self.values
            .into_iter()
            .filter_map(|(name, x)| Some((name, x.require_tensor().ok()?)))
            .collect()
    }

    pub(super) fn define_value(&mut self, name: &str, value: OnnxValue<'g>) -> Result<()> {
        for x in value.as_tensors() {
            let rank = x.rank()?;
            ensure!(rank <= MAX_RANK, "`{name}` must have rank at most {MAX_RANK}, got {rank}");
        }
        ensure!(
            self.values.insert(name.into(), value).is_none(),
            "`{name}` is defined twice; each value must have one definition"
        );
        Ok(())
    }

    pub(super) fn read_tensor(&self, stored: &proto::Tensor) -> Result<Tensor> {
        tensors::from_proto(stored, self.model.path.as_deref()).map_err(to_graph_error)
    }

    pub(super) fn read_sparse_tensor(&self, stored: &proto::SparseTensor) -> Result<Tensor> {
        tensors::from_sparse_proto(stored, self.model.path.as_deref()).map_err(to_graph_error)
    }

    /// Charges `node_count` nodes against [`MAX_EXPANDED_NODES`], before they are created.
    pub(super) fn consume_node_budget(&self, node_count: usize) -> Result<()> {
        self.expanded_node_count.set(self.expanded_node_count.get().saturating_add(node_count));
        ensure!(
            self.expanded_node_count.get() <= MAX_EXPANDED_NODES,
            "functions, loops and sequences expand to more than {MAX_EXPANDED_NODES} nodes"
        );
        Ok(())
    }

    /// Lowers the nodes in order, and returns the graph's outputs.
    pub(super) fn lower_graph(&mut self, graph: &proto::Graph) -> Result<Vec<OnnxValue<'g>>> {
        for node in &graph.node {
            let mut names = [&node.name].into_iter().chain(&node.output);
            let label = names.find(|name| !name.is_empty()).unwrap_or(&node.op_type);
            self.graph.group(label, || self.lower_node(node)).map_err(|error| {
                // The ONNX node is a more useful error location than a source line in this crate.
                let reason = match error {
                    Error::Build { reason, .. } => reason,
                    other => other.to_string(),
                };
                Error::Invalid(format!("{:.80} node `{label:.80}`: {reason}", node.op_type))
            })?;
        }
        graph.output.iter().map(|output| self.resolve_value(&output.name)).collect()
    }

    /// Lowers a subgraph, which can capture the values of this scope, and returns its outputs.
    pub(super) fn lower_subgraph(
        &self,
        graph: &proto::Graph,
        arguments: &[OnnxValue<'g>],
    ) -> Result<Vec<OnnxValue<'g>>> {
        self.consume_node_budget(graph.node.len() + 1 + graph.encoded_len() / BYTES_PER_NODE)?;
        Scope { parent: Some(self), ..self.new_child_scope()? }
            .lower_graph_with_arguments(graph, arguments)
    }

    fn inline_function(
        &self,
        function: &proto::Function,
        node: &proto::Node,
        mut arguments: Vec<OnnxValue<'g>>,
    ) -> Result<Vec<OnnxValue<'g>>> {
        // Each node of the body may get a copy of the call's attributes.
        let bytes = function.encoded_len() + function.node.len() * node.encoded_len();
        self.consume_node_budget(function.node.len() + 1 + bytes / BYTES_PER_NODE)?;
        let (body, opsets) =
            (function.instantiate_body(node), self.opsets.with_imports(&function.opset_import));
        support::check_supported(&body, opsets, &self.model.functions).map_err(to_graph_error)?;
        arguments.resize(arguments.len().max(body.input.len()), OnnxValue::Absent);
        Scope { opsets, ..self.new_child_scope()? }.lower_graph_with_arguments(&body, &arguments)
    }

    /// Creates an empty scope, one nesting level deeper.
    fn new_child_scope(&self) -> Result<Self> {
        ensure!(
            self.depth < MAX_NESTING,
            "subgraph and function nesting depth exceeds {MAX_NESTING}"
        );
        Ok(Self { values: HashMap::new(), parent: None, depth: self.depth + 1, ..*self })
    }

    fn lower_graph_with_arguments(
        mut self,
        graph: &proto::Graph,
        arguments: &[OnnxValue<'g>],
    ) -> Result<Vec<OnnxValue<'g>>> {
        let dense =
            graph.initializer.iter().map(|stored| (&*stored.name, self.read_tensor(stored)));
        let sparse =
            graph.sparse_initializer.iter().map(|x| (x.name(), self.read_sparse_tensor(x)));
        for (name, value) in dense.chain(sparse).collect::<Vec<_>>() {
            self.define_value(name, OnnxValue::Tensor(self.graph.constant(&value?)))?;
        }
        // Old files list the initializers among the inputs.
        let inputs = graph.input.iter().filter(|input| !self.values.contains_key(&input.name));
        let (inputs, argument_count) = (inputs.collect::<Vec<_>>(), arguments.len());
        ensure!(
            inputs.len() == argument_count,
            "the body expects {} inputs, got {argument_count}",
            inputs.len()
        );
        for (input, x) in inputs.into_iter().zip(arguments) {
            self.define_value(&input.name, x.clone())?;
        }
        self.lower_graph(graph)
    }

    fn lower_node(&mut self, node: &proto::Node) -> Result<()> {
        let input = |name: &String| {
            if name.is_empty() { Ok(OnnxValue::Absent) } else { self.resolve_value(name) }
        };
        let inputs = node.input.iter().map(input).collect::<Result<_>>()?;
        let outputs = match (self.model.functions.find_callee(node), operators::find_operator(node))
        {
            (Some(function), _) => self.inline_function(function, node, inputs)?,
            (None, Some(operator)) => operator.lower_node(&NodeContext::new(self, node, inputs))?,
            (None, None) => {
                bail!("the operator is not supported, and the model has no function of that name")
            }
        };
        for (index, name) in node.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            ensure!(
                index < outputs.len(),
                "output {index} is out of range: the operator has {} outputs",
                outputs.len()
            );
            if let OnnxValue::Sequence(items) = &outputs[index] {
                self.consume_node_budget(items.len() / 64)?;
            }
            self.define_value(name, outputs[index].clone())?;
        }
        Ok(())
    }

    fn resolve_value(&self, name: &str) -> Result<OnnxValue<'g>> {
        match (self.values.get(name), self.parent) {
            (Some(x), _) => Ok(x.clone()),
            (None, Some(parent)) => parent.resolve_value(name),
            (None, None) => bail!(
                "`{name:.80}` is used before it is defined; nodes must be in topological order"
            ),
        }
    }
}

fn to_graph_error(error: crate::Error) -> Error {
    Error::Invalid(error.to_string())
}
