//! The named tensors of a sample, and of a batch.

use std::ops::Range;
use std::sync::Arc;

use tensor_core::{Rng, Tensor};

use super::{Dataset, check_index};
use crate::Result;
use crate::error::{bail, ensure};

/// The named tensors of one sample, without a batch axis.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub(super) tensors: Vec<(Arc<str>, Tensor)>,
}

impl Sample {
    /// Creates a sample with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the tensor named `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find_map(|(tensor_name, x)| (**tensor_name == *name).then_some(x))
    }

    /// Adds a tensor, or replaces one.
    #[must_use]
    pub fn with(mut self, name: &str, tensor: Tensor) -> Self {
        self.tensors.retain(|(tensor_name, _)| **tensor_name != *name);
        self.tensors.push((name.into(), tensor));
        self
    }

    fn try_map(&self, map: impl Fn(&Tensor) -> tensor_core::Result<Tensor>) -> Result<Self> {
        let tensors = self.tensors.iter().map(|(name, x)| Ok((name.clone(), map(x)?)));
        Ok(Self { tensors: tensors.collect::<Result<_>>()? })
    }
}

/// The named tensors of one step. Pass a reference to it as the inputs of a run.
///
/// It is also a [`Dataset`] of its samples.
#[derive(Clone, Debug)]
#[doc(alias = "TensorDataset")]
pub struct Batch {
    pub(super) stacked: Sample,
    pub(super) samples: usize,
}

impl Batch {
    /// Creates a batch with one sample per index of axis 0. The tensors are shared, not copied.
    ///
    /// # Errors
    /// If there are no samples, or the tensors differ in their number of rows.
    pub fn new<'a>(tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Self> {
        let tensors: Vec<(Arc<str>, _)> =
            tensors.into_iter().map(|(name, x)| (name.into(), x.clone())).collect();
        let Some((first, first_tensor)) = tensors.first() else {
            bail!("`tensors` must contain at least one tensor, got 0")
        };
        let samples = first_tensor.shape().first().copied().unwrap_or(0);
        ensure!(
            samples > 0,
            "`{first}` has no samples: its shape is {}, expected at least one along axis 0",
            first_tensor.shape()
        );
        for (name, x) in &tensors {
            let shape = x.shape();
            ensure!(
                shape.first() == Some(&samples),
                "`{first}` has {samples} samples, but `{name}` has shape {shape}; all tensors \
                 must have the same size on axis 0"
            );
        }
        Ok(Self { stacked: Sample { tensors }, samples })
    }

    /// Returns the number of samples.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// Returns the tensor named `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.stacked.get(name)
    }

    /// Adds an input, such as the learning rate, or replaces one.
    #[must_use]
    pub fn with(self, name: &str, tensor: Tensor) -> Self {
        Self { stacked: self.stacked.with(name, tensor), ..self }
    }

    /// Returns a range of samples without copying them, such as the shard of one process.
    ///
    /// # Errors
    /// If `rows` is out of bounds.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        self.select_rows(rows.len(), |x| x.narrow(0, rows.start, rows.len()))
    }

    pub(super) fn select_rows(
        &self,
        samples: usize,
        rows: impl Fn(&Tensor) -> tensor_core::Result<Tensor>,
    ) -> Result<Self> {
        Ok(Self { stacked: self.stacked.try_map(rows)?, samples })
    }
}

impl Dataset for Batch {
    type Item = Sample;

    fn len(&self) -> usize {
        self.samples
    }

    fn load(&self, index: usize, _: &mut Rng) -> Result<Sample> {
        check_index(index, self.samples)?;
        self.stacked.try_map(|x| x.index(0, index))
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = (&'a str, &'a Tensor);
    type IntoIter = BatchIter<'a>;

    fn into_iter(self) -> BatchIter<'a> {
        BatchIter(self.stacked.tensors.iter())
    }
}

/// The names and tensors of a [`Batch`].
#[derive(Clone, Debug)]
pub struct BatchIter<'a>(std::slice::Iter<'a, (Arc<str>, Tensor)>);

impl<'a> Iterator for BatchIter<'a> {
    type Item = (&'a str, &'a Tensor);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|(name, x)| (&**name, x))
    }
}
