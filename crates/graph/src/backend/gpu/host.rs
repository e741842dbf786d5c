//! Runs the ops that have no GPU kernel.

use tensor_core::Tensor;

use crate::Result;
use crate::interpret::{NodeRef, build_node_error_with_sources, evaluate_results_into};
use crate::ir::RandomKey;
use crate::plan::{AllocatedPlan, Instruction};

/// Returns the outputs of `instruction`. `loops` has the loops around it, innermost first.
pub(crate) fn evaluate_on_host<K>(
    allocated: &AllocatedPlan<K>,
    instruction: &Instruction<K>,
    loops: &[NodeRef<'_>],
    inputs: &[Tensor],
    key: RandomKey,
) -> Result<Vec<Tensor>> {
    let (nodes, id) = (&allocated.nodes[..], instruction.nodes[0]);
    let outputs = instruction.outputs().iter();
    let outputs = outputs.map(|out| Tensor::zeros(out.dtype, out.layout.shape()));
    let mut outputs = outputs.collect::<tensor_core::Result<Vec<_>>>()?;
    let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let results = outputs.iter_mut().map(Tensor::view_mut);
    let mut results = results.collect::<tensor_core::Result<Vec<_>>>()?;
    evaluate_results_into(&nodes[id].op, &views, &mut results, key).map_err(|error| {
        build_node_error_with_sources(loops.iter().copied(), (nodes, id), &error)
    })?;
    drop(results);
    Ok(outputs)
}
