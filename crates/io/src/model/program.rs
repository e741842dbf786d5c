//! Serializing a program, and rebuilding it from an untrusted file.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensor_core::Tensor;
use tensor_graph::ir::{IrGraph, Node, Op};
use tensor_graph::{CustomOp, Graph, Origin, Program, ProgramBuilder};

use super::field::{Reader, Writer};
use super::record::{Attribute, GraphRecord, NodeRecord, ProgramRecord, TypeRecord};
use super::{legacy_attention, ops};
use crate::archive::Archive;
use crate::binary::serialization::{decode_record, encode_record};
use crate::error::{Error, Result};

/// Loading and running recurse into the bodies of scans.
const MAX_NESTING: usize = 32;
/// The attribute of an output node that holds its output names.
const OUTPUT_NAMES_ATTRIBUTE: &str = "output_names";

impl Archive {
    /// Stores a program and its assignments, so that it can run without the model's source code.
    /// Only a [checkpoint](crate::Format::Checkpoint) saves it. Custom ops are stored by name and
    /// [settings](CustomOp::settings). Compilation options are not stored.
    ///
    /// # Errors
    /// If the program exceeds the format's limits.
    pub fn set_program(&mut self, program: &Program) -> Result<()> {
        let mut saver = ProgramSaver::default();
        saver.record.inputs =
            program.declared_inputs().map(|(name, ty)| (name, TypeRecord::new(ty))).collect();
        let main = saver.save_graph(program.ir_graph())?;
        // Drop the watched nodes, which follow the outputs.
        saver.record.lists[main].outputs.truncate(program.outputs().count());
        let GraphRecord { nodes, outputs, .. } = &mut saver.record.lists[main];
        let mut names = BTreeMap::<_, Vec<_>>::new();
        program
            .named_outputs()
            .for_each(|(name, index)| names.entry(outputs[index]).or_default().push(name));
        for (node, names) in names {
            nodes[node]
                .attributes
                .insert(OUTPUT_NAMES_ATTRIBUTE, Attribute::Bytes(encode_record(&names)?.into()));
        }
        let bytes = encode_record(&saver.record)?;

        // Reject an unloadable program now, while the model's source is still available.
        load_program(&bytes, &StoredProgram { custom_ops: saver.custom_ops, ..self.program() })?;
        let len = bytes.len();
        self.program = Some(Tensor::from_vec(bytes, [len])?.into());
        Ok(())
    }

    /// Returns whether the archive contains a program.
    pub fn has_program(&self) -> bool {
        self.program.is_some()
    }

    /// Returns a builder for the stored program, which runs on [`to_params`](Self::to_params).
    pub fn program(&self) -> StoredProgram<'_> {
        StoredProgram {
            archive: self,
            custom_ops: Vec::new(),
            arena_budget: None,
            fast_convolutions: true,
        }
    }
}

/// The compilation options of a stored program. See [`Archive::program`].
#[derive(Debug)]
#[must_use]
pub struct StoredProgram<'a> {
    archive: &'a Archive,
    custom_ops: Vec<Arc<dyn CustomOp>>,
    arena_budget: Option<usize>,
    fast_convolutions: bool,
}

impl StoredProgram<'_> {
    /// Registers a custom op that the program uses.
    pub fn custom_op(mut self, op: Arc<dyn CustomOp>) -> Self {
        self.custom_ops.push(op);
        self
    }

    /// See [`ProgramBuilder::arena_budget`](tensor_graph::ProgramBuilder::arena_budget).
    pub fn arena_budget(self, bytes: usize) -> Self {
        Self { arena_budget: Some(bytes), ..self }
    }

    /// See [`ProgramBuilder::fast_convolutions`].
    pub fn fast_convolutions(self, fast_convolutions: bool) -> Self {
        Self { fast_convolutions, ..self }
    }

    /// Validates each node and compiles the program.
    ///
    /// # Errors
    /// If no program is stored, it is invalid, or it uses an unknown or unregistered op.
    pub fn compile(self) -> Result<Program> {
        let stored = self.archive.program.as_ref();
        let stored = stored.ok_or_else(|| {
            Error::invalid("the archive contains no program; call `set_program` before saving it")
        })?;
        load_program(stored.require_dense("program")?.as_slice()?, &self)
    }
}

#[derive(Default)]
pub(super) struct ProgramSaver<'a> {
    record: ProgramRecord<'a>,
    pub(super) custom_ops: Vec<Arc<dyn CustomOp>>,
}

impl<'a> ProgramSaver<'a> {
    /// Appends a graph record after those of its scan bodies, and returns its index.
    pub(super) fn save_graph(&mut self, ir_graph: &'a IrGraph) -> Result<usize> {
        let nodes =
            ir_graph.nodes.iter().map(|node| self.save_node(node)).collect::<Result<_>>()?;
        let assignments =
            ir_graph.assignments.iter().map(|(name, node)| (&**name, *node)).collect();
        self.record.lists.push(GraphRecord {
            nodes,
            outputs: ir_graph.outputs.clone(),
            assignments,
        });
        Ok(self.record.lists.len() - 1)
    }

