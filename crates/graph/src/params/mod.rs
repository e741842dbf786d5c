//! The state that outlives a graph: weights, optimizer state, the seed and the step count.

mod encoded;
mod random_key;
mod selection;
mod slot;

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use tensor_core::{DType, Init, Rng, Scalar, Shape, Tensor, find_closest_name};

use self::random_key::KeyCounts;
pub(crate) use self::selection::Role;
#[allow(unused_imports, reason = "only optional backends use it")]
pub(crate) use self::slot::DeviceCopy;
use self::slot::into_aligned_contiguous;
pub(crate) use self::slot::{BoxedFuture, DeviceMemory, Slot, Version, WeakVersion};
use crate::ir::Param;
use crate::{Error, Result};

/// How a parameter is updated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParamKind {
    /// A weight that optimizers train.
    Trainable,
    /// A constant weight. No gradient is computed for it, and a step that assigns to it fails.
    Frozen,
    /// Optimizer state or a running statistic: assigned to, but not trained.
    State,
}

/// A number that is unique across all `Params` instances and all their structural changes.
#[derive(Debug)]
struct Revision(u64);

impl Default for Revision {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Clone for Revision {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// Named tensors that programs read and training steps update, with the RNG state.
///
/// Graphs refer to parameters by name, so a training and an evaluation program can share them.
/// Cloning is copy-on-write for each tensor, and copies the RNG state.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::seeded(7);
/// let weight = params.add("weight", F32, [4, 3], Init::HeNormal { gain: 1.0 })?;
/// let g = Graph::new();
/// let y = g.input("x", F32, shape!["batch", 3]).matmul(g.parameter(&weight).t());
/// assert_eq!(y.shape()?, shape!["batch", 4]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[doc(alias = "state_dict", alias = "VarStore")]
#[derive(Clone, Debug, Default)]
pub struct Params {
    pub(crate) slots: Vec<Slot>,
    index: FxHashMap<Arc<str>, usize>,
    revision: Revision,
    /// `None` acts as 0.
    seed: Option<u64>,
    steps: u64,
    key_counts: KeyCounts,
    /// Whether this store is the result of a [`model_part`](Self::model_part) that matched nothing.
    is_empty_selection: bool,
    /// The call site of the latest [`freeze`](Self::freeze), if it matched nothing.
    unmatched_freeze: Option<&'static Location<'static>>,
    /// The rank of this process in a data-parallel job. Each rank uses a separate random stream.
    pub(crate) replica: u64,
}

impl Params {
    /// Creates an empty store with seed 0. While it is empty, runs and eager graphs draw from one
    /// process-wide sequence, so they get new samples from each `Params::new()`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates an empty store. `seed` determines initial values and random nodes.
    pub fn seeded(seed: u64) -> Self {
        Self { seed: Some(seed), ..Self::default() }
    }

    /// Adds a trainable parameter. Its initial value depends on the seed and `name`, and not on the
    /// other parameters.
    ///
    /// # Errors
    /// If `name` already exists, or `init` does not support `dtype` or `shape`.
    pub fn add(
        &mut self,
        name: &str,
        dtype: DType,
        shape: impl Into<Shape>,
        init: Init,
    ) -> Result<Param> {
        // FNV-1a, as the standard hashers may change between releases.
        let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let mut rng = Rng::with_stream(self.seed(), name.bytes().fold(0xcbf2_9ce4_8422_2325, mix));
        let value = init.tensor(dtype, shape, &mut rng);
        let value = value.map_err(|error| {
            Error::invalid_parameter(name, format!("cannot be initialized: {error}"))
        })?;
        self.insert(name, value, ParamKind::Trainable)
    }

    /// Adds a parameter with a given value.
    ///
    /// # Errors
    /// If `name` already exists, or `value` needs a copy that cannot be allocated.
    pub fn insert(&mut self, name: &str, value: Tensor, kind: ParamKind) -> Result<Param> {
        if self.index.contains_key(name) {
            return Err(Error::invalid_parameter(
                name,
                "already exists; use another name, or `set` to replace its value",
            ));
        }
        let (param, value) =
            (Param::new(name, value.dtype(), value.shape()), into_aligned_contiguous(value)?);
        self.index.insert(param.name.clone(), self.slots.len());
        self.slots.push(Slot::new(param.clone(), value, kind));
        self.revision = Revision::default();
        Ok(param)
    }

