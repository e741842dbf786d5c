//! Programs with data-dependent dimensions.
//!
//! Such a program is split into stages, each of which is an ordinary program. Each stage computes
//! what the next dimensions depend on, and the last computes the remainder. Only the last stage
//! assigns, so a failed step changes no parameter.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::DType::Bool;
use tensor_core::Tensor;

use super::signature::{Arguments, Signature};
use super::{Program, Runner};
use crate::error::ensure;
use crate::ir::{IrGraph, Node, NodeId, Op, Operands, collect_reachable, read_dim_size};
use crate::{Device, DeviceTensor, Dim, Expr, Graph, Origin, Result, RunInput, Update};

#[derive(Debug)]
pub(crate) struct Stages(Vec<Stage>);

#[derive(Clone, Debug)]
struct Stage {
    /// Its outputs are its dimension placeholder inputs, followed by `results`.
    program: Program,
    input_sources: Vec<(String, StageInput)>,
    /// Empty in the last stage, whose outputs are the whole program's.
    results: Vec<StageOutput>,
}

/// The source of a stage's input.
#[derive(Clone, Debug)]
enum StageInput {
    Argument(usize),
    Value(NodeId),
    /// An empty placeholder tensor whose first axis has this symbolic dimension.
    Dim(Arc<str>),
}

/// A result that a stage passes to later stages.
#[derive(Clone, Debug)]
enum StageOutput {
    Value(NodeId),
    Dim(Arc<str>, Origin),
}

