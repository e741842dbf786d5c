//! Lowers large convolutions to cuDNN, or to cuBLASLt if their windows do not overlap.

use std::sync::Arc;

use tensor_core::{DType, Layout};
use tensor_ops::kernel::MemoryFormat;

use super::cublaslt::{MatmulOperands, get_min_library_multiply_adds, uses_tensor_cores};
use super::{CudaBackend, Lowering, permute_location};
use crate::Result;
use crate::backend::Node;
use crate::backend::cuda::driver::{ConvPass, CudnnConv};
use crate::backend::gpu::kernel::Kernel;
use crate::ir::{NodeId, Op, Window};
use crate::plan::{BufferSource, BufferView};

/// The order in memory of the axes of a channels-last tensor.
const MEMORY_ORDER: [usize; 4] = [0, 2, 3, 1];
/// Tensor cores load this many channels at a time.
const CHANNEL_MULTIPLE: usize = 8;
/// The bounds of a workspace, which holds split-K partial sums or reordered operands.
const WORKSPACE_BYTES: [usize; 2] = [16 << 20, 128 << 20];

/// A convolution node, described by the forward convolution that it belongs to.
struct Convolution {
    pass: ConvPass,
    dtype: DType,
    window: Window,
    groups: usize,
    /// The shapes of `x`, `w` and `y`.
    shapes: [[usize; 4]; 3],
}

impl Convolution {
    fn from_node(node: &Node, nodes: &[Node]) -> Option<Self> {
        let (pass, window, groups) = match node.op {
            Op::Conv { window, groups } => (ConvPass::Forward, window, groups),
            Op::ConvInputGrad { window, groups } => (ConvPass::InputGradient, window, groups),
            Op::ConvWeightGrad { window, groups } => (ConvPass::WeightGradient, window, groups),
            _ => return None,
        };
        let operands = [&nodes[node.operands[0]], &nodes[node.operands[1]], node];
        let shapes = pass
            .get_operand_indices()
            .map(|index| std::array::from_fn(|axis| operands[index].shape[axis]));
        Some(Self { pass, dtype: operands[0].dtype, window, groups, shapes })
    }

    /// Returns the extent of `window_count` windows along spatial `axis`.
    fn compute_span(&self, axis: usize, window_count: usize) -> usize {
        let Window { size, stride, dilation, .. } = self.window;
        let start = (window_count - 1).saturating_mul(stride[axis]);
        (size[axis] - 1).saturating_mul(dilation[axis]).saturating_add(start).saturating_add(1)
    }

    /// Returns whether the windows tile the image, and a matmul of those patches is faster.
    fn is_patch_matmul(&self) -> bool {
        let (Window { size, stride, dilation, pad_before }, [x, _, y]) = (self.window, self.shapes);
        let is_tiling = (size, dilation, pad_before) == (stride, [1; 2], [0; 2])
            && (0..2).all(|axis| y[2 + axis] * size[axis] == x[2 + axis]);
        // Larger patches must be copied, which cuDNN avoids if there are enough channels.
        let has_few_channels = x[1] < CHANNEL_MULTIPLE && self.pass != ConvPass::InputGradient;
        is_tiling && self.groups == 1 && (size == [1; 2] || has_few_channels)
    }

    /// Makes the padding along `axis` part of `x`, and returns the offset of the image in it.
    fn include_padding_in_input(&mut self, axis: usize) -> usize {
        self.shapes[0][2 + axis] = self.compute_span(axis, self.shapes[2][2 + axis]);
        std::mem::take(&mut self.window.pad_before[axis])
    }

    /// Returns whether equal padding on both sides of `axis` gives the size of `y`. Many engines
    /// support no other padding, nor windows that are entirely within it.
    fn has_symmetric_padding(&self, axis: usize) -> bool {
        let (padding, [x, _, y]) = (self.window.pad_before[axis], self.shapes);
        let spans = self.compute_span(axis, y[2 + axis])..self.compute_span(axis, y[2 + axis] + 1);
        padding < self.compute_span(axis, 1) && spans.contains(&(x[2 + axis] + 2 * padding))
    }

