//! Generates the kernels of fused regions.
//!
//! A region is split into stages. In each, a thread group handles one tile of the outer axes, and
//! makes one pass over the inner axes for each level of dependent reductions.

mod passes;
mod stages;
mod tile;
mod tiling;

use tensor_ops::kernel::{Access, Region, StepKind};

use self::passes::write_stage;
use self::stages::Partition;
pub(crate) use self::stages::{Stage, split_into_stages};
pub(super) use self::tile::write_at_point;
use self::tiling::Tiling;
use super::{GeneratedKernel, Grid, KernelRequest};
use crate::backend::gpu::ir::KernelOptions;
use crate::plan::BufferView;

/// A stage's kernel, and its operands.
pub(crate) struct StageKernel {
    pub(crate) kernel: GeneratedKernel,
    pub(crate) inputs: Vec<BufferView>,
    pub(crate) outputs: Vec<BufferView>,
}

/// Generates the kernel of `stage`, whose accesses index `operands`.
pub(crate) fn generate_stage(
    options: KernelOptions,
    stage: Stage,
    operands: &[BufferView],
) -> StageKernel {
    let Stage { mut region, partition } = stage;
    region.simplify_axes();
    let [inputs, outputs] = renumber_operands(&mut region)
        .map(|indices| indices.iter().map(|&index| operands[index].clone()).collect::<Vec<_>>());
    let request = KernelRequest { options, inputs: &inputs, outputs: &outputs };
    let find_inner_axes = |kind| match kind {
        StepKind::Reduce(_, axes) => Some(axes),
        StepKind::Accumulate { axes, .. } => Some(region.all_axes() - axes),
        _ => None,
    };
    let inner = region.steps.iter().find_map(|step| find_inner_axes(step.kind)).unwrap_or_default();
    let tiling = Tiling::new(options, &region, [region.all_axes() - inner, inner], partition);
    let kernel = GeneratedKernel {
        traffic_bytes: request.count_traffic_bytes(region.point_count(region.all_axes())),
        check: tile::find_runtime_check(&region),
        in_place: find_in_place_pairs(&region, inputs.len(), outputs.len()),
        ..request.generate(|builder| write_stage(builder, request, &region, &tiling, partition))
    };
    StageKernel { kernel, inputs, outputs }
}

/// Generates a kernel that copies the input of `request` to its output, which may overlap it.
pub(crate) fn generate_copy(request: KernelRequest<'_>, region: Option<Region>) -> GeneratedKernel {
    let Some(region) = region else { return request.generate(|_| Grid::from_blocks(0)) };
    let operands: Vec<_> = request.operands().cloned().collect();
    let stage =
        generate_stage(request.options, Stage { region, partition: Partition::Rows }, &operands);
    GeneratedKernel { in_place: Vec::new(), ..stage.kernel }
}

/// Numbers the operands that `region` uses consecutively. Returns the old indices of its inputs, and
/// of its outputs.
fn renumber_operands(region: &mut Region) -> [Vec<usize>; 2] {
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for step in &region.steps {
        match step.kind {
            StepKind::Load(access) => {
                let Access { operand, lookup, .. } = &region.accesses[access];
                inputs.extend(lookup.iter().map(|lookup| lookup.operand).chain([*operand]));
            }
            StepKind::Store(access) | StepKind::Accumulate { access, .. } => {
                outputs.push(region.accesses[access].operand)
            }
            _ => {}
        }
    }
    inputs.sort_unstable();
    inputs.dedup();
    for Access { operand, lookup, .. } in &mut region.accesses {
        for operand in lookup.iter_mut().map(|lookup| &mut lookup.operand).chain([operand]) {
            let index = inputs.iter().chain(&outputs).position(|old| old == operand);
            *operand = index.expect("each access belongs to a load or a store");
        }
    }
    [inputs, outputs]
}

/// Returns the `[output, input]` pairs that may alias: each thread reads only what it will write.
fn find_in_place_pairs(
    region: &Region,
    input_count: usize,
    output_count: usize,
) -> Vec<[usize; 2]> {
    let find_unique_map = |operand: usize| {
        let mut accesses = region.accesses.iter().filter(|access| access.operand == operand);
        let first = accesses
            .next()
            .filter(|first| first.is_affine() && first.axes() == region.all_axes())?;
        let is_index =
            |access: &Access| access.lookup.iter().any(|lookup| lookup.operand == operand);
        (accesses.all(|other| other == first) && !region.accesses.iter().any(is_index))
            .then_some(&first.element)
    };
    let maps: Vec<_> = (0..input_count + output_count).map(find_unique_map).collect();
    let pairs = (input_count..maps.len())
        .flat_map(|output| (0..input_count).map(move |input| [output, input]));
    pairs.filter(|&[output, input]| maps[output].is_some() && maps[output] == maps[input]).collect()
}

/// Returns, for each step, the number of passes that must finish before it.
fn count_preceding_passes(region: &Region) -> Vec<usize> {
    let mut counts = Vec::<usize>::new();
    for step in &region.steps {
        let operands = step.operands.iter().map(|x| counts[x.0]).max().unwrap_or(0);
        counts.push(operands + usize::from(matches!(step.kind, StepKind::Reduce(..))));
    }
    counts
}
