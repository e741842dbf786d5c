//! All-reduce of weighted means, as graph nodes.

use std::hash::BuildHasher;
use std::ops::DivAssign;
use std::sync::Arc;

use mpi::traits::Equivalence;
use rustc_hash::FxBuildHasher;
use tensor_core::DType::{self, F32, F64};
use tensor_core::{Element, Scalar, TensorView, TensorViewMut};

use super::communicator::{Job, Rendezvous};
use crate::error::{bail, ensure};
use crate::ir::AllReduceMean;
use crate::{CustomOp, Expr, Result, Type, shape};

/// Large enough to amortize network latency, and small relative to an arena.
const BUCKET_BYTES: usize = 4 << 20;

/// Returns the weighted mean over all ranks of each of `values`. `weight` is an f64 scalar.
pub(super) fn build_all_reduce_means<'g>(
    values: &[Expr<'g>],
    weight: Expr<'g>,
    job: &Arc<Job>,
) -> Result<Vec<Expr<'g>>> {
    let (g, mut means) = (weight.graph, values.to_vec());
    for Bucket { dtype, parts, .. } in group_into_buckets(values)? {
        let flat = parts.iter().map(|&(index, len)| values[index].cast(dtype).reshape([len]));
        let (joined, local_weight) = (g.concat(flat.collect::<Vec<_>>(), 0), weight.cast(dtype));
        // The mean of an empty shard is NaN, which a weight of 0 would not remove.
        let weighted = local_weight.greater(0.0).select(joined * local_weight, 0.0);
        let op = AllReduce { parts: parts.clone(), dtype, job: job.clone() };
        let (mean, mut start) = (g.custom(Arc::new(op), [weighted, weight]), 0);
        for (index, len) in parts {
            let Type { dtype, shape } = values[index].ty()?;
            means[index] = mean.narrow(0, start, len).reshape(shape).cast(dtype);
            start += len;
        }
    }
    Ok(means)
}

/// Values that are sent in one message.
struct Bucket {
    dtype: DType,
    /// The index and the element count of each value.
    parts: Vec<(usize, usize)>,
    bytes: usize,
}

/// Groups `values` in the order in which they are computed, so that each bucket fills quickly.
fn group_into_buckets(values: &[Expr<'_>]) -> Result<Vec<Bucket>> {
    let ids = values.iter().zip(0..).map(|(value, index)| Ok((value.id()?, index)));
    let (mut order, mut buckets) = (ids.collect::<Result<Vec<_>>>()?, Vec::<Bucket>::new());
    order.sort_unstable();
    for (_, index) in order {
        let dtype = if values[index].require_float_dtype()? == F64 { F64 } else { F32 };
        let shape = values[index].shape()?;
        let Some(len) = shape.count().fixed().map(|len| len as usize) else {
            bail!("the shape must be static, so that it is equal on every rank, got {shape}");
        };
        let bytes = len.saturating_mul(dtype.size());
        let last_bucket = buckets.iter_mut().rfind(|bucket| bucket.dtype == dtype);
        match last_bucket.filter(|bucket| bucket.bytes.saturating_add(bytes) <= BUCKET_BYTES) {
            Some(bucket) => {
                bucket.parts.push((index, len));
                bucket.bytes += bytes;
            }
            None => buckets.push(Bucket { dtype, parts: vec![(index, len)], bytes }),
        }
    }
    Ok(buckets)
}

/// Takes `(weighted values, weight)`, sums both over all ranks, and divides the first by the
/// second.
///
/// The compiler runs each custom op once, in creation order, for any dimension values. So ranks
/// with different shard sizes run their collectives in the same order.
#[derive(Debug)]
struct AllReduce {
    /// The `parts` of its bucket, which must be equal on all ranks.
    parts: Vec<(usize, usize)>,
    dtype: DType,
    job: Arc<Job>,
}

impl CustomOp for AllReduce {
    fn name(&self) -> &str {
        "all_reduce"
    }

    fn as_all_reduce(&self) -> Option<AllReduceMean> {
        let signature = FxBuildHasher.hash_one((&self.parts, self.dtype));
        Some(AllReduceMean { group: self.job.clone(), signature })
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        ensure!(operands[1].shape == shape![], "`weight` must be a scalar, got {}", operands[1]);
        Ok(operands[0].clone())
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        let (values, weight) = (&operands[0], operands[1].item::<f64>()?);
        let contiguous = (!values.is_contiguous()).then(|| values.to_tensor()).transpose()?;
        let values =
            contiguous.as_ref().map_or_else(|| values.view(), |contiguous| contiguous.view());

        let rendezvous = self.job.begin_all_reduce((&self.parts, self.dtype), weight.to_bits())?;
        let mut total = 0.0;
        for (rank, weight) in
            rendezvous.payloads.iter().map(|&bits| f64::from_bits(bits)).enumerate()
        {
            ensure!(
                (0.0..f64::INFINITY).contains(&weight),
                "`weight` must be finite and non-negative, got {weight} on rank {rank}"
            );
            total += weight;
        }
        ensure!(total > 0.0, "`weight` must be positive on at least one rank, got 0 on every rank");
        match out.dtype() {
            F64 => all_reduce_mean::<f64>(&rendezvous, &values, total, out),
            _ => all_reduce_mean::<f32>(&rendezvous, &values, total, out),
        }
    }
}

fn all_reduce_mean<T: Element + Equivalence + DivAssign>(
    rendezvous: &Rendezvous,
    values: &TensorView<'_>,
    total: f64,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let (out, total) = (out.as_slice_mut::<T>()?, Scalar::from(total).to::<T>());
    rendezvous.all_reduce_sum(values.as_slice::<T>()?, out);
    out.iter_mut().for_each(|sum| *sum /= total);
    Ok(())
}
