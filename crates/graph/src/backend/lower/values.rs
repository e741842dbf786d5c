//! Resolves the locations that values are read from and written to.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensor_core::{DType, Layout, Tensor};
use tensor_ops::kernel::MemoryFormat;

use super::{Argument, Backend, Lowering};
use crate::Result;
use crate::backend::Node;
use crate::ir::{NodeId, Op};
use crate::plan::{Buffer, BufferSource, BufferView};

/// The maximum depth to which nested concatenations share one buffer.
const MAX_CONCAT_NESTING: usize = 4;

/// Maps each concat operand, looking through a reshape, to the first concatenation that uses it,
/// and to its start and size along the concatenated axis.
pub(super) fn find_concat_slots(nodes: &[Node]) -> FxHashMap<NodeId, (NodeId, usize, usize)> {
    let mut parts = FxHashMap::default();
    for (id, node) in nodes.iter().enumerate() {
        let (Op::Concat { axis }, mut start) = (&node.op, 0) else { continue };
        for &part in &node.operands {
            let computed =
                if nodes[part].op == Op::Reshape { nodes[part].operands[0] } else { part };
            parts.entry(computed).or_insert((id, start, nodes[part].shape[*axis]));
            start += nodes[part].shape[*axis];
        }
    }
    parts
}

/// Returns the layout of a view other than a reshape.
fn compute_view_layout(view: &Node, source: &Layout) -> Result<Layout> {
    Ok(match view.op {
        Op::Permute(ref axes) => source.permute(axes)?,
        Op::Slice { axis, start, step } => {
            source.slice(axis, start.as_concrete(), view.shape[axis], step)?
        }
        Op::Flip { axis } => source.flip(axis)?,
        _ => source.broadcast_to(&view.shape)?,
    })
}

