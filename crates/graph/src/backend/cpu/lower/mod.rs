//! CPU-specific lowering: kernel selection, batch tiling and loops.

mod attention;
mod batch_tiling;
mod carries;
mod encoded;
mod kernels;
mod loops;
mod nested_plan;
mod scalar;
mod tiled_matmul;

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tensor_core::Shape;
use tensor_ops::kernel::{PreparedRegion, Region};

use super::batch_tiling::{TiledSubgraph, find_tiled_subgraphs};
use super::parallel_groups::find_parallel_groups;
use super::small_copies::StridedMemcpy;
use super::{AllocatedPlan, Kernel, WeightPacking, has_fast_kernels_for_dtype};
use crate::Result;
use crate::backend::lower::{self, Backend};
use crate::backend::pipeline::{DevicePasses, Rematerialization};
use crate::backend::{CompileRequest, Executable, Precision, StorageOptions};
use crate::ir::{IrGraph, NodeId};
use crate::optimize::CostModel;
use crate::optimize::fuse::{self, NodeAnalysis, Schedule, ScheduleItem};
use crate::plan::{BufferView, UnallocatedPlan};

/// See [`UnallocatedPlan::reuse_delay`]. Sized for scalars: larger values gain more from a warm
/// cache.
const REUSE_DELAY_BYTES: usize = 4096;

type Lowering<'a, 'c> = lower::Lowering<'a, CpuBackend<'c>>;

pub(super) struct LoweredPlan {
    pub(super) plan: UnallocatedPlan<Kernel>,
    pub(super) packings: Vec<WeightPacking>,
}

pub(in crate::backend::cpu) struct CpuBackend<'a> {
    /// Whether the plan is one of several partitions that run concurrently, each on one thread.
    is_partition: bool,
    /// The expected number of executions of the plan in one run of the program.
    call_count: f64,
    reuse_delay: usize,
    storage: &'a StorageOptions,
    tiled_subgraphs: Rc<[TiledSubgraph]>,
    packings: Vec<WeightPacking>,
    /// Packed matmul weights, keyed by node and by whether they are packed as bf16 pairs.
    packed: FxHashMap<(NodeId, bool), BufferView>,
    assigned: FxHashSet<Arc<str>>,
    /// The sorted ids of the encoded parameters and their views.
    encoded: Vec<NodeId>,
    /// Deduplicates kernels, so that identical layers share one that stays in cache.
    regions: FxHashMap<Region, Arc<PreparedRegion>>,
}

impl<'a> CpuBackend<'a> {
    pub(in crate::backend::cpu) fn for_program(request: &'a CompileRequest<'_>) -> Self {
        let reuse_delay = if request.budget.is_some() { 0 } else { REUSE_DELAY_BYTES };
        Self { reuse_delay, ..Self::new(&request.storage, false) }
    }

    fn new(storage: &'a StorageOptions, is_partition: bool) -> Self {
        Self {
            is_partition,
            call_count: 1.0,
            reuse_delay: 0,
            storage,
            tiled_subgraphs: Rc::default(),
            packings: Vec::new(),
            packed: FxHashMap::default(),
            assigned: FxHashSet::default(),
            encoded: Vec::new(),
            regions: FxHashMap::default(),
        }
    }

    /// Returns whether passes may duplicate and reorder nodes to keep their values in cache.
    fn can_duplicate_and_reorder_nodes(&self) -> bool {
        !self.is_partition && self.storage.encoded.is_empty()
    }
}

