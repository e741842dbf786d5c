//! The compiler pipeline: the only module that sequences passes.
//!
//! [`run_pipeline`] lists the stages. Three of them are lists of their own, because they also run
//! alone: [`optimize_graph`] once per shape bucket, and [`lower_graph`] and [`allocate_plan`] for
//! each nested plan. [`dump_and_verify_stage`] dumps each result on request, and verifies it in debug builds.

use std::borrow::Cow;
use std::sync::Arc;

use tensor_core::Shape;

use super::inspect::{PlanStage, dump_and_verify_stage, dump_stage};
use super::lower::{Backend, IoLayouts, build_contiguous_output_layouts, lower_schedule};
use super::{CompileRequest, CompiledProgram, Executable, StorageOptions};
use crate::Result;
use crate::ir::IrGraph;
use crate::optimize::fuse::{NodeAnalysis, Schedule};
use crate::optimize::{
    CheckpointPolicy, CostModel, LoopOptLevel, OptimizeOptions, Target, autocast_to_bf16,
    check_dim_values, checkpoint_loops, eliminate_dead_code, expand_centered_moments,
    extend_rolled_carries, fuse_row_indexing, has_half_precision_nodes, has_loops,
    prepare_partial_updates, read_bf16_weight_copies, rematerialize_cheap_values,
    remove_assignments, save_forward_residuals, schedule_phases, share_roll_halos, simplify_graph,
    sparsify_updates, specialize_graph, upcast_half_ops,
};
use crate::plan::{self, AllocatedPlan, UnallocatedPlan};

/// Runs each enabled pass in order, and inspects `$result` after it, under the pass's name.
macro_rules! run_passes {
    ($result:expr; $($name:literal $(if $condition:expr)? => $pass:expr,)+) => {$(
        if [$($condition)?].into_iter().all(|is_enabled: bool| is_enabled) {
            $pass;
            dump_and_verify_stage($name, $result)?;
        }
    )+};
}

/// How the values are chosen that are recomputed instead of stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rematerialization {
    None,
    /// Recomputes only what takes a few arithmetic ops.
    CheapValues,
    /// Recomputes whatever saves memory traffic, and may store activations in bf16.
    MinimalTraffic {
        rounds_activations: bool,
    },
}

/// The passes that differ between devices.
pub(super) trait DevicePasses: Backend {
    const COST: CostModel;

    fn rematerialization(&self) -> Rematerialization;

    /// Returns whether its executor binds [`ExternalBuffer::Bf16Copy`](super::bindings::ExternalBuffer).
    fn keeps_bf16_weight_copies(&self) -> bool {
        false
    }

    /// Selects the subgraphs that run on tiles of the batch, and makes their nodes consecutive.
    fn tile_batches(&mut self, _graph: &mut IrGraph<Shape>) {}

    /// Fuses and orders the nodes.
    fn build_schedule(
        &mut self,
        graph: &IrGraph<Shape>,
        analysis: &NodeAnalysis,
        storage: &StorageOptions,
    ) -> Schedule;

    /// See [`UnallocatedPlan::reuse_delay`].
    fn reuse_delay(&self) -> usize;

    /// Binds the external buffers of `allocated`, and schedules its instructions for execution.
    fn link_plan(
        self,
        allocated: AllocatedPlan<Self::Kernel>,
        request: &CompileRequest<'_>,
    ) -> Box<dyn Executable>;
}

/// Compiles a program's IR graph for the dimension values in `request`.
pub(super) fn run_pipeline<B: DevicePasses>(
    source: &IrGraph,
    request: &CompileRequest<'_>,
    storage: &StorageOptions,
    backend: B,
) -> Result<CompiledProgram> {
    check_dim_values(source, request.dim_values)?;
    let optimized = (request.get_or_optimize)(&|| optimize_graph(source, request.options))?;

    let mut graph = specialize_graph(Arc::unwrap_or_clone(optimized), request.dim_values)?;
    dump_and_verify_stage("specialize", &graph)?;
    let can_copy = |name: &str, copy_name: &str| {
        !request.binding_indices.parameters.contains_key(copy_name)
            && !storage.encoded.contains_key(name)
    };
    run_passes! { &graph;
        "read_bf16_weight_copies" if backend.keeps_bf16_weight_copies() => read_bf16_weight_copies(&mut graph, can_copy),
    }
    let retained_bytes = graph.estimate_retained_bytes();

    let targets = &build_contiguous_output_layouts(&graph);
    let io_layouts = IoLayouts { storage, arguments: &[], targets };
    let (plan, backend) = lower_graph(&mut graph, &io_layouts, backend)?;
    let allocated = allocate_plan::<B>(plan, graph, request.budget)?;

    let executable = backend.link_plan(allocated, request);
    dump_stage("link", &executable)?;
    Ok(CompiledProgram { executable, retained_bytes })
}