impl<B: Backend> Lowering<'_, B> {
    /// Allocates a buffer for the value of `node`.
    pub(crate) fn allocate_node_buffer(
        &mut self,
        source: BufferSource,
        node: NodeId,
        order: MemoryFormat,
    ) -> Result<BufferView> {
        self.allocate_buffer(
            source,
            self.nodes[node].dtype,
            order.contiguous_layout(&self.nodes[node].shape),
        )
    }

    pub(crate) fn allocate_buffer(
        &mut self,
        source: BufferSource,
        dtype: DType,
        layout: Layout,
    ) -> Result<BufferView> {
        self.plan.buffers.push(Buffer { source, bytes: layout.shape().byte_count(dtype)? });
        Ok(BufferView { buffer: self.plan.buffers.len() - 1, dtype, layout })
    }

    /// Returns the location of `node`, in the node's shape.
    pub(crate) fn resolve_value(&mut self, node: NodeId) -> Result<BufferView> {
        let (mut views, mut source) = (SmallVec::<NodeId, 4>::new(), node);
        while self.values[source].is_none() && self.nodes[source].op.is_view() {
            views.push(source);
            source = self.nodes[source].operands[0];
        }
        let (mut value, mut holder) = (self.resolve_view_in_any_shape(source)?, source);
        for &view in views.iter().rev() {
            if self.nodes[view].op != Op::Reshape {
                value = self.reshape_or_copy(holder, value, &self.nodes[holder].shape)?;
                value.layout = compute_view_layout(&self.nodes[view], &value.layout)?;
            }
            (self.values[view], holder) = (Some(value.clone()), view);
        }
        self.reshape_or_copy(node, value, &self.nodes[node].shape)
    }

    /// Returns the location of the elements of `node`, in any shape.
    pub(crate) fn resolve_view_in_any_shape(&mut self, node: NodeId) -> Result<BufferView> {
        match &self.values[node] {
            Some(value) => Ok(value.clone()),
            None if self.deferred.contains_key(&node) => self.materialize_deferred(node),
            None if self.nodes[node].op.is_view() => self.resolve_value(node),
            None => self.lower_leaf(node),
        }
    }

    /// Reshapes `value`, which holds `node`, to `shape`. A copy, if needed, is reused by later
    /// readers.
    pub(crate) fn reshape_or_copy(
        &mut self,
        node: NodeId,
        value: BufferView,
        shape: &[usize],
    ) -> Result<BufferView> {
        if **value.layout.shape() == *shape {
            return Ok(value);
        }
        if let Some(layout) = value.layout.reshape(shape) {
            return Ok(BufferView { layout, ..value });
        }
        let copy = BufferView {
            layout: Layout::contiguous(shape),
            ..self.copy_to_temporary(node, value, MemoryFormat::Any)?
        };
        Ok(self.values[node].insert(copy).clone())
    }

    fn lower_leaf(&mut self, node: NodeId) -> Result<BufferView> {
        if let Some(value) = B::materialize_leaf(self, node)? {
            return Ok(value);
        }
        let dtype = self.nodes[node].dtype;
        let io_layouts = self.io_layouts;
        let strided = |name: &Arc<str>| io_layouts.find_layout(&BufferSource::Input(name.clone()));
        let strided_value = match &self.nodes[node].op {
            &Op::Argument(index) => {
                let (Argument { layout, .. }, buffer) =
                    (&self.io_layouts.arguments[index], self.argument_buffer(index));
                self.plan.buffers[buffer].bytes = layout.shape().byte_count(dtype)?;
                Some(BufferView { buffer, dtype, layout: layout.clone() })
            }
            Op::Input(name) if let Some(layout) = strided(name) => Some(self.allocate_buffer(
                BufferSource::Input(name.clone()),
                dtype,
                layout.clone(),
            )?),
            _ => None,
        };
        if let Some(value) = strided_value {
            return Ok(self.values[node].insert(value).clone());
        }
        let source = match &self.nodes[node].op {
            Op::Input(name) => BufferSource::Input(name.clone()),
            Op::Parameter(name) => BufferSource::Parameter(name.clone()),
            Op::Constant(tensor) => BufferSource::Constant(tensor.0.clone()),
            Op::Literal(value) => BufferSource::Constant(Arc::new(Tensor::scalar(value.0))),
            op => unreachable!("{} is read before it is computed", op.name()),
        };
        let value = self.allocate_node_buffer(source, node, MemoryFormat::Any)?;
        Ok(self.values[node].insert(value).clone())
    }

    /// Returns the value of `node` in a layout that `order` accepts, copying if necessary.
    pub(crate) fn resolve_in_order(
        &mut self,
        node: NodeId,
        order: MemoryFormat,
    ) -> Result<BufferView> {
        let mut value = self.resolve_value(node)?;
        if !order.accepts_layout(&value.layout) {
            value = self.copy_to_temporary(node, value, order)?;
            self.values[node] = Some(value.clone());
        }
        Ok(value)
    }

    /// Returns the value of `node` in row-major order, copying if necessary.
    pub(crate) fn resolve_contiguous_view(&mut self, node: NodeId) -> Result<BufferView> {
        let value = self.resolve_value(node)?;
        if value.layout.is_contiguous() {
            Ok(value)
        } else {
            self.copy_to_temporary(node, value, MemoryFormat::Any)
        }
    }

    /// Returns a contiguous copy of `value`, which holds `node`.
    pub(crate) fn copy_to_temporary(
        &mut self,
        node: NodeId,
        value: BufferView,
        order: MemoryFormat,
    ) -> Result<BufferView> {
        let copy = self.allocate_buffer(
            BufferSource::Temporary,
            value.dtype,
            order.contiguous_layout(value.layout.shape()),
        )?;
        self.emit_copy(node, value, &copy);
        Ok(copy)
    }

    /// Copies `node` to `target`, unless it was computed there.
    pub(crate) fn copy_to_target(&mut self, node: NodeId, target: &BufferView) -> Result<()> {
        let value = self.resolve_value(node)?;
        if !value.is_same_view(target) {
            self.emit_copy(node, value, target);
        }
        Ok(())
    }

    pub(crate) fn emit_copy(&mut self, node: NodeId, from: BufferView, to: &BufferView) {
        let kernel = self.backend.create_copy_kernel(&from, to);
        self.emit_instruction(kernel, &[node], vec![from], std::slice::from_ref(to));
    }

    /// Chooses where `node` is computed: its preferred destination if `order` accepts that layout,
    /// and otherwise a new buffer.
    pub(crate) fn allocate_output(
        &mut self,
        node: NodeId,
        order: MemoryFormat,
    ) -> Result<BufferView> {
        let destination = self
            .find_preferred_destination(node)?
            .filter(|destination| order.accepts_layout(&destination.layout));
        self.assign_location(node, destination, order)
    }

    /// Like `allocate_output`, for a kernel that writes in row-major order.
    pub(crate) fn allocate_row_major_output(&mut self, node: NodeId) -> Result<BufferView> {
        let destination = self
            .find_preferred_destination(node)?
            .filter(|destination| destination.layout.is_contiguous());
        self.assign_location(node, destination, MemoryFormat::Any)
    }

    /// Returns the location of `node` as a plan output or within a concatenation, if it has one.
    pub(crate) fn find_preferred_destination(
        &mut self,
        node: NodeId,
    ) -> Result<Option<BufferView>> {
        self.find_nested_destination(node, MAX_CONCAT_NESTING)
    }

    /// Allocates a buffer in the preferred layout of `node`. Its shape may differ from the node's.
    pub(crate) fn allocate_preferred_layout(&mut self, node: NodeId) -> Result<BufferView> {
        let Node { dtype, shape, .. } = &self.nodes[node];
        let layout = self.analysis.innermost[node].and_then(|innermost| innermost.to_layout(shape));
        self.allocate_buffer(
            BufferSource::Temporary,
            *dtype,
            layout
                .unwrap_or_else(|| self.get_preferred_memory_format(node).contiguous_layout(shape)),
        )
    }

    /// Records that `node` is computed in `destination`, or in a new buffer if that is `None`.
    pub(crate) fn assign_location(
        &mut self,
        node: NodeId,
        destination: Option<BufferView>,
        order: MemoryFormat,
    ) -> Result<BufferView> {
        let value = destination
            .map_or_else(|| self.allocate_node_buffer(BufferSource::Temporary, node, order), Ok)?;
        Ok(self.values[node].insert(value).clone())
    }

    fn find_nested_destination(
        &mut self,
        node: NodeId,
        nesting: usize,
    ) -> Result<Option<BufferView>> {
        if let Some(target) = self.targets.get(&node) {
            return Ok(Some(target.clone()));
        }
        let Some(&(concat, start, len)) = self.concat_slots.get(&node).filter(|_| nesting > 0)
        else {
            return Ok(None);
        };
        let part = self.slice_concat_buffer(concat, start, len, nesting - 1)?;
        Ok(part
            .layout
            .reshape(self.nodes[node].shape.clone())
            .map(|layout| BufferView { layout, ..part }))
    }

    fn slice_concat_buffer(
        &mut self,
        concat: NodeId,
        start: usize,
        len: usize,
        nesting: usize,
    ) -> Result<BufferView> {
        if !self.concat_locations.contains_key(&concat) {
            let destination = self.find_nested_destination(concat, nesting)?;
            let value = self.assign_location(
                concat,
                destination,
                self.get_preferred_memory_format(concat),
            )?;
            self.concat_locations.insert(concat, value);
        }
        let (Op::Concat { axis }, value) =
            (&self.nodes[concat].op, &self.concat_locations[&concat])
        else {
            unreachable!("node {concat} must be a concatenation")
        };
        Ok(BufferView { layout: value.layout.slice(*axis, start, len, 1)?, ..*value })
    }

    /// Copies the operands that were not computed in place. Adjacent sources share one copy.
    pub(crate) fn lower_concat(&mut self, node: NodeId, axis: usize) -> Result<()> {
        let mut segments = Vec::<(NodeId, BufferView)>::new();
        for &part in &self.nodes[node].operands {
            let base = self.analysis.base[part];
            // Gather only the elements that this operand uses, directly into the destination.
            if self.is_deferred(base)
                && !self.nodes[part].shape.contains(&0)
                && self.values[part].is_none()
            {
                self.materialize_deferred(if self.nodes[part].op == Op::Reshape {
                    self.nodes[part].operands[0]
                } else {
                    part
                })?;
            }
            let value = self.resolve_value(part)?;
            match segments.last_mut() {
                Some((_, segment)) if let Some(longer) = segment.merge_adjacent(&value, axis) => {
                    *segment = longer
                }
                _ => segments.push((part, value)),
            }
        }
        let mut start = 0;
        for (first, from) in segments {
            let len = from.layout.shape()[axis];
            let to = self.slice_concat_buffer(node, start, len, MAX_CONCAT_NESTING)?;
            if !from.is_same_view(&to) {
                self.emit_copy(first, from, &to);
            }
            start += len;
        }
        Ok(())
    }

    pub(crate) fn get_preferred_memory_format(&self, node: NodeId) -> MemoryFormat {
        let Node { op, shape, .. } = &self.nodes[node];
        match op {
            Op::ConvWeightGrad { .. } => MemoryFormat::Filters,
            Op::Conv { .. } | Op::ConvInputGrad { .. } => MemoryFormat::ChannelsLast,
            _ if shape.rank() == 4
                && self.analysis.innermost[node]
                    .and_then(|innermost| innermost.find_axis(shape))
                    == Some(1) =>
            {
                MemoryFormat::ChannelsLast
            }
            _ => MemoryFormat::ContiguousRows,
        }
    }
}
