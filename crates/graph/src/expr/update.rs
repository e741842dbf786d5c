//! Assignments to parameters.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::error::bail;
use crate::ir::Op;
use crate::{Error, Expr, Graph, Result};

/// New parameter values. A step computes all of them from the old values, and then writes them.
///
/// An optimizer creates one, and [`ProgramBuilder::with`](crate::ProgramBuilder::with) accepts it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Update<'g> {
    pub(crate) assignments: Vec<(Expr<'g>, Expr<'g>)>,
    pub(crate) trained_passes: Vec<TrainedPass<'g>>,
}

/// A forward pass that an optimizer trains. Its state updates are selected when the update is
/// compiled or applied, because they also depend on the other optimizers and on the outputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TrainedPass<'g> {
    pub(crate) graph: &'g Graph,
    /// The number of state updates that `graph` had recorded when the optimizer was applied.
    pub(crate) state_update_count: usize,
    /// `None` if the gradients come from `backward`.
    pub(crate) loss: Option<Expr<'g>>,
    /// False in a step that is skipped because a gradient overflowed.
    pub(crate) is_valid_step: Option<Expr<'g>>,
}

impl<'g> Update<'g> {
    /// Creates an update with no assignments.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn from_assignments(assignments: Vec<(Expr<'g>, Expr<'g>)>) -> Self {
        Self { assignments, ..Self::default() }
    }

    /// Adds an assignment to a [parameter](crate::Graph::parameter). The value must have its type.
    pub fn assign(mut self, parameter: Expr<'g>, value: Expr<'g>) -> Self {
        self.assignments.push((parameter, value));
        self
    }

    /// Appends the assignments of `other`.
    pub fn and(mut self, other: Self) -> Self {
        self.assignments.extend(other.assignments);
        self.trained_passes.extend(other.trained_passes);
        self
    }

    /// Iterates over the `(parameter, new value)` pairs.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Expr<'g>, Expr<'g>)> {
        // An error is due to a poisoned expression, which compiling the update reports.
        self.collect_assignments(&[]).unwrap_or_else(|_| self.assignments.clone()).into_iter()
    }

    /// Returns the explicit assignments, and the state updates of a step that computes `outputs`.
    fn collect_assignments(&self, outputs: &[Expr<'g>]) -> Result<Vec<(Expr<'g>, Expr<'g>)>> {
        let passes = self.trained_passes.iter();
        let latest = passes.clone().max_by_key(|pass| pass.state_update_count);
        let Some(&TrainedPass { graph, state_update_count: count @ 1.., .. }) = latest else {
            return Ok(self.assignments.clone());
        };
        // A state update that is also explicit, through `Graph::assignments`, is not filtered.
        let recorded = graph.collect_latest_state_updates(count);
        let (mut state_updates, others): (Vec<_>, Vec<_>) =
            self.assignments.iter().copied().partition(|&(parameter, value)| {
                recorded.iter().any(|pair| pair.0.is(parameter) && pair.1.is(value))
            });
        let losses = passes.clone().filter_map(|pass| pass.loss);
        let roots: Vec<_> =
            losses.chain(others.iter().map(|pair| pair.1)).chain(outputs.iter().copied()).collect();
        let mut selected = graph.select_state_updates(count, &roots)?;
        selected.retain(|&(parameter, _)| !state_updates.iter().any(|pair| pair.0.is(parameter)));
        state_updates.extend(selected);

        if let Some(is_valid) = passes.filter_map(|pass| pass.is_valid_step).reduce(|a, b| a & b) {
            for (parameter, value) in &mut state_updates {
                *value = is_valid.select(*value, *parameter);
            }
        }
        Ok([state_updates, others].concat())
    }

    /// Validates and deduplicates the assignments of a step that computes `outputs`, and returns
    /// `(parameter name, new value)` pairs.
    ///
    /// # Errors
    /// If a target is not a parameter or has two values, or a value does not have the target's
    /// type.
    pub(crate) fn resolve_assignments(
        &self,
        outputs: &[Expr<'g>],
    ) -> Result<Vec<(Arc<str>, Expr<'g>)>> {
        let (mut seen, mut named) = (FxHashMap::default(), Vec::new());
        for (target, value) in self.collect_assignments(outputs)? {
            let (node, id) = (target.to_node()?, value.graph.resolve_id(target)?);
            let Op::Parameter(name) = &node.op else {
                bail!("an assignment target must be a parameter, got the {}", node.origin);
            };
            if value.ty()? != node.ty() {
                let reason = format!("has type {}, but is assigned {}", node.ty(), value.ty()?);
                return Err(Error::invalid_parameter(name, reason));
            }
            match seen.insert(id, value) {
                None => named.push((name.clone(), value)),
                Some(earlier) if earlier.is(value) => {}
                Some(_) => {
                    return Err(Error::invalid_parameter(
                        name,
                        "is assigned two values, expected one per step; combine the updates into \
                         one assignment",
                    ));
                }
            }
        }
        Ok(named)
    }
}
