//! The reference interpreter. It allocates a new tensor for each node and does not optimize.

use rustc_hash::FxHashMap;
use tensor_core::{DType, Shape, Tensor, TensorView};

use super::error_location::{NodeRef, build_node_error_with_sources};
use super::reference::evaluate_reference_op;
use super::{evaluate_primitive_into, evaluate_results_into};
use crate::ir::{
    Body, IrGraph, LoopKind, Node, NodeId, Op, RandomKey, create_iteration_limit_error,
};
use crate::{Param, Params, Result};

/// A node that has just been evaluated, at the top level or in a loop body.
pub(crate) struct ComputedNode<'a> {
    /// The node's index in its `IrGraph`.
    pub(crate) id: NodeId,
    pub(crate) node: &'a Node<Shape>,
    pub(crate) operands: &'a [Tensor],
    pub(crate) value: &'a Tensor,
}

/// Computes the outputs of a specialized `ir_graph`, followed by the new values of its assignments.
/// `observe` is called for each node that computes a value, in every loop iteration.
pub(crate) fn interpret_graph(
    ir_graph: &IrGraph<Shape>,
    params: &Params,
    key: RandomKey,
    input: impl Fn(&str) -> Result<Tensor>,
    mut observe: impl FnMut(ComputedNode<'_>) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let evaluate = evaluate_reference_op;
    Interpreter { params, key, evaluate, input: &input, observe: &mut observe }.run(ir_graph)
}

/// Like [`interpret_graph`], but matmuls and convolutions use the production kernels.
pub(crate) fn interpret_with_fast_kernels(
    ir_graph: &IrGraph<Shape>,
    params: &Params,
    key: RandomKey,
    input: impl Fn(&str) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    Interpreter { params, key, evaluate: evaluate_op, input: &input, observe: &mut |_| Ok(()) }
        .run(ir_graph)
}

type EvaluateOp = fn(&Op, &[Tensor], DType, &Shape, RandomKey) -> Result<Tensor>;

struct Interpreter<'a> {
    params: &'a Params,
    key: RandomKey,
    evaluate: EvaluateOp,
    input: &'a dyn Fn(&str) -> Result<Tensor>,
    observe: &'a mut dyn FnMut(ComputedNode<'_>) -> Result<()>,
}

