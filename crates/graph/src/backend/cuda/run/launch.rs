//! Submits a plan's launches to a stream, which runs them or captures them as a CUDA graph.

use std::time::{Duration, Instant};

use tensor_core::Tensor;

use super::LoadedPlan;
use super::loops::LoopLaunch;
use crate::Result;
use crate::backend::cuda::driver::{Address, Graph, GraphNode, LaunchOptions, Stream};
use crate::backend::cuda::{AllocatedPlan, Executable, Instruction, Launch};
use crate::backend::gpu::host::evaluate_on_host;
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::schedule::LaunchKind;
use crate::backend::gpu::status::{STATUS_BYTES, check_status};
use crate::interpret::NodeRef;
use crate::ir::RandomKey;
use crate::plan::BufferView;

/// A CUDA graph, or the index of a launch that cannot be captured.
#[derive(Debug)]
pub(super) enum Launchable {
    Graph(Graph),
    Launch(usize),
}

/// The state that is constant during a run.
pub(super) struct Launcher<'a> {
    pub(super) plan: &'a Executable,
    pub(super) loaded: &'a LoadedPlan,
    pub(super) stream: &'a Stream,
    /// The device address of the status and outputs, which are copied to `download_address`.
    pub(super) status: Address,
    pub(super) download_address: Address,
    /// The size of that copy, which is that of the status alone if the outputs stay on the GPU.
    pub(super) download_bytes: usize,
    /// The device address of the random key and the inputs.
    pub(super) upload_address: Address,
    pub(super) key: RandomKey,
}

/// A plan or a loop body, with the base addresses of its buffers.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub(super) allocated: &'a AllocatedPlan,
    pub(super) bases: &'a [Address],
    /// The enclosing loops, innermost first.
    pub(super) loops: &'a [NodeRef<'a>],
    pub(super) is_captured: bool,
    /// Whether it is the body of a conditional node, which restricts the kinds of dependencies.
    pub(super) is_conditional: bool,
}

impl Frame<'_> {
    /// Returns the address of each operand of instruction `index`.
    fn operand_addresses(&self, index: usize) -> impl Iterator<Item = Address> {
        let operands = self.allocated.addresses[self.allocated.operand_address_range(index)].iter();
        operands.map(|address| {
            self.bases[address.base as usize].wrapping_add(address.offset as Address)
        })
    }
}