/// Returns an IR graph with the same results for all dimension values in the shape bucket that pass
/// [`check_dim_values`]. It contains no `StopGradient` or `Variable`, and only the composites that
/// the device runs natively.
pub(crate) fn optimize_graph(source: &IrGraph, options: &OptimizeOptions) -> Result<IrGraph> {
    let OptimizeOptions { assigns, ref bucket, policy, ref target } = *options;
    let Target { autocasts, has_kernel, .. } = *target;
    let simplify =
        |graph: &IrGraph, level| simplify_graph(graph, level, bucket, target).map(Cow::Owned);
    let recomputes = policy != CheckpointPolicy::EveryIteration;
    let removes_assignments = !assigns && !source.assignments.is_empty();

    dump_and_verify_stage("source", source)?;
    let mut graph = bucket.substitute_exact_dims(source);
    dump_and_verify_stage("substitute_exact_dims", &*graph)?;
    run_passes! { &*graph;
        "remove_assignments" if removes_assignments => remove_assignments(graph.to_mut()),
        "upcast_half_ops" if has_half_precision_nodes(&graph) => upcast_half_ops(graph.to_mut(), &has_kernel),
        "simplify" => graph = simplify(&graph, LoopOptLevel::HoistInvariants)?,
    }
    let contains_loops = has_loops(&graph);
    run_passes! { &*graph;
        "save_residuals" if contains_loops => save_forward_residuals(graph.to_mut(), bucket, &target.cost),
        "eliminate_dead_code" if contains_loops => eliminate_dead_code(graph.to_mut()),
        "optimize_loops" if contains_loops => graph = simplify(&graph, policy.loop_opt_level())?,
        "eliminate_dead_code" if contains_loops => eliminate_dead_code(graph.to_mut()),
        "checkpoint" if contains_loops => checkpoint_loops(graph.to_mut(), recomputes, bucket)?,
        "eliminate_dead_code" if contains_loops => eliminate_dead_code(graph.to_mut()),
        "sparsify_updates" => sparsify_updates(graph.to_mut(), bucket)?,
        "prepare_partial_updates" => prepare_partial_updates(graph.to_mut(), bucket)?,
        "autocast" if autocasts => autocast_to_bf16(graph.to_mut(), bucket),
        "upcast_half_ops" if autocasts => upcast_half_ops(graph.to_mut(), &has_kernel),
    }
    Ok(graph.into_owned())
}

/// Lowers a specialized graph to instructions. It may rewrite and reorder the nodes.
pub(super) fn lower_graph<B: DevicePasses>(
    graph: &mut IrGraph<Shape>,
    io_layouts: &IoLayouts<'_>,
    mut backend: B,
) -> Result<(UnallocatedPlan<B::Kernel>, B)> {
    let (recomputes_cheap_values, minimizes_traffic, rounds) = match backend.rematerialization() {
        Rematerialization::None => (false, false, false),
        Rematerialization::CheapValues => (true, false, false),
        Rematerialization::MinimalTraffic { rounds_activations } => {
            (false, true, rounds_activations)
        }
    };
    let mut phase_starts = Vec::new();
    run_passes! { &*graph;
        "extend_rolled_carries" => extend_rolled_carries(graph),
        "share_roll_halos" => share_roll_halos(graph),
        "fuse_row_indexing" if minimizes_traffic => fuse_row_indexing(graph),
        "expand_centered_moments" if rounds => expand_centered_moments(graph),
        "schedule_phases" if minimizes_traffic => phase_starts = schedule_phases(graph, rounds),
        "rematerialize" if recomputes_cheap_values => rematerialize_cheap_values(graph, &B::COST),
        "tile_batches" => backend.tile_batches(graph),
    }
    let analysis = NodeAnalysis { phase_starts, ..io_layouts.analyze_nodes(graph) };
    let schedule = backend.build_schedule(graph, &analysis, io_layouts.storage);
    let (mut plan, backend) = lower_schedule(backend, graph, &analysis, &schedule, io_layouts)?;
    plan.reuse_delay = backend.reuse_delay();
    dump_and_verify_stage("lower", &PlanStage::new(&plan, graph).with_io_layouts(io_layouts))?;
    Ok((plan, backend))
}

/// Assigns memory to a plan that was lowered from `graph`. The arena takes at most `budget` bytes.
pub(super) fn allocate_plan<B: DevicePasses>(
    mut plan: UnallocatedPlan<B::Kernel>,
    graph: IrGraph<Shape>,
    budget: Option<usize>,
) -> Result<AllocatedPlan<B::Kernel>> {
    run_passes! { &PlanStage::new(&plan, &graph);
        "postpone_updates" => plan::postpone_updates(&mut plan),
        "fit_to_budget" if budget.is_some() => plan = plan.fit_to_budget(&graph.nodes, &B::COST, budget)?,
        "write_in_place" => plan = plan.with_in_place_writes(),
    }
    let allocated = plan::assign_addresses(plan, graph)?;
    dump_and_verify_stage("assign_addresses", &allocated)?;
    Ok(allocated)
}
