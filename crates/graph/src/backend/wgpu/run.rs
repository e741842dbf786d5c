//! Replays a recording. It is one submission, unless the host needs a value on the way.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tensor_core::Tensor;

use super::Executable;
use super::gpu::Gpu;
use super::memory::Address;
use super::readback::Readback;
use super::recording::{Command, HostCall, Recording};
use crate::Result;
use crate::backend::gpu::host::evaluate_on_host;
use crate::backend::gpu::status::{STATUS_BYTES, check_status};
use crate::ir::RandomKey;
use crate::plan::{BufferView, Kernel as _};

/// A long loop is split into submissions of this many dispatches, which bounds their memory.
const MAX_DISPATCHES_PER_SUBMISSION: usize = 4096;
/// A polled loop first runs this many iterations, and then a quarter more each time.
const MIN_ITERATIONS_PER_POLL: usize = 8;

/// What the host waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Download {
    /// The inputs of the previous command.
    HostInputs,
    /// Whether the loop that the previous command repeats has ended.
    LoopStatus,
    Results,
}

#[derive(Debug)]
struct LoopProgress {
    body_start: usize,
    completed: usize,
    next_poll: usize,
}

/// Encodes commands, with consecutive dispatches in one pass.
pub(super) struct Encoder {
    /// It is dropped first, which unlocks `commands`.
    pass: Option<wgpu::ComputePass<'static>>,
    commands: wgpu::CommandEncoder,
    dispatch_count: usize,
}

impl Encoder {
    pub(super) fn new(gpu: &Gpu) -> Self {
        Self { pass: None, commands: gpu.create_encoder(), dispatch_count: 0 }
    }

    pub(super) fn encode_copy(&mut self, from: &Address, to: &Address, bytes: usize) {
        self.pass = None;
        from.encode_copy(&mut self.commands, to, bytes);
    }

    /// Encodes `command` of `recording`, unless it is one for the host.
    pub(super) fn encode_command(&mut self, recording: &Recording, command: &Command) {
        match command {
            &Command::Dispatch(index) => {
                let begin_pass =
                    || self.commands.begin_compute_pass(&Default::default()).forget_lifetime();
                recording.dispatches[index].encode(self.pass.get_or_insert_with(begin_pass));
                self.dispatch_count += 1;
            }
            Command::Copy(from, to, bytes) => self.encode_copy(from, to, *bytes),
            _ => {}
        }
    }

    /// Returns the commands so far, and starts anew.
    fn take_commands(&mut self, gpu: &Gpu) -> wgpu::CommandEncoder {
        (self.pass, self.dispatch_count) = (None, 0);
        std::mem::replace(&mut self.commands, gpu.create_encoder())
    }
}

/// What a run does after its last command.
#[derive(Debug)]
pub(super) struct OutputTransfers {
    /// The source, the destination and the size of each output that stays on the device.
    pub(super) copies: Vec<(Address, Address, usize)>,
    /// The address of the status, and the bytes to download from there.
    pub(super) results: (Address, usize),
    /// It is allocated in advance, because a step must not fail after it has changed parameters.
    pub(super) readback: Option<Readback>,
}

#[derive(Debug)]
pub(super) struct Run {
    gpu: Arc<Gpu>,
    recording: Arc<Recording>,
    key: RandomKey,
    output_transfers: OutputTransfers,
    /// The index of the next command.
    position: usize,
    /// From outermost to innermost.
    loops: Vec<LoopProgress>,
    pending: Option<(Download, Readback)>,
    spare: Option<Readback>,
    /// While profiling: the time of each launch, and the start of the current one.
    launch_times: Option<(Vec<Duration>, Instant)>,
}

impl Run {
    pub(super) fn new(
        gpu: Arc<Gpu>,
        recording: Arc<Recording>,
        key: RandomKey,
        output_transfers: OutputTransfers,
    ) -> Self {
        Self {
            gpu,
            recording,
            key,
            output_transfers,
            position: 0,
            loops: Vec::new(),
            pending: None,
            spare: None,
            launch_times: None,
        }
    }

    /// Submits the commands of `encoder`, and then those up to the first download.
    pub(super) fn start(&mut self, encoder: Encoder) -> Result<()> {
        self.submit_until_download(encoder)
    }

    /// Runs one launch at a time, and returns the time of each.
    pub(super) fn run_timed(
        &mut self,
        plan: &Executable,
        mut encoder: Encoder,
    ) -> Result<Vec<Duration>> {
        self.gpu
            .wait_for_submission(self.gpu.submit_commands(encoder.take_commands(&self.gpu))?)?;
        self.launch_times = Some((Vec::new(), Instant::now()));
        self.submit_until_download(encoder)?;
        self.wait(plan)?;
        Ok(self.launch_times.take().map_or(Vec::new(), |(times, _)| times))
    }

