//! What GPU backends share: the kernel IR and its generators, lowering, and the schedule of launches.

pub(super) mod host;
pub(super) mod ir;
pub(super) mod kernel;
pub(super) mod kernels;
pub(super) mod loops;
pub(super) mod lower;
pub(super) mod parameters;
pub(super) mod schedule;
pub(super) mod status;
pub(super) mod transfers;

use tensor_core::{Shape, Tensor};

use self::kernel::{AllocatedPlan, LibraryCall};
use self::kernels::attention::MAX_HEAD_DIM;
use self::schedule::{CreateFunction, Schedule, ScheduleContext};
use self::transfers::TransferLayout;
use super::bindings::ExternalBuffer;
use super::{CompileRequest, RunOutputs};
use crate::Result;
use crate::ir::{Family, Node, Op};

/// The alignment of every buffer, as cuBLASLt requires for its workspace.
pub(super) const ALIGNMENT: usize = 256;

/// A linked and scheduled plan. `C` is the backend's library call, and `F` its function for one launch
/// of generated kernels.
#[derive(Debug)]
pub(crate) struct GpuPlan<C, F> {
    pub(super) allocated: AllocatedPlan<C>,
    pub(super) external: Vec<ExternalBuffer>,
    /// The index in `external` and the index in the program of each input.
    pub(super) input_buffers: Vec<(usize, usize)>,
    pub(super) schedule: Schedule<F>,
    /// For each check, numbered from 1: the instruction indices of its enclosing loops, then its own.
    checks: Vec<Vec<usize>>,
    /// The small inputs are uploaded as one block, and the outputs are downloaded as one block.
    pub(super) inputs: TransferLayout,
    pub(super) outputs: TransferLayout,
    /// Whether the plan needs the random key.
    pub(super) uses_rng: bool,
}

impl<C: LibraryCall, F> GpuPlan<C, F> {
    pub(super) fn new(
        allocated: AllocatedPlan<C>,
        request: &CompileRequest<'_>,
        fuses_horizontally: bool,
        create_function: &mut CreateFunction<'_, C, F>,
    ) -> Self {
        let external = request.binding_indices.bind_external_buffers(&allocated);
        let mut context =
            ScheduleContext { fuses_horizontally, create_function, checks: Vec::new() };
        Self {
            uses_rng: has_random_ops(&allocated.nodes),
            schedule: Schedule::for_program(&allocated, &mut context),
            checks: context.checks,
            input_buffers: list_input_buffers(&external),
            inputs: TransferLayout::for_inputs(&allocated, &external),
            outputs: TransferLayout::for_outputs(&allocated, &external),
            allocated,
            external,
        }
    }

    /// Returns the node of each output, and its offset among the results.
    pub(super) fn iter_outputs(&self) -> impl Iterator<Item = (&Node<Shape>, usize)> {
        let nodes = self.allocated.outputs.iter().map(|&id| &self.allocated.nodes[id]);
        nodes.zip((0..).map(|index| self.outputs.output_offset(index)))
    }

    /// Creates the output tensors. `read` fills a slice from the results at an offset.
    pub(super) fn read_outputs(
        &self,
        read: impl Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<RunOutputs> {
        let tensors = self.iter_outputs().map(|(node, offset)| {
            Tensor::from_bytes_with(node.dtype, &node.shape, |bytes| read(offset, bytes))
        });
        tensors.collect::<Result<_>>().map(RunOutputs::Host)
    }
}

/// See [`Target::has_kernel`](crate::optimize::Target::has_kernel).
pub(super) fn has_kernel_for(node: &Node) -> bool {
    match node.op {
        Op::Attention(_) | Op::AttentionGrad(_) | Op::CachedAttention { .. } => {
            node.shape[3].fixed().is_some_and(|head_dim| head_dim <= MAX_HEAD_DIM as i64)
        }
        _ => node.op.family() == Family::Bilinear,
    }
}

/// Returns the index among `external` and the index in the program of each input.
fn list_input_buffers(external: &[ExternalBuffer]) -> Vec<(usize, usize)> {
    let input = |(external_index, buffer): (usize, &ExternalBuffer)| match buffer {
        &ExternalBuffer::Input(index) => Some((external_index, index)),
        _ => None,
    };
    external.iter().enumerate().filter_map(input).collect()
}

fn has_random_ops<S>(nodes: &[Node<S>]) -> bool {
    nodes.iter().any(|node| match &node.op {
        Op::Scan(body) => has_random_ops(&body.graph.nodes),
        op => matches!(op, Op::Random { .. }),
    })
}
