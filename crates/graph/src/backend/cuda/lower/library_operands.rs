//! Prepares operands in the layouts that libraries require.

use tensor_core::{DType, Layout};
use tensor_ops::kernel::{Access, AffineMap, Region};

use super::{CudaBackend, Lowering};
use crate::Result;
use crate::backend::cuda::driver::OPERAND_ALIGNMENT;
use crate::backend::lower::Backend;
use crate::ir::{NodeId, Op};
use crate::optimize::fuse::compute_dtype;
use crate::plan::{BufferSource, BufferView};

impl Lowering<'_> {
    pub(super) fn is_loop_body(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Argument(_)))
    }

    pub(super) fn allocate_workspace(&mut self, bytes: usize) -> Result<BufferView> {
        self.allocate_temporary(DType::U8, [bytes])
    }

    /// Allocates a dense tensor whose axes are in `memory_order`, outermost first.
    pub(super) fn allocate_dense(
        &mut self,
        dtype: DType,
        shape: &[usize],
        memory_order: &[usize],
    ) -> Result<BufferView> {
        let stored_shape: Vec<_> = memory_order.iter().map(|&axis| shape[axis]).collect();
        let mut inverse = vec![0; shape.len()];
        memory_order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
        let layout = Layout::contiguous(stored_shape).permute(&inverse)?;
        self.allocate_buffer(BufferSource::Temporary, dtype, layout)
    }

    /// Returns whether `value` is aligned, and dense with its axes in `memory_order`.
    pub(super) fn is_dense(&self, value: &BufferView, memory_order: &[usize]) -> bool {
        // The external buffers of a loop body may be at any address.
        let source = &self.plan.buffers[value.buffer].source;
        !matches!(source, BufferSource::Argument { .. } | BufferSource::Output(_))
            && (value.layout.offset() * value.dtype.size()).is_multiple_of(OPERAND_ALIGNMENT)
            && value.layout.permute(memory_order).is_ok_and(|layout| layout.is_contiguous())
    }

    /// Writes the floats `from` at `offsets` within `to`, and zeros elsewhere. It drops the elements
    /// that are outside `to`, and casts the others to its dtype.
    pub(super) fn emit_padded_copy(
        &mut self,
        node: NodeId,
        from: BufferView,
        to: &BufferView,
        offsets: &[isize],
    ) -> Result<()> {
        let (shape, strides) = (to.layout.shape(), from.layout.strides());
        let mut loops: Vec<_> = (0..shape.rank()).filter(|&axis| shape[axis] > 1).collect();
        loops.sort_by_key(|&axis| -to.layout.strides()[axis]);
        let create_map = |start, get_stride: &dyn Fn(usize) -> isize| {
            AffineMap::new(start, loops.iter().map(|&axis| get_stride(axis)))
        };
        let start = offsets.iter().zip(strides).map(|(offset, stride)| -offset * stride).sum();
        let mut access = Access::new(0, from.dtype, create_map(start, &|axis| strides[axis]));
        for (axis, &len) in from.layout.shape().iter().enumerate() {
            if offsets[axis] > 0 || shape[axis] as isize - offsets[axis] > len as isize {
                let coordinate = create_map(-offsets[axis], &|other| isize::from(other == axis));
                access = access.with_bound(coordinate, len);
            }
        }
        let dtype = compute_dtype(to.dtype).unwrap_or(to.dtype);
        let mut region = Region::new(dtype, loops.iter().map(|&axis| shape[axis]));
        let (value, inputs) = match from.layout.is_empty() {
            true => (region.literal(0.0), Vec::new()),
            false => (region.load(access), vec![from.clone()]),
        };
        let element = create_map(0, &|axis| to.layout.strides()[axis]);
        region.store(value, Access::new(inputs.len(), to.dtype, element));
        CudaBackend::lower_region(self, region, &[node], inputs, std::slice::from_ref(to))
    }
}
