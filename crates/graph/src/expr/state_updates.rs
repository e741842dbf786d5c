//! State updates recorded during the forward pass, such as batch norm's running statistics.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Scope;
use super::handle::NodeHandle;
use crate::ir::{NodeId, Op};
use crate::{Expr, Graph, Result, Update};

/// One call of [`Graph::assign`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StateUpdate {
    parameter: NodeHandle,
    value: NodeHandle,
    /// The forward-pass node that this update belongs to, if known.
    cause: Option<NodeHandle>,
}

/// State updates recorded during the forward pass, such as batch norm's running statistics.
impl Graph {
    /// Records `value` as the next value of `parameter`, replacing any earlier one. It takes effect
    /// through [`assignments`](Self::assignments), or through an optimizer's update.
    ///
    /// An optimizer omits it if it belongs to another forward pass: that is, if `value` reads a
    /// non-scalar input or weight that the rest of the step does not read.
    #[track_caller]
    pub fn assign<'g>(&'g self, parameter: Expr<'g>, value: Expr<'g>) {
        self.record_state_update(parameter, value, None);
    }

    /// Records an update like [`assign`](Self::assign), and associates it with the node `cause`.
    #[track_caller]
    pub(crate) fn record_state_update(
        &self,
        parameter: Expr<'_>,
        value: Expr<'_>,
        cause: Option<Expr<'_>>,
    ) {
        let to_handle = |x| self.define("assign", || Ok(self.expr(self.resolve_id(x)?))).node;
        let entry = StateUpdate {
            parameter: to_handle(parameter),
            value: to_handle(value),
            cause: cause.map(|x| Self::strip_views_and_casts(x).node),
        };
        self.store_mut().state_updates.push(entry);
    }

    /// Returns the last value that [`assign`](Self::assign) recorded for `parameter`, or else
    /// `parameter`.
    pub fn assigned<'g>(&'g self, parameter: Expr<'g>) -> Expr<'g> {
        let targets_parameter =
            |entry: &&StateUpdate| self.expr_from_handle(entry.parameter).is(parameter);
        self.store()
            .state_updates
            .iter()
            .rfind(targets_parameter)
            .map_or(parameter, |entry| self.expr_from_handle(entry.value))
    }

    /// Returns all updates that [`assign`](Self::assign) recorded, in every forward pass.
    pub fn assignments(&self) -> Update<'_> {
        Update::from_assignments(self.collect_latest_state_updates(self.state_update_count()))
    }

    pub(crate) fn state_update_count(&self) -> usize {
        self.store().state_updates.len()
    }

    /// Returns each parameter with its last value among the first `count` updates.
    pub(crate) fn collect_latest_state_updates(&self, count: usize) -> Vec<(Expr<'_>, Expr<'_>)> {
        let (store, mut seen) = (self.store(), FxHashSet::default());
        let updates = store.state_updates[..count].iter().rev();
        let mut latest: Vec<_> = updates
            .filter(|entry| seen.insert(entry.parameter))
            .map(|entry| {
                (self.expr_from_handle(entry.parameter), self.expr_from_handle(entry.value))
            })
            .collect();
        latest.reverse();
        latest
    }

    /// Like [`Self::collect_latest_state_updates`], but only for the forward passes that `roots`, or the
    /// losses of earlier `backward` calls, depend on.
    pub(crate) fn select_state_updates<'g>(
        &'g self,
        count: usize,
        roots: &[Expr<'g>],
    ) -> Result<Vec<(Expr<'g>, Expr<'g>)>> {
        let updates = self.store().state_updates[..count].to_vec();
        if updates.is_empty() {
            return Ok(Vec::new());
        }
        let roots = [self.resolve_ids(roots)?, self.store().backward_losses.clone()].concat();
        let needed = self.collect_dependencies_with_dims(&roots, |_| false);
        let is_needed = |id: NodeId| needed.binary_search(&id).is_ok();
        let resolve = |handle| self.expr_from_handle(handle).id();

        // Each parameter's value as recorded so far, and its value without the omitted updates.
        let mut values = FxHashMap::default();
        for entry in &updates {
            let parameter = resolve(entry.parameter)?;
            values.insert(parameter, (parameter, self.expr(parameter)));
        }
        for entry in &updates {
            let (parameter, value) = (resolve(entry.parameter)?, resolve(entry.value)?);
            let (recorded, mut selected) = values[&parameter];
            // A scalar is a hyperparameter, such as a decay rate, and belongs to no forward pass.
            let is_from_other_pass = |id: NodeId| {
                let node = self.node(id);
                matches!(node.op, Op::Input(_) | Op::Parameter(_))
                    && !(node.shape.is_empty() || is_needed(id) || values.contains_key(&id))
            };
            let is_selected = match entry.cause {
                Some(cause) => is_needed(resolve(cause)?),
                None => !self
                    .collect_dependencies(&[value], |id| id == recorded || is_needed(id))
                    .into_iter()
                    .any(is_from_other_pass),
            };
            if is_selected {
                selected = self.substitute_node(value, recorded, selected)?;
            }
            values.insert(parameter, (value, selected));
        }
        let mut assignments = self.collect_latest_state_updates(count);
        for (parameter, value) in &mut assignments {
            *value = values[&parameter.id()?].1;
        }
        assignments.retain(|&(parameter, value)| !value.is(parameter));
        Ok(assignments)
    }

    /// Returns the source of a chain of views and casts, which later ops may merge and so bypass.
    fn strip_views_and_casts(mut x: Expr<'_>) -> Expr<'_> {
        while let Ok(node) = x.to_node()
            && (node.op.is_view() || node.op == Op::Cast)
        {
            x = x.graph.expr(node.operands[0]);
        }
        x
    }

    fn expr_from_handle(&self, node: NodeHandle) -> Expr<'_> {
        Expr { graph: self, node }
    }

    /// Rebuilds `root` with `new` substituted for `old`.
    fn substitute_node<'g>(&'g self, root: NodeId, old: NodeId, new: Expr<'g>) -> Result<Expr<'g>> {
        if new.is(self.expr(old)) {
            return Ok(self.expr(root));
        }
        let mut changed = FxHashMap::from_iter([(old, new)]);
        for id in self.collect_dependencies(&[root], |id| id <= old) {
            let node = self.node(id).clone();
            if node.operands.iter().any(|x| changed.contains_key(x)) {
                let operand = |x: &NodeId| changed.get(x).copied().unwrap_or(self.expr(*x));
                let operands: Vec<_> = node.operands.iter().map(operand).collect();
                let copy = || self.add_op(node.op.clone(), &operands, Some(node.ty()));
                changed.insert(id, self.with_scope(Scope::from(&node.origin), copy)?);
            }
        }
        Ok(changed.get(&root).copied().unwrap_or(self.expr(root)))
    }
}
