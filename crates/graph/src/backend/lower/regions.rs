//! Lowers fusion groups, copies and data-movement nodes to fused regions.

use smallvec::SmallVec;
use tensor_core::{DType, Layout};
use tensor_ops::kernel::{self, Access, AffineMap, AxisSet, MemoryFormat, Region, Value};

use super::index_map::IndexMap;
use super::{Backend, Lowering};
use crate::Result;
use crate::backend::{Node, element_count};
use crate::ir::{NodeId, Op, ReduceOp};
use crate::optimize::fuse::{
    FusedNode, FusionGroup, compute_dtype, iteration_shape, match_scatter_add_into_zeros,
    to_elementwise_op,
};
use crate::optimize::is_indexed_access_cheaper;
use crate::plan::BufferView;

/// The maximum depth of a chain of data-movement nodes that is inlined into its consumers.
const MAX_DEFERRAL_DEPTH: usize = 3;

type Loops = SmallVec<usize, 6>;

/// Builds the region that copies between two non-empty tensors of the same shape.
pub(crate) fn build_copy_region(from: &BufferView, to: &BufferView) -> Region {
    build_sum_region(from, to)
}

/// Builds the region that sums the non-empty `from` along the axes that have size 1 in `to`.
pub(crate) fn build_sum_region(from: &BufferView, to: &BufferView) -> Region {
    let axes = || (0..from.layout.rank()).filter(|&axis| from.layout.shape()[axis] > 1);
    let access = |operand, BufferView { dtype, layout, .. }: &BufferView| {
        let stride =
            |axis: usize| if layout.shape()[axis] > 1 { layout.strides()[axis] } else { 0 };
        Access::new(operand, *dtype, AffineMap::new(0, axes().map(stride)))
    };
    let mut region = Region::new(from.dtype, axes().map(|axis| from.layout.shape()[axis]));
    let summed_axes = axes().enumerate().filter(|&(_, axis)| to.layout.shape()[axis] == 1);
    let value = region.load(access(0, from));
    let value = region.reduce(ReduceOp::Sum, value, summed_axes.map(|(index, _)| index).collect());
    region.store(value, access(1, to));
    region
}

/// A fused region under construction, and its input tensors.
struct RegionBuilder<'a> {
    dims: &'a [usize],
    region: Region,
    inputs: Vec<BufferView>,
    loads: Vec<(Access, Value)>,
}

impl<'a> RegionBuilder<'a> {
    fn new(dtype: DType, dims: &'a [usize]) -> Self {
        Self {
            dims,
            region: Region::new(dtype, dims.iter().copied()),
            inputs: Vec::new(),
            loads: Vec::new(),
        }
    }

    fn intern_input(&mut self, tensor: BufferView) -> usize {
        let existing = self.inputs.iter().position(|existing| existing.is_same_view(&tensor));
        existing.unwrap_or_else(|| {
            self.inputs.push(tensor);
            self.inputs.len() - 1
        })
    }
}

/// Returns the loops of `member` as pairs of a domain axis and a loop index.
fn pair_axes_with_loop_indices<'a>(
    member: &'a FusedNode,
    dims: &'a [usize],
    shape: &'a [usize],
) -> impl Iterator<Item = (usize, usize)> + 'a {
    let (mut axis, mut count) = (0, 1);
    member.axes.iter().map(move |&loop_index| {
        while count == shape[axis] {
            (axis, count) = (axis + 1, 1);
        }
        count *= dims[loop_index];
        (axis, loop_index)
    })
}

