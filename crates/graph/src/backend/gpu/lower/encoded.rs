//! Lowers the uses of quantized or file-backed parameters, which stay on the GPU as they are stored.
//!
//! Embeddings and matmuls of few rows read that form. For any other instruction a parameter is decoded
//! into the arena, and discarded afterwards.

use std::sync::Arc;

use tensor_core::{DType, Encoding, Layout};
use tensor_ops::kernel::MemoryFormat;

use super::{GpuBackend, Lowering};
use crate::Result;
use crate::backend::gpu::kernels::weights::{WeightFormat, generate_row_decoder};
use crate::backend::{Node, StorageOptions};
use crate::ir::{NodeId, Op};
use crate::plan::{BufferSource, BufferView};

/// An encoded parameter.
pub(super) struct EncodedWeights {
    name: Arc<str>,
    pub(super) format: WeightFormat,
}

/// Returns the parameter that node `id` is, or is a cast of, if that is encoded.
pub(super) fn match_encoded_weights(
    storage: &StorageOptions,
    nodes: &[Node],
    id: NodeId,
) -> Option<EncodedWeights> {
    let is_float_cast = nodes[id].op == Op::Cast && nodes[id].dtype.is_float();
    let node = &nodes[if is_float_cast { nodes[id].operands[0] } else { id }];
    let Op::Parameter(name) = &node.op else { return None };
    let format = WeightFormat { encoding: *storage.encoded.get(name)?, shape: node.shape.clone() };
    // Decoding to another dtype must not skip a rounding to the parameter's.
    let is_exact = node.dtype == DType::F32 && format.encoding.dtype() != DType::F64;
    (nodes[id].dtype == node.dtype || is_exact)
        .then(|| EncodedWeights { name: name.clone(), format })
}

impl<B: GpuBackend> Lowering<'_, B> {
    pub(super) fn find_encoded_weights(&self, id: NodeId) -> Option<EncodedWeights> {
        match_encoded_weights(self.storage(), self.nodes, id)
    }

    /// Returns the encoded weights of which node `id` is the transpose of the last two axes.
    pub(super) fn find_transposed_encoded_weights(&self, id: NodeId) -> Option<EncodedWeights> {
        let Op::Permute(axes) = &self.nodes[id].op else { return None };
        let source = self.nodes[id].operands[0];
        let is_transpose = matches!(axes[..], [1, 0] | [0, 2, 1]);
        self.find_encoded_weights(source).filter(|_| is_transpose)
    }

    /// Returns the stored form of `weights`, as [`WeightFormat`] describes it.
    pub(super) fn resolve_stored_weights(
        &mut self,
        weights: &EncodedWeights,
    ) -> Result<BufferView> {
        let EncodedWeights { name, format } = weights;
        let (dtype, layout) = match format.encoding {
            Encoding::Dense(dtype) => {
                (dtype, Layout::contiguous([format.count_rows(), format.count_columns()]))
            }
            encoding => (DType::U8, Layout::contiguous([encoding.byte_count(&format.shape)?])),
        };
        let source = BufferSource::Parameter(name.clone());
        match self.plan.buffers.iter().rposition(|buffer| buffer.source == source) {
            Some(buffer) => Ok(BufferView { buffer, dtype, layout }),
            None => self.allocate_buffer(source, dtype, layout),
        }
    }

    /// Returns the value of node `id`, which `weights` hold.
    pub(super) fn lower_decode(
        &mut self,
        id: NodeId,
        weights: &EncodedWeights,
    ) -> Result<BufferView> {
        let (node, stored) = (&self.nodes[id], self.resolve_stored_weights(weights)?);
        if weights.format.encoding == Encoding::Dense(node.dtype) {
            return Ok(BufferView { layout: Layout::contiguous(&node.shape), ..stored });
        }
        self.emit_row_decoder(id, &weights.format, vec![stored])
    }

    /// Lowers node `id`, which takes rows of the matrix `weights`.
    pub(super) fn lower_encoded_take(
        &mut self,
        id: NodeId,
        weights: &EncodedWeights,
    ) -> Result<()> {
        let operands = &self.nodes[id].operands;
        self.emit_index_check(id, operands[0])?;
        let inputs = vec![self.resolve_stored_weights(weights)?, self.resolve_value(operands[1])?];
        self.emit_row_decoder(id, &weights.format, inputs).map(drop)
    }

    fn emit_row_decoder(
        &mut self,
        id: NodeId,
        format: &WeightFormat,
        inputs: Vec<BufferView>,
    ) -> Result<BufferView> {
        let (out, columns) =
            (self.assign_location(id, None, MemoryFormat::Any)?, format.count_columns());
        if !out.layout.is_empty() {
            let matrix = BufferView {
                layout: Layout::contiguous([out.layout.len() / columns, columns]),
                ..out
            };
            self.emit_generated(&[id], inputs, &[matrix], |request| {
                generate_row_decoder(request, format).into_auxiliary("decode")
            });
        }
        Ok(out)
    }

    /// Ends the lifetime of the decoded weights that `consumers` read.
    pub(super) fn discard_decoded_operands(&mut self, consumers: impl Iterator<Item = NodeId>) {
        for mut id in consumers.flat_map(|id| self.nodes[id].operands.iter().copied()) {
            if self.find_encoded_weights(self.analysis.base[id]).is_some() {
                self.values[id] = None;
                while self.nodes[id].op.is_view() {
                    id = self.nodes[id].operands[0];
                    self.values[id] = None;
                }
            }
        }
    }
}
