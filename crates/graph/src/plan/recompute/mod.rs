//! Activation recomputation: meets a memory budget by recomputing values instead of storing them.
//!
//! A training step has a *peak*, where the most bytes are live for a later read. A buffer that is
//! written before the peak may be *dropped*: later readers then get a duplicate, which the same
//! instructions write again, as late as possible. So results are bit-identical, and no instruction
//! runs more than twice.
//!
//! The search first minimizes memory, regardless of the budget, and then undoes the most expensive
//! recomputations while the plan stays within the budget.

mod search;
mod timeline;

use self::search::RecomputeSearch;
use self::timeline::Timeline;
use super::{Kernel, Nodes};
use crate::optimize::CostModel;
use crate::plan::UnallocatedPlan;
use crate::{Error, Result};

/// The search counts live bytes, but an arena is fragmented, so it may retry with a lower target.
const MAX_BUDGET_ATTEMPTS: usize = 5;

/// Returns an equivalent plan whose arena size, as `arena_bytes` measures it, is within `budget`.
pub(super) fn fit_to_budget<K: Kernel>(
    plan: UnallocatedPlan<K>,
    nodes: &Nodes,
    cost: &CostModel,
    budget: usize,
    arena_bytes: impl Fn(UnallocatedPlan<K>) -> Result<usize>,
) -> Result<UnallocatedPlan<K>> {
    let original_bytes = arena_bytes(plan.clone())?;
    if original_bytes <= budget {
        return Ok(plan);
    }
    let timeline = Timeline::new(&plan, nodes, cost);
    let search = RecomputeSearch::new(&timeline);
    let min_memory = search.minimize_peak_memory();
    let least = arena_bytes(timeline.insert_recomputation(&min_memory))?.min(original_bytes);
    if least > budget {
        return Err(Error::Budget { budget, least });
    }
    let mut target_bytes = budget;
    for _ in 0..MAX_BUDGET_ATTEMPTS {
        let relaxed =
            timeline.insert_recomputation(&search.reduce_recomputation(&min_memory, target_bytes));
        let bytes = arena_bytes(relaxed.clone())?;
        if bytes <= budget {
            return Ok(relaxed);
        }
        target_bytes = target_bytes.saturating_sub(bytes - budget + (budget - target_bytes));
    }
    Ok(timeline.insert_recomputation(&min_memory))
}