    fn submit_until_download(&mut self, mut encoder: Encoder) -> Result<()> {
        let (gpu, recording, mut previous_submission) =
            (self.gpu.clone(), self.recording.clone(), None);
        let status = [(self.output_transfers.results.0.clone(), STATUS_BYTES)];
        while let Some(command) = recording.commands.get(self.position) {
            self.position += 1;
            match command {
                Command::Dispatch(_) | Command::Copy(..) => {
                    encoder.encode_command(&recording, command)
                }
                Command::Host(call) => {
                    return self.submit_download(encoder, Download::HostInputs, &call.downloads);
                }
                Command::BeginLoop => {
                    self.loops.push(LoopProgress {
                        body_start: self.position,
                        completed: 0,
                        next_poll: MIN_ITERATIONS_PER_POLL,
                    });
                }
                &Command::Repeat { trip_count, is_polled } => {
                    let progress = self.loops.last_mut().expect("`BeginLoop` precedes `Repeat`");
                    progress.completed += 1;
                    if progress.completed == trip_count {
                        self.loops.pop();
                    } else if is_polled && progress.completed == progress.next_poll {
                        progress.next_poll += (progress.completed / 4).max(MIN_ITERATIONS_PER_POLL);
                        return self.submit_download(encoder, Download::LoopStatus, &status);
                    } else {
                        self.position = progress.body_start;
                        if encoder.dispatch_count >= MAX_DISPATCHES_PER_SUBMISSION {
                            let submission = gpu.submit_commands(encoder.take_commands(&gpu))?;
                            let previous = std::mem::replace(&mut previous_submission, submission);
                            previous.map_or(Ok(()), |previous| {
                                gpu.wait_for_submission(Some(previous))
                            })?;
                        }
                    }
                }
                Command::EndLaunch => {
                    if let Some((times, start)) = &mut self.launch_times {
                        gpu.wait_for_submission(gpu.submit_commands(encoder.take_commands(&gpu))?)?;
                        times.push(std::mem::replace(start, Instant::now()).elapsed());
                    }
                }
            }
        }
        self.output_transfers
            .copies
            .iter()
            .for_each(|(from, to, bytes)| encoder.encode_copy(from, to, *bytes));
        self.spare = self.output_transfers.readback.take();
        let ranges = [self.output_transfers.results.clone()];
        self.submit_download(encoder, Download::Results, &ranges)
    }

    fn submit_download(
        &mut self,
        encoder: Encoder,
        download: Download,
        ranges: &[(Address, usize)],
    ) -> Result<()> {
        let Encoder { pass, commands, .. } = encoder;
        drop(pass);
        let readback = Readback::reserve(&self.gpu, ranges, self.spare.take())?;
        self.pending = Some((download, readback.submit(commands, ranges)?));
        Ok(())
    }

    /// Continues the run each time that `poll` finds a download complete, until that of the results is.
    fn advance(
        &mut self,
        plan: &Executable,
        mut poll: impl FnMut(&mut Readback) -> Poll<Result<()>>,
    ) -> Poll<Result<()>> {
        loop {
            let (download, readback) = self.pending.as_mut().expect("the run has started");
            ready!(poll(readback))?;
            let mut status = [0; STATUS_BYTES];
            readback.read_bytes(0, 0, &mut status)?;
            // The second word counts the loops that have ended.
            let has_loop_ended = status[4..8] != [0; 4];
            status[4..8].fill(0);
            check_status(&plan.gpu_plan, &status)?;
            if *download == Download::Results {
                return Poll::Ready(Ok(()));
            }
            let (_, readback) = self.pending.take().expect("the download is pending");
            match (&self.recording.commands[self.position - 1], has_loop_ended) {
                (Command::Host(_), true) => {}
                (Command::Host(call), false) => self.run_on_host(plan, call, &readback)?,
                (_, true) => _ = self.loops.pop(),
                (_, false) => self.position = self.loops[self.loops.len() - 1].body_start,
            }
            self.spare = Some(readback.into_spare());
            self.submit_until_download(Encoder::new(&self.gpu))?;
        }
    }

    pub(super) fn poll_completion(
        &mut self,
        plan: &Executable,
        context: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        self.advance(plan, |readback| readback.poll_completion(context))
    }

    pub(super) fn wait(&mut self, plan: &Executable) -> Result<()> {
        match self.advance(plan, |readback| Poll::Ready(readback.wait())) {
            Poll::Ready(result) => result,
            Poll::Pending => unreachable!("each download was waited for"),
        }
    }

    /// Returns the download of the results of the completed run.
    pub(super) fn into_results(self) -> Readback {
        self.pending.expect("the run has completed").1
    }

    pub(super) fn into_unused_readback(self) -> Option<Readback> {
        self.output_transfers.readback
    }

    fn run_on_host(&self, plan: &Executable, call: &HostCall, readback: &Readback) -> Result<()> {
        let (&index, loop_path) = call.path.split_last().expect("a path ends at its instruction");
        let (mut allocated, mut loops) = (&plan.gpu_plan.allocated, Vec::new());
        for &index in loop_path {
            let instruction = &allocated.instructions[index];
            loops.insert(0, (&allocated.nodes[..], instruction.nodes[0]));
            allocated = instruction.kernel.nested_plan().expect("the instruction is a loop").0;
        }
        let instruction = &allocated.instructions[index];
        let read = |(input, range): (&BufferView, usize)| {
            Tensor::from_bytes_with(input.dtype, input.layout.shape(), |bytes| {
                readback.read_bytes(range, 0, bytes)
            })
        };
        let inputs = instruction.inputs().iter().zip(1..).map(read).collect::<Result<Vec<_>>>()?;
        let outputs = evaluate_on_host(allocated, instruction, &loops, &inputs, self.key)?;
        outputs
            .iter()
            .zip(&call.outputs)
            .try_for_each(|(output, memory)| memory.upload(0, output.as_bytes()?))
    }
}
