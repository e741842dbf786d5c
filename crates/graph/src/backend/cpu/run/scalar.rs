//! Executes scalar code for each sample of a batch.

use tensor_ops::kernel::{partition_range, with_scratch_ptr};

use super::dispatch::{Failure, RunResult};
use super::nested_plan::{OperandAddresses, try_run_tasks_in_parallel};
use crate::backend::cpu::kernel::ScalarBatch;
use crate::interpret::NodeRef;

/// # Safety
/// `operands` must be the operand addresses of the scalar instruction for `node_ref`.
pub(super) unsafe fn run_scalar_batch<'a>(
    batch: &'a ScalarBatch,
    node_ref: NodeRef<'a>,
    operands: &[*mut u8],
) -> RunResult<'a> {
    let run_sample = |addresses: &[*mut u8]| {
        // SAFETY: `addresses` locate one sample of each operand, which no other task writes.
        unsafe { batch.code.run(addresses) }.map_err(|(node_stack, error)| {
            Box::new(Failure { node_stack: [node_stack, vec![node_ref]].concat(), error })
        })
    };
    if batch.sample_count == 1 {
        return run_sample(operands);
    }
    let (operand_count, operands) = (operands.len(), OperandAddresses(operands));
    try_run_tasks_in_parallel(batch.task_count, |task| {
        with_scratch_ptr(operand_count, |addresses: *mut *mut u8| {
            partition_range(batch.sample_count, batch.task_count, task).try_for_each(|sample| {
                // SAFETY: `addresses` has room for each operand's address, and all are written.
                run_sample(unsafe {
                    for (index, stride) in batch.sample_strides.iter().enumerate() {
                        let address =
                            operands.address(index).wrapping_offset(sample as isize * stride);
                        addresses.add(index).write(address);
                    }
                    std::slice::from_raw_parts(addresses, operand_count)
                })
            })
        })
    })
}
