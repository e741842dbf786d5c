//! Nested plans, used by batch tiling and loops. Their buffers are bound to the parent's operands.

use std::sync::Arc;

use tensor_core::{DType, Layout, Shape};
use tensor_ops::kernel::{Access, AffineMap, PreparedRegion, ReduceOp, Region, partition_range};

use super::{CpuBackend, LoweredPlan, Lowering};
use crate::Result;
use crate::backend::StorageOptions;
use crate::backend::cpu::kernel::{BufferBinding, NestedPlan, Partitions};
use crate::backend::cpu::{Kernel, WeightPacking};
use crate::backend::lower::{Argument, IoLayouts, OperandBinding};
use crate::backend::pipeline::{allocate_plan, lower_graph};
use crate::ir::{IrGraph, NodeId};
use crate::optimize::GraphSharding;
use crate::optimize::Sharding;
use crate::plan::{BufferSource, BufferView};

/// A tensor that a nested plan reads or writes, covering the full batch.
pub(super) struct NestedOperand {
    /// The node in the parent graph.
    pub(super) node: NodeId,
    pub(super) tensor: BufferView,
    pub(super) part: Sharding,
    /// Whether the tensor is the same for every invocation of the plan.
    pub(super) is_invariant: bool,
}

impl NestedOperand {
    fn compute_shard_layout(&self, batch_size: usize, full_batch_size: usize) -> Result<Layout> {
        let full_layout = &self.tensor.layout;
        Ok(Layout::new(
            self.part.compute_shard_shape(full_layout.shape(), batch_size, full_batch_size),
            full_layout.strides(),
            full_layout.offset(),
        )?)
    }

    /// Returns the binding that locates a sample, given that operand `index` starts with this
    /// tensor.
    pub(super) fn to_binding(&self, index: usize, full_batch_size: usize) -> BufferBinding {
        let (layout, size) = (&self.tensor.layout, self.tensor.dtype.size() as isize);
        let batch_stride = match self.part {
            Sharding::Sharded(axis) => {
                (layout.shape()[axis] / full_batch_size) as isize * layout.strides()[axis] * size
            }
            Sharding::Replicated | Sharding::Partial => 0,
        };
        BufferBinding {
            base: OperandBinding::new(index, &self.tensor),
            batch_stride,
            ..BufferBinding::default()
        }
    }
}

/// The graph of a nested plan, covering the full batch.
pub(super) struct NestedGraph<'a> {
    pub(super) graph: &'a IrGraph<Shape>,
    /// The sharding of each node.
    pub(super) sharding: &'a GraphSharding,
    pub(super) batch_size: usize,
    /// The expected number of iterations of the loop that it is the body of, or 1.
    pub(super) trip_count: f64,
    pub(super) arguments: &'a [NestedOperand],
    pub(super) outputs: &'a [NestedOperand],
}

/// The lowered plan for a partition of `batch_size` samples.
pub(super) struct LoweredPartition {
    batch_size: usize,
    pub(super) graph: IrGraph<Shape>,
    pub(super) lowered: LoweredPlan,
}

impl Lowering<'_, '_> {
    pub(super) fn lower_partition(
        &self,
        nested: &NestedGraph<'_>,
        batch_size: usize,
    ) -> Result<LoweredPartition> {
        let mut graph =
            nested.sharding.build_shard_graph(nested.graph, batch_size, nested.batch_size);
        let argument = |operand: &NestedOperand| {
            let innermost = self.analysis.innermost[operand.node]
                .filter(|_| *operand.tensor.layout.shape() == self.nodes[operand.node].shape);
            Ok(Argument {
                layout: operand.compute_shard_layout(batch_size, nested.batch_size)?,
                is_invariant: operand.is_invariant,
                innermost,
            })
        };
        let arguments = nested.arguments.iter().map(argument).collect::<Result<Vec<_>>>()?;
        let targets = nested
            .outputs
            .iter()
            .map(|operand| operand.compute_shard_layout(batch_size, nested.batch_size))
            .collect::<Result<Vec<_>>>()?;
        let StorageOptions { fast_convolutions, precision, .. } = *self.backend.storage;
        let is_upcast = |operand: &NestedOperand| {
            operand.is_invariant && self.is_upcast_from_bf16(operand.node)
        };
        let upcast_from_bf16 = nested.arguments.iter().map(is_upcast).collect();
        let storage = &StorageOptions {
            fast_convolutions,
            precision,
            upcast_from_bf16,
            ..StorageOptions::default()
        };
        let io_layouts = IoLayouts { storage, arguments: &arguments, targets: &targets };
        let is_partition = self.backend.is_partition || batch_size < nested.batch_size;
        let call_count = self.backend.call_count * nested.trip_count;
        let backend = CpuBackend { call_count, ..CpuBackend::new(storage, is_partition) };
        let (plan, CpuBackend { packings, .. }) = lower_graph(&mut graph, &io_layouts, backend)?;
        Ok(LoweredPartition { batch_size, lowered: LoweredPlan { plan, packings }, graph })
    }

