//! Lowers the all-reduce of data-parallel training to NCCL.

use std::sync::Arc;

use super::Lowering;
use crate::Result;
use crate::backend::cuda::driver::{NcclAllReduce, query_gpu_count};
use crate::backend::gpu::kernel::Kernel;
use crate::ir::{AllReduceMean, NodeId};

impl Lowering<'_> {
    pub(super) fn lower_all_reduce(&mut self, id: NodeId, op: AllReduceMean) -> Result<()> {
        // NCCL needs a GPU for each rank. The ranks agree on their collectives once per run, which
        // says nothing about the trip counts of their loops.
        let shares_gpus =
            query_gpu_count().is_some_and(|count| op.group.max_ranks_per_host() > count);
        if shares_gpus || self.is_loop_body() {
            return self.lower_host_fallback(id);
        }
        let node = &self.nodes[id];
        let call = NcclAllReduce { op, dtype: node.dtype, len: node.shape[0] };
        let inputs = node.operands.iter().map(|&operand| self.resolve_contiguous_view(operand));
        let inputs = inputs.collect::<Result<_>>()?;
        let outputs = [
            self.allocate_row_major_output(id)?,
            self.allocate_workspace(call.compute_workspace_bytes())?,
        ];
        self.emit_instruction(Kernel::Native(Arc::new(call)), &[id], inputs, &outputs).fallible =
            true;
        Ok(())
    }
}