    /// Pads the few channels of an image, and the filter's width to a multiple of the stride, so
    /// that the pixels of one stride can be read as one pixel. Returns their count.
    fn pad_for_tensor_cores(&mut self) -> usize {
        let Window { size, stride, dilation, .. } = &mut self.window;
        // On an H100, the weight gradient of merged pixels takes three times as long.
        let merges_pixels =
            self.pass == ConvPass::Forward && dilation[1] == 1 && stride[1] <= size[1];
        let pixel_count = if merges_pixels { stride[1] } else { 1 };
        size[1] = size[1].next_multiple_of(pixel_count);
        let multiple = (CHANNEL_MULTIPLE >> pixel_count.trailing_zeros().min(3)).max(1);
        let [x, w, _] = &mut self.shapes;
        x[1] = x[1].next_multiple_of(multiple);
        (w[1], w[3]) = (x[1], size[1]);
        pixel_count
    }
}

pub(super) fn should_use_cudnn(node: &Node, nodes: &[Node], backend: CudaBackend) -> bool {
    let Some(conv) = Convolution::from_node(node, nodes) else { return false };
    let [x_len, w_len, y_len] = conv.shapes.map(|shape| shape.iter().product::<usize>());
    let [x, w, y] = conv.shapes;
    let count_padded_elements = || {
        let spans = [0, 1].map(|axis| conv.compute_span(axis, y[2 + axis] + 1));
        spans.into_iter().fold(x[0] * x[1].max(CHANNEL_MULTIPLE), usize::saturating_mul)
    };
    matches!(conv.dtype, DType::F32 | DType::F16 | DType::BF16)
        && node.dtype == conv.dtype
        && ![x_len, w_len, y_len].contains(&0)
        && get_min_library_multiply_adds(conv.dtype, backend)
            .is_some_and(|minimum| y_len.saturating_mul(w_len / w[0]) >= minimum)
        && [x_len, w_len, y_len, count_padded_elements()]
            .iter()
            .all(|&len| len <= i32::MAX as usize)
}

