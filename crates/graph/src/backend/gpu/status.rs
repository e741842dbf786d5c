//! Converts the first failed device-side check to an error.

use super::GpuPlan;
use super::kernel::{Kernel, LibraryCall};
use crate::backend::gpu::kernels::RuntimeCheck;
use crate::interpret::build_node_error_with_sources;
use crate::ir::{BinaryOp, create_iteration_limit_error};
use crate::{Error, Result};

/// A status is the number of the failed check, or 0, and then the i64 that it failed on.
pub(crate) const STATUS_BYTES: usize = 16;

pub(crate) fn check_status<C: LibraryCall, F>(plan: &GpuPlan<C, F>, status: &[u8]) -> Result<()> {
    let word = |index: usize| i64::from_le_bytes(status.as_chunks().0[index]);
    let Some(check) = (word(0) as usize).checked_sub(1) else { return Ok(()) };
    let (mut allocated, mut loop_stack) = (&plan.allocated, Vec::new());
    let path = &plan.checks[check];
    for (depth, &index) in path.iter().enumerate() {
        let instruction = &allocated.instructions[index];
        let node_ref = (&allocated.nodes[..], instruction.nodes[0]);
        match &instruction.kernel {
            Kernel::Loop(loop_kernel) if depth + 1 == path.len() => {
                let origin = &allocated.nodes[instruction.nodes[0]].origin;
                return Err(create_iteration_limit_error(origin, loop_kernel.control.trip_count));
            }
            Kernel::Loop(loop_kernel) => allocated = &loop_kernel.body,
            Kernel::Generated(code) if let Some(check) = code.check => {
                return Err(build_node_error_with_sources(
                    loop_stack.into_iter().rev(),
                    node_ref,
                    &create_check_error(check, word(1)),
                ));
            }
            Kernel::Native(call) => {
                let error = call.create_error(word(1));
                return Err(build_node_error_with_sources(
                    loop_stack.into_iter().rev(),
                    node_ref,
                    &error,
                ));
            }
            _ => break,
        }
        loop_stack.push(node_ref);
    }
    unreachable!("the path of check {check} must end at a loop or at a kernel with a check")
}

fn create_check_error(check: RuntimeCheck, value: i64) -> Error {
    use tensor_core::Error;
    match check {
        RuntimeCheck::IndexBelow(len) => Error::Index { op: "index", index: value, len },
        RuntimeCheck::RightOperand(BinaryOp::Pow) => Error::negative_exponent(value),
        RuntimeCheck::RightOperand(op) => Error::DivisionByZero { op: op.name() },
        RuntimeCheck::GroupSizes { row_count } => {
            return crate::Error::Invalid(format!(
                "`group_sizes` must be nonnegative and sum to at most the row count {row_count}, got {value} as a size"
            ));
        }
    }
    .into()
}
