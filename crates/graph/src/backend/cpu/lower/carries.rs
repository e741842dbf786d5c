//! The copies of a loop carry that its batch partitions update.

use tensor_ops::kernel::{MemoryFormat, partition_range};

use super::Lowering;
use crate::Result;
use crate::backend::cpu::kernel::CarryReplicas;
use crate::backend::lower::{CARRY_SLOT_COUNT, CarryReaders, select_row};
use crate::optimize::Sharding;
use crate::plan::{BufferSource, BufferView};

/// Padding between partitions. Prefetching within a page would otherwise cause false sharing.
pub(super) const GAP_BYTES: usize = 4096;
/// Larger carries are not replicated: false sharing at their partition boundaries is negligible.
const MAX_REPLICATED_BYTES: usize = 64 << 10;

impl CarryReplicas {
    pub(super) fn new(
        readers: &CarryReaders,
        part: Sharding,
        bytes: usize,
        partition_count: usize,
    ) -> Self {
        let is_shared = readers.is_stacked()
            || (matches!(part, Sharding::Sharded(_)) && bytes > MAX_REPLICATED_BYTES);
        if is_shared || partition_count == 1 {
            return Self { count: 1, rows_per_copy: CARRY_SLOT_COUNT, task_stride: 0, part };
        }
        let rows_per_copy = CARRY_SLOT_COUNT + GAP_BYTES.div_ceil(bytes.max(1));
        Self {
            count: partition_count,
            rows_per_copy,
            task_stride: (rows_per_copy * bytes) as isize,
            part,
        }
    }
}

impl Lowering<'_, '_> {
    /// Combines the copies of a carry in `rows`, for the readers of its final value.
    pub(super) fn merge_carry_replicas(
        &mut self,
        readers: &CarryReaders,
        replicas: &CarryReplicas,
        rows: &BufferView,
        batch_size: usize,
    ) -> Result<()> {
        let Some(&reader) = readers.last.first().filter(|_| !readers.is_stacked()) else {
            return Ok(());
        };
        let value = match replicas.part {
            Sharding::Sharded(axis) if replicas.count > 1 => {
                let merged =
                    self.allocate_node_buffer(BufferSource::Temporary, reader, MemoryFormat::Any)?;
                let elements_per_sample = merged.layout.shape()[axis] / batch_size;
                for copy in 0..replicas.count {
                    let samples = partition_range(batch_size, replicas.count, copy);
                    let slice_shard = |tensor: &BufferView| {
                        tensor.layout.slice(
                            axis,
                            samples.start * elements_per_sample,
                            samples.len() * elements_per_sample,
                            1,
                        )
                    };
                    let from = select_row(rows, copy * replicas.rows_per_copy)?;
                    self.emit_copy(
                        reader,
                        BufferView { layout: slice_shard(&from)?, ..from },
                        &BufferView { layout: slice_shard(&merged)?, ..merged },
                    );
                }
                merged
            }
            Sharding::Partial => {
                let layout = rows.layout.slice(0, 0, replicas.count, replicas.rows_per_copy)?;
                let total =
                    self.allocate_node_buffer(BufferSource::Temporary, reader, MemoryFormat::Any)?;
                self.emit_row_sum(reader, BufferView { layout, ..*rows }, total.clone());
                total
            }
            _ => return Ok(()),
        };
        readers.last.iter().for_each(|&reader| self.values[reader] = Some(value.clone()));
        Ok(())
    }
}
