//! The kernels of GPU instructions.

use std::fmt::Debug;
use std::sync::Arc;

use super::kernels::GeneratedKernel;
use super::loops::Loop;
use crate::ir::AllReduceMean;
use crate::{Error, plan};

pub(crate) type Instruction<C> = plan::Instruction<Kernel<C>>;
pub(crate) type AllocatedPlan<C> = plan::AllocatedPlan<Kernel<C>>;

/// What planning needs to know about a call into a backend's own code.
pub(crate) trait LibraryCall: Clone + Debug {
    /// Returns the name of its launch in a printed plan.
    fn name(&self) -> &'static str;

    /// Returns the bytes that it reads and writes, given the size of each operand.
    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize;

    /// Returns whether operand `output` can alias operand `input`, given equal layouts.
    fn can_overwrite(&self, output: usize, input: usize) -> bool;

    /// Returns whether it can be enqueued without waiting for earlier work.
    fn is_capturable(&self) -> bool;

    /// Returns the collective that it runs, if any.
    fn as_all_reduce(&self) -> Option<&AllReduceMean>;

    /// Returns the error for the `value` that a fallible call has stored in the status.
    fn create_error(&self, value: i64) -> Error;
}

#[derive(Clone, Debug)]
pub(crate) enum Kernel<C> {
    Generated(Arc<GeneratedKernel>),
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA calls libraries"))]
    Native(C),
    Loop(Arc<Loop<C>>),
    /// Runs the node's generic CPU kernel. The operands are contiguous.
    Host,
}

impl<C> From<GeneratedKernel> for Kernel<C> {
    fn from(kernel: GeneratedKernel) -> Self {
        Self::Generated(Arc::new(kernel))
    }
}

/// Returns the generated kernel that `instruction` launches, given which of its operands alias.
pub(crate) fn select_generated_kernel<'a, C>(
    allocated: &AllocatedPlan<C>,
    instruction: &'a Instruction<C>,
) -> Option<&'a GeneratedKernel> {
    let Kernel::Generated(kernel) = &instruction.kernel else { return None };
    let is_aliased = kernel.in_place.first().is_some_and(|pair| {
        let [a, b] = pair.map(|index| &instruction.operands[index]);
        allocated.resolve_alias(a.buffer) == allocated.resolve_alias(b.buffer)
            && a.has_same_layout(b)
    });
    Some(kernel.in_place_variant.as_deref().filter(|_| is_aliased).unwrap_or(kernel))
}

impl<C: LibraryCall> Kernel<C> {
    pub(crate) fn as_all_reduce(&self) -> Option<&AllReduceMean> {
        if let Self::Native(call) = self { call.as_all_reduce() } else { None }
    }
}

impl<C: LibraryCall> plan::Kernel for Kernel<C> {
    const ALIGNMENT: usize = super::ALIGNMENT;

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        match self {
            Self::Generated(code) => code.in_place.contains(&[output, input]),
            Self::Native(call) => call.can_overwrite(output, input),
            Self::Loop(loop_kernel) => loop_kernel.control.can_overwrite(output, input),
            Self::Host => false,
        }
    }

    /// A failed check does not stop the enqueued work, and only generated kernels test the error flag.
    fn skips_writes_after_failure(&self) -> bool {
        matches!(self, Self::Generated(_))
    }

    fn label(&self, first: &str) -> Option<String> {
        match self {
            Self::Generated(code) => code.auxiliary_name.map(String::from),
            Self::Loop(loop_kernel) => {
                Some(loop_kernel.control.kind.format_label(loop_kernel.control.trip_count))
            }
            Self::Native(_) | Self::Host => Some(first.into()),
        }
    }

    fn nested_plan(&self) -> Option<(&AllocatedPlan<C>, usize)> {
        if let Self::Loop(loop_kernel) = self {
            Some((&loop_kernel.body, loop_kernel.control.trip_count))
        } else {
            None
        }
    }

    fn is_partial_update(&self) -> bool {
        match self {
            Self::Generated(code) => code.in_place_variant.is_some(),
            Self::Loop(_) => true,
            Self::Native(_) | Self::Host => false,
        }
    }

    fn is_data_movement(&self) -> bool {
        matches!(self, Self::Generated(code) if code.auxiliary_name.is_some())
    }
}
