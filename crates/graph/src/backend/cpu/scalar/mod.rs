//! Compiles graphs of scalars and tiny tensors to unrolled scalar code with loops.
//!
//! | module | responsibility |
//! | --- | --- |
//! | `estimate` | decides whether a graph can become scalar code, and estimates its cost |
//! | `translate`, `primitives`, `indexing`, `linalg`, `qr` | expand loops and primitives into scalar operations |
//! | `elements` | tracks where a tensor's elements are stored, so that views are free |
//! | `in_place` | finds the large carries that stay in memory, and are updated in place |
//! | `builder` | builds `code`, with constant folding, CSE and loop-invariant code motion |
//! | `assemble`, `vm` | run the code on a portable register VM |
//! | `emit`, `native` | run it as bit-identical machine code, with the `jit` feature |

mod assemble;
mod builder;
mod code;
mod elements;
#[cfg(feature = "jit")]
mod emit;
mod estimate;
mod exponential;
mod fault;
mod in_place;
mod indexing;
mod linalg;
#[cfg(feature = "jit")]
mod native;
mod operator;
mod primitives;
mod qr;
#[cfg(test)]
mod tests;
mod translate;
mod vm;

use std::fmt;

use tensor_core::{Layout, Shape};
use tensor_ops::kernel::with_scratch_ptr;

use crate::interpret::NodeRef;
use crate::ir::IrGraph;
use crate::{Error, Result};
use code::{Failure, ScalarCode};
pub(super) use estimate::{CostEstimate, estimate_trip_count};
use fault::Fault;
use vm::Vm;

/// A compiled closed graph with concrete shapes, whose arguments and outputs are in memory.
pub(crate) struct ScalarKernel {
    executor: Box<dyn ScalarExecutor>,
    faults: Vec<Fault>,
    operation_count: usize,
}

/// An executor of [`ScalarCode`].
trait ScalarExecutor: Send + Sync {
    fn name(&self) -> &'static str;

    /// Returns the size of the working memory that a run needs, in 8-byte words.
    fn working_memory_word_count(&self) -> usize;

    /// # Safety
    /// As for [`ScalarKernel::run`], and `memory` must hold [`Self::working_memory_word_count`] words.
    unsafe fn run(&self, addresses: &[*mut u8], memory: *mut u64) -> Result<(), Failure>;
}

impl ScalarKernel {
    /// Compiles `graph`. `inputs` holds the layout of each argument, by index.
    ///
    /// # Errors
    /// If an op or a dtype has no scalar form.
    pub(super) fn new(
        graph: &IrGraph<Shape>,
        inputs: &[Layout],
        outputs: &[Layout],
        estimate: &CostEstimate,
    ) -> Result<Self> {
        let (code, faults) = translate::translate_to_scalar_code(graph, inputs, outputs)?;
        Ok(Self {
            executor: create_executor(&code, estimate),
            faults,
            operation_count: code.operation_count(),
        })
    }

    /// Returns whether [`run`](Self::run) fails for some input values.
    pub(crate) fn can_fail(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Computes the outputs, without allocating.
    ///
    /// # Safety
    /// `addresses` must point to the first element of each input and then of each output, with the
    /// layouts passed to `new`. No output may overlap itself or another operand.
    ///
    /// # Errors
    /// Returns the failed node, its enclosing loops, and the error. The outputs are partly written.
    pub(crate) unsafe fn run(
        &self,
        addresses: &[*mut u8],
    ) -> Result<(), (Vec<NodeRef<'_>>, Error)> {
        // SAFETY: `memory` has the requested size, and the caller guarantees valid `addresses`.
        with_scratch_ptr(self.executor.working_memory_word_count(), |memory| unsafe {
            self.executor.run(addresses, memory)
        })
        .map_err(|Failure { fault, detail }| self.faults[fault].to_error(detail))
    }
}

#[cfg_attr(not(feature = "jit"), expect(unused_variables))]
fn create_executor(code: &ScalarCode, estimate: &CostEstimate) -> Box<dyn ScalarExecutor> {
    // Cranelift may not support this CPU, or the OS may deny executable memory.
    #[cfg(feature = "jit")]
    if let Some(native) =
        estimate.should_jit_compile().then(|| native::JitExecutor::new(code)).flatten()
    {
        return Box::new(native);
    }
    Box::new(Vm::new(code))
}

impl fmt::Display for ScalarKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} scalar operations, {}", self.operation_count, self.executor.name())
    }
}

impl fmt::Debug for ScalarKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
