//! Recognizes a region that can run as the epilogue of the matmul before it.

use smallvec::SmallVec;
use tensor_ops::kernel::{AffineMap, Region, StepKind};

use super::{Backend, Lowering};
use crate::ir::{NodeId, Op};
use crate::plan::BufferView;

/// An elementwise region over the `[rows, columns]` of a matmul's result. Each point reads only its
/// own element of that result, so any block of the region can run as soon as the block is computed.
pub(crate) struct EpilogueBody {
    /// It has two axes, only affine accesses, and no reduction.
    pub(crate) region: Region,
    /// The index of the region's input that is the matmul's result.
    pub(crate) result_operand: usize,
    /// Whether other instructions read the matmul's result, which must then be stored.
    pub(crate) must_store_result: bool,
}

impl<B: Backend> Lowering<'_, B> {
    /// Returns `region` as an epilogue of the last instruction, if that is possible. That
    /// instruction must compute an unbatched matmul. `region` computes `nodes` from `inputs`.
    pub(crate) fn match_epilogue_body(
        &self,
        region: &Region,
        nodes: &[NodeId],
        inputs: &[BufferView],
    ) -> Option<EpilogueBody> {
        let matmul =
            self.plan.instructions.last().filter(|x| self.nodes[x.nodes[0]].op == Op::MatMul)?;
        let result = matmul.outputs().first().filter(|x| x.layout.is_contiguous())?;
        let &[rows, columns] = &result.layout.shape()[..] else { return None };
        let mut reads = region.accesses.iter().filter(|access| {
            inputs.get(access.operand).is_some_and(|input| input.buffer == result.buffer)
        });
        let (Some(read), None) = (reads.next(), reads.next()) else { return None };

        // The region's axes, from the innermost to the outermost one of the result.
        let mut axes: SmallVec<usize, 6> = (0..region.dims.len()).collect();
        axes.sort_by_key(|&axis| read.element.strides[axis]);
        let column_axis_count =
            axes.partition_point(|&axis| read.element.strides[axis] < columns as isize);
        let (column_axes, row_axes) = axes.split_at(column_axis_count);
        let merge_axes = |map: &AffineMap, axes: &[usize], len: usize| {
            let stride = map.strides[*axes.first()?];
            let merged_len = axes.iter().try_fold(1, |count, &axis| {
                (map.strides[axis] == stride * count as isize).then(|| count * region.dims[axis])
            });
            (merged_len == Some(len)).then_some(stride)
        };
        let to_matrix_map = |map: &AffineMap| {
            let row_stride = if rows > 1 { merge_axes(map, row_axes, rows)? } else { 0 };
            let strides = [row_stride, merge_axes(map, column_axes, columns)?];
            Some(AffineMap::new(map.start, strides))
        };
        let is_elementwise = region.steps.iter().all(|step| match step.kind {
            StepKind::Store(access) => region.accesses[access].axes() == region.all_axes(),
            kind => !matches!(kind, StepKind::Reduce(..) | StepKind::Scatter { .. }),
        });
        let is_identity_read = to_matrix_map(&read.element)?
            == AffineMap::new(0, [if rows > 1 { columns as isize } else { 0 }, 1])
            && inputs[read.operand].layout.offset() == result.layout.offset();
        if !is_elementwise || !is_identity_read {
            return None;
        }

        let mut body = region.clone();
        body.dims = [rows, columns].into();
        for access in &mut body.accesses {
            access.element = to_matrix_map(&access.element).filter(|_| access.is_affine())?;
        }
        let must_store_result = !self.is_read_only_by(matmul.nodes[matmul.nodes.len() - 1], nodes);
        Some(EpilogueBody { region: body, result_operand: read.operand, must_store_result })
    }

    /// Returns whether only `readers` use `node`, directly or through views.
    fn is_read_only_by(&self, node: NodeId, readers: &[NodeId]) -> bool {
        let operands = readers.iter().flat_map(|&reader| &self.nodes[reader].operands);
        let mut pending: Vec<_> =
            operands.copied().filter(|&x| self.analysis.base[x] == node).collect();
        // Counts the uses by `readers` and by the views that lead to them.
        let (mut visited, mut use_count) = (Vec::new(), 0);
        while let Some(x) = pending.pop() {
            use_count += 1;
            if !visited.contains(&x) {
                visited.push(x);
                pending.extend(self.nodes[x].operands.first().filter(|_| x != node));
            }
        }
        use_count > 0 && use_count == visited.iter().map(|&x| self.analysis.uses[x]).sum::<u32>()
    }
}
