//! A program compiled for concrete dimension values.

use std::fmt;
use std::sync::Arc;

use tensor_core::{Encoding, Layout};

use crate::backend::{Executable, StorageOptions};
use crate::plan::BufferSource;
use crate::{ParamKind, Params, Program};

/// The run-time properties that select one of a program's plans.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PlanKey {
    /// The value of each symbolic dimension.
    pub(crate) dim_values: Vec<usize>,
    /// The index and the stored form of each quantized or file-backed parameter.
    pub(crate) encoded: Vec<(usize, Encoding)>,
    /// The index and the layout of each non-contiguous input.
    pub(crate) strided: Vec<(usize, Layout)>,
}

impl PlanKey {
    /// Sets `encoded`, given the slot index of each of the program's parameters.
    pub(super) fn record_encodings(&mut self, params: &Params, slots: &[usize]) {
        let find_encoding = |(position, &slot): (usize, &usize)| {
            Some((position, params.slots[slot].encoded.as_ref()?.encoding()))
        };
        self.encoded = slots.iter().enumerate().filter_map(find_encoding).collect();
    }

    pub(super) fn to_storage_options(&self, program: &Program) -> StorageOptions {
        let signature = &program.0.signature;
        let name_of = |position: usize| signature.parameters[position].0.name.clone();
        let strided = self
            .strided
            .iter()
            .map(|(position, layout)| (signature.inputs[*position].name.clone(), layout.clone()));
        StorageOptions {
            encoded: self
                .encoded
                .iter()
                .map(|&(position, encoding)| (name_of(position), encoding))
                .collect(),
            strided: strided.collect(),
            fast_convolutions: program.0.fast_convolutions,
            precision: program.0.device.precision,
            upcast_from_bf16: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub(super) struct PlanInner {
    pub(super) executable: Box<dyn Executable>,
    plan_key: PlanKey,
    /// Whether the plan is for steps. `None` if the program has no assignments, so it matches both.
    is_step: Option<bool>,
}

/// A program compiled for given values of its symbolic dimensions: a flat list of instructions over
/// one arena. It prints as that list, in a human-readable format that may change.
#[derive(Clone, Debug)]
pub struct Plan(pub(super) Arc<PlanInner>);

impl Plan {
    pub(super) fn new(
        program: &Program,
        executable: Box<dyn Executable>,
        plan_key: &PlanKey,
        is_step: bool,
    ) -> Self {
        let is_step = (!program.0.ir_graph.assignments.is_empty()).then_some(is_step);
        Self(Arc::new(PlanInner { executable, plan_key: plan_key.clone(), is_step }))
    }

    pub(crate) fn matches_key(&self, plan_key: &PlanKey, is_step: bool) -> bool {
        self.0.plan_key == *plan_key
            && self.0.is_step.is_none_or(|plan_is_step| plan_is_step == is_step)
    }

    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns the bytes that each runner needs for temporaries.
    pub fn arena_bytes(&self) -> usize {
        self.0.executable.outline().arena_bytes()
    }

    /// Returns the peak size of simultaneously live temporaries: a lower bound on the arena size.
    pub fn live_bytes(&self) -> usize {
        self.0.executable.outline().live_bytes()
    }

    /// Returns the memory that a step needs. `params` distinguishes optimizer state from weights.
    pub fn memory(&self, params: &Params) -> Memory {
        let mut memory = Memory { arena: self.arena_bytes(), ..Memory::default() };
        for buffer in self.0.executable.outline().external_buffers() {
            *match &buffer.source {
                BufferSource::Parameter(name) if params.kind(name) == Some(ParamKind::State) => {
                    &mut memory.state
                }
                BufferSource::Parameter(_) => &mut memory.parameters,
                _ => &mut memory.other,
            } += buffer.bytes;
        }
        memory
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.executable, f)?;
        write!(
            f,
            "arena: {} bytes, of which {} are live at once",
            self.arena_bytes(),
            self.live_bytes()
        )
    }
}

/// The bytes that a step needs, by category. See [`Plan::memory`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// Trainable and frozen weights.
    pub parameters: usize,
    /// Optimizer state and running statistics.
    pub state: usize,
    /// Activations and gradients, for each runner.
    pub arena: usize,
    /// Inputs, outputs, constants, and packed copies of the weights that a step does not change.
    pub other: usize,
}

impl Memory {
    /// Returns the sum of all categories.
    pub fn total(&self) -> usize {
        self.parameters + self.state + self.arena + self.other
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [total, parameters, state, arena, other] =
            [self.total(), self.parameters, self.state, self.arena, self.other]
                .map(|bytes| bytes as f64 / f64::from(1 << 20));
        write!(f, "{total:.1} MiB: parameters {parameters:.1}, solver state {state:.1}, ")?;
        write!(f, "arena {arena:.1}, other {other:.1}")
    }
}
