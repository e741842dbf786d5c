//! Stacks samples into a batch, with padding.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensor_core::{Scalar, Tensor};

use super::{Batch, Sample};
use crate::error::ensure;
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Collator {
    /// The fill value of each tensor that may be padded.
    pub(super) padding: BTreeMap<Arc<str>, Scalar>,
    /// The first axis of a padded sample is rounded up to a multiple of this, unless it is 0.
    pub(super) length_multiple: usize,
}

impl Collator {
    /// Stacks the non-empty `samples`, which have the dataset indices `indices`.
    pub(super) fn collate_samples(&self, samples: &[Sample], indices: &[usize]) -> Result<Batch> {
        let list_names = |sample: &Sample| {
            let mut names: Vec<_> = sample.tensors.iter().map(|(name, _)| name.clone()).collect();
            names.sort();
            names
        };
        let names = list_names(&samples[0]);
        for (sample, index) in samples.iter().zip(indices) {
            let actual = list_names(sample);
            ensure!(
                actual == names,
                "sample {index} has the tensors {actual:?}, but sample {} has {names:?}",
                indices[0]
            );
        }
        for name in self.padding.keys() {
            ensure!(names.contains(name), "`pad` must name one of {names:?}, got {name:?}");
        }
        let tensors = samples[0].tensors.iter().map(|(name, _)| {
            let parts: Vec<_> = samples.iter().filter_map(|sample| sample.get(name)).collect();
            Ok((name.clone(), self.stack_tensors(name, &parts, indices)?))
        });
        let stacked = Sample { tensors: tensors.collect::<Result<_>>()? };
        Ok(Batch { stacked, samples: samples.len() })
    }

    fn stack_tensors(&self, name: &str, parts: &[&Tensor], indices: &[usize]) -> Result<Tensor> {
        let (first, fill) = (parts[0], self.padding.get(name));
        let mut shape = first.shape().to_vec();
        for (x, index) in parts.iter().zip(indices) {
            let is_compatible = x.dtype() == first.dtype() && x.rank() == first.rank();
            ensure!(
                is_compatible && (fill.is_some() || x.shape() == first.shape()),
                "`{name}` is {}{} in sample {index}, but {}{} in sample {}; samples must have one \
                 dtype and rank, and one shape unless `pad` names the tensor",
                x.dtype(),
                x.shape(),
                first.dtype(),
                first.shape(),
                indices[0]
            );
            shape.iter_mut().zip(x.shape().iter()).for_each(|(max, &len)| *max = len.max(*max));
        }
        if let (Some(len), Some(_)) = (shape.first_mut(), fill) {
            *len = len.checked_next_multiple_of(self.length_multiple).unwrap_or(*len);
        }

        let mut stacked = Tensor::zeros(first.dtype(), [&[parts.len()], &shape[..]].concat())?;
        if let Some(&fill) = fill {
            let filled = stacked.view_mut()?.fill(fill);
            filled.map_err(|error| Error::Invalid(format!("cannot pad `{name}`: {error}")))?;
        }
        for (row, &x) in parts.iter().enumerate() {
            let mut sizes = x.shape().iter().enumerate();
            let mut corner = sizes.try_fold(stacked.index_mut(0, row)?, |view, (axis, &len)| {
                view.narrow(axis, 0, len)
            })?;
            corner.assign(x)?;
        }
        Ok(stacked)
    }
}