impl<B: Backend> Lowering<'_, B> {
    pub(crate) fn lower_fusion_group(&mut self, group: &FusionGroup) -> Result<()> {
        let mut builder = RegionBuilder::new(group.dtype, &group.dims);
        let mut values = Vec::<Value>::with_capacity(group.members.len());
        let position =
            |node: NodeId| group.members.binary_search_by_key(&node, |member| member.node).ok();
        for member in &group.members {
            let node = &self.nodes[member.node];
            let scattered = match_scatter_add_into_zeros(node, self.nodes);
            let mut operands = SmallVec::<Value, 3>::new();
            for &operand in
                node.operands.iter().filter(|&&x| scattered.is_none_or(|values| values == x))
            {
                operands.push(match position(self.analysis.base[operand]) {
                    Some(index) => values[index],
                    None => self.load_operand(&mut builder, operand, &member.axes)?,
                });
            }
            let value = match (&node.op, to_elementwise_op(&node.op)) {
                (_, Some(formula)) => builder.region.apply(formula, &operands),
                (Op::Reduce { op, .. }, _) => builder.region.reduce(
                    *op,
                    operands[0],
                    self.split_kept_and_reduced_loops(member, group).1,
                ),
                // A cast is applied by the load of its operand, and a scatter by its store.
                _ => operands[0],
            };
            let should_round = self.should_round_before_consumers(member.node, group);
            values.push(if should_round { builder.region.round(value, node.dtype) } else { value });
        }

        let (mut writes, mut outputs) = (Vec::new(), Vec::new());
        for (member, &value) in
            group.members.iter().zip(&values).filter(|(member, _)| self.stored[member.node])
        {
            let (node, (kept_loops, reduced_loops)) =
                (&self.nodes[member.node], self.split_kept_and_reduced_loops(member, group));
            if match_scatter_add_into_zeros(node, self.nodes).is_none() {
                let index_map = IndexMap::new(builder.dims, kept_loops);
                outputs.push(self.allocate_region_output(member.node, &index_map.shape())?);
                writes.push((value, index_map, None));
                continue;
            }
            let mut index_map = IndexMap::new(builder.dims, member.axes.iter().copied());
            self.emit_index_check(member.node, member.node)?;
            self.apply_node_indexing(
                member.node,
                [iteration_shape(node, self.nodes), &node.shape],
                &mut index_map,
            )?;
            outputs.push(self.allocate_contiguous_output(member.node, &index_map.shape())?);
            writes.push((
                value,
                index_map,
                Some([member.axes.iter().copied().collect(), reduced_loops]),
            ));
        }
        // Indices are inputs, so they must be registered before the outputs are numbered.
        for ((_, index_map, _), output) in writes.iter().zip(&outputs) {
            index_map.clone().into_access(output, 0, |indices| builder.intern_input(indices));
        }
        for (position, ((value, index_map, scatter), output)) in
            writes.into_iter().zip(&outputs).enumerate()
        {
            let access =
                index_map.into_access(output, builder.inputs.len() + position, |indices| {
                    builder.intern_input(indices)
                });
            match scatter {
                Some(axes) => builder.region.scatter(value, access, output.layout.len(), axes),
                None => builder.region.store(value, access),
            }
        }
        let members: SmallVec<NodeId, 8> = group.members.iter().map(|member| member.node).collect();
        B::lower_region(self, builder.region, &members, builder.inputs, &outputs)
    }

    /// Returns the loops of `member` that its result keeps, and those that it reduces.
    fn split_kept_and_reduced_loops(
        &self,
        member: &FusedNode,
        group: &FusionGroup,
    ) -> (Loops, AxisSet) {
        let node = &self.nodes[member.node];
        let is_reduced = |axis: usize| match node.op {
            Op::Reduce { ref axes, .. } => axes.contains(&axis),
            Op::IndexAdd { axis: scatter_axis } | Op::Scatter { axis: scatter_axis, .. } => {
                axis == scatter_axis
            }
            Op::Fold(_) => axis >= 2,
            _ => false,
        };
        let loops = |reduced: bool| {
            let all =
                pair_axes_with_loop_indices(member, &group.dims, iteration_shape(node, self.nodes));
            all.filter(move |&(axis, _)| is_reduced(axis) == reduced)
                .map(|(_, loop_index)| loop_index)
        };
        (loops(false).collect(), loops(true).collect())
    }

    /// Returns whether a half-precision node must be rounded before its consumers in `group` read
    /// it, not just at its store: if it is a cast, or if the extra precision would be observable.
    fn should_round_before_consumers(&self, id: NodeId, group: &FusionGroup) -> bool {
        let node = &self.nodes[id];
        let reads = |reader: &&Node| reader.operands.iter().any(|&x| self.analysis.base[x] == id);
        let mut readers = group.members.iter().map(|member| &self.nodes[member.node]).filter(reads);
        let must_agree = self.stored[id] || node.op == Op::Cast;
        compute_dtype(node.dtype).is_some_and(|dtype| dtype != node.dtype)
            && readers.any(|reader| must_agree || matches!(reader.op, Op::Compare(_)))
    }

    fn load_operand(
        &mut self,
        builder: &mut RegionBuilder<'_>,
        node: NodeId,
        loops: &[usize],
    ) -> Result<Value> {
        if let Op::Literal(literal) = self.nodes[self.analysis.base[node]].op
            && builder.region.dtype.is_float()
        {
            return Ok(builder.region.literal(literal.0.to()));
        }
        let mut index_map = IndexMap::new(builder.dims, loops.iter().copied());
        let tensor = self.resolve_index_map(node, &mut index_map)?;
        let position = builder.intern_input(tensor.clone());
        let access =
            index_map.into_access(&tensor, position, |indices| builder.intern_input(indices));
        if let Some((_, value)) = builder.loads.iter().find(|(cached, _)| *cached == access) {
            return Ok(*value);
        }
        let value = builder.region.load(access.clone());
        builder.loads.push((access, value));
        Ok(value)
    }

    /// Chooses where a region stores `node`, and returns that location reshaped to `shape`.
    fn allocate_region_output(&mut self, node: NodeId, shape: &[usize]) -> Result<BufferView> {
        match self
            .find_preferred_destination(node)?
            .and_then(|destination| Some((destination.layout.reshape(shape)?, destination)))
        {
            Some((layout, destination)) => Ok(BufferView {
                layout,
                ..self.assign_location(node, Some(destination), MemoryFormat::Any)?
            }),
            None => self.allocate_new_output(node, shape),
        }
    }

    /// Like `allocate_region_output`, but contiguous, because a scatter zero-fills it as one range.
    fn allocate_contiguous_output(&mut self, node: NodeId, shape: &[usize]) -> Result<BufferView> {
        let is_contiguous = self
            .find_preferred_destination(node)?
            .is_some_and(|destination| destination.layout.is_contiguous());
        if is_contiguous {
            self.allocate_region_output(node, shape)
        } else {
            self.allocate_new_output(node, shape)
        }
    }

    fn allocate_new_output(&mut self, node: NodeId, shape: &[usize]) -> Result<BufferView> {
        let mut destination = self.allocate_preferred_layout(node)?;
        let layout = destination.layout.reshape(shape).unwrap_or_else(|| {
            destination.layout = Layout::contiguous(&self.nodes[node].shape);
            Layout::contiguous(shape)
        });
        Ok(BufferView {
            layout,
            ..self.assign_location(node, Some(destination), MemoryFormat::Any)?
        })
    }

    /// Returns whether node `id` only reindexes its operand, in a way that a region can inline.
    pub(crate) fn is_readable_in_place(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        matches!(
            node.op,
            Op::Pad { step: 1, .. } | Op::Unfold(_) | Op::Take { .. } | Op::Gather { .. }
        ) && element_count(node) > 0
            && element_count(&self.nodes[node.operands[0]]) > 0
    }

    /// Returns whether node `id` is inlined into its consumers, and has not been materialized.
    pub(crate) fn is_deferred(&self, id: NodeId) -> bool {
        self.values[id].is_none() && self.deferred.contains_key(&id)
    }

    /// Inlines node `id` into its consumers. It is materialized only if one needs it in memory.
    pub(crate) fn defer_node_materialization(&mut self, id: NodeId) -> Result<()> {
        let node = &self.nodes[id];
        self.emit_index_check(id, node.operands[0])?;
        let source = self.analysis.base[node.operands[0]];
        let depth = if self.is_deferred(source) { self.deferred[&source] + 1 } else { 1 };
        self.deferred.insert(id, depth);
        let is_reused_gather = node.operands.len() > 1 && self.analysis.uses[id] > 1;
        // A consumer that runs after an update of the source would prevent an in-place update.
        let precedes_update = self.analysis.is_updated[source]
            && is_indexed_access_cheaper(element_count(node), element_count(&self.nodes[source]));
        // An access supports only strided index tensors, so non-float nodes are materialized.
        let must_be_stored = depth > MAX_DEFERRAL_DEPTH
            || is_reused_gather
            || precedes_update
            || !node.dtype.is_float();
        if must_be_stored { self.materialize_deferred(id).map(drop) } else { Ok(()) }
    }

    /// Computes a deferred node into a buffer.
    pub(crate) fn materialize_deferred(&mut self, id: NodeId) -> Result<BufferView> {
        let node = &self.nodes[id];
        let dims: Loops = node.shape.iter().copied().filter(|&len| len > 1).collect();
        let mut builder =
            RegionBuilder::new(compute_dtype(node.dtype).unwrap_or(node.dtype), &dims);
        let value = self.load_operand(&mut builder, id, &(0..dims.len()).collect::<Loops>())?;
        let out = self.allocate_region_output(id, &dims)?;
        let access =
            IndexMap::new(&dims, 0..dims.len()).into_access(&out, builder.inputs.len(), |_| 0);
        builder.region.store(value, access);
        B::lower_region(self, builder.region, &[id], builder.inputs, &[out])?;
        self.resolve_view_in_any_shape(id)
    }

    /// Emits a bounds check of the indices of node `id`, if any, against the indexed axis of
    /// `table`.
    pub(crate) fn emit_index_check(&mut self, id: NodeId, table: NodeId) -> Result<()> {
        let node = &self.nodes[id];
        let (Op::Take { axis }
        | Op::IndexAdd { axis }
        | Op::Gather { axis }
        | Op::Scatter { axis, .. }) = node.op
        else {
            return Ok(());
        };
        let (len, base) = (self.nodes[table].shape[axis], self.analysis.base[node.operands[1]]);
        if let Op::Constant(constant) = &self.nodes[base].op
            && kernel::check_indices("index", &constant.view(), &[len], 0).is_ok()
        {
            return Ok(());
        }
        // Check broadcast indices only once.
        let mut indices = node.operands[1];
        while matches!(self.nodes[indices].op, Op::Broadcast | Op::Reshape | Op::Permute(_)) {
            indices = self.nodes[indices].operands[0];
        }
        if self.checked_indices.insert((indices, len)) {
            let indices = self.resolve_value(indices)?;
            self.emit_instruction(
                self.backend.create_index_check_kernel(&indices, len),
                &[id],
                vec![indices],
                &[],
            )
            .fallible = true;
        }
        Ok(())
    }
}
