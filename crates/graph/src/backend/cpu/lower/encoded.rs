//! Lowers the uses of quantized or file-backed parameters.
//!
//! Matmuls and embeddings read such a parameter in its stored form. For any other instruction it is
//! decoded into the arena and discarded afterwards.

use std::sync::Arc;

use tensor_core::Layout;
use tensor_ops::kernel::MemoryFormat;

use super::Lowering;
use crate::Result;
use crate::backend::StorageOptions;
use crate::backend::cpu::{EncodedAccess, Kernel, Node};
use crate::ir::{NodeId, Op};
use crate::plan::{BufferSource, BufferView};

/// Returns the sorted ids of the encoded parameters and their views.
pub(super) fn find_encoded_nodes(
    storage: &StorageOptions,
    nodes: &[Node],
    bases: &[NodeId],
) -> Vec<NodeId> {
    let is_encoded = |id: &NodeId| match &nodes[bases[*id]].op {
        Op::Parameter(name) => storage.encoded.contains_key(name),
        _ => false,
    };
    (0..nodes.len()).filter(is_encoded).collect()
}

impl Lowering<'_, '_> {
    /// Returns the parameter name if node `id` is an encoded parameter.
    pub(super) fn find_encoded_parameter_name(&self, id: NodeId) -> Option<Arc<str>> {
        let Op::Parameter(name) = &self.nodes[id].op else { return None };
        self.backend.encoded.binary_search(&id).is_ok().then(|| name.clone())
    }

    /// Returns the name of the encoded parameter that node `id` refers to, and whether its last two
    /// axes are transposed. It must have `batch_rank` other axes.
    fn find_encoded_matrices(&self, id: NodeId, batch_rank: usize) -> Option<(Arc<str>, bool)> {
        let node = &self.nodes[id];
        let swapped = (0..batch_rank).chain([batch_rank + 1, batch_rank]);
        let transposed = matches!(&node.op, Op::Permute(axes) if axes.iter().copied().eq(swapped));
        let name =
            self.find_encoded_parameter_name(if transposed { node.operands[0] } else { id })?;
        (node.shape.rank() == batch_rank + 2).then_some((name, transposed))
    }

    pub(super) fn lower_decode(&mut self, id: NodeId, name: Arc<str>) -> Result<BufferView> {
        let out = self.assign_location(id, None, MemoryFormat::Any)?;
        self.emit_encoded_access(id, name, EncodedAccess::DecodeAll, Vec::new(), out.clone());
        Ok(out)
    }

    /// Ends the lifetime of the values that the last schedule item decoded.
    pub(super) fn discard_decoded_values(&mut self) {
        self.backend.encoded.iter().for_each(|&id| self.values[id] = None);
    }

    /// Lowers a row gather if its source is an encoded matrix. Returns whether it did.
    pub(super) fn try_lower_encoded_take(&mut self, id: NodeId) -> Result<bool> {
        let operands = &self.nodes[id].operands;
        let Some((name, false)) = self.find_encoded_matrices(operands[0], 0) else {
            return Ok(false);
        };
        let (indices, out) =
            (self.resolve_value(operands[1])?, self.assign_location(id, None, MemoryFormat::Any)?);
        self.emit_encoded_access(id, name, EncodedAccess::Take, vec![indices], out);
        Ok(true)
    }

    /// Lowers a matmul if either operand is an encoded matrix. Returns whether it did.
    pub(super) fn try_lower_encoded_matmul(&mut self, id: NodeId) -> Result<bool> {
        let (node, rounding) = (&self.nodes[id], self.rounding());
        let [left, right] = [node.operands[0], node.operands[1]];
        if let Some((name, transposed)) = self.find_encoded_matrices(right, 0) {
            let (x, out) =
                (self.resolve_value(left)?, self.assign_location(id, None, MemoryFormat::Any)?);
            self.emit_encoded_access(
                id,
                name,
                EncodedAccess::MatMul { transposed, rounding },
                vec![x],
                out,
            );
        } else if let Some((name, transposed)) = self.find_encoded_matrices(left, 0) {
            // W x is the transpose of xᵀ Wᵀ.
            let layout = Layout::contiguous([node.shape[1], node.shape[0]]);
            let out = self.allocate_buffer(BufferSource::Temporary, node.dtype, layout)?;
            let x = transpose(self.resolve_value(right)?)?;
            self.values[id] = Some(transpose(out.clone())?);
            self.emit_encoded_access(
                id,
                name,
                EncodedAccess::MatMul { transposed: !transposed, rounding },
                vec![x],
                out,
            );
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Lowers a grouped matmul if its weights are encoded. Returns whether it did.
    pub(super) fn try_lower_encoded_grouped_matmul(&mut self, id: NodeId) -> Result<bool> {
        let operands = &self.nodes[id].operands;
        let Some((name, transposed)) = self.find_encoded_matrices(operands[1], 1) else {
            return Ok(false);
        };
        let inputs = vec![self.resolve_value(operands[0])?, self.resolve_value(operands[2])?];
        let out = self.assign_location(id, None, MemoryFormat::Any)?;
        let access = EncodedAccess::GroupedMatMul { transposed, rounding: self.rounding() };
        self.emit_encoded_access(id, name, access, inputs, out);
        Ok(true)
    }

    fn emit_encoded_access(
        &mut self,
        id: NodeId,
        name: Arc<str>,
        access: EncodedAccess,
        x: Vec<BufferView>,
        out: BufferView,
    ) {
        // Memory-mapping the parameter's file can fail.
        self.emit_instruction(Kernel::Encoded(name, access), &[id], x, &[out]).fallible = true;
    }
}

fn transpose(matrix: BufferView) -> Result<BufferView> {
    Ok(BufferView { layout: matrix.layout.permute(&[1, 0])?, ..matrix })
}
