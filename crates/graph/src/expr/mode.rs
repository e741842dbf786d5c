//! Training and evaluation mode.

use crate::{Error, Graph, Result};

/// The behavior of [`Dropout`](crate::nn::Dropout) and [`BatchNorm`](crate::nn::BatchNorm). See
/// [`Graph::set_mode`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Dropout is active. Batch norm uses batch statistics and updates its running statistics.
    Train,
    /// Dropout is the identity. Batch norm uses its running statistics.
    Evaluate,
}

impl Graph {
    /// Sets the mode of the layers that are applied after this call. There is no default, since a
    /// wrong one would go unnoticed: a mode-dependent layer rejects a graph without a mode.
    #[doc(alias = "train", alias = "eval")]
    pub fn set_mode(&self, mode: Mode) {
        self.mode.set(Some(mode));
    }

    /// Returns whether the mode is [`Mode::Train`].
    ///
    /// # Errors
    /// If no mode is set.
    pub fn is_training(&self) -> Result<bool> {
        let unset = "the graph has no mode; call `set_mode` with `Mode::Train` or `Mode::Evaluate`";
        Ok(self.mode.get().ok_or_else(|| Error::Invalid(unset.into()))? == Mode::Train)
    }
}