impl Lowering<'_> {
    pub(super) fn lower_cudnn_conv(&mut self, id: NodeId) -> Result<()> {
        let node = &self.nodes[id];
        let mut conv = Convolution::from_node(node, self.nodes).expect("the node is a convolution");
        if conv.is_patch_matmul() {
            return self.lower_patch_matmul(id, &conv);
        }
        let has_few_channels = conv.shapes[0][1] < CHANNEL_MULTIPLE
            && conv.groups == 1
            && conv.pass != ConvPass::InputGradient
            && uses_tensor_cores(conv.dtype, self.backend);
        let merged_pixel_count = if has_few_channels { conv.pad_for_tensor_cores() } else { 1 };
        // The position of `x`, `w` and `y` within their padded tensors.
        let mut offsets = [[0; 4]; 3];
        for axis in 0..2 {
            if !conv.has_symmetric_padding(axis) || (axis == 1 && merged_pixel_count > 1) {
                offsets[0][2 + axis] = conv.include_padding_in_input(axis) as isize;
            }
        }

        let indices = conv.pass.get_operand_indices();
        let [first, second, result] = [0, 1, 2].map(|index| {
            let tensor = indices.iter().position(|&other| other == index).unwrap_or(index);
            (conv.shapes[tensor], offsets[tensor])
        });
        let inputs = vec![
            self.resolve_cudnn_operand(node.operands[0], first)?,
            self.resolve_cudnn_operand(node.operands[1], second)?,
        ];
        let out = self.allocate_dense(conv.dtype, &result.0, &MEMORY_ORDER)?;

        let Convolution { pass, dtype, window, mut shapes, .. } = conv;
        for shape in &mut shapes[..2] {
            (shape[1], shape[3]) = (shape[1] * merged_pixel_count, shape[3] / merged_pixel_count);
        }
        let operand_len: usize = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        let workspace_bytes =
            (2 * operand_len * dtype.size()).clamp(WORKSPACE_BYTES[0], WORKSPACE_BYTES[1]);
        let call = CudnnConv {
            pass,
            dtype,
            tf32: self.backend.allows_tf32(),
            shapes,
            padding: window.pad_before,
            stride: [window.stride[0], window.stride[1] / merged_pixel_count],
            dilation: window.dilation,
            workspace_bytes,
        };
        let outputs = [out.clone(), self.allocate_workspace(workspace_bytes)?];
        self.emit_instruction(Kernel::Native(Arc::new(call)), &[id], inputs, &outputs);
        let shape = std::array::from_fn(|axis| node.shape[axis]);
        self.values[id] = Some(match result == (shape, [0; 4]) {
            true => out,
            false => self.copy_with_padding(id, out, shape, result.1.map(|offset| -offset))?,
        });
        Ok(())
    }

    /// Returns `node` as a dense, aligned, channels-last tensor of `shape`, in which it starts at
    /// `offsets`.
    fn resolve_cudnn_operand(
        &mut self,
        node: NodeId,
        (shape, offsets): ([usize; 4], [isize; 4]),
    ) -> Result<BufferView> {
        let value = self.resolve_value(node)?;
        if value.layout.shape()[..] != shape || offsets != [0; 4] {
            return self.copy_with_padding(node, value, shape, offsets);
        }
        if self.is_dense(&value, &MEMORY_ORDER) {
            return Ok(value);
        }
        let copy = self.copy_with_padding(node, value, shape, offsets)?;
        Ok(self.values[node].insert(copy).clone())
    }

    /// Returns a channels-last tensor of `shape` that has `value` at `offsets`, and zeros elsewhere.
    fn copy_with_padding(
        &mut self,
        node: NodeId,
        value: BufferView,
        shape: [usize; 4],
        offsets: [isize; 4],
    ) -> Result<BufferView> {
        let out = self.allocate_dense(value.dtype, &shape, &MEMORY_ORDER)?;
        self.emit_padded_copy(node, value, &out, &offsets).map(|()| out)
    }

    /// Multiplies matrices that have a row for each patch of `x`, filter of `w` or pixel of `y`.
    fn lower_patch_matmul(&mut self, id: NodeId, conv: &Convolution) -> Result<()> {
        let (node, [x, w, y]) = (&self.nodes[id], conv.shapes);
        let (pixel_count, patch_len) = (y[0] * y[2] * y[3], w[1] * w[2] * w[3]);
        // For each tensor: its shape with split axes, the order of those, and the matrix's shape.
        let views: [(&[usize], &[usize], _); 3] = [
            (&[x[0], x[1], y[2], w[2], y[3], w[3]], &[0, 2, 4, 1, 3, 5], [pixel_count, patch_len]),
            (&w, &[0, 1, 2, 3], [w[0], patch_len]),
            (&y, &MEMORY_ORDER, [pixel_count, w[0]]),
        ];
        let layout = match conv.pass {
            ConvPass::WeightGradient => Layout::contiguous(w),
            _ => MemoryFormat::ChannelsLast.contiguous_layout(&node.shape),
        };
        self.values[id] =
            Some(self.allocate_buffer(BufferSource::Temporary, node.dtype, layout)?);
        let indices = conv.pass.get_operand_indices();
        let [x, w, y] = [0, 1, 2].map(|tensor| {
            let (shape, order, matrix_shape) = views[tensor];
            let operand = [node.operands[0], node.operands[1], id][indices[tensor]];
            let value = self.resolve_value(operand)?;
            let value = permute_location(&self.reshape_or_copy(operand, value, shape)?, order)?;
            let value = match value.layout.reshape(matrix_shape) {
                Some(_) => value,
                None => self.copy_to_temporary(operand, value, MemoryFormat::Any)?,
            };
            let layout = value.layout.reshape(matrix_shape).expect("the copy is contiguous");
            Result::<_>::Ok(BufferView { layout, ..value })
        });
        let transpose = |matrix: BufferView| permute_location(&matrix, &[1, 0]);
        let [lhs, rhs, output] = match conv.pass {
            ConvPass::Forward => [x?, transpose(w?)?, y?],
            ConvPass::InputGradient => [y?, w?, x?],
            ConvPass::WeightGradient => [transpose(y?)?, x?, w?],
        };
        let [lhs, rhs] = [lhs, rhs].map(|x| self.convert_to_cublas_layout(id, x, false));
        let operands = MatmulOperands { lhs: lhs?, rhs: rhs?, addend: None, output };
        self.emit_cublas_matmul(&[id], operands)
    }
}