    fn save_node(&mut self, node: &'a Node) -> Result<NodeRecord<'a>> {
        let mut writer = Writer { attributes: BTreeMap::new(), saver: self };
        Ok(NodeRecord {
            op: ops::serialize_op(&node.op, &mut writer)?,
            attributes: writer.attributes,
            operands: node.operands.to_vec(),
            ty: TypeRecord::new(&node.ty()),
            group: node.origin.group(),
        })
    }
}

fn load_program(bytes: &[u8], options: &StoredProgram<'_>) -> Result<Program> {
    let ProgramRecord { inputs, mut lists } = decode_record(bytes)?;
    let names = lists.last_mut().map(take_output_names).unwrap_or_default();
    let lists: Vec<_> = lists.into_iter().map(Some).collect();
    let main = lists.len().saturating_sub(1);
    let ir_graph =
        ProgramLoader { lists, custom_ops: &options.custom_ops, depth: 0 }.load_graph(main)?;

    let graph = Graph::new();
    // Do not rewrite the nodes: they were saved after any stabilization.
    graph.set_stabilize(false);
    for (name, ty) in inputs {
        _ = graph.add_node(Op::Input(name.into()), &[], ty.parse_type()?)?;
    }
    let (outputs, update) = graph.import(&ir_graph)?;
    for (&output, names) in outputs.iter().zip(names) {
        if let Some(Attribute::Bytes(names)) = names {
            decode_record::<Vec<&str>>(&names)?.into_iter().for_each(|name| _ = output.named(name));
        }
    }
    let builder = graph.program(outputs).with(update).fast_convolutions(options.fast_convolutions);
    Ok(options.arena_budget.into_iter().fold(builder, ProgramBuilder::arena_budget).compile()?)
}

/// Removes and returns the output-names attribute of each output.
fn take_output_names<'a>(
    GraphRecord { nodes, outputs, .. }: &mut GraphRecord<'a>,
) -> Vec<Option<Attribute<'a>>> {
    outputs
        .iter()
        .map(|&node| nodes.get_mut(node)?.attributes.remove(OUTPUT_NAMES_ATTRIBUTE))
        .collect()
}

pub(super) struct ProgramLoader<'a> {
    /// Each record is consumed on use, so bodies cannot form a cycle or expand exponentially.
    lists: Vec<Option<GraphRecord<'a>>>,
    pub(super) custom_ops: &'a [Arc<dyn CustomOp>],
    depth: usize,
}

impl<'a> ProgramLoader<'a> {
    pub(super) fn load_graph(&mut self, index: usize) -> Result<IrGraph> {
        let Some(record) = self.lists.get_mut(index).and_then(Option::take) else {
            return Err(Error::invalid(format!(
                "graph record {index} is missing, or is used twice"
            )));
        };
        if self.depth > MAX_NESTING {
            return Err(Error::unsupported(format!("scan nesting depth exceeds {MAX_NESTING}")));
        }
        self.depth += 1;
        let (mut nodes, mut node_ids) = (Vec::new(), Vec::new());
        // An invalid index stays invalid, and is reported when the graph is built.
        let to_node_id =
            |node_ids: &[usize], index: usize| *node_ids.get(index).unwrap_or(&usize::MAX);
        for mut node in record.nodes {
            node.operands.iter_mut().for_each(|operand| *operand = to_node_id(&node_ids, *operand));
            self.load_node(node, &mut nodes)?;
            node_ids.push(nodes.len() - 1);
        }
        self.depth -= 1;
        let outputs = record.outputs.iter().map(|&index| to_node_id(&node_ids, index)).collect();
        let assignments = record.assignments.iter();
        let assignments =
            assignments.map(|&(name, index)| (name.into(), to_node_id(&node_ids, index)));
        Ok(IrGraph { nodes, outputs, assignments: assignments.collect() })
    }

    /// Appends the nodes of `record`, the last of which has its value.
    fn load_node(&mut self, record: NodeRecord<'a>, nodes: &mut Vec<Node>) -> Result<()> {
        let ty = record.ty.parse_type()?;
        let mut reader = Reader { attributes: record.attributes, ty: &ty, loader: self };
        let (operands, origin) = (record.operands.into(), Origin::for_stored_op(record.group));
        let (op, operands) = match legacy_attention::is_legacy_node(record.op, &reader) {
            true => legacy_attention::upgrade_node(&mut reader, operands, &origin, nodes)?,
            false => (ops::deserialize_op(record.op, &mut reader)?, operands),
        };
        // An attribute from a later release may change the op's semantics.
        if let Some(unread) = reader.attributes.keys().next() {
            return Err(Error::unknown(unread));
        }
        nodes.push(Node { op, operands, dtype: ty.dtype, shape: ty.shape, origin });
        Ok(())
    }
}
