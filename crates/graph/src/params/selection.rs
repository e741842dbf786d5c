//! Distinguishes a model's parameters from optimizer state and caches.

use tensor_core::Tensor;

use super::{ParamKind, Params};
use crate::error::{bail, ensure};
use crate::{Param, Result};

/// The name prefixes of the built-in optimizers' state. Files do not store a [`Role`], so these
/// identify the state of a store that was just loaded.
const OPTIMIZER_STATE_PREFIXES: [&str; 12] = [
    "accumulated.",
    "adagrad.",
    "adam.",
    "barzilai_borwein.",
    "ema.average.",
    "ema.step.",
    "lbfgs.",
    "mixed.",
    "muon.",
    "rmsprop.",
    "schedule.step.",
    "sgd.",
];

/// The purpose of a parameter, as declared by the layer or optimizer that uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Unspecified,
    /// State outside the model, such as a KV cache. A step that reads it must assign to it.
    Cache,
    OptimizerState,
    EmbeddingTable,
}

impl Params {
    /// Returns the weights and model state, such as running statistics, whose names match
    /// `predicate`, without copying them. Use it to save a trained model or adapter.
    ///
    /// Optimizer state and caches are omitted, unless `predicate` matches nothing else. If it
    /// matches no parameter at all, saving the result is an error.
    #[must_use]
    pub fn model_part(&self, mut predicate: impl FnMut(&str) -> bool) -> Self {
        let is_model_param = |param: &Param| {
            self.role(param.name()) != Role::Cache
                && self.optimizer_state_owner(param.name()).is_none()
        };
        let mut subset = self.clone();
        subset.retain(|param, _| predicate(param.name()));
        if subset.iter().any(is_model_param) {
            subset.retain(|param, _| is_model_param(param));
        }
        subset.is_empty_selection = subset.is_empty() && !self.is_empty();
        subset
    }

    /// Checks that this store is not the result of a selection that matched nothing.
    ///
    /// # Errors
    /// If it is, and no parameter was added since.
    #[doc(hidden)]
    pub fn check_selection(&self) -> Result<()> {
        ensure!(
            !(self.is_empty_selection && self.is_empty()),
            "the `predicate` of `model_part` matches no parameter, expected at least one"
        );
        Ok(())
    }

    /// Checks that the latest [`freeze`](Self::freeze) has matched a parameter.
    pub(crate) fn check_freeze_matched(&self) -> Result<()> {
        let Some(location) = self.unmatched_freeze else { return Ok(()) };
        let names = Vec::from_iter(self.iter().take(3).map(Param::name));
        bail!(
            "the `predicate` of `freeze` at {location} matches no parameter, expected at least \
             one; the first names are {names:?}"
        )
    }

    /// Adds state with the role [`Role::Cache`].
    pub(crate) fn insert_cache(&mut self, name: &str, value: Tensor) -> Result<Param> {
        let param = self.insert(name, value, ParamKind::State)?;
        self.set_role(name, Role::Cache).map(|()| param)
    }

    pub(crate) fn role(&self, name: &str) -> Role {
        self.find_slot(name).map_or(Role::Unspecified, |slot| slot.role)
    }

    pub(crate) fn set_role(&mut self, name: &str, role: Role) -> Result<()> {
        self.slot_index(name).map(|index| self.slots[index].role = role)
    }

    /// Returns the weight that owns the optimizer state `state`, named `OPTIMIZER.FIELD.WEIGHT`.
    pub(crate) fn optimizer_state_owner<'a>(&self, state: &'a str) -> Option<&'a str> {
        let is_optimizer_state = self.role(state) == Role::OptimizerState
            || self.kind(state) == Some(ParamKind::State)
                && OPTIMIZER_STATE_PREFIXES.iter().any(|prefix| state.starts_with(prefix));
        let mut suffixes = state.match_indices('.').map(|(dot, _)| &state[dot + 1..]);
        let is_weight = |name: &&str| self.kind(name).is_some_and(|kind| kind != ParamKind::State);
        suffixes.find(is_weight).filter(|_| is_optimizer_state)
    }
}
