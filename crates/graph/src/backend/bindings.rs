//! Bindings for the buffers outside the arena.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::Tensor;

use crate::Params;
use crate::ir::RandomKey;
use crate::optimize::BF16_COPY_SUFFIX;
use crate::plan::{AllocatedPlan, BufferSource};

/// The index of each of a program's inputs and parameters, by name.
pub(crate) struct BindingIndices<'a> {
    pub(crate) inputs: FxHashMap<&'a str, usize>,
    /// The flag is true if the plan assigns to the parameter.
    pub(crate) parameters: FxHashMap<&'a str, (usize, bool)>,
}

/// A buffer outside the arena. Indices refer to the list of buffers of the same kind.
#[derive(Debug)]
pub(crate) enum ExternalBuffer {
    Input(usize),
    Parameter {
        index: usize,
        written: bool,
    },
    /// The bf16 copy of this parameter. A plan that assigns to the parameter also writes the copy.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only GPU backends read it"))]
    Bf16Copy(usize),
    Constant(Arc<Tensor>),
    Packed(usize),
    Output(usize),
}

impl BindingIndices<'_> {
    pub(super) fn bind_external_buffers<K>(
        &self,
        allocated: &AllocatedPlan<K>,
    ) -> Vec<ExternalBuffer> {
        let bind = |&buffer: &usize| match &allocated.buffers[buffer].source {
            BufferSource::Input(name) => ExternalBuffer::Input(self.inputs[&**name]),
            BufferSource::Parameter(name) => match self.parameters.get(&**name) {
                Some(&(index, written)) => ExternalBuffer::Parameter { index, written },
                None => {
                    let weight = name.strip_suffix(BF16_COPY_SUFFIX).unwrap_or(name);
                    ExternalBuffer::Bf16Copy(self.parameters[weight].0)
                }
            },
            BufferSource::Constant(tensor) => ExternalBuffer::Constant(tensor.clone()),
            &BufferSource::Packed(index) => ExternalBuffer::Packed(index),
            &BufferSource::Output(index) => ExternalBuffer::Output(index),
            BufferSource::Temporary | BufferSource::Alias(_) | BufferSource::Argument { .. } => {
                unreachable!("buffer {buffer} is internal to the plan, expected an external buffer")
            }
        };
        allocated.external_buffers.iter().map(bind).collect()
    }
}

/// Borrowed parameters: shared for a run, exclusive for a training step.
pub(crate) enum ParamsRef<'a> {
    Read(&'a Params, RandomKey),
    Write(&'a mut Params),
}

impl ParamsRef<'_> {
    pub(crate) fn params(&self) -> &Params {
        match self {
            Self::Read(params, _) => params,
            Self::Write(params) => params,
        }
    }

    pub(crate) fn random_key(&self) -> RandomKey {
        match self {
            Self::Read(_, key) => *key,
            Self::Write(params) => params.random_key(),
        }
    }
}
