//! Human-readable formatting of instructions.

use std::collections::BTreeMap;
use std::fmt;

use tensor_core::Shape;

use super::{
    AllocatedPlan, Buffer, BufferSource, BufferView, Instruction, Kernel, Nodes, UnallocatedPlan,
};
use crate::Origin;
use crate::ir::Node;

/// A kernel-independent view of a plan, for display.
pub(crate) trait PlanSummary {
    fn format_instructions(&self) -> Vec<InstructionText>;

    /// The buffers outside the arena.
    fn external_buffers(&self) -> Vec<&Buffer>;

    fn output_node(&self, index: usize) -> &Node<Shape>;

    fn arena_bytes(&self) -> usize;

    fn live_bytes(&self) -> usize;
}

/// A formatted instruction. A loop's body prints on separate, indented lines.
#[derive(Clone, Debug)]
pub(crate) struct InstructionText {
    pub(crate) heading: String,
    pub(crate) origin: Origin,
    /// See [`Instruction::unique_id`].
    pub(crate) id: usize,
    pub(crate) body: Vec<InstructionText>,
}

impl fmt::Display for InstructionText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.heading)?;
        let indented = |line: &InstructionText| line.to_string().replace('\n', "\n    ");
        self.body.iter().try_for_each(|line| write!(f, "\n    {}", indented(line)))
    }
}

impl<K: Kernel> PlanSummary for AllocatedPlan<K> {
    fn format_instructions(&self) -> Vec<InstructionText> {
        let formatter = InstructionFormatter { nodes: &self.nodes, buffers: &self.buffers };
        self.instructions.iter().map(|x| formatter.format_instruction(x)).collect()
    }

    fn external_buffers(&self) -> Vec<&Buffer> {
        self.external_buffers.iter().map(|&buffer| &self.buffers[buffer]).collect()
    }

    fn output_node(&self, index: usize) -> &Node<Shape> {
        &self.nodes[self.outputs[index]]
    }

    fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    fn live_bytes(&self) -> usize {
        self.live_bytes
    }
}

impl<K: Kernel> UnallocatedPlan<K> {
    /// Formats the instructions, which were lowered from `nodes`, and then the assignments.
    pub(crate) fn format_instructions(&self, nodes: &Nodes) -> Vec<InstructionText> {
        let formatter = InstructionFormatter { nodes, buffers: &self.buffers };
        let instructions = self.instructions.iter().chain(&self.assignments);
        instructions.map(|x| formatter.format_instruction(x)).collect()
    }
}

/// Prints the instructions, and then the byte range of each temporary in the arena.
impl<K: Kernel> fmt::Display for AllocatedPlan<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.format_instructions().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        let operands = self.instructions.iter().flat_map(|instruction| &instruction.operands);
        let starts: BTreeMap<_, _> = operands
            .zip(&self.addresses)
            .filter(|(_, address)| address.base == 0)
            .map(|(x, address)| (self.resolve_alias(x.buffer), address.buffer_start(x)))
            .collect();
        for (buffer, start) in starts {
            writeln!(f, "t{buffer}: bytes {start}..{}", start + self.buffers[buffer].bytes)?;
        }
        write!(f, "arena: {} bytes", self.arena_bytes)
    }
}

struct InstructionFormatter<'a> {
    nodes: &'a Nodes,
    buffers: &'a [Buffer],
}

impl InstructionFormatter<'_> {
    fn format_instruction<K: Kernel>(&self, instruction: &Instruction<K>) -> InstructionText {
        InstructionText {
            heading: self.format_heading(instruction),
            origin: self.nodes[instruction.nodes[0]].origin.clone(),
            id: instruction.unique_id(),
            body: instruction
                .kernel
                .nested_plan()
                .map_or_else(Vec::new, |(body, _)| body.format_instructions()),
        }
    }

    /// Formats one instruction as `outputs = ops(inputs)`.
    fn format_heading<K: Kernel>(&self, instruction: &Instruction<K>) -> String {
        let list = |operands: &[BufferView]| {
            operands
                .iter()
                .map(|operand| self.format_operand(operand))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let ops: Vec<_> =
            instruction.nodes.iter().map(|&node| self.nodes[node].op.name()).collect();
        let call = format!(
            "{}({})",
            instruction.kernel.label(ops[0]).unwrap_or_else(|| ops.join("+")),
            list(instruction.inputs())
        );
        if instruction.outputs().is_empty() {
            call
        } else {
            format!("{} = {call}", list(instruction.outputs()))
        }
    }

    /// Formats an operand. A prime (`'`) marks a non-contiguous view.
    fn format_operand(&self, operand: &BufferView) -> String {
        let owner = match self.buffers[operand.buffer].source {
            BufferSource::Alias(owner) => owner,
            _ => operand.buffer,
        };
        let name = match &self.buffers[owner].source {
            BufferSource::Input(name) | BufferSource::Parameter(name) => format!("{name:?}"),
            BufferSource::Argument { position, .. } => format!("in{position}"),
            BufferSource::Output(position) => format!("out{position}"),
            BufferSource::Constant(_) => "constant".into(),
            BufferSource::Packed(_) => "packed".into(),
            BufferSource::Temporary | BufferSource::Alias(_) => format!("t{owner}"),
        };
        let view = if operand.layout.is_contiguous() { "" } else { "'" };
        format!("{name}{view}: {}{}", operand.dtype, operand.layout.shape())
    }
}
