//! Groups instructions into launches, and computes the dependencies between those.
//!
//! A launch costs as much as a small kernel. So each instruction is scheduled as early as possible,
//! and the small ones at one depth are horizontally fused into one kernel, each on its own blocks.

mod display;

use petgraph::adj::UnweightedList;
use petgraph::algo::tred::dag_transitive_reduction_closure;
use petgraph::visit::IntoNeighbors;

use super::kernel::{AllocatedPlan, Instruction, Kernel, LibraryCall, select_generated_kernel};
use super::loops::Loop;
use crate::backend::gpu::kernels::{BLOCK_SIZE, GeneratedKernel};
use crate::ir::LoopKind;
use crate::plan::{BufferSource, compute_dependencies};

/// A kernel with more blocks saturates a GPU without fusion.
const MAX_FUSED_BLOCKS: usize = 1024;
/// A kernel that moves more bytes takes longer than a launch, and its registers would limit the others.
const MAX_FUSED_TRAFFIC_BYTES: usize = 8 << 20;
/// Kernel arguments are limited to 4 KiB.
const MAX_FUSED_OPERANDS: usize = 256;
/// Shader compilers limit the length of an `else if` chain.
pub(crate) const MAX_FUSED_INSTRUCTIONS: usize = 32;
/// The transitive reduction takes quadratic memory.
const MAX_REDUCED_LAUNCHES: usize = 4096;

/// One generated kernel of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelPart {
    pub(crate) instruction: usize,
    /// Whether it is skipped after a failed check.
    pub(crate) is_guarded: bool,
    /// The number that its check reports, or 0 if it has none.
    pub(crate) check: usize,
}

/// Creates a backend's function for the horizontally fused parts of one launch.
pub(crate) type CreateFunction<'a, C, F> = dyn FnMut(&AllocatedPlan<C>, Vec<KernelPart>) -> F + 'a;

/// The state that the schedules of a plan and of its loop bodies share.
pub(super) struct ScheduleContext<'a, 'f, C, F> {
    pub(super) fuses_horizontally: bool,
    pub(super) create_function: &'a mut CreateFunction<'f, C, F>,
    /// See [`GpuPlan::checks`](super::GpuPlan::checks).
    pub(super) checks: Vec<Vec<usize>>,
}

#[derive(Debug)]
pub(crate) struct Schedule<F> {
    /// In topological order.
    pub(crate) launches: Vec<Launch<F>>,
}

#[derive(Debug)]
pub(crate) struct Launch<F> {
    pub(crate) kind: LaunchKind<F>,
    pub(crate) instructions: Vec<usize>,
    pub(crate) dependencies: Vec<usize>,
}

#[derive(Debug)]
pub(crate) enum LaunchKind<F> {
    Kernel(F),
    Native(NativeLaunch),
    Loop {
        body: Schedule<F>,
        /// False if the body has a host fallback.
        in_graph: bool,
        /// For a while loop, the number of the check that fails if it exceeds its trip count.
        check: usize,
    },
    Host,
    /// Copies the status and the outputs to the host.
    Download,
}

#[derive(Debug)]
pub(crate) struct NativeLaunch {
    name: &'static str,
    is_capturable: bool,
    /// The number of its check, if it can fail.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reads it"))]
    pub(crate) check: Option<usize>,
}

impl<F> LaunchKind<F> {
    /// Returns whether this launch can be enqueued without the host. If not, it waits for all earlier work.
    pub(crate) fn is_capturable(&self) -> bool {
        !matches!(
            self,
            Self::Host
                | Self::Native(NativeLaunch { is_capturable: false, .. })
                | Self::Loop { in_graph: false, .. }
        )
    }
}

impl<F> Schedule<F> {
    pub(super) fn for_program<C: LibraryCall>(
        allocated: &AllocatedPlan<C>,
        context: &mut ScheduleContext<'_, '_, C, F>,
    ) -> Self {
        let mut schedule = Self::new(allocated, context, &[]);
        let precedes_download = |&index: &usize| {
            let instruction = &allocated.instructions[index];
            instruction.fallible
                || writes_to(allocated, instruction, |to| matches!(to, BufferSource::Output(_)))
        };
        let launches = schedule.launches.iter().enumerate();
        let dependencies = launches
            .filter(|(_, launch)| launch.instructions.iter().any(precedes_download))
            .map(|(index, _)| index);
        schedule.launches.push(Launch {
            kind: LaunchKind::Download,
            instructions: Vec::new(),
            dependencies: dependencies.collect(),
        });
        remove_implied_dependencies(&mut schedule.launches);
        schedule
    }

