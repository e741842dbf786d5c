//! Lowers sorts, and the scatters that are built on them.
//!
//! Each output element of a scatter gathers its own updates. It scans all indices if there are
//! few, and otherwise looks up its segment of the sorted indices.

use std::slice;

use tensor_core::{DType, Layout};
use tensor_ops::kernel::MemoryFormat;

use super::{GpuBackend, Lowering};
use crate::backend::gpu::kernels::scatter::{Scatter, ScatterInputs};
use crate::backend::gpu::kernels::sort::{MergePass, generate_merge_pass, generate_segment_starts};
use crate::ir::{NodeId, Op};
use crate::plan::BufferView;
use crate::{Result, ScatterMode};

/// A linear search beats the launches of a sort up to this many indices, or total comparisons.
const MAX_SEARCH_INDICES: usize = 16;
const MAX_SEARCH_COMPARISONS: usize = 1 << 23;
/// The same limit where one thread searches all indices.
const MAX_SEQUENTIAL_SEARCH_INDICES: usize = 1024;
/// Scatters with the same indices share their sort, if they are at most this many sorts apart.
const MAX_SORT_REUSE_DISTANCE: usize = 64;

impl<B: GpuBackend> Lowering<'_, B> {
    /// Writes the indices that sort `x` along `axis` to `out`, and returns the sorted values.
    pub(super) fn lower_argsort(
        &mut self,
        id: NodeId,
        x: &BufferView,
        axis: usize,
        is_descending: bool,
        out: &BufferView,
    ) -> Result<BufferView> {
        let (shape, mut inputs) = (x.layout.shape(), vec![x.clone()]);
        let mut pass = MergePass { axis, is_descending, run_len: 1 };
        loop {
            let is_last = pass.merged_len() >= shape[axis];
            let keys = self.allocate_temporary(x.dtype, shape)?;
            let indices =
                if is_last { out.clone() } else { self.allocate_temporary(DType::I64, shape)? };
            let outputs = vec![keys.clone(), indices];
            self.emit_generated(&[id], inputs, &outputs, |request| {
                generate_merge_pass(request, pass).into_auxiliary("sort")
            });
            if is_last {
                return Ok(keys);
            }
            (pass.run_len, inputs) = (pass.merged_len(), outputs);
        }
    }

    pub(super) fn lower_scatter(&mut self, id: NodeId, axis: usize) -> Result<()> {
        let node = &self.nodes[id];
        self.emit_index_check(id, id)?;
        let (mode, base, mut updates) = match node.op {
            Op::Scatter { mode, .. } => {
                (mode, Some(self.resolve_value(node.operands[0])?), node.operands[2])
            }
            _ => (ScatterMode::Add, None, node.operands[0]),
        };
        let mut sources = None;
        if matches!(self.nodes[updates].op, Op::Take { axis: x } | Op::Gather { axis: x } if x == axis)
            && self.is_deferred(updates)
        {
            sources = Some(self.resolve_indices(updates, axis)?);
            updates = self.nodes[updates].operands[0];
        }
        let (updates, indices) = (self.resolve_value(updates)?, self.resolve_indices(id, axis)?);
        let inputs =
            ScatterInputs { indices, updates, base, sources, segments: None, tile_partials: None };
        let (mut scatter, out) =
            (Scatter { axis, mode, inputs }, self.allocate_output(id, MemoryFormat::Any)?);
        let update_count = scatter.update_count();
        let should_sort = update_count > MAX_SEARCH_INDICES
            && (update_count.saturating_mul(out.layout.len()) > MAX_SEARCH_COMPARISONS
                || (mode == ScatterMode::Replace && update_count > MAX_SEQUENTIAL_SEARCH_INDICES));
        if should_sort {
            let [sorted, order, starts] = self.lower_segments(id, &scatter.inputs.indices, axis)?;
            scatter.inputs.segments = Some([order, starts]);
            scatter.inputs.tile_partials = self.lower_tile_partials(id, &scatter, sorted)?;
        }
        let inputs = scatter.inputs.list_operands();
        self.emit_generated(&[id], inputs, &[out], |request| scatter.generate(request));
        Ok(())
    }

    /// Returns the indices of a gather or a scatter in its rank, with size 1 on broadcast axes but
    /// `axis`.
    fn resolve_indices(&mut self, id: NodeId, axis: usize) -> Result<BufferView> {
        let node = &self.nodes[id];
        let indices = self.resolve_value(node.operands[1])?;
        let (dims, strides) = (indices.layout.shape(), indices.layout.strides());
        let dim_and_stride = |output_axis: usize| match node.op {
            Op::Take { .. } | Op::IndexAdd { .. } if output_axis == axis => (dims[0], strides[0]),
            Op::Gather { .. } | Op::Scatter { .. }
                if output_axis == axis || strides[output_axis] != 0 =>
            {
                (dims[output_axis], strides[output_axis])
            }
            _ => (1, 0),
        };
        let (dims, strides): (Vec<_>, Vec<_>) = (0..node.shape.rank()).map(dim_and_stride).unzip();
        Ok(BufferView { layout: Layout::new(dims, &strides, indices.layout.offset())?, ..indices })
    }

    /// Returns the sorted `indices`, the permutation that sorts them, and the start of each value's
    /// segment in that.
    fn lower_segments(
        &mut self,
        id: NodeId,
        indices: &BufferView,
        axis: usize,
    ) -> Result<[BufferView; 3]> {
        let mut shape = indices.layout.shape().clone();
        shape[axis] = self.nodes[id].shape[axis] + 1;
        let mut recent = self.sorted_indices.iter().rev().take(MAX_SORT_REUSE_DISTANCE);
        let earlier = recent.find(|(earlier_axis, earlier_indices, [.., starts])| {
            (*earlier_axis, starts.layout.shape()) == (axis, &shape)
                && earlier_indices.is_same_view(indices)
        });
        if let Some((.., segments)) = earlier {
            return Ok(segments.clone());
        }
        let order = self.allocate_temporary(DType::I64, indices.layout.shape())?;
        let sorted = self.lower_argsort(id, indices, axis, false, &order)?;
        let starts = self.allocate_temporary(DType::I64, shape)?;
        self.emit_generated(&[id], vec![sorted.clone()], slice::from_ref(&starts), |request| {
            generate_segment_starts(request, axis).into_auxiliary("find_segments")
        });
        let segments = [sorted, order, starts];
        self.sorted_indices.push((axis, indices.clone(), segments.clone()));
        Ok(segments)
    }

    /// Emits [`Scatter::generate_tile_partials`] for the `sorted` indices, if `scatter` has tiles.
    fn lower_tile_partials(
        &mut self,
        id: NodeId,
        scatter: &Scatter,
        sorted: BufferView,
    ) -> Result<Option<BufferView>> {
        let Some(tile_len) = scatter.select_tile_len() else { return Ok(None) };
        let mut shape = self.nodes[id].shape.clone();
        shape[scatter.axis] = scatter.update_count() / tile_len;
        let partials = self.allocate_temporary(scatter.select_accumulation_dtype(), shape)?;
        let inputs = ScatterInputs { indices: sorted, base: None, ..scatter.inputs.clone() };
        let (operands, tiled) = (inputs.list_operands(), Scatter { inputs, ..*scatter });
        self.emit_generated(&[id], operands, slice::from_ref(&partials), |request| {
            tiled.generate_tile_partials(request).into_auxiliary("reduce_tiles")
        });
        Ok(Some(partials))
    }
}
