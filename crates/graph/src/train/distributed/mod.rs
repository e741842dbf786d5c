//! Data-parallel training over MPI.

mod all_reduce;
mod communicator;
mod cpu_affinity;

use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tensor_core::DType::F64;
use tensor_core::Tensor;

use self::communicator::{Job, Rendezvous};
use crate::error::bail;
use crate::train::optimizer::Gradients;
use crate::{Error, Expr, Operand, Params, Result};

/// The process group of an MPI job, as seen from one process (a *rank*).
///
/// Every rank builds the same program, and steps on its own [shard](Self::shard) of each batch.
/// A rank leaves the job when its `World` is dropped, as after an error or a panic. The others then
/// get an error instead of blocking on it.
///
/// ```no_run
/// use tensor_graph::{World, prelude::*};
///
/// let world = World::join()?;
/// let mut params = Params::seeded(7);
/// let layer = Linear::new(&mut params, "layer", 3, 1)?;
/// let g = Graph::new();
/// let x = g.input("x", F32, shape!["batch", 3]);
/// let loss = layer.forward(x).square().mean(..);
///
/// let (loss, gradients) = world.loss_and_gradients(loss, x.dim(0), &params)?;
/// let update = Adam::new(1e-3).apply(gradients, &mut params)?;
/// let mut runner = g.program([loss]).with(update).compile()?.runner();
/// world.broadcast(&mut params)?;
///
/// let (batch, rows) = (Tensor::ones(F32, [64, 3])?, world.shard(64));
/// runner.step(&mut params, [("x", &batch.narrow(0, rows.start, rows.len())?)])?;
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "ProcessGroup", alias = "DistributedDataParallel", alias = "communicator")]
pub struct World {
    job: Arc<Job>,
    /// MPI must be finalized on the thread that initialized it.
    not_send: PhantomData<*const ()>,
}

impl World {
    /// Initializes MPI. A process that is started without an MPI launcher is a job of one rank.
    ///
    /// The ranks of a host divide its CPUs among their thread pools, unless `TENSOR_THREADS` or
    /// [`set_threads`](tensor_ops::set_threads) sets the thread count. Call this before other ops.
    ///
    /// # Errors
    /// If this process has already initialized MPI, or the MPI library does not support threads.
    #[doc(alias = "init_process_group")]
    pub fn join() -> Result<Self> {
        let job = communicator::initialize_mpi()?;
        cpu_affinity::divide_host_cpus(job.size);
        Ok(Self { job: Arc::new(job), not_send: PhantomData })
    }

    /// Returns the zero-based index of this process.
    pub fn rank(&self) -> usize {
        self.job.rank
    }

    /// Returns the zero-based index of this process among those of its host, which is the index of
    /// the GPU that it should use.
    pub fn local_rank(&self) -> usize {
        self.job.local_rank
    }

