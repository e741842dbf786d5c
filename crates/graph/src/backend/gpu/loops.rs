//! Loops on a GPU.
//!
//! A short scan is unrolled: each iteration has its own launches, with the addresses of its own rows.
//! Any other loop repeats one body with fixed addresses. Between its iterations, the backend copies
//! the rows, and evaluates the condition.

use super::kernel::AllocatedPlan;
use crate::backend::lower::{Iteration, LoopControl, OperandBinding};

/// Each thread of the step kernel copies about four vectors.
const BYTES_PER_BLOCK: usize = 16 << 10;
/// This many blocks saturate the memory of a large GPU.
const MAX_BLOCKS_PER_COPY: usize = 1024;

#[derive(Debug)]
pub(crate) struct Loop<C> {
    /// Its arena starts the workspace.
    pub(crate) body: AllocatedPlan<C>,
    /// The binding of each external buffer of the body. Constants do not use theirs.
    pub(crate) bindings: Vec<OperandBinding>,
    pub(crate) control: LoopControl,
    /// `None` if the loop is unrolled.
    pub(crate) step: Option<LoopStep>,
}

impl<C> Loop<C> {
    /// Returns the copies of the initial carries to where iteration `first` reads them. Some may
    /// already be there.
    pub(crate) fn list_initial_copies(&self, first: Iteration) -> impl Iterator<Item = LoopCopy> {
        self.control.carries.iter().enumerate().map(move |(operand, carry)| {
            let source = OperandBinding { operand, ..OperandBinding::default() };
            let start = carry.current.compute_offset(first);
            let destination = OperandBinding { operand: carry.current.operand, start, ..source };
            LoopCopy { source, destination, bytes: carry.bytes }
        })
    }

    /// Returns the copies that move the carries of an unrolled loop to their first slots.
    pub(crate) fn list_final_copies(&self) -> impl Iterator<Item = LoopCopy> {
        let LoopControl { carries, trip_count, .. } = &self.control;
        carries.iter().filter(|carry| carry.is_swapped_after(*trip_count)).map(|carry| LoopCopy {
            source: carry.next,
            destination: carry.current,
            bytes: carry.bytes,
        })
    }
}

/// The work between two iterations of a loop that is not unrolled.
#[derive(Debug)]
pub(crate) struct LoopStep {
    pub(crate) copies: Vec<LoopCopy>,
    /// The offset in the workspace of a word that is nonzero while the loop runs. An iteration
    /// counter for each block follows it.
    pub(crate) state_offset: usize,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
    pub(crate) counter_count: usize,
}

/// A source with a row stride is read for the next iteration, and such a destination is written for
/// the previous one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoopCopy {
    pub(crate) source: OperandBinding,
    pub(crate) destination: OperandBinding,
    pub(crate) bytes: usize,
}

impl LoopCopy {
    pub(crate) fn block_count(&self) -> usize {
        self.bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, MAX_BLOCKS_PER_COPY)
    }
}
