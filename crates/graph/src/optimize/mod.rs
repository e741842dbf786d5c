//! Device-independent graph optimization passes. `backend::pipeline` sequences them.
//!
//! Most work on symbolic dimensions, once per shape bucket. Each new set of dimension values then
//! needs only [`check_dim_values`] and [`specialize_graph`].

mod constants;
pub(crate) mod fuse;
mod graph_utils;
mod layout;
mod loops;
mod partial_updates;
mod partition_rules;
mod phases;
mod precision;
mod rematerialize;
mod roll_halos;
mod row_indexing;
mod shape_bucket;
mod sharding;
mod simplify;
mod sparse_update;
mod specialize;
mod target;

pub(crate) use graph_utils::{count_uses, eliminate_dead_nodes, reorder_nodes};
pub(crate) use layout::InnermostAxis;
pub(crate) use loops::{
    LoopOptLevel, checkpoint_loops, eliminate_dead_code, has_loops, save_forward_residuals,
};
pub(crate) use partial_updates::{is_indexed_access_cheaper, prepare_partial_updates};
pub(crate) use partition_rules::{AxisGroup, AxisGroups, PartitionRule, Sharding};
pub(crate) use phases::schedule_phases;
pub(crate) use precision::{
    BF16_COPY_SUFFIX, autocast_to_bf16, expand_centered_moments, has_half_precision_nodes,
    read_bf16_weight_copies, upcast_half_ops,
};
pub(crate) use rematerialize::rematerialize_cheap_values;
pub(crate) use roll_halos::{extend_rolled_carries, share_roll_halos};
pub(crate) use row_indexing::fuse_row_indexing;
pub(crate) use shape_bucket::ShapeBucket;
pub(crate) use sharding::{GraphSharding, iter_shardings};
pub(crate) use simplify::simplify_graph;
pub(crate) use sparse_update::sparsify_updates;
pub(crate) use specialize::{check_dim_values, specialize_graph};
pub(crate) use target::{CostModel, Target};

use crate::ir::IrGraph;

/// What loops store for their gradients, ordered from fastest to least memory. All policies sum
/// over iterations in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CheckpointPolicy {
    /// Stores residuals for every iteration.
    EveryIteration,
    /// Stores the carries of every `k`th iteration, and recomputes the others.
    Segmented,
    /// Like `Segmented`, and no work is vectorized across iterations.
    SegmentedUnvectorized,
}

impl CheckpointPolicy {
    /// Returns the loop rewrites that the policy allows.
    pub(crate) fn loop_opt_level(self) -> LoopOptLevel {
        match self {
            Self::EveryIteration | Self::Segmented => LoopOptLevel::Vectorize,
            Self::SegmentedUnvectorized => LoopOptLevel::SinkReductions,
        }
    }
}

/// The inputs of the passes on symbolic dimensions, other than the IR graph.
pub(crate) struct OptimizeOptions {
    /// Whether the assignments are kept.
    pub(crate) assigns: bool,
    pub(crate) bucket: ShapeBucket,
    pub(crate) policy: CheckpointPolicy,
    pub(crate) target: Target,
}

/// Removes the assignments, and everything that only they depend on.
pub(crate) fn remove_assignments(ir_graph: &mut IrGraph) {
    ir_graph.assignments.clear();
    eliminate_dead_code(ir_graph);
}