/// Every unsafe function here requires `bases` to hold the base addresses of the plan's buffers.
impl Launcher<'_> {
    fn create_root_frame<'a>(&'a self, bases: &'a [Address], is_captured: bool) -> Frame<'a> {
        Frame {
            allocated: &self.plan.allocated,
            bases,
            loops: &[],
            is_captured,
            is_conditional: false,
        }
    }

    pub(super) unsafe fn capture_graphs(&self, bases: &[Address]) -> Result<Vec<Launchable>> {
        let (frame, mut stages, mut start) = (self.create_root_frame(bases, true), Vec::new(), 0);
        for sequence in self
            .plan
            .schedule
            .launches
            .chunk_by(|a, b| a.kind.is_capturable() && b.kind.is_capturable())
        {
            let graph = sequence[0].kind.is_capturable().then(|| {
                // SAFETY: the caller guarantees that `bases` holds the plan's buffer addresses.
                self.stream
                    .capture_graph(|| unsafe { self.submit_launches(frame, start, sequence) })
            });
            // A conditional node rejects some kinds of nodes, which a library may add to its body.
            let may_be_rejected = || sequence.iter().any(Launch::has_native_call_in_loop);
            match graph.filter(|graph| graph.is_ok() || !may_be_rejected()) {
                Some(graph) => stages.push(Launchable::Graph(graph?)),
                None => stages.extend((start..start + sequence.len()).map(Launchable::Launch)),
            }
            start += sequence.len();
        }
        Ok(stages)
    }

    pub(super) unsafe fn replay_stages(
        &self,
        stages: &[Launchable],
        bases: &[Address],
    ) -> Result<()> {
        // SAFETY: the caller guarantees that `bases` is valid, and the graphs were captured with
        // it.
        let launch_stage = |stage: &Launchable| unsafe {
            match stage {
                Launchable::Graph(graph) => graph.launch(self.stream),
                Launchable::Launch(index) => self.submit_launch(
                    self.create_root_frame(bases, false),
                    &self.plan.schedule.launches[*index],
                ),
            }
        };
        let mut stages = stages.iter();
        let result = stages.try_for_each(launch_stage);
        self.propagate_error_to_ranks(result, || {
            stages.filter(|stage| matches!(stage, Launchable::Graph(_))).try_for_each(launch_stage)
        })
    }

    /// Runs the launches serially. The time of a fused launch is split equally among its
    /// instructions.
    pub(super) unsafe fn run_timed_launches(
        &self,
        bases: &[Address],
        times: &mut [Duration],
    ) -> Result<()> {
        // SAFETY: the caller guarantees that `bases` holds the plan's buffer addresses.
        let submit =
            |launch| unsafe { self.submit_launch(self.create_root_frame(bases, false), launch) };
        self.stream.synchronize()?;
        self.synchronize_ranks()?;
        let mut launches = self.plan.schedule.launches.iter();
        let result = launches.try_for_each(|launch| {
            let start = Instant::now();
            submit(launch)?;
            self.stream.synchronize()?;
            let time_per_instruction = start.elapsed() / launch.instructions.len().max(1) as u32;
            launch.instructions.iter().for_each(|&index| times[index] = time_per_instruction);
            Ok(())
        });
        self.propagate_error_to_ranks(result, || {
            launches.filter(|launch| launch.kind.is_capturable()).try_for_each(submit)
        })
    }

    /// Submits `launches`, which start at index `start`. In a capture they fork and then join.
    pub(super) unsafe fn submit_launches(
        &self,
        frame: Frame<'_>,
        start: usize,
        launches: &[Launch],
    ) -> Result<()> {
        if !frame.is_captured {
            // SAFETY: the caller guarantees that `frame.bases` holds the plan's buffer addresses.
            return launches
                .iter()
                .try_for_each(|launch| unsafe { self.submit_launch(frame, launch) });
        }
        let (before, mut has_successor) =
            (self.stream.get_capture_dependencies()?, vec![false; launches.len()]);
        let mut ends = Vec::<Vec<GraphNode>>::with_capacity(launches.len());
        let set_dependencies = |mut nodes: Vec<GraphNode>| {
            nodes.sort_unstable();
            nodes.dedup();
            // SAFETY: all these nodes belong to the active capture.
            unsafe {
                self.stream.set_capture_dependencies(if nodes.is_empty() {
                    &before
                } else {
                    &nodes
                })
            }
        };
        for launch in launches {
            let predecessors =
                launch.dependencies.iter().filter_map(|other| other.checked_sub(start));
            predecessors.clone().for_each(|other| has_successor[other] = true);
            set_dependencies(predecessors.flat_map(|other| ends[other].iter().copied()).collect())?;
            // SAFETY: the caller guarantees that `frame.bases` holds the plan's buffer addresses.
            unsafe { self.submit_launch(frame, launch) }?;
            ends.push(self.stream.get_capture_dependencies()?);
        }
        set_dependencies(
            ends.into_iter()
                .zip(has_successor)
                .filter(|(_, has_successor)| !has_successor)
                .flat_map(|(end, _)| end)
                .collect(),
        )
    }

    unsafe fn submit_launch(&self, frame: Frame<'_>, launch: &Launch) -> Result<()> {
        let addresses =
            launch.instructions.iter().flat_map(|&index| frame.operand_addresses(index));
        let mut arguments: Vec<_> =
            [self.status, self.upload_address].into_iter().chain(addresses).collect();
        let Some(instruction) =
            launch.instructions.first().map(|&index| &frame.allocated.instructions[index])
        else {
            return self.stream.copy_async(self.status, self.download_address, self.download_bytes);
        };
        // SAFETY: the launch was planned for these operands, and the caller guarantees valid bases.
        unsafe {
            match (&launch.kind, &instruction.kernel) {
                (LaunchKind::Kernel(function), _) => {
                    arguments.extend(function.sizes.iter().map(|size| size.cast_unsigned()));
                    self.stream.launch(
                        self.loaded.kernels[function.id],
                        function.grid,
                        LaunchOptions { starts_early: !frame.is_conditional, shared_bytes: 0 },
                        &mut arguments,
                    )
                }
                (LaunchKind::Native(native), Kernel::Native(call)) => {
                    arguments
                        .extend(native.check.iter().flat_map(|&check| [self.status, check as u64]));
                    self.loaded.calls.get(call).launch(self.stream, &arguments[2..])
                }
                (LaunchKind::Loop { body, check, .. }, Kernel::Loop(kernel)) => {
                    let node_ref = (&frame.allocated.nodes[..], instruction.nodes[0]);
                    let frame = Frame { loops: &[&[node_ref], frame.loops].concat(), ..frame };
                    let (check, operands) = (*check, &arguments[2..]);
                    self.launch_loop(LoopLaunch { kernel, schedule: body, check, operands, frame })
                }
                _ => self.execute_on_host(frame, instruction, &arguments[2..]),
            }
        }
    }

    /// Synchronizes and returns any failed check, so that the host does not use invalid results.
    fn synchronize_and_check(&self) -> Result<()> {
        let mut status = [0; STATUS_BYTES];
        self.stream.download(self.status, &mut status)?;
        check_status(self.plan, &status)
    }

    fn execute_on_host(
        &self,
        frame: Frame<'_>,
        instruction: &Instruction,
        addresses: &[Address],
    ) -> Result<()> {
        self.synchronize_and_check()?;
        let fetch = |(input, &address): (&BufferView, &Address)| {
            Tensor::from_bytes_with(input.dtype, input.layout.shape(), |bytes| {
                self.stream.download(address, bytes)
            })
        };
        let inputs =
            instruction.inputs().iter().zip(addresses).map(fetch).collect::<Result<Vec<_>>>()?;
        let outputs =
            evaluate_on_host(frame.allocated, instruction, frame.loops, &inputs, self.key)?;
        let mut uploads = outputs.iter().zip(&addresses[inputs.len()..]);
        uploads.try_for_each(|(out, &address)| self.stream.upload(out.as_bytes()?, address))
    }
}
