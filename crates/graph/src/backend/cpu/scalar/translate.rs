//! Translates a graph and its loops to scalar code.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::DType::I64;
use tensor_core::{Layout, Shape};

use super::builder::CodeBuilder;
use super::code::{ScalarCode, Value};
use super::elements::ScalarTensor;
use super::fault::{Fault, FaultKind};
use super::in_place::InPlaceUpdates;
use crate::Result;
use crate::ir::{BinaryOp, Body, CompareOp, IrGraph, LoopKind, Node, NodeId, Op};

pub(super) fn translate_to_scalar_code(
    graph: &IrGraph<Shape>,
    inputs: &[Layout],
    outputs: &[Layout],
) -> Result<(ScalarCode, Vec<Fault>)> {
    let mut builder = CodeBuilder::new();
    let mut arguments = vec![None; inputs.len()];
    for node in &graph.nodes {
        if let Op::Argument(index) = node.op {
            let address = builder.operand_address(index);
            arguments[index] =
                Some(ScalarTensor::from_address(address, node.dtype, inputs[index].clone()));
        }
    }
    let mut targets = Vec::new();
    for ((&id, layout), index) in graph.outputs.iter().zip(outputs).zip(inputs.len()..) {
        let address = builder.operand_address(index);
        targets.push(Some(ScalarTensor::from_address(
            address,
            graph.nodes[id].dtype,
            layout.clone(),
        )));
    }
    builder.build_graph(
        &Arc::new(graph.clone()),
        &InPlaceUpdates::default(),
        &arguments,
        targets,
    )?;
    Ok(builder.finish())
}

impl CodeBuilder {
    /// Builds the outputs of `graph`, and stores each one that has an entry in `targets`.
    fn build_graph(
        &mut self,
        graph: &Arc<IrGraph<Shape>>,
        in_place: &InPlaceUpdates,
        arguments: &[Option<ScalarTensor>],
        mut targets: Vec<Option<ScalarTensor>>,
    ) -> Result<Vec<ScalarTensor>> {
        let mut readers = FxHashMap::<NodeId, Vec<(usize, NodeId)>>::default();
        for (id, node) in graph.nodes.iter().enumerate() {
            if let Op::Output(index) = node.op {
                readers.entry(node.operands[0]).or_default().push((index, id));
            }
        }
        let mut tensors: Vec<Option<ScalarTensor>> = vec![None; graph.nodes.len()];
        let get = |tensors: &[Option<ScalarTensor>], id: NodeId| {
            tensors[id].clone().expect("operands precede their consumers")
        };
        let nodes = graph.nodes.iter().enumerate();
        for (id, node) in nodes.filter(|(_, node)| !matches!(node.op, Op::Output(_))) {
            let mut operands: Vec<_> = node.operands.iter().map(|&id| get(&tensors, id)).collect();
            self.sites.push((graph.clone(), id));
            match &node.op {
                Op::Argument(index) => tensors[id] = arguments[*index].clone(),
                Op::Scan(body) => {
                    let (readers, mut stacks) =
                        (readers.remove(&id).unwrap_or_default(), Vec::new());
                    // The loop writes directly to a result's target, if there is one.
                    let mut take_target = |index: usize, must_be_contiguous: bool| {
                        let is_result = |&output: &NodeId| readers.contains(&(index, output));
                        targets[graph.outputs.iter().position(is_result)?]
                            .take_if(|target| !must_be_contiguous || target.layout.is_contiguous())
                    };
                    let updates = InPlaceUpdates::from_body(body);
                    for (index, carry) in operands.iter_mut().enumerate() {
                        if updates.is_carry_in_buffer(index)
                            && !in_place.overwrites_operand(id, index)
                        {
                            let buffer = take_target(index, true).map_or_else(
                                || self.allocate_scratch_tensor(carry.dtype, carry.shape()),
                                Ok,
                            )?;
                            self.copy_tensor(carry, &buffer)?;
                            *carry = buffer;
                        }
                    }
                    for &(index, id) in
                        readers.iter().filter(|(index, _)| *index >= body.carry_count)
                    {
                        let Node { dtype, shape, .. } = &graph.nodes[id];
                        let target = take_target(index, false);
                        let stack = target
                            .map_or_else(|| self.allocate_scratch_tensor(*dtype, shape), Ok)?;
                        stacks.push((index, stack.clone()));
                        tensors[id] = Some(stack);
                    }
                    let final_values = self.build_scan(body, &updates, &operands, &stacks)?;
                    for &(index, id) in
                        readers.iter().filter(|(index, _)| *index < body.carry_count)
                    {
                        tensors[id] = Some(final_values[index].clone());
                    }
                }
                Op::Scatter { .. } if in_place.overwrites_operand(id, 0) => {
                    tensors[id] = Some(self.scatter_in_place(node, &operands)?)
                }
                _ if in_place.is_eager_view(id) => {
                    let view = self.build_primitive(node, &operands)?;
                    let values = self.load_elements(&view);
                    tensors[id] = Some(ScalarTensor::new(node.dtype, &node.shape, values));
                }
                _ => tensors[id] = Some(self.build_primitive(node, &operands)?),
            }
            self.sites.pop();
        }
        let outputs: Vec<_> = graph.outputs.iter().map(|&id| get(&tensors, id)).collect();
        for (output, target) in outputs.iter().zip(targets) {
            target.map_or(Ok(()), |target| self.copy_tensor(output, &target))?;
        }
        Ok(outputs)
    }

