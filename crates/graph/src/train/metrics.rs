//! Metrics that accumulate over the batches of an evaluation. Each is NaN until it has a sample.
//!
//! ```
//! use tensor_graph::metrics::{Classification, Mean};
//! use tensor_graph::prelude::*;
//!
//! let (mut loss, mut scores) = (Mean::new(), Classification::new(2));
//! // For each batch:
//! let logits = Tensor::from_vec(vec![0.9, 0.1, 0.8, 0.2], [2, 2])?;
//! let labels = Tensor::from_vec(vec![0_i64, 1], [2])?;
//! loss.add(0.7, labels.len());
//! scores.add(&logits, &labels)?;
//!
//! assert_eq!((loss.value(), scores.accuracy()), (0.7, 0.5));
//! # Ok::<(), tensor_graph::Error>(())
//! ```

use std::collections::BTreeMap;

use tensor_core::DType::{Bool, I64};
use tensor_core::Tensor;
use tensor_ops::TensorOps;

use crate::Result;
use crate::error::ensure;

/// The mean over batches of different sizes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    total: f64,
    count: u64,
}

impl Mean {
    /// Creates a mean of no values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the `mean` of `count` values. A `count` of 0 adds nothing, even if `mean` is NaN.
    pub fn add(&mut self, mean: impl Into<f64>, count: usize) {
        if count > 0 {
            self.total += mean.into() * count as f64;
            self.count += count as u64;
        }
    }

    /// Returns the mean of all values.
    pub fn value(&self) -> f64 {
        self.total / self.count as f64
    }

    /// Returns the perplexity, if each batch added its cross-entropy and its count of targets.
    pub fn perplexity(&self) -> f64 {
        self.value().exp()
    }
}

/// Accuracy, precision, recall and F1 of a classifier, as in scikit-learn. A precision, recall or
/// F1 whose denominator is 0 is 0.
#[derive(Clone, Debug)]
pub struct Classification {
    class_count: usize,
    ignored_label: Option<i64>,
    /// The counts of each class that was a label or a prediction.
    classes: BTreeMap<usize, ClassCounts>,
}

#[derive(Clone, Copy, Debug, Default)]
struct ClassCounts {
    correct: u64,
    predicted: u64,
    labeled: u64,
}

impl Classification {
    /// Creates the metrics of a classifier with `class_count` classes.
    pub fn new(class_count: usize) -> Self {
        Self { class_count, ignored_label: None, classes: BTreeMap::new() }
    }

    /// Skips the samples that have this label, such as -100 for padding.
    #[must_use]
    #[doc(alias = "ignore_index")]
    pub fn ignore(self, label: i64) -> Self {
        Self { ignored_label: Some(label), ..self }
    }

    /// Adds a batch. `predictions` holds float logits `[.., class_count]`, or classes with the
    /// shape of the integer `labels`.
    ///
    /// # Errors
    /// If the types do not match, a logit is NaN, or a class is out of range. Nothing is then added.
    pub fn add(&mut self, predictions: &Tensor, labels: &Tensor) -> Result<()> {
        let is_class = |x: &Tensor| x.dtype().is_integer() || x.dtype() == Bool;
        ensure!(is_class(labels), "`labels` must be integers, got {}", labels.dtype());
        let class_axis = (!is_class(predictions)).then_some(self.class_count);
        ensure!(
            predictions.shape().iter().eq(labels.shape().iter().chain(&class_axis)),
            "`predictions` must be integers with the shape {} of `labels`, or logits with an \
             additional last axis of size {}, got {}{}",
            labels.shape(),
            self.class_count,
            predictions.dtype(),
            predictions.shape()
        );
        let predicted = match class_axis {
            Some(_) => {
                let has_nan = predictions.is_nan()?.any(..)?.item::<bool>()?;
                ensure!(!has_nan, "`predictions` must be numbers, got NaN");
                predictions.argmax(-1)?
            }
            None => predictions.cast(I64)?,
        };
        let labels = labels.cast(I64)?;
        let pairs = (predicted.iter::<i64>()?.zip(labels.iter::<i64>()?))
            .filter(|&(_, label)| Some(label) != self.ignored_label)
            .map(|(class, label)| {
                Ok([self.to_class("predictions", class)?, self.to_class("labels", label)?])
            });
        for [class, label] in pairs.collect::<Result<Vec<_>>>()? {
            self.classes.entry(class).or_default().predicted += 1;
            let counts = self.classes.entry(label).or_default();
            counts.labeled += 1;
            counts.correct += u64::from(class == label);
        }
        Ok(())
    }

    /// Returns the fraction of correct predictions, which is also the micro-averaged F1.
    pub fn accuracy(&self) -> f64 {
        let sum =
            |count: fn(&ClassCounts) -> u64| self.classes.values().map(count).sum::<u64>() as f64;
        sum(|counts| counts.correct) / sum(|counts| counts.labeled)
    }

    /// Returns the fraction of the predictions of `class` that are correct. Like the recall and F1, it is
    /// NaN if `class` is out of range.
    pub fn precision(&self, class: usize) -> f64 {
        self.compute_correct_fraction(class, |counts| counts.predicted)
    }

    /// Returns the fraction of the samples labeled `class` that are predicted correctly.
    pub fn recall(&self, class: usize) -> f64 {
        self.compute_correct_fraction(class, |counts| counts.labeled)
    }

    /// Returns the harmonic mean of the precision and the recall of `class`.
    pub fn f1(&self, class: usize) -> f64 {
        2.0 * self.compute_correct_fraction(class, |counts| counts.predicted + counts.labeled)
    }

    /// Returns the mean F1 of the classes that were a label or a prediction.
    pub fn macro_f1(&self) -> f64 {
        self.classes.keys().map(|&class| self.f1(class)).sum::<f64>() / self.classes.len() as f64
    }

    fn compute_correct_fraction(&self, class: usize, count: fn(ClassCounts) -> u64) -> f64 {
        let counts = self.classes.get(&class).copied().unwrap_or_default();
        if self.classes.is_empty() || class >= self.class_count {
            f64::NAN
        } else {
            counts.correct as f64 / count(counts).max(1) as f64
        }
    }

    fn to_class(&self, argument: &str, value: i64) -> Result<usize> {
        let count = self.class_count;
        let is_valid = usize::try_from(value).is_ok_and(|class| class < count);
        ensure!(is_valid, "`{argument}` must be in 0..{count}, got {value}");
        Ok(value as usize)
    }
}