    /// Lowers one plan for each distinct size among `count` partitions.
    pub(super) fn lower_partitions(
        &self,
        nested: &NestedGraph<'_>,
        count: usize,
    ) -> Result<Vec<LoweredPartition>> {
        let mut sizes = vec![
            partition_range(nested.batch_size, count, 0).len(),
            nested.batch_size.div_ceil(count),
        ];
        sizes.dedup();
        sizes.into_iter().map(|batch_size| self.lower_partition(nested, batch_size)).collect()
    }

    /// Packs the weights of `lowered_plans` once for all invocations, and appends them to `inputs`.
    /// Returns the index of each plan's first packed weight.
    pub(super) fn hoist_weight_packing(
        &mut self,
        nested: &NestedGraph<'_>,
        lowered_plans: &mut [LoweredPartition],
        inputs: &mut Vec<BufferView>,
    ) -> Result<Vec<usize>> {
        let mut first_indices = Vec::new();
        for LoweredPartition { lowered: LoweredPlan { plan, packings }, .. } in lowered_plans {
            first_indices.push(inputs.len());
            for WeightPacking { weights, kernel, len } in std::mem::take(packings) {
                let (node, weights) = match plan.buffers[weights.buffer].source.clone() {
                    BufferSource::Argument { position: index, .. } => {
                        let NestedOperand { node, tensor, .. } = &nested.arguments[index];
                        (*node, BufferView { buffer: tensor.buffer, ..weights })
                    }
                    constant => {
                        let full_layout = Layout::contiguous([
                            plan.buffers[weights.buffer].bytes / weights.dtype.size()
                        ]);
                        let buffer =
                            self.allocate_buffer(constant, weights.dtype, full_layout)?.buffer;
                        (nested.outputs[0].node, BufferView { buffer, ..weights })
                    }
                };
                inputs.push(self.pack_weights(node, weights, len, kernel)?);
            }
        }
        Ok(first_indices)
    }

    /// Emits the sum of the rows of `partial_sums` into `total`, which must be contiguous.
    pub(super) fn emit_row_sum(
        &mut self,
        node: NodeId,
        partial_sums: BufferView,
        total: BufferView,
    ) {
        let (rows, pitch) = (partial_sums.layout.shape()[0], partial_sums.layout.strides()[0]);
        let kernel = Arc::new(build_row_sum_kernel(total.dtype, total.layout.len(), rows, pitch));
        self.emit_instruction(
            Kernel::Prepared { kernel, name: "sum_of_parts", overwritable: None },
            &[node],
            vec![partial_sums],
            &[total],
        );
    }
}

/// Allocates the buffers of `lowered_plans`. `bindings` covers their arguments, then their outputs.
pub(super) fn allocate_partition_buffers(
    nested: &NestedGraph<'_>,
    count: usize,
    lowered_plans: Vec<LoweredPartition>,
    packed: &[usize],
    bindings: [&[BufferBinding]; 2],
) -> Result<Partitions> {
    let plan = |(LoweredPartition { batch_size, graph, lowered }, first_packed): (
        LoweredPartition,
        &usize,
    )| {
        let allocated = allocate_plan::<CpuBackend<'_>>(lowered.plan, graph, None)?;
        let binding = |&buffer: &usize| match allocated.buffers[buffer].source {
            BufferSource::Argument { position: index, .. } => bindings[0][index],
            BufferSource::Output(index) => bindings[1][index],
            BufferSource::Packed(index) => {
                let base =
                    OperandBinding { operand: first_packed + index, ..OperandBinding::default() };
                BufferBinding { base, ..BufferBinding::default() }
            }
            // The plan itself owns its constants.
            _ => BufferBinding::default(),
        };
        Ok(NestedPlan {
            batch_size,
            bindings: allocated.external_buffers.iter().map(binding).collect(),
            allocated,
        })
    };
    Ok(Partitions {
        batch_size: nested.batch_size,
        count,
        plans: lowered_plans.into_iter().zip(packed).map(plan).collect::<Result<_>>()?,
    })
}

impl Partitions {
    pub(super) fn is_fallible(&self) -> bool {
        self.plans
            .iter()
            .flat_map(|plan| &plan.allocated.instructions)
            .any(|instruction| instruction.fallible)
    }
}

/// Builds a kernel that sums `rows` rows of `len` elements, with row stride `pitch`.
fn build_row_sum_kernel(dtype: DType, len: usize, rows: usize, pitch: isize) -> PreparedRegion {
    let loops = [(rows, [pitch, 0]), (len, [1, 1])].into_iter().filter(|&(len, _)| len > 1);
    let access = |operand: usize| {
        Access::new(
            operand,
            dtype,
            AffineMap::new(0, loops.clone().map(|(_, strides)| strides[operand])),
        )
    };
    let mut region = Region::new(dtype, loops.clone().map(|(len, _)| len));
    let partial_sums = region.load(access(0));
    let total =
        region.reduce(ReduceOp::Sum, partial_sums, (rows > 1).then_some(0).into_iter().collect());
    region.store(total, access(1));
    PreparedRegion::new(region)
}
