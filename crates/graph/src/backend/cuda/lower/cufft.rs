//! Lowers Fourier transforms to cuFFT.

use std::sync::Arc;

use super::Lowering;
use crate::Result;
use crate::backend::cuda::driver::CufftTransform;
use crate::backend::gpu::kernel::Kernel;
use crate::ir::{Fourier, NodeId};
use crate::plan::BufferView;

/// Returns the memory order that makes the lines along `axis` contiguous. The components of a
/// complex tensor are on its first axis, which `axis` does not count, and are interleaved.
fn compute_memory_order(rank: usize, axis: usize, is_complex: bool) -> Vec<usize> {
    let (first, axis) = (usize::from(is_complex), axis + usize::from(is_complex));
    (first..rank).filter(|&other| other != axis).chain([axis]).chain(0..first).collect()
}

impl Lowering<'_> {
    pub(super) fn lower_fourier(&mut self, id: NodeId, kind: Fourier, axis: usize) -> Result<()> {
        let (node, operand) = (&self.nodes[id], self.nodes[id].operands[0]);
        let [is_input_complex, is_output_complex] = kind.complex_operand_and_result();
        let (mut input, input_shape) = (self.resolve_value(operand)?, &self.nodes[operand].shape);
        let signal_shape = match kind {
            Fourier::ToReal => &node.shape[..],
            _ => &input_shape[usize::from(is_input_complex)..],
        };
        let len = signal_shape[axis];
        let input_order = compute_memory_order(input_shape.rank(), axis, is_input_complex);
        if kind == Fourier::ToReal || !self.is_dense(&input, &input_order) {
            let packed = self.allocate_dense(node.dtype, input_shape, &input_order)?;
            match kind {
                Fourier::ToReal => self.copy_hermitian(operand, &input, &packed, axis, len)?,
                _ => self.emit_padded_copy(operand, input, &packed, &vec![0; input_order.len()])?,
            }
            input = packed;
        }
        let line_count = signal_shape.iter().product::<usize>() / len;
        let transform = CufftTransform { kind, dtype: node.dtype, len, line_count };
        let output_order = compute_memory_order(node.shape.rank(), axis, is_output_complex);
        let mut outputs = vec![
            self.allocate_dense(node.dtype, &node.shape, &output_order)?,
            self.allocate_workspace(transform.compute_workspace_bytes())?,
        ];
        if kind == Fourier::ToReal {
            outputs.push(self.allocate_dense(node.dtype, input_shape, &input_order)?);
        }
        self.values[id] = Some(outputs[0].clone());
        self.emit_instruction(Kernel::Native(Arc::new(transform)), &[id], vec![input], &outputs);
        Ok(())
    }

    /// Copies half of the spectrum of `len` real numbers. It zeroes the imaginary parts at frequencies
    /// 0 and `len / 2`, which the op ignores, but for which cuFFT's result is undefined.
    fn copy_hermitian(
        &mut self,
        node: NodeId,
        from: &BufferView,
        to: &BufferView,
        axis: usize,
        len: usize,
    ) -> Result<()> {
        let mut offsets = vec![0; from.layout.rank() - 1];
        for (component, frequencies) in [(0, 0..len / 2 + 1), (1, 1..len.div_ceil(2))] {
            let layout = from.layout.index(0, component)?;
            let layout = layout.slice(axis, frequencies.start, frequencies.len(), 1)?;
            let to = BufferView { layout: to.layout.index(0, component)?, ..*to };
            offsets[axis] = frequencies.start as isize;
            self.emit_padded_copy(node, BufferView { layout, ..*from }, &to, &offsets)?;
        }
        Ok(())
    }
}