    /// Returns the number of processes.
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.job.size
    }

    /// Returns this rank's rows of a batch of `len`. Shard sizes differ by at most 1, and may be 0.
    pub fn shard(&self, len: usize) -> Range<usize> {
        let start = |rank: usize| rank * (len / self.job.size) + rank.min(len % self.job.size);
        start(self.job.rank)..start(self.job.rank + 1)
    }

    /// Returns the loss of the whole batch, and its gradients for an optimizer to
    /// [apply](crate::solver::Solver::apply).
    ///
    /// `loss` is the mean over this rank's shard, and `weight` is the divisor of that mean: usually
    /// the shard size. The float [state updates](crate::Graph::assign) of its forward pass, such as
    /// running statistics, are replaced by their means too.
    ///
    /// # Errors
    /// As for [`Gradients::of`], or if `weight` is not a scalar.
    #[track_caller]
    pub fn loss_and_gradients<'g>(
        &self,
        loss: Expr<'g>,
        weight: impl Operand<'g>,
        params: &Params,
    ) -> Result<(Expr<'g>, Gradients<'g>)> {
        let (g, mut gradients) = (loss.graph, Gradients::of(loss, params)?);
        let is_float = |value: &Expr<'_>| value.dtype().is_ok_and(|dtype| dtype.is_float());
        let state_updates = g.select_state_updates(g.state_update_count(), &[loss])?;
        let (targets, mut values): (Vec<_>, Vec<_>) =
            state_updates.into_iter().filter(|(_, value)| is_float(value)).unzip();
        values.push(loss);
        values.extend(gradients.weights().iter().map(|weight| weight.gradient));

        let means = self.mean(values, weight)?;
        let mean_loss = means[targets.len()];
        for (&target, &mean) in targets.iter().zip(&means) {
            g.record_state_update(target, mean, Some(mean_loss));
        }
        gradients.loss = Some(mean_loss);
        let names = gradients.weights().iter().map(|weight| weight.param.name.clone());
        let averaged: FxHashMap<_, _> = names.zip(&means[targets.len() + 1..]).collect();
        Ok((mean_loss, gradients.map(|weight| *averaged[&weight.param.name])))
    }

    /// Returns the means over all ranks of float `values`, such as metrics, with this rank weighted
    /// by `weight`. A rank with weight 0 contributes nothing, even if its values are NaN.
    ///
    /// All ranks must run a program that contains means together. Create the means before applying
    /// an optimizer, so that the step can update parameters in place. They have no gradient.
    ///
    /// # Errors
    /// If a value is poisoned, is not a float or has a symbolic shape, or `weight` is not a scalar.
    #[track_caller]
    #[doc(alias = "all_reduce", alias = "pmean")]
    pub fn mean<'g>(
        &self,
        values: impl AsRef<[Expr<'g>]>,
        weight: impl Operand<'g>,
    ) -> Result<Vec<Expr<'g>>> {
        let values = values.as_ref();
        let Some(g) = values.first().map(|value| value.graph) else { return Ok(Vec::new()) };
        g.try_define("mean over ranks", || {
            let weight = g.operand_to_expr(weight, F64)?.cast(F64);
            let means = all_reduce::build_all_reduce_means(values, weight, &self.job)?;
            g.resolve_ids(&means).map(|_| means)
        })
    }

    /// Copies the values, seed and step count of rank 0 to every rank, and gives each its own
    /// random stream. All ranks must call it before the first step, and after rank 0 restores a
    /// checkpoint. Quantized and file-backed parameters are not sent: each rank loads its own.
    ///
    /// # Errors
    /// If the ranks' parameters differ in name, dtype, shape or kind, or a rank has left.
    pub fn broadcast(&self, params: &mut Params) -> Result<()> {
        let (schema, mut counters) = (hash_param_schema(params), [params.seed(), params.steps()]);
        Rendezvous::synchronize_ranks("broadcast the parameters", schema, 0)?
            .broadcast_from_root(&mut counters);
        let mut unencoded = sort_slot_indices_by_name(params);
        unencoded.retain(|&position| params.slots[position].encoded.is_none());
        for position in unencoded {
            let (param, value) =
                (&params.slots[position].param, params.slots[position].host_tensor()?);
            let received = Tensor::from_bytes_with(param.dtype(), param.shape(), |bytes| {
                bytes.copy_from_slice(value.as_bytes()?);
                Rendezvous::synchronize_ranks("broadcast a parameter", param.name(), 0)?
                    .broadcast_from_root(bytes);
                Ok::<_, Error>(())
            })?;
            params.set(&param.name.clone(), received)?;
        }
        params.set_seed(counters[0]);
        params.set_steps(counters[1]);
        params.replica = self.job.rank as u64;
        self.job.has_broadcast.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Checks by hash that every parameter is bit-identical on all ranks. All ranks must call it.
    ///
    /// # Errors
    /// If a parameter differs, or a rank has left.
    pub fn check_equal(&self, params: &Params) -> Result<()> {
        let schema = (hash_param_schema(params), params.steps());
        for slot in
            sort_slot_indices_by_name(params).into_iter().map(|position| &params.slots[position])
        {
            let hash = FxBuildHasher.hash_one(slot.host_tensor()?.as_bytes()?);
            let hashes =
                Rendezvous::synchronize_ranks("compare the parameters", schema, hash)?.payloads;
            if let Some(rank) = hashes.iter().position(|&hash| hash != hashes[0]) {
                bail!(
                    "parameter `{}` differs between ranks 0 and {rank}; call `World::broadcast`, \
                     and apply the same update on every rank",
                    slot.param.name()
                );
            }
        }
        Ok(())
    }
}

impl Drop for World {
    fn drop(&mut self) {
        communicator::finalize_mpi();
    }
}

/// Returns the slot indices sorted by name, since insertion order may differ between ranks.
fn sort_slot_indices_by_name(params: &Params) -> Vec<usize> {
    let mut positions: Vec<_> = (0..params.len()).collect();
    positions.sort_by_key(|&position| params.slots[position].param.name());
    positions
}

/// Hashes the metadata of all parameters, excluding their values.
fn hash_param_schema(params: &Params) -> u64 {
    let slots =
        sort_slot_indices_by_name(params).into_iter().map(|position| &params.slots[position]);
    let described = slots.map(|slot| {
        (
            slot.param.name(),
            slot.param.dtype(),
            &slot.param.shape()[..],
            slot.kind,
            slot.encoded.is_some(),
        )
    });
    FxBuildHasher.hash_one(described.collect::<Vec<_>>())
}
