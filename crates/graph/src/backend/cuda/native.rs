//! Calls into native code: NVIDIA's libraries and hand-written kernels.

use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use tensor_ops::kernel::parallel_for;

use super::driver::{Address, Gpu, Stream};
use crate::backend::gpu::kernel::LibraryCall;
use crate::ir::AllReduceMean;
use crate::{Error, Result};

/// A planned call. Only [`Self::load`] needs a device.
///
/// Calls of a plan with equal `Debug` output share one [`LoadedCall`], so derive `Debug`.
pub(crate) trait NativeCall: Debug + Send + Sync {
    /// Returns the name of its launch in a printed plan.
    fn name(&self) -> &'static str;

    /// Returns the bytes that it reads and writes, given the size of each operand. A workspace does
    /// not count.
    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        operand_bytes.iter().copied().fold(0, usize::saturating_add)
    }

    /// Returns whether operand `output` can alias operand `input`, given equal layouts.
    fn can_overwrite(&self, _output: usize, _input: usize) -> bool {
        false
    }

    /// Returns whether a graph can capture its launch, which is false if it synchronizes.
    fn is_capturable(&self) -> bool {
        true
    }

    /// Returns the collective that it runs, if any.
    fn as_all_reduce(&self) -> Option<&AllReduceMean> {
        None
    }

    /// Returns the error for the `value` that a fallible call has stored in the status.
    fn create_error(&self, value: i64) -> Error {
        Error::Device(format!("{} failed with {value}", self.name()))
    }

    /// Loads libraries, compiles kernels and selects algorithms. It runs outside any stream capture,
    /// in the context of `gpu`, and concurrently with the plan's other calls.
    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>>;
}

impl LibraryCall for Arc<dyn NativeCall> {
    fn name(&self) -> &'static str {
        (**self).name()
    }

    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        (**self).count_traffic_bytes(operand_bytes)
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        (**self).can_overwrite(output, input)
    }

    fn is_capturable(&self) -> bool {
        (**self).is_capturable()
    }

    fn as_all_reduce(&self) -> Option<&AllReduceMean> {
        (**self).as_all_reduce()
    }

    fn create_error(&self, value: i64) -> Error {
        (**self).create_error(value)
    }
}

/// The device resources of a [`NativeCall`], which all runners of a plan share.
pub(crate) trait LoadedCall: Debug + Send + Sync {
    /// Enqueues the call on `stream`, which may be capturing. Concurrent launches
    /// must share no device memory other than their operands.
    ///
    /// # Safety
    /// `operands` must hold the address of the first element of each input, then of each output.
    /// For a fallible instruction, the address of the status and the number of its check follow.
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()>;
}

/// The loaded calls of a plan.
#[derive(Debug)]
pub(crate) struct LoadedCalls {
    distinct: Vec<Box<dyn LoadedCall>>,
    /// The index in `distinct` of each planned call, keyed by its host address.
    indices: FxHashMap<usize, usize>,
}

impl LoadedCalls {
    pub(crate) fn load(calls: &[&Arc<dyn NativeCall>], gpu: &'static Gpu) -> Result<Self> {
        let (mut pending, mut indices) = (Vec::new(), FxHashMap::default());
        let mut index_by_description = FxHashMap::default();
        for &call in calls {
            let index = *index_by_description.entry(format!("{call:?}")).or_insert_with(|| {
                pending.push((call, OnceLock::new()));
                pending.len() - 1
            });
            indices.insert(Arc::as_ptr(call).addr(), index);
        }
        parallel_for(pending.len(), |index| {
            let (call, loaded) = &pending[index];
            _ = loaded.set(gpu.make_current().and_then(|()| call.load(gpu)));
        });
        let distinct = pending.into_iter().filter_map(|(_, loaded)| loaded.into_inner());
        Ok(Self { distinct: distinct.collect::<Result<_>>()?, indices })
    }

    /// Returns the loaded form of `call`, which must belong to the plan.
    pub(crate) fn get(&self, call: &Arc<dyn NativeCall>) -> &dyn LoadedCall {
        &*self.distinct[self.indices[&Arc::as_ptr(call).addr()]]
    }
}
