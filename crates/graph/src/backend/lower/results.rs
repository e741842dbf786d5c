//! Allocates the results of nodes that have multiple.

use rustc_hash::FxHashMap;
use tensor_ops::kernel::MemoryFormat;

use super::{Backend, Lowering};
use crate::Result;
use crate::backend::Node;
use crate::ir::{NodeId, Op};
use crate::plan::{Buffer, BufferSource, BufferView};

/// Maps each node with multiple results to its `Output` nodes.
pub(super) fn find_result_readers(nodes: &[Node]) -> FxHashMap<NodeId, Vec<NodeId>> {
    let mut readers = FxHashMap::<_, Vec<_>>::default();
    for (id, node) in nodes.iter().enumerate() {
        if let Op::Output(_) = node.op {
            readers.entry(node.operands[0]).or_default().push(id);
        }
    }
    readers
}

impl<B: Backend> Lowering<'_, B> {
    /// Iterates over the `Output` nodes of node `id`, each after the index of its result.
    pub(crate) fn iter_result_readers(&self, id: NodeId) -> impl Iterator<Item = (usize, NodeId)> {
        self.result_readers.get(&id).into_iter().flatten().filter_map(|&reader| {
            if let Op::Output(index) = self.nodes[reader].op { Some((index, reader)) } else { None }
        })
    }

    /// Returns whether any node reads result `index` of node `id`.
    pub(crate) fn is_result_read(&self, id: NodeId, index: usize) -> bool {
        self.iter_result_readers(id).any(|(read_index, _)| read_index == index)
    }

    /// Like [`allocate_output`](Self::allocate_output), for result `index` of node `id`.
    pub(crate) fn allocate_result(
        &mut self,
        id: NodeId,
        index: usize,
        format: MemoryFormat,
    ) -> Result<BufferView> {
        self.allocate_accepted_result(id, index, |view, _| format.accepts_layout(&view.layout))
    }

    /// Chooses where result `index` of node `id` is computed: its preferred destination if that
    /// `is_accepted`, and otherwise a new row-major buffer, even if nothing reads it.
    pub(crate) fn allocate_accepted_result(
        &mut self,
        id: NodeId,
        index: usize,
        is_accepted: impl FnOnce(&BufferView, &[Buffer]) -> bool,
    ) -> Result<BufferView> {
        let readers = self.iter_result_readers(id).filter(|&(read_index, _)| read_index == index);
        let readers: Vec<_> = readers.map(|(_, reader)| reader).collect();
        let Some(&first) = readers.first() else {
            let ty = &self.nodes[id].infer_result_types(self.nodes)?[index];
            let layout = MemoryFormat::Any.contiguous_layout(&ty.shape.to_concrete());
            return self.allocate_buffer(BufferSource::Temporary, ty.dtype, layout);
        };
        let destination = self.find_preferred_destination(first)?;
        let destination = destination.filter(|view| is_accepted(view, &self.plan.buffers));
        let result = self.assign_location(first, destination, MemoryFormat::Any)?;
        readers.into_iter().for_each(|reader| self.values[reader] = Some(result.clone()));
        Ok(result)
    }

    /// Allocates the one result of node `id`, or all of its results, in row-major order.
    pub(crate) fn allocate_row_major_results(&mut self, id: NodeId) -> Result<Vec<BufferView>> {
        if !self.nodes[id].op.has_multiple_results() {
            return Ok(vec![self.allocate_row_major_output(id)?]);
        }
        (0..self.nodes[id].infer_result_types(self.nodes)?.len())
            .map(|index| self.allocate_accepted_result(id, index, |x, _| x.layout.is_contiguous()))
            .collect()
    }
}