impl Stages {
    /// Splits `ir_graph`, if it has data-dependent dimensions. `compile`'s flag marks the last
    /// stage.
    pub(super) fn split_into_stages(
        ir_graph: &IrGraph,
        signature: &Signature,
        compile: impl for<'g> Fn(&'g Graph, Vec<Expr<'g>>, Update<'g>, bool) -> Result<Program>,
    ) -> Result<Option<Self>> {
        if ir_graph.dim_bindings().next().is_none() {
            return Ok(None);
        }
        let (node_stages, last) = assign_node_stages(ir_graph)?;
        let mut exports: Vec<BTreeSet<NodeId>> = vec![BTreeSet::new(); last];
        ir_graph.dim_bindings().for_each(|(id, _)| _ = exports[node_stages[id]].insert(id));
        let mut stages = Vec::new();
        for stage in (0..=last).rev() {
            let stage_exports = exports.get_mut(stage).map(std::mem::take).unwrap_or_default();
            let roots: Vec<_> = if stage == last {
                ir_graph.roots().collect()
            } else {
                stage_exports.iter().copied().collect()
            };
            let is_earlier =
                |id: NodeId| node_stages[id] < stage && !is_cheap_to_duplicate(&ir_graph.nodes[id]);
            let (mut subgraph, mut input_sources) =
                extract_stage_graph(ir_graph, signature, &roots, is_earlier)?;
            for (_, source) in &input_sources {
                if let &StageInput::Value(id) = source {
                    exports[node_stages[id]].insert(id);
                }
            }
            if stage == last {
                subgraph = subgraph
                    .with_assignments(ir_graph.assignments.iter().map(|(name, _)| name.clone()));
            }

            let g = Graph::new();
            g.set_stabilize(false);
            // Placeholders are outputs so that they are required, and no other axis binds a symbol.
            let mut outputs = Vec::new();
            for name in subgraph.dim_names() {
                let input = make_unique_name(format!("length {name}"), signature);
                outputs.push(g.input(&input, Bool, [Dim::from(&*name), 0.into()]));
                input_sources.push((input, StageInput::Dim(name)));
            }
            let (results, update) = g.import(&subgraph)?;
            outputs.extend(results);
            let output =
                stage_exports.into_iter().map(|id| match ir_graph.nodes[id].bound_dim_name() {
                    Some(name) => StageOutput::Dim(name.into(), ir_graph.nodes[id].origin.clone()),
                    None => StageOutput::Value(id),
                });
            let program = compile(&g, outputs, update, stage == last)?;
            stages.push(Stage { program, input_sources, results: output.collect() });
        }
        stages.reverse();
        Ok(Some(Self(stages)))
    }

    pub(super) fn with_device(&self, device: Device) -> Result<Self> {
        let moved =
            |stage: &Stage| Ok(Stage { program: stage.program.on(device)?, ..stage.clone() });
        self.0.iter().map(moved).collect::<Result<_>>().map(Self)
    }

    pub(super) fn create_runners(&self) -> Vec<Runner> {
        self.0.iter().map(|stage| stage.program.runner()).collect()
    }

    /// Calls `run` for each stage, with its index, whether it is the last, and its inputs.
    pub(super) fn run_stages<'a>(
        &self,
        arguments: &Arguments<'_>,
        dim_values: impl Iterator<Item = (&'a str, usize)>,
        mut run: impl FnMut(usize, bool, Vec<(&str, RunInput<'_>)>) -> Result<Vec<DeviceTensor>>,
    ) -> Result<Vec<DeviceTensor>> {
        let dim_placeholder = |len| Tensor::zeros(Bool, [len, 0]);
        let dim_values = dim_values.map(|(name, len)| Ok((name, dim_placeholder(len)?)));
        let mut dim_values = dim_values.collect::<Result<FxHashMap<_, _>>>()?;
        let (mut values, mut outputs) = (FxHashMap::<NodeId, DeviceTensor>::default(), Vec::new());
        for (position, Stage { input_sources, results, .. }) in self.0.iter().enumerate() {
            let inputs = input_sources.iter().filter_map(|(name, source)| {
                let input = match source {
                    StageInput::Argument(position) => RunInput(arguments[*position].clone()?),
                    StageInput::Value(id) => RunInput::from(&values[id]),
                    StageInput::Dim(name) => RunInput::from(&dim_values[&**name]),
                };
                Some((&**name, input))
            });
            outputs = run(position, position + 1 == self.0.len(), inputs.collect())?;
            outputs.drain(
                ..input_sources
                    .iter()
                    .filter(|(_, source)| matches!(source, StageInput::Dim(_)))
                    .count(),
            );
            for (output, value) in results.iter().zip(outputs.drain(..results.len())) {
                match output {
                    StageOutput::Value(id) => values.extend([(*id, value)]),
                    StageOutput::Dim(name, origin) => {
                        dim_values.insert(
                            &**name,
                            dim_placeholder(read_dim_size(&value.download()?, origin)?)?,
                        );
                    }
                }
            }
        }
        Ok(outputs)
    }
}

/// Returns whether `node` is cheap enough to duplicate in each stage that uses it.
fn is_cheap_to_duplicate(node: &Node) -> bool {
    node.operands.is_empty() && !node.op.has_multiple_results()
        || node.op.is_view()
        || node.bound_dim_name().is_some()
}

/// Returns the stage of each node, and the last stage. A dimension is bound as early as possible,
/// and every other node is computed as late as possible.
fn assign_node_stages(ir_graph: &IrGraph) -> Result<(Vec<usize>, usize)> {
    let nodes = &ir_graph.nodes;
    let mut known_from: FxHashMap<_, _> =
        ir_graph.dim_bindings().map(|(_, name)| (name, None)).collect();
    let mut earliest = Vec::with_capacity(nodes.len());
    for node in nodes {
        let mut stage = node.operands.iter().map(|&x| earliest[x]).max().unwrap_or(0);
        for name in Node::collect_dim_names([node]) {
            let from = known_from.get(&*name).copied().unwrap_or(Some(0));
            ensure!(from.is_some(), "data-dependent dimension `{name}` is used before it is bound");
            stage = stage.max(from.unwrap_or(0));
        }
        known_from.extend(node.bound_dim_name().map(|name| (name, Some(stage + 1))));
        earliest.push(stage);
    }
    let last = known_from.into_values().flatten().max().unwrap_or(0);
    let mut node_stages = vec![last; nodes.len()];
    for (id, node) in nodes.iter().enumerate().rev() {
        if node.bound_dim_name().is_some() {
            node_stages[id] = earliest[id];
        }
        node.operands.iter().for_each(|&x| node_stages[x] = node_stages[x].min(node_stages[id]));
    }
    for (id, node) in nodes.iter().enumerate().filter(|(_, node)| matches!(node.op, Op::Output(_)))
    {
        node_stages[id] = node_stages[node.operands[0]];
    }
    Ok((node_stages, last))
}

/// Returns the subgraph of `roots`, with inputs for earlier stages' nodes, and its input sources.
fn extract_stage_graph(
    ir_graph: &IrGraph,
    signature: &Signature,
    roots: &[NodeId],
    is_earlier: impl Fn(NodeId) -> bool,
) -> Result<(IrGraph, Vec<(String, StageInput)>)> {
    let ids = collect_reachable(roots.iter().copied(), |id| {
        if is_earlier(id) { &[] } else { &ir_graph.nodes[id].operands }
    });
    let new_ids: FxHashMap<_, _> = ids.iter().copied().zip(0..).collect();
    let (mut nodes, mut input_sources) = (Vec::new(), Vec::new());
    for id in ids {
        let mut node = ir_graph.nodes[id].clone();
        if is_earlier(id) {
            let name = make_unique_name(format!("%{id} of an earlier stage"), signature);
            (node.op, node.operands) = (Op::Input(name.as_str().into()), Operands::new());
            input_sources.push((name, StageInput::Value(id)));
        } else if let Op::Input(name) = &node.op {
            input_sources
                .push((name.to_string(), StageInput::Argument(signature.input_index(name)?)));
        } else if node.bound_dim_name().is_some() {
            node.op = Op::Reshape;
        }
        node.operands.iter_mut().for_each(|operand| *operand = new_ids[operand]);
        nodes.push(node);
    }
    let outputs = roots.iter().map(|root| new_ids[root]).collect();
    Ok((IrGraph { nodes, outputs, assignments: Vec::new() }, input_sources))
}

/// Appends primes to `name` until it differs from every input name of the program.
fn make_unique_name(mut name: String, signature: &Signature) -> String {
    while signature.inputs.iter().any(|input| *input.name == name) {
        name.push('\'');
    }
    name
}
