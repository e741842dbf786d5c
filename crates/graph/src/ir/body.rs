//! Loop bodies. One op, `Scan`, represents scans, while loops and branches.

use smallvec::SmallVec;

use super::{IrGraph, Node, Op, Type};
use crate::error::bail;
use crate::{Dim, Error, Origin, Result};

/// The body of a loop. [`Op::Argument`] indexes the loop's operands: the carries, a row of each
/// sequence, then the loop invariants.
#[derive(Clone, Debug)]
pub struct Body {
    /// One iteration. Its outputs are the next carries, then the values to stack.
    pub graph: IrGraph,
    /// The number of operands that are carried between iterations.
    pub carry_count: usize,
    /// The number of operands that are read one row per iteration.
    pub sequence_count: usize,
    /// The maximum trip count, which is also the row count of each sequence.
    pub length: Dim,
    /// Whether the loop iterates from the last row to the first.
    pub reverse: bool,
    /// Which iterations run.
    pub kind: LoopKind,
}

/// Which iterations a loop runs. The stacked output rows of skipped iterations are zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopKind {
    /// Runs all `length` iterations.
    Scan,
    /// Runs from the first row while carry 0, a rank-0 bool, is true. If it is still true after the
    /// last row, the run fails.
    While,
    /// Runs the iterations of the first `n` rows, where `n` is the last operand, a rank-0 i64 that
    /// is clamped to `0..=length`.
    Counted,
}

impl LoopKind {
    /// Returns the label of a loop of this `length` in a printed plan.
    pub(crate) fn format_label(self, length: usize) -> String {
        match self {
            Self::Scan => format!("in_{length}_steps"),
            Self::While => "while".into(),
            Self::Counted if length == 1 => "if".into(),
            Self::Counted => "in_counted_steps".into(),
        }
    }
}

/// Bodies are equal if they have the same nodes in the same order. Origins are ignored.
impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        let attributes = |body: &Self| {
            (body.carry_count, body.sequence_count, body.length, body.reverse, body.kind)
        };
        let is_same = |(a, b): (&Node, &Node)| {
            (&a.operands, a.dtype, &a.shape, &a.op) == (&b.operands, b.dtype, &b.shape, &b.op)
        };
        let (a, b) = (&self.graph, &other.graph);
        (attributes(self), &a.outputs, a.nodes.len())
            == (attributes(other), &b.outputs, b.nodes.len())
            && a.nodes.iter().zip(&b.nodes).all(is_same)
    }
}

impl Eq for Body {}

impl Body {
    /// The `length` of a while loop with no iteration limit, which has no sequences or stacked
    /// outputs.
    pub(crate) const UNBOUNDED: i64 = 1 << 58;

    /// The index of the carry in which a while loop counts its iterations, for the backward pass.
    pub(crate) const COUNTER_CARRY: usize = 1;

    /// Returns whether this is a while loop without an iteration limit.
    pub(crate) fn is_unbounded(&self) -> bool {
        self.kind == LoopKind::While && self.length.fixed() == Some(Self::UNBOUNDED)
    }

    /// Returns whether extra iterations are unobservable. A custom op may have side effects.
    pub(crate) fn is_pure(&self) -> bool {
        self.graph.nodes.iter().all(|node| match &node.op {
            Op::Scan(inner) => inner.is_pure(),
            op => !matches!(op, Op::Custom(_)),
        })
    }

    /// Returns the index of the output that stacks each iteration's incoming value of carry
    /// `index`.
    pub(crate) fn find_stacked_carry(&self, index: usize) -> Result<usize> {
        let IrGraph { nodes, outputs, .. } = &self.graph;
        match (self.carry_count..outputs.len())
            .find(|&output| nodes[outputs[output]].op == Op::Argument(index))
        {
            Some(output) => Ok(output),
            None => bail!("the scan does not save carry {index} for its gradient"),
        }
    }

    /// Returns the index of the operand that controls whether an iteration runs.
    pub(crate) fn control_operand_index(&self, operand_count: usize) -> Option<usize> {
        match self.kind {
            LoopKind::Scan => None,
            LoopKind::While => Some(0),
            LoopKind::Counted => Some(operand_count - 1),
        }
    }

    /// Propagates marks from the `marked` operands through each node for which `propagates` is
    /// true, to a fixed point. Marks the carries that are reached, and returns which outputs are
    /// reached.
    pub(crate) fn propagate_marks_to_fixpoint(
        &self,
        marked: &mut [bool],
        propagates: &dyn Fn(&Node) -> bool,
    ) -> Vec<bool> {
        loop {
            let mut outputs = match self.control_operand_index(marked.len()) {
                Some(operand) if marked[operand] => vec![true; self.graph.outputs.len()],
                _ => self.propagate_marks_once(marked, propagates),
            };
            (0..self.carry_count).for_each(|carry| outputs[carry] |= marked[carry]);
            if outputs[..self.carry_count] == marked[..self.carry_count] {
                return outputs;
            }
            marked[..self.carry_count].copy_from_slice(&outputs[..self.carry_count]);
        }
    }

    fn propagate_marks_once(
        &self,
        arguments: &[bool],
        propagates: &dyn Fn(&Node) -> bool,
    ) -> Vec<bool> {
        // A loop has a mark for each of its outputs.
        let mut marks: Vec<SmallVec<bool, 8>> = Vec::new();
        for node in &self.graph.nodes {
            let mut operands = node.operands.iter().map(|&operand| marks[operand][0]);
            marks.push(match &node.op {
                Op::Argument(index) => SmallVec::from([arguments[*index]]),
                Op::Output(index) if let Op::Scan(_) = self.graph.nodes[node.operands[0]].op => {
                    SmallVec::from([marks[node.operands[0]][*index]])
                }
                Op::Scan(body) => body
                    .propagate_marks_to_fixpoint(&mut operands.collect::<Vec<_>>(), propagates)
                    .into(),
                _ => SmallVec::from([propagates(node) && operands.any(|is_marked| is_marked)]),
            });
        }
        self.graph.outputs.iter().map(|&output| marks[output][0]).collect()
    }

    /// Returns the type of the loop's `index`th output.
    pub fn output_type(&self, index: usize) -> Option<Type> {
        let mut ty = self.graph.nodes.get(*self.graph.outputs.get(index)?)?.ty();
        if index >= self.carry_count {
            ty.shape = ty.shape.splice(0..0, &[self.length]);
        }
        Some(ty)
    }
}

/// Builds the error of a while loop at `origin` whose condition is true after `max_iterations`.
#[cold]
pub(crate) fn create_iteration_limit_error(origin: &Origin, max_iterations: usize) -> Error {
    let reason = format!(
        "the condition is still true after the limit of {max_iterations} iterations; raise \
         `at_most`, or check that the loop converges"
    );
    Error::run_failure(origin, reason)
}