    /// Builds a loop that fills each of `stacks` from the output with its index. Returns the
    /// carries.
    fn build_scan(
        &mut self,
        body: &Body,
        in_place: &InPlaceUpdates,
        operands: &[ScalarTensor],
        stacks: &[(usize, ScalarTensor)],
    ) -> Result<Vec<ScalarTensor>> {
        let (carries, sequences) = (
            &operands[..body.carry_count],
            body.carry_count..body.carry_count + body.sequence_count,
        );
        let mut arguments: Vec<_> = operands.iter().cloned().map(Some).collect();
        let rows: Vec<_> = operands[sequences.clone()]
            .iter()
            .map(|x| self.spill_for_dynamic_indexing(x, 0))
            .collect();
        let trip_count = body.length.fixed().unwrap_or_default();
        let [zero, one, bound] = [0, 1, trip_count].map(|number| self.constant(I64, number));
        let count = match (body.kind, operands) {
            (LoopKind::Counted, [.., n]) if trip_count > 0 => {
                let n = self.load_elements(n)[0];
                let n = self.binary(BinaryOp::Max, n, zero);
                self.binary(BinaryOp::Min, n, bound)
            }
            _ => bound,
        };
        // The loop state is the row index, followed by the elements of the carries in registers.
        let mut initial_values =
            vec![if body.reverse { self.binary(BinaryOp::Sub, count, one) } else { zero }];
        initial_values.extend(self.flatten_carries(carries, in_place));
        let should_continue = |builder: &mut Self, state: &[Value]| {
            let has_row = match body.reverse {
                true => builder.compare(CompareOp::Le, zero, state[0]),
                false => builder.compare(CompareOp::Lt, state[0], count),
            };
            match body.kind {
                LoopKind::While if body.is_unbounded() => state[1],
                LoopKind::While => builder.binary(BinaryOp::And, has_row, state[1]),
                LoopKind::Scan | LoopKind::Counted => has_row,
            }
        };
        let step = |builder: &mut Self, state: &[Value]| {
            let row = state[0];
            let current = builder.unflatten_carries(carries, in_place, &state[1..]);
            for (argument, carry) in arguments.iter_mut().zip(current) {
                *argument = Some(carry);
            }
            for (argument, rows) in arguments[sequences].iter_mut().zip(&rows) {
                *argument = Some(builder.select_row(rows, row)?);
            }
            let targets = vec![None; body.graph.outputs.len()];
            let step = Arc::new(body.graph.to_concrete());
            let outputs = builder.build_graph(&step, in_place, &arguments, targets)?;
            for (index, stack) in stacks {
                let target = builder.select_row(stack, row)?;
                builder.copy_tensor(&outputs[*index], &target)?;
            }
            let advance_op = if body.reverse { BinaryOp::Sub } else { BinaryOp::Add };
            let mut next = vec![builder.binary(advance_op, row, one)];
            next.extend(builder.flatten_carries(&outputs[..body.carry_count], in_place));
            let repeat = should_continue(builder, &next);
            Ok((next, repeat))
        };
        let enter = if trip_count == 0 {
            self.compare(CompareOp::Lt, zero, zero)
        } else {
            should_continue(self, &initial_values)
        };
        let final_values = self.build_loop(enter, &initial_values, trip_count == 1, step)?;

        if body.kind == LoopKind::While && !body.is_unbounded() {
            self.emit_failure_check(final_values[1], FaultKind::IterationLimit, bound);
        }
        let iteration_count = if body.kind == LoopKind::While { final_values[0] } else { count };
        for (_, stack) in stacks {
            let zeros = self.zeros(stack.dtype, stack.shape())?;
            self.copy_rows(&zeros, stack, iteration_count)?;
        }
        Ok(self.unflatten_carries(carries, in_place, &final_values[1..]))
    }

    /// Returns the elements of those `carries` that are not in buffers.
    fn flatten_carries(
        &mut self,
        carries: &[ScalarTensor],
        in_place: &InPlaceUpdates,
    ) -> Vec<Value> {
        let carries = carries.iter().enumerate();
        let in_registers = carries.filter(|(index, _)| !in_place.is_carry_in_buffer(*index));
        in_registers.flat_map(|(_, carry)| self.load_elements(carry)).collect()
    }

    /// Inverts [`Self::flatten_carries`], given the `initial` carries.
    fn unflatten_carries(
        &mut self,
        initial: &[ScalarTensor],
        in_place: &InPlaceUpdates,
        mut values: &[Value],
    ) -> Vec<ScalarTensor> {
        let rebuild = |(index, x): (usize, &ScalarTensor)| {
            if in_place.is_carry_in_buffer(index) {
                return self.observe_stores(x);
            }
            let elements = values.split_off(..x.layout.len()).expect("a value for each element");
            ScalarTensor::new(x.dtype, x.shape(), elements.to_vec())
        };
        initial.iter().enumerate().map(rebuild).collect()
    }
}