    /// Schedules a plan. `enclosing_loops` has the index of each loop around it, outermost first.
    fn new<C: LibraryCall>(
        allocated: &AllocatedPlan<C>,
        context: &mut ScheduleContext<'_, '_, C, F>,
        enclosing_loops: &[usize],
    ) -> Self {
        let instructions = &allocated.instructions;
        let checks: Vec<_> =
            (0..instructions.len()).filter(|&index| instructions[index].fallible).collect();
        let is_guarded = |index: usize| {
            !checks.is_empty()
                && writes_to(allocated, &instructions[index], |to| {
                    matches!(to, BufferSource::Parameter(_))
                })
        };
        let mut predecessors = compute_dependencies(allocated);
        (0..predecessors.len())
            .filter(|&index| is_guarded(index))
            .for_each(|index| predecessors[index].extend(&checks));
        let follows_collective = order_collectives(instructions, &checks, &mut predecessors);
        // Only generated kernels can share a launch.
        let kind_of = |(index, instruction): (usize, &Instruction<C>)| match &instruction.kernel {
            Kernel::Generated(_) => None,
            Kernel::Native(call) => {
                let check = instruction.fallible.then(|| {
                    context.checks.push([enclosing_loops, &[index]].concat());
                    context.checks.len()
                });
                Some(LaunchKind::Native(NativeLaunch {
                    name: call.name(),
                    is_capturable: call.is_capturable(),
                    check,
                }))
            }
            Kernel::Host => Some(LaunchKind::Host),
            Kernel::Loop(loop_kernel) => {
                let path = [enclosing_loops, &[index]].concat();
                let body = Self::new(&loop_kernel.body, context, &path);
                context
                    .checks
                    .extend((loop_kernel.control.kind == LoopKind::While).then_some(path));
                let (in_graph, check) = (body.is_capturable(), context.checks.len());
                Some(LaunchKind::Loop { body, in_graph, check })
            }
        };
        let mut kinds: Vec<_> = instructions.iter().enumerate().map(kind_of).collect();

        let (mut launches, mut launch_of) = (Vec::new(), vec![None; instructions.len()]);
        // Work that can overlap a collective must not share a launch with work that waits for it.
        let depths =
            compute_launch_depths(&predecessors, &kinds).into_iter().zip(follows_collective);
        let depths: Vec<_> =
            depths.map(|(depth, follows)| 2 * depth + usize::from(follows)).collect();
        for members in fuse_launches(allocated, &depths, context.fuses_horizontally) {
            let member_predecessors = members.iter().flat_map(|&index| &predecessors[index]);
            let mut dependencies: Vec<_> =
                member_predecessors.filter_map(|&other| launch_of[other]).collect();
            dependencies.sort_unstable();
            dependencies.dedup();
            members.iter().for_each(|&index| launch_of[index] = Some(launches.len()));
            let kind = kinds[members[0]].take().unwrap_or_else(|| {
                let parts = members.iter().map(|&index| {
                    let kernel = select_generated_kernel(allocated, &instructions[index]);
                    let check = kernel.and_then(|kernel| kernel.check).map_or(0, |_| {
                        context.checks.push([enclosing_loops, &[index]].concat());
                        context.checks.len()
                    });
                    KernelPart { instruction: index, is_guarded: is_guarded(index), check }
                });
                let parts = parts.collect();
                LaunchKind::Kernel((context.create_function)(allocated, parts))
            });
            launches.push(Launch { kind, instructions: members, dependencies });
        }
        Self { launches }
    }

    pub(crate) fn is_capturable(&self) -> bool {
        self.launches.iter().all(|launch| launch.kind.is_capturable())
    }

    /// Returns the kernel count of a run in which no loop exits early. A native call counts as
    /// one.
    fn launch_count<C: LibraryCall>(&self, allocated: &AllocatedPlan<C>) -> usize {
        let count = |launch: &Launch<F>| match &launch.kind {
            LaunchKind::Kernel(_) | LaunchKind::Native(_) => 1,
            LaunchKind::Loop { body, .. } => {
                let loop_kernel = launch.as_loop(allocated);
                let step_count = usize::from(loop_kernel.step.is_some());
                body.launch_count(&loop_kernel.body)
                    .saturating_add(step_count)
                    .saturating_mul(loop_kernel.control.trip_count)
            }
            LaunchKind::Host | LaunchKind::Download => 0,
        };
        self.launches.iter().map(count).fold(0, usize::saturating_add)
    }
}

impl<F> Launch<F> {
    #[cfg(feature = "cuda")]
    pub(crate) fn has_native_call_in_loop(&self) -> bool {
        let LaunchKind::Loop { body, .. } = &self.kind else { return false };
        let is_native = |inner: &Self| matches!(inner.kind, LaunchKind::Native(_));
        body.launches.iter().any(|inner| is_native(inner) || inner.has_native_call_in_loop())
    }

