//! Dispatches one instruction to its kernel.

use smallvec::SmallVec;
use tensor_core::{DType, TensorView, TensorViewMut};
use tensor_ops::kernel::{self, PreparedKernel};

use super::{NestedTimings, batch_tiling, encoded, loops, scalar};
use crate::backend::cpu::{AllocatedPlan, Instruction, Kernel};
use crate::interpret::{
    NodeRef, build_node_error_with_sources, evaluate_primitive_into, evaluate_results_into,
};
use crate::ir::{Op, RandomKey};
use crate::plan::BufferView;
use crate::{Error, Params, Result};

/// The per-run state that is passed to every instruction.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) params: &'a Params,
    pub(super) key: RandomKey,
    /// Collects the timings of nested plans when profiling.
    pub(super) timings: Option<&'a NestedTimings>,
}

/// An error, and the node that caused it.
pub(super) struct Failure<'a> {
    /// The failed node, followed by its enclosing loops.
    pub(super) node_stack: Vec<NodeRef<'a>>,
    pub(super) error: Error,
}

impl Failure<'_> {
    pub(super) fn into_error(self) -> Error {
        match (self.node_stack.split_first(), self.error) {
            (None, error) | (_, error @ Error::Run { .. }) => error,
            (Some((&node, loops)), error) => {
                build_node_error_with_sources(loops.iter().copied(), node, &error)
            }
        }
    }
}

pub(super) type RunResult<'a> = Result<(), Box<Failure<'a>>>;

/// # Safety
/// `addresses` must be the instruction's operand addresses, with exclusive access to its outputs.
#[inline]
pub(super) unsafe fn execute_instruction<'a>(
    allocated: &'a AllocatedPlan,
    instruction: &'a Instruction,
    addresses: &[*mut u8],
    context: Context<'_>,
) -> RunResult<'a> {
    let node_ref = || (&allocated.nodes[..], instruction.nodes[0]);
    // SAFETY: the caller guarantees that `addresses` point to the instruction's operands.
    unsafe {
        match &instruction.kernel {
            Kernel::Region(region) | Kernel::Copy(Some(region)) => region.run(addresses),
            Kernel::Prepared { kernel, .. } => kernel.run(addresses),
            Kernel::TiledMatmul(matmul) => matmul.run(addresses),
            Kernel::StridedMemcpy(memcpy) => memcpy.copy_bytes(addresses[0], addresses[1]),
            Kernel::BatchTiles(tiles) => {
                batch_tiling::run_batch_tiles(tiles, &allocated.nodes, addresses, context)?
            }
            Kernel::Loop(loop_kernel) => {
                loops::run_loop(loop_kernel, node_ref(), addresses, context)?
            }
            Kernel::Scalar(batch) => scalar::run_scalar_batch(batch, node_ref(), addresses)?,
            // Creating a view would take longer than checking a single index.
            &Kernel::CheckIndices(len)
                if instruction.operands[0].layout.len() == 1
                    && addresses[0].cast::<u64>().read() < len as u64 => {}
            _ => execute_kernel_on_views(
                &allocated.nodes[node_ref().1].op,
                instruction,
                addresses,
                context,
            )
            .map_err(|error| Box::new(Failure { node_stack: vec![node_ref()], error }))?,
        }
    }
    Ok(())
}

/// Calls a kernel that takes tensor views and needs no preparation.
#[inline(never)]
unsafe fn execute_kernel_on_views(
    op: &Op,
    instruction: &Instruction,
    addresses: &[*mut u8],
    Context { params, key, .. }: Context<'_>,
) -> Result<()> {
    let start = |operand: &BufferView, first: *mut u8| {
        first.wrapping_sub(operand.layout.offset() * operand.dtype.size())
    };
    let mut inputs = SmallVec::<TensorView<'_>, 3>::new();
    // A base that is updated in place must not be aliased by an input view.
    let is_in_place = matches!(instruction.kernel, Kernel::Scatter(..))
        && addresses[0] == addresses[3]
        && instruction.operands[0].has_same_layout(&instruction.operands[3]);
    for (input, &first) in instruction.inputs().iter().zip(addresses).skip(is_in_place.into()) {
        // SAFETY: the caller guarantees that `first` points to this input's first element.
        inputs.push(unsafe {
            TensorView::from_raw_parts(start(input, first), input.dtype, input.layout.clone())
        });
    }
    if let Kernel::CheckIndices(len) = instruction.kernel {
        return Ok(kernel::check_indices("index", &inputs[0], &[len], 0)?);
    }
    // SAFETY: the caller guarantees that `first` points to the output, with exclusive access.
    let view_output = |(out, &first): (&BufferView, &*mut u8)| unsafe {
        TensorViewMut::from_raw_parts(start(out, first), out.dtype, out.layout.clone())
    };
    let output_addresses = &addresses[instruction.input_count..];
    if let (Kernel::Generic, Op::Custom(_)) = (&instruction.kernel, op) {
        let outputs = instruction.outputs().iter().zip(output_addresses).map(view_output);
        let mut outputs: SmallVec<_, 1> = outputs.collect();
        // A custom op must not observe stale arena bytes.
        outputs.iter_mut().try_for_each(|out| out.fill(0))?;
        return evaluate_results_into(op, &inputs, &mut outputs, key);
    }
    let first = output_addresses[0];
    let mut out = view_output((&instruction.outputs()[0], &first));
    match &instruction.kernel {
        Kernel::Copy(_) => Ok(kernel::copy(&inputs[0], &mut out)?),
        &Kernel::Scatter(axis, mode) if is_in_place => {
            Ok(kernel::scatter(mode, axis, &inputs[0], &inputs[1], &mut out)?)
        }
        Kernel::Encoded(name, access) => {
            let tensor = params.slots[params.slot_index(name)?].encoded.as_ref();
            let tensor = tensor.expect("the plan was compiled for this parameter being encoded");
            Ok(encoded::execute_encoded_access(name, tensor, *access, &inputs, &mut out)?)
        }
        _ => {
            // Stale arena bytes are not valid bools.
            let overwrites_input = addresses[..instruction.input_count].contains(&first);
            if out.dtype() == DType::Bool && !overwrites_input {
                out.fill(0)?;
            }
            evaluate_primitive_into(op, &inputs, &mut out, key)
        }
    }
}