impl Interpreter<'_> {
    fn run(mut self, ir_graph: &IrGraph<Shape>) -> Result<Vec<Tensor>> {
        self.evaluate_graph(ir_graph, &[], &[])?.iter().map(|root| Ok(root.contiguous()?)).collect()
    }

    /// Returns the values of the roots. `loops` are the enclosing loops, innermost first.
    fn evaluate_graph(
        &mut self,
        ir_graph: &IrGraph<Shape>,
        arguments: &[Tensor],
        loops: &[NodeRef<'_>],
    ) -> Result<Vec<Tensor>> {
        let (nodes, params) = (&ir_graph.nodes[..], self.params);
        let mut uses = vec![0_usize; nodes.len()];
        let mut readers = FxHashMap::<NodeId, Vec<(usize, NodeId)>>::default();
        for (id, node) in nodes.iter().enumerate() {
            node.operands.iter().for_each(|&operand| uses[operand] += 1);
            if let Op::Output(index) = node.op {
                readers.entry(node.operands[0]).or_default().push((index, id));
            }
        }
        ir_graph.roots().for_each(|root| uses[root] += 1);
        let mut values: Vec<Option<Tensor>> = vec![None; nodes.len()];
        let mut take = |values: &mut [Option<Tensor>], id: NodeId| {
            uses[id] -= 1;
            let value = if uses[id] == 0 { values[id].take() } else { values[id].clone() };
            value.expect("a value must stay live until its last use")
        };
        for (id, node) in nodes.iter().enumerate().filter(|(_, x)| !matches!(x.op, Op::Output(_))) {
            let operands: Vec<_> = node.operands.iter().map(|&id| take(&mut values, id)).collect();
            let value = match &node.op {
                Op::Argument(index) => {
                    values[id] = Some(arguments[*index].clone());
                    continue;
                }
                Op::Scan(body) => {
                    let (output_indices, readers): (Vec<_>, Vec<_>) =
                        readers.remove(&id).into_iter().flatten().unzip();
                    let loops = [&[(nodes, id)], loops].concat();
                    let outputs = self.run_loop(body, &operands, &output_indices, &loops)?;
                    readers.into_iter().zip(outputs).for_each(|(id, x)| values[id] = Some(x));
                    continue;
                }
                op if op.has_multiple_results() => {
                    let results =
                        evaluate_results((nodes, id), &operands, self.key).map_err(|error| {
                            build_node_error_with_sources(
                                loops.iter().copied(),
                                (nodes, id),
                                &error,
                            )
                        })?;
                    for (index, id) in readers.remove(&id).into_iter().flatten() {
                        let (node, value) = (&nodes[id], &results[index]);
                        (self.observe)(ComputedNode { id, node, operands: &operands, value })?;
                        values[id] = Some(value.clone());
                    }
                    continue;
                }
                Op::Input(name) => (self.input)(name)?,
                Op::Parameter(name) => {
                    params.read_type_checked_param(&Param::new(name, node.dtype, &node.shape))?
                }
                op => (self.evaluate)(op, &operands, node.dtype, &node.shape, self.key).map_err(
                    |error| {
                        build_node_error_with_sources(loops.iter().copied(), (nodes, id), &error)
                    },
                )?,
            };
            (self.observe)(ComputedNode { id, node, operands: &operands, value: &value })?;
            values[id] = Some(value);
        }
        Ok(ir_graph.roots().map(|id| take(&mut values, id)).collect())
    }

    /// Runs the loop `loops[0]`, and returns the outputs at `output_indices`.
    fn run_loop(
        &mut self,
        body: &Body,
        operands: &[Tensor],
        output_indices: &[usize],
        loops: &[NodeRef<'_>],
    ) -> Result<Vec<Tensor>> {
        let (step, length, carries) =
            (body.graph.to_concrete(), body.length.as_concrete(), body.carry_count);
        let count = match (body.kind, operands) {
            (LoopKind::Counted, [.., n]) => n.item::<i64>()?.clamp(0, length as i64) as usize,
            _ => length,
        };
        let mut stacked_outputs = FxHashMap::default();
        for &index in output_indices.iter().filter(|&&index| index >= carries) {
            let Node { dtype, shape, .. } = &step.nodes[step.outputs[index]];
            let shape: Shape = std::iter::once(length).chain(shape.iter().copied()).collect();
            stacked_outputs.insert(index, Tensor::zeros(*dtype, shape)?);
        }
        let mut arguments = operands.to_vec();
        for iteration in 0.. {
            if body.kind == LoopKind::While {
                if !arguments[0].item::<bool>()? {
                    break;
                } else if iteration == count {
                    let (nodes, id) = loops[0];
                    return Err(create_iteration_limit_error(&nodes[id].origin, length));
                }
            } else if iteration == count {
                break;
            }
            let row = if body.reverse { count - 1 - iteration } else { iteration };
            for index in carries..carries + body.sequence_count {
                arguments[index] = operands[index].index(0, row)?;
            }
            let outputs = self.evaluate_graph(&step, &arguments, loops)?;
            for (&index, stack) in &mut stacked_outputs {
                stack.index_mut(0, row)?.assign(&outputs[index])?;
            }
            arguments[..carries].clone_from_slice(&outputs[..carries]);
        }
        let output = |index: &usize| {
            stacked_outputs.get(index).unwrap_or_else(|| &arguments[*index]).clone()
        };
        Ok(output_indices.iter().map(output).collect())
    }
}

/// Evaluates a node with multiple results that is not a loop.
fn evaluate_results(
    (nodes, id): NodeRef<'_>,
    operands: &[Tensor],
    key: RandomKey,
) -> Result<Vec<Tensor>> {
    let types = nodes[id].infer_result_types(nodes)?;
    let results = types.iter().map(|ty| Tensor::zeros(ty.dtype, ty.shape.to_concrete()));
    let mut results = results.collect::<tensor_core::Result<Vec<_>>>()?;
    let mut views =
        results.iter_mut().map(Tensor::view_mut).collect::<tensor_core::Result<Vec<_>>>()?;
    let operands: Vec<_> = operands.iter().map(Tensor::view).collect();
    evaluate_results_into(&nodes[id].op, &operands, &mut views, key)?;
    drop(views);
    Ok(results)
}

/// Evaluates one primitive with concrete shapes. A view aliases its operand's memory.
pub(crate) fn evaluate_op(
    op: &Op,
    operands: &[Tensor],
    dtype: DType,
    shape: &Shape,
    key: RandomKey,
) -> Result<Tensor> {
    Ok(match (op, operands) {
        (Op::Constant(value), _) => Tensor::clone(value),
        (Op::Reshape, [x]) => x.reshape(shape)?,
        (Op::Permute(axes), [x]) => x.permute(axes)?,
        (Op::Broadcast, [x]) => x.broadcast_to(shape)?,
        (Op::Flip { axis }, [x]) => x.flip(*axis)?,
        (&Op::Slice { axis, start, step }, [x]) => x
            .slice_step(axis, start.as_concrete().., step as isize)?
            .narrow(axis, 0, shape[axis])?,
        _ => {
            let mut out = Tensor::zeros(dtype, shape)?;
            let views: Vec<TensorView<'_>> = operands.iter().map(Tensor::view).collect();
            evaluate_primitive_into(op, &views, &mut out.view_mut()?, key)?;
            out
        }
    })
}