    pub(crate) fn as_loop<'a, C: LibraryCall>(
        &self,
        allocated: &'a AllocatedPlan<C>,
    ) -> &'a Loop<C> {
        match &allocated.instructions[self.instructions[0]].kernel {
            Kernel::Loop(loop_kernel) => loop_kernel,
            other => unreachable!("expected a loop kernel, got {other:?}"),
        }
    }
}

/// Replaces the dependencies with their transitive reduction, because each takes time on the GPU.
fn remove_implied_dependencies<F>(launches: &mut [Launch<F>]) {
    if launches.len() > MAX_REDUCED_LAUNCHES {
        return;
    }
    // The algorithm needs edges to later nodes, in order, so nodes are numbered backward.
    let (mut graph, last) = (UnweightedList::<u32>::new(), launches.len() - 1);
    for launch in launches.iter().rev() {
        let edges = launch.dependencies.iter().rev().map(|other| ((last - other) as u32, ()));
        graph.add_node_from_edges(edges);
    }
    let (reduction, _) = dag_transitive_reduction_closure(&graph);
    for (node, launch) in (0..).zip(launches.iter_mut().rev()) {
        launch.dependencies = reduction.neighbors(node).rev().map(|x| last - x as usize).collect();
    }
}

fn writes_to<C>(
    allocated: &AllocatedPlan<C>,
    instruction: &Instruction<C>,
    predicate: fn(&BufferSource) -> bool,
) -> bool {
    instruction
        .outputs()
        .iter()
        .any(|output| predicate(&allocated.buffers[allocated.resolve_alias(output.buffer)].source))
}

/// Makes each collective follow the earlier `checks`, whose failure it reports to the other ranks.
/// Those include the earlier collectives, so all ranks run them in one order. Returns whether each
/// instruction depends on a collective.
fn order_collectives<C: LibraryCall>(
    instructions: &[Instruction<C>],
    checks: &[usize],
    predecessors: &mut [Vec<usize>],
) -> Vec<bool> {
    let mut follows_collective = Vec::<bool>::with_capacity(instructions.len());
    for (index, predecessors) in predecessors.iter_mut().enumerate() {
        let is_collective = instructions[index].kernel.as_all_reduce().is_some();
        if is_collective {
            predecessors.extend(checks.iter().take_while(|&&check| check < index));
        }
        let follows = is_collective || predecessors.iter().any(|&other| follows_collective[other]);
        follows_collective.push(follows);
    }
    follows_collective
}

/// Returns the dependency depth of each instruction. An uncapturable one has a depth to itself.
fn compute_launch_depths<F>(
    predecessors: &[Vec<usize>],
    kinds: &[Option<LaunchKind<F>>],
) -> Vec<usize> {
    let (mut depths, mut floor, mut ceiling) = (Vec::<usize>::new(), 0, 0);
    for (predecessors, kind) in predecessors.iter().zip(kinds) {
        let mut depth = predecessors.iter().map(|&other| depths[other] + 1).fold(floor, usize::max);
        if kind.as_ref().is_some_and(|kind| !kind.is_capturable()) {
            (depth, floor) = (ceiling, ceiling + 1);
        }
        ceiling = ceiling.max(depth + 1);
        depths.push(depth);
    }
    depths
}

/// Returns the instructions of each launch after horizontal fusion, ordered by depth.
fn fuse_launches<C>(
    allocated: &AllocatedPlan<C>,
    depths: &[usize],
    fuses_horizontally: bool,
) -> Vec<Vec<usize>> {
    let is_small = |index: usize| {
        let kernel = select_generated_kernel(allocated, &allocated.instructions[index]);
        kernel.is_some_and(|&GeneratedKernel { grid, is_long_running, traffic_bytes, .. }| {
            fuses_horizontally
                && grid.blocks <= MAX_FUSED_BLOCKS
                && grid.block_size == BLOCK_SIZE
                && traffic_bytes <= MAX_FUSED_TRAFFIC_BYTES
                && !is_long_running
        })
    };
    let mut order: Vec<_> = (0..depths.len()).collect();
    order.sort_by_key(|&index| (depths[index], is_small(index)));
    let mut launches = Vec::<Vec<usize>>::new();
    for index in order {
        let operands = |members: &[usize]| -> usize {
            members
                .iter()
                .chain([&index])
                .map(|&member| allocated.instructions[member].operands.len())
                .sum()
        };
        match launches.last_mut() {
            Some(members)
                if is_small(members[0])
                    && depths[members[0]] == depths[index]
                    && members.len() < MAX_FUSED_INSTRUCTIONS
                    && operands(members) <= MAX_FUSED_OPERANDS =>
            {
                members.push(index)
            }
            _ => launches.push(vec![index]),
        }
    }
    launches
}
