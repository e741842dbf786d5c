//! The `Dataset` trait, and its adapters.

use std::fmt;
use std::sync::Arc;

use tensor_core::Rng;

use crate::Result;
use crate::error::ensure;

/// Items that are loaded by index, on demand and on any thread.
pub trait Dataset: Send + Sync {
    /// A record of any type. A [`DataLoader`](super::DataLoader) needs a
    /// [`Sample`](super::Sample), so [`map`](Self::map) other items to that.
    type Item;

    /// Returns the number of items.
    fn len(&self) -> usize;

    /// Loads an item. Draw any randomness from `rng`, which a data loader seeds from its seed, the
    /// epoch and `index`, so that runs are reproducible.
    ///
    /// # Errors
    /// If `index` is out of range, or the item cannot be read.
    #[doc(alias = "get", alias = "__getitem__")]
    fn load(&self, index: usize, rng: &mut Rng) -> Result<Self::Item>;

    /// Returns whether there are no items.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Loads every item in order, on this thread.
    fn items(&self) -> impl Iterator<Item = Result<Self::Item>>
    where
        Self: Sized,
    {
        (0..self.len()).map(|index| self.load(index, &mut Rng::with_stream(0, index as u64)))
    }

    /// Applies `transform` to each item when it is loaded, as for tokenization or augmentation.
    fn map<T, F>(self, transform: F) -> Mapped<Self, F>
    where
        Self: Sized,
        F: Fn(Self::Item, &mut Rng) -> Result<T> + Send + Sync,
    {
        Mapped { dataset: self, transform }
    }

    /// Splits the items at random into a training set, and a test set with `test_fraction` of them,
    /// rounded up.
    ///
    /// # Errors
    /// If either set would be empty.
    #[doc(alias = "train_test_split")]
    fn random_split(self, test_fraction: f64, seed: u64) -> Result<[Subset<Self>; 2]>
    where
        Self: Sized,
    {
        let (len, test_count) = (self.len(), (self.len() as f64 * test_fraction).ceil() as usize);
        ensure!(
            (1..len).contains(&test_count),
            "`test_fraction` must leave at least one of the {len} items in each set, got \
             {test_fraction}"
        );
        let (dataset, mut indices) = (Arc::new(self), (0..len).collect::<Vec<_>>());
        Rng::seeded(seed).shuffle(&mut indices);
        let (test, training) = indices.split_at(test_count);
        Ok([training, test]
            .map(|indices| Subset { dataset: dataset.clone(), indices: indices.into() }))
    }
}

/// Checks the argument of [`Dataset::load`].
///
/// # Errors
/// If `index` is not less than `len`.
pub fn check_index(index: usize, len: usize) -> Result<()> {
    ensure!(index < len, "`index` must be less than the dataset's length {len}, got {index}");
    Ok(())
}

impl<T: Clone + Send + Sync> Dataset for Vec<T> {
    type Item = T;

    fn len(&self) -> usize {
        Vec::len(self)
    }

    fn load(&self, index: usize, _: &mut Rng) -> Result<T> {
        check_index(index, Vec::len(self)).map(|()| self[index].clone())
    }
}

/// The result of [`Dataset::map`].
#[derive(Clone)]
pub struct Mapped<D, F> {
    dataset: D,
    transform: F,
}

impl<D: Dataset, T, F> Dataset for Mapped<D, F>
where
    F: Fn(D::Item, &mut Rng) -> Result<T> + Send + Sync,
{
    type Item = T;

    fn len(&self) -> usize {
        self.dataset.len()
    }

    fn load(&self, index: usize, rng: &mut Rng) -> Result<T> {
        (self.transform)(self.dataset.load(index, rng)?, rng)
    }
}

impl<D: fmt::Debug, F> fmt::Debug for Mapped<D, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mapped").field("dataset", &self.dataset).finish_non_exhaustive()
    }
}

/// One set of a [`Dataset::random_split`].
#[derive(Debug)]
pub struct Subset<D> {
    dataset: Arc<D>,
    indices: Arc<[usize]>,
}

impl<D> Subset<D> {
    /// Returns the index of each item in the original dataset.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        self.indices.len()
    }

    fn load(&self, index: usize, rng: &mut Rng) -> Result<D::Item> {
        check_index(index, self.indices.len())?;
        self.dataset.load(self.indices[index], rng)
    }
}
