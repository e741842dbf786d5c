//! Partitions a loop along its batch, and lowers its body for each partition size.

use std::sync::Arc;

use tensor_core::Layout;

use super::Lowering;
use super::carries::GAP_BYTES;
use super::nested_plan::{self, NestedGraph, NestedOperand};
use crate::Result;
use crate::backend::cpu::kernel::{BufferBinding, CarryReplicas, Loop};
use crate::backend::cpu::loop_partition::{LoopPartitioning, partition_loop};
use crate::backend::cpu::scalar::estimate_trip_count;
use crate::backend::cpu::{Kernel, byte_count};
use crate::backend::lower::{LoopBindings, LoopBody, LoopOperands, OperandBinding};
use crate::ir::{Body, LoopKind, NodeId};
use crate::optimize::{GraphSharding, Sharding};

impl Lowering<'_, '_> {
    pub(super) fn lower_loop(&mut self, id: NodeId, body: &Body) -> Result<()> {
        let (step, LoopPartitioning { batch_size, partition_count, sharding }) =
            self.partition_loop_body(id, body);
        let replicate = |(readers, &next): (_, &NodeId)| {
            let bytes = byte_count(&step.graph.nodes[next]);
            CarryReplicas::new(readers, sharding.nodes[next], bytes, partition_count)
        };
        let replicas: Vec<_> =
            step.carries.iter().zip(&step.graph.outputs).map(replicate).collect();
        let count_slots = |carry: usize| replicas[carry].count * replicas[carry].rows_per_copy;
        let mut operands = self.collect_loop_operands(id, body, &step, count_slots)?;

        let [arguments, results] = self.shard_loop_operands(id, body, &step, &operands, &sharding);
        let nested = NestedGraph {
            graph: &step.graph,
            sharding: &sharding,
            batch_size,
            trip_count: estimate_trip_count(body).unwrap_or(1.0),
            arguments: &arguments,
            outputs: &results,
        };
        let mut lowered_plans = self.lower_partitions(&nested, partition_count)?;
        let packed =
            self.hoist_weight_packing(&nested, &mut lowered_plans, &mut operands.inputs)?;

        let plans = lowered_plans.iter_mut().map(|partition| &mut partition.lowered.plan);
        let is_movable =
            |carry: usize| replicas[carry].count == 1 && replicas[carry].part != Sharding::Partial;
        let LoopBindings { reads, writes, control } =
            self.bind_loop_operands(body, &step, &mut operands, plans, is_movable)?;
        let add_partition_strides = |bindings: &[OperandBinding], operands: &[NestedOperand]| {
            let bind = |(index, (&base, operand)): (usize, (&OperandBinding, &NestedOperand))| {
                let task_stride = replicas.get(index).map_or(0, |replicas| replicas.task_stride);
                BufferBinding { base, task_stride, ..operand.to_binding(base.operand, batch_size) }
            };
            bindings.iter().zip(operands).enumerate().map(bind).collect::<Vec<_>>()
        };
        let partitions = nested_plan::allocate_partition_buffers(
            &nested,
            partition_count,
            lowered_plans,
            &packed,
            [&add_partition_strides(&reads, &arguments), &add_partition_strides(&writes, &results)],
        )?;

        let gap = if partitions.count > 1 { GAP_BYTES } else { 0 };
        let (workspace_bytes, is_fallible) =
            (partitions.workspace_bytes() + gap, partitions.is_fallible());
        let workspace = Layout::contiguous([partitions.count, workspace_bytes]);
        let kernel = Loop { partitions, control, replicas: replicas.clone(), workspace_bytes };
        self.emit_loop(
            (id, body, &step),
            Kernel::Loop(Arc::new(kernel)),
            &operands,
            workspace,
            is_fallible,
        )?;
        let mut carries = step.carries.iter().zip(&replicas).zip(&operands.outputs);
        carries.try_for_each(|((readers, replicas), rows)| {
            self.merge_carry_replicas(readers, replicas, rows, batch_size)
        })
    }

    fn partition_loop_body(&self, id: NodeId, body: &Body) -> (LoopBody, LoopPartitioning) {
        let step = self.extract_loop_body(id, body, body.kind == LoopKind::Scan);
        if !self.backend.is_partition {
            let partitioning = partition_loop(body, &step.graph);
            // Partitions cannot all write a stacked carry that is not sharded.
            let is_sharded =
                |&next: &NodeId| matches!(partitioning.sharding.nodes[next], Sharding::Sharded(_));
            if step
                .carries
                .iter()
                .zip(&step.graph.outputs)
                .all(|(readers, next)| !readers.is_stacked() || is_sharded(next))
            {
                return (step, partitioning);
            }
        }
        let unpartitioned = LoopPartitioning::unpartitioned(&step.graph);
        (step, unpartitioned)
    }

    /// Returns the arguments and the results of the body.
    fn shard_loop_operands(
        &self,
        id: NodeId,
        body: &Body,
        step: &LoopBody,
        operands: &LoopOperands,
        sharding: &GraphSharding,
    ) -> [Vec<NestedOperand>; 2] {
        let argument_parts =
            sharding.list_argument_shardings(&step.graph, operands.arguments.len());
        let result = |index: usize| NestedOperand {
            node: index
                .checked_sub(body.carry_count)
                .map_or(id, |stack| step.stacked_outputs[stack]),
            tensor: operands.results[index].clone(),
            part: sharding.nodes[step.graph.outputs[index]],
            is_invariant: false,
        };
        let argument = |(index, part): (usize, Sharding)| match index < body.carry_count {
            true => result(index),
            false => NestedOperand {
                node: self.nodes[id].operands[index],
                tensor: operands.arguments[index].clone(),
                part,
                is_invariant: index >= body.carry_count + body.sequence_count
                    && part == Sharding::Replicated,
            },
        };
        [
            argument_parts.into_iter().enumerate().map(argument).collect(),
            (0..operands.results.len()).map(result).collect(),
        ]
    }
}
