//! The outputs that a loop body must write, and their consumers.

use tensor_core::{Layout, Shape};

use super::{Backend, Lowering};
use crate::Result;
use crate::ir::{Body, IrGraph, NodeId, Op};
use crate::optimize::eliminate_dead_nodes;
use crate::plan::BufferView;

/// A loop body pruned to the outputs that must be written, and the nodes that read them.
pub(crate) struct LoopBody {
    pub(crate) graph: IrGraph<Shape>,
    pub(crate) carries: Vec<CarryReaders>,
    /// The consumer of each output after the carries.
    pub(crate) stacked_outputs: Vec<NodeId>,
}

/// The nodes that read a carry after the loop.
#[derive(Clone, Default)]
pub(crate) struct CarryReaders {
    pub(crate) last: Vec<NodeId>,
    /// The readers of the carry's stacked values at iteration entry, and at iteration exit.
    before: Vec<NodeId>,
    after: Vec<NodeId>,
}

impl CarryReaders {
    pub(crate) fn is_stacked(&self) -> bool {
        !self.before.is_empty() || !self.after.is_empty()
    }
}

/// Returns row `index` of `tensor` without a bounds check, since it may have no rows.
pub(crate) fn select_row(tensor: &BufferView, index: usize) -> Result<BufferView> {
    let (shape, strides) = (tensor.layout.shape(), tensor.layout.strides());
    let offset = tensor.layout.offset().wrapping_add_signed(index as isize * strides[0]);
    Ok(BufferView { layout: Layout::new(&shape[1..], &strides[1..], offset)?, ..*tensor })
}

impl<B: Backend> Lowering<'_, B> {
    /// Binds the readers of a stacked carry to their slices of `rows`, which has trip count + 1
    /// rows.
    pub(super) fn bind_stacked_outputs(
        &mut self,
        CarryReaders { before, after, .. }: &CarryReaders,
        rows: &BufferView,
        reverse: bool,
    ) -> Result<()> {
        for (readers, start) in [(before, reverse), (after, !reverse)] {
            for &reader in readers {
                let layout = rows.layout.slice(0, start.into(), rows.layout.shape()[0] - 1, 1)?;
                self.values[reader] = Some(BufferView { layout, ..*rows });
            }
        }
        Ok(())
    }

    /// Extracts the body of loop `id`. If `can_stack_carries`, a carry is stored in its stacked
    /// output.
    pub(crate) fn extract_loop_body(
        &self,
        id: NodeId,
        body: &Body,
        can_stack_carries: bool,
    ) -> LoopBody {
        let mut graph = body.graph.to_concrete();
        let all_outputs = graph.outputs.clone();
        graph.outputs.truncate(body.carry_count);
        let (mut carries, mut stacked_outputs) =
            (vec![CarryReaders::default(); body.carry_count], Vec::new());
        for (index, reader) in self.iter_result_readers(id) {
            let carry_index =
                all_outputs[..body.carry_count].iter().position(|&next| next == all_outputs[index]);
            match (&graph.nodes[all_outputs[index]].op, carry_index) {
                _ if index < body.carry_count => carries[index].last.push(reader),
                (&Op::Argument(carry), _) if can_stack_carries && carry < body.carry_count => {
                    carries[carry].before.push(reader)
                }
                (_, Some(carry)) if can_stack_carries => carries[carry].after.push(reader),
                _ => {
                    stacked_outputs.push(reader);
                    graph.outputs.push(all_outputs[index]);
                }
            }
        }
        eliminate_dead_nodes(&mut graph);
        LoopBody { graph, carries, stacked_outputs }
    }
}