    /// Replaces a value with one of the same dtype and shape. f32 state also accepts f16 and bf16.
    ///
    /// # Errors
    /// If `name` is not found, or the dtype or shape of `value` does not match.
    pub fn set(&mut self, name: &str, mut value: Tensor) -> Result<()> {
        let index = self.slot_index(name)?;
        let slot = &self.slots[index];
        if value.dtype().is_half()
            && (slot.kind, slot.param.dtype) == (ParamKind::State, DType::F32)
        {
            value = value.cast(DType::F32)?;
        }
        slot.param.check_type(value.dtype(), value.shape())?;
        self.slots[index].set_value(into_aligned_contiguous(value)?);
        self.revision = Revision::default();
        Ok(())
    }

    /// Sets every element to `value` in place. It is cheap enough to set a learning rate per step.
    ///
    /// # Errors
    /// If `name` is not found, its dtype cannot represent `value`, or it is quantized, file-backed,
    /// or shared and too large to copy.
    pub fn fill(&mut self, name: &str, value: impl Into<Scalar>) -> Result<()> {
        let index = self.unencoded_slot_index(name)?;
        Ok(self.slots[index].host_tensor_mut()?.view_mut()?.fill(value)?)
    }

    /// Keeps only the parameters for which `keep` is true.
    pub fn retain(&mut self, mut keep: impl FnMut(&Param, ParamKind) -> bool) {
        // Evaluate `keep` first, so that a panic cannot leave modified slots with a stale revision.
        let mut keep_flags: Vec<_> =
            self.slots.iter().map(|slot| keep(&slot.param, slot.kind)).collect();
        keep_flags.reverse();
        self.slots.retain(|_| keep_flags.pop() == Some(true));
        self.index = self.slots.iter().map(|slot| slot.param.name.clone()).zip(0..).collect();
        self.revision = Revision::default();
    }

    /// Returns whether the parameter `name` exists.
    pub fn contains(&self, name: &str) -> bool {
        self.index.contains_key(name)
    }

    /// Returns the value of a parameter. Its storage is shared, unless it must be decoded, read
    /// from a file or downloaded from a GPU.
    ///
    /// # Errors
    /// If `name` is not found, or decoding fails.
    #[doc(alias = "get")]
    pub fn value(&self, name: &str) -> Result<Tensor> {
        self.slots[self.slot_index(name)?].decoded_value()
    }

    /// Returns each name with its [`value`](Self::value), in insertion order.
    ///
    /// # Errors
    /// As for [`value`](Self::value).
    pub fn values(&self) -> Result<Vec<(&str, Tensor)>> {
        self.iter().map(|param| Ok((param.name(), self.value(param.name())?))).collect()
    }

    /// Copies the values that only a device has to the host, without blocking. Until the next step,
    /// they can then be read and saved in a browser too.
    ///
    /// # Errors
    /// If the device fails.
    pub async fn download_async(&self) -> Result<()> {
        for slot in &self.slots {
            slot.download_async().await?;
        }
        Ok(())
    }

    /// Returns the handle by which a graph refers to a parameter.
    ///
    /// # Errors
    /// If `name` is not found.
    pub fn param(&self, name: &str) -> Result<&Param> {
        Ok(&self.slots[self.slot_index(name)?].param)
    }

    /// Returns the kind of a parameter.
    pub fn kind(&self, name: &str) -> Option<ParamKind> {
        Some(self.find_slot(name)?.kind)
    }

    /// Changes the kind of a parameter.
    ///
    /// # Errors
    /// If `name` is not found, or it is quantized or file-backed and so must stay frozen.
    pub fn set_kind(&mut self, name: &str, kind: ParamKind) -> Result<()> {
        let index = if kind == ParamKind::Frozen {
            self.slot_index(name)
        } else {
            self.unencoded_slot_index(name)
        }?;
        self.slots[index].kind = kind;
        self.revision = Revision::default();
        Ok(())
    }