impl DevicePasses for CpuBackend<'_> {
    const COST: CostModel = super::TARGET.cost;

    fn rematerialization(&self) -> Rematerialization {
        match self.storage.precision {
            _ if !self.can_duplicate_and_reorder_nodes() => Rematerialization::None,
            Precision::EmulatedBf16 => {
                Rematerialization::MinimalTraffic { rounds_activations: true }
            }
            _ => Rematerialization::CheapValues,
        }
    }

    fn tile_batches(&mut self, graph: &mut IrGraph<Shape>) {
        if self.rematerialization() == Rematerialization::CheapValues {
            self.tiled_subgraphs = find_tiled_subgraphs(graph).into();
        }
    }

    fn build_schedule(
        &mut self,
        graph: &IrGraph<Shape>,
        analysis: &NodeAnalysis,
        _: &StorageOptions,
    ) -> Schedule {
        let nodes = &graph.nodes[..];
        self.assigned = graph.assignments.iter().map(|(name, _)| name.clone()).collect();
        self.encoded = encoded::find_encoded_nodes(self.storage, nodes, &analysis.base);
        let unfused: Vec<_> =
            self.tiled_subgraphs.iter().map(|tiled| tiled.members.clone()).collect();
        let reads_encoded = |epilogue: &fuse::Epilogue| {
            let operands = &nodes[epilogue.members[0]].operands;
            operands.iter().any(|x| self.encoded.binary_search(x).is_ok())
        };
        fuse::build_schedule(graph, analysis, &Self::COST, &unfused, &reads_encoded)
    }

    fn reuse_delay(&self) -> usize {
        self.reuse_delay
    }

    fn link_plan(
        self,
        allocated: AllocatedPlan,
        request: &CompileRequest<'_>,
    ) -> Box<dyn Executable> {
        let sources = self
            .packings
            .iter()
            .map(|packing| (packing, &allocated.buffers[packing.weights.buffer].source));
        Box::new(super::Executable {
            packed: request.packed.get_or_insert_all(sources),
            external: request.binding_indices.bind_external_buffers(&allocated),
            parallel_groups: find_parallel_groups(&allocated),
            allocated,
            packings: self.packings,
        })
    }
}

impl Backend for CpuBackend<'_> {
    type Kernel = Kernel;

    fn lower_item(lowering: &mut lower::Lowering<'_, Self>, item: &ScheduleItem) -> Result<()> {
        match item {
            ScheduleItem::FusionGroup(group) => lowering.lower_fusion_group(group)?,
            ScheduleItem::Matmul(epilogue) => lowering.lower_matmul(epilogue)?,
            ScheduleItem::Excluded(index) => {
                let subgraphs = lowering.backend.tiled_subgraphs.clone();
                lowering.lower_tiled_subgraph(&subgraphs[*index])?
            }
            ScheduleItem::Unfused(node) => lowering.lower_unfused(*node)?,
        }
        lowering.discard_decoded_values();
        Ok(())
    }

    fn lower_region(
        lowering: &mut lower::Lowering<'_, Self>,
        region: Region,
        nodes: &[NodeId],
        inputs: Vec<BufferView>,
        outputs: &[BufferView],
    ) -> Result<()> {
        if lowering.try_lower_as_matmul_epilogue(&region, nodes, &inputs, outputs)? {
            return Ok(());
        }
        let entry = lowering.backend.regions.entry(region);
        let kernel = entry
            .or_insert_with_key(|region| Arc::new(PreparedRegion::new(region.clone())))
            .clone();
        lowering.emit_instruction(Kernel::Region(kernel), nodes, inputs, outputs);
        Ok(())
    }

    fn create_copy_kernel(&self, from: &BufferView, to: &BufferView) -> Kernel {
        if to.layout.is_empty() {
            return Kernel::Copy(None);
        }
        let region = || Arc::new(PreparedRegion::new(lower::build_copy_region(from, to)));
        let by_region = || Kernel::Copy(has_fast_kernels_for_dtype(from.dtype).then(region));
        StridedMemcpy::from_locations(from, to).map_or_else(by_region, Kernel::StridedMemcpy)
    }

    fn create_index_check_kernel(&self, _: &BufferView, len: usize) -> Kernel {
        Kernel::CheckIndices(len)
    }

    fn materialize_leaf(
        lowering: &mut lower::Lowering<'_, Self>,
        leaf: NodeId,
    ) -> Result<Option<BufferView>> {
        lowering
            .find_encoded_parameter_name(leaf)
            .map(|name| lowering.lower_decode(leaf, name))
            .transpose()
    }
}