    /// Freezes the trainable parameters whose names match `predicate`, and returns their count.
    ///
    /// If `predicate` matches no parameter at all, as after a typo, training with this store is an
    /// error until a later call matches one, since it would change weights that should be frozen.
    #[track_caller]
    #[doc(alias = "requires_grad")]
    pub fn freeze(&mut self, mut predicate: impl FnMut(&str) -> bool) -> usize {
        self.revision = Revision::default();
        let trainable = self.slots.iter_mut().filter(|slot| slot.kind == ParamKind::Trainable);
        let frozen_count = trainable
            .filter(|slot| predicate(slot.param.name()))
            .map(|slot| slot.kind = ParamKind::Frozen)
            .count();
        let mut others = self.slots.iter().filter(|slot| slot.kind != ParamKind::Trainable);
        let has_match = frozen_count > 0 || others.any(|slot| predicate(slot.param.name()));
        self.unmatched_freeze = (!has_match).then_some(Location::caller());
        frozen_count
    }

    /// Iterates over the parameters in insertion order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Param> {
        self.slots.iter().map(|slot| &slot.param)
    }

    /// Returns the number of parameters.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Returns whether there are no parameters.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Returns the gradient that eager mode has accumulated for a parameter.
    ///
    /// # Errors
    /// If `name` is not found, or has no gradient.
    pub fn gradient(&self, name: &str) -> Result<Tensor> {
        let gradient = self.slots[self.slot_index(name)?].gradient.clone();
        gradient.ok_or_else(|| {
            Error::invalid_parameter(
                name,
                "has no gradient; call `backward` on a loss that depends on it",
            )
        })
    }

    /// Clears all accumulated gradients.
    #[doc(alias = "zero_grad")]
    pub fn reset_gradients(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.gradient = None);
    }

    /// Returns the seed of initial values and of random nodes.
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or(0)
    }

    /// Returns the number of completed steps.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Sets the seed, and restarts the sequence of random samples.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = Some(seed);
        self.key_counts.reset();
    }

    /// Sets the step count, which also determines the samples of random nodes.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
        self.key_counts.reset();
    }

    /// Changes when slots are added, removed, replaced or change kind, and differs in a clone.
    pub(crate) fn revision(&self) -> u64 {
        self.revision.0
    }

    pub(crate) fn increment_step_count(&mut self) {
        self.set_steps(self.steps.wrapping_add(1));
    }

    pub(crate) fn slot_index(&self, name: &str) -> Result<usize> {
        self.index.get(name).copied().ok_or_else(|| {
            let closest = find_closest_name(name, self.iter().map(Param::name));
            let hint = closest.map(|closest| format!("; the closest name is `{closest}`"));
            Error::invalid_parameter(name, format!("is missing{}", hint.unwrap_or_default()))
        })
    }

    /// Returns the slot index of `param`. Checks its type and, if `is_written`, that it is not
    /// frozen.
    pub(crate) fn find_and_validate_slot(&self, param: &Param, is_written: bool) -> Result<usize> {
        let index = self.slot_index(param.name())?;
        let stored = &self.slots[index].param;
        param.check_type(stored.dtype, &stored.shape)?;
        if is_written && self.slots[index].kind == ParamKind::Frozen {
            return Err(Error::invalid_parameter(
                param.name(),
                "is frozen, but the step assigns to it; freeze parameters before calling the \
                 optimizer",
            ));
        }
        Ok(index)
    }

    pub(crate) fn read_type_checked_param(&self, param: &Param) -> Result<Tensor> {
        self.find_and_validate_slot(param, false)?;
        self.value(param.name())
    }

    /// Writes `values` atomically, and increments the step count.
    pub(crate) fn commit_step<'a>(
        &mut self,
        values: impl Iterator<Item = (&'a Arc<str>, Tensor)>,
    ) -> Result<()> {
        self.write_all(values).map(|()| self.increment_step_count())
    }

    /// Writes `values` atomically: on error, no parameter changes.
    pub(crate) fn write_all<'a>(
        &mut self,
        values: impl Iterator<Item = (&'a Arc<str>, Tensor)>,
    ) -> Result<()> {
        let prepare = |(name, value): (&Arc<str>, Tensor)| {
            let param =
                Param { name: name.clone(), dtype: value.dtype(), shape: value.shape().clone() };
            Ok((self.find_and_validate_slot(&param, true)?, into_aligned_contiguous(value)?))
        };
        for (index, value) in values.map(prepare).collect::<Result<Vec<_>>>()? {
            self.slots[index].set_value(value);
        }
        Ok(())
    }

    fn find_slot(&self, name: &str) -> Option<&Slot> {
        Some(&self.slots[*self.index.get(name)?])
    }
}
