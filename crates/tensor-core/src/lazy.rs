//! Tensors with deferred allocation.

use crate::{DType, Error, Init, Result, Rng, Shape, Tensor};

/// A named tensor that uses memory only while it is allocated.
///
/// ```
/// use tensor_core::{DType, Init, LazyTensor, Rng};
///
/// let mut state = LazyTensor::new("state", DType::F32, [1, 64], Init::Zeros);
/// state.set_batch(32)?;
/// assert_eq!(*state.allocate(&mut Rng::seeded(0))?.shape(), [32, 64]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LazyTensor {
    name: String,
    dtype: DType,
    shape: Shape,
    init: Init,
    tensor: Option<Tensor>,
}

impl LazyTensor {
    /// Describes a tensor, without allocating it.
    pub fn new(name: impl Into<String>, dtype: DType, shape: impl Into<Shape>, init: Init) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), init, tensor: None }
    }

    /// Returns the name, which appears in error messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the dtype to allocate.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the shape to allocate.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Changes the shape.
    ///
    /// # Errors
    /// Fails if the tensor is allocated.
    pub fn set_shape(&mut self, shape: impl Into<Shape>) -> Result<()> {
        if self.tensor.is_some() {
            return Err(self.make_error("set_shape", "is allocated; deallocate it first"));
        }
        self.shape = shape.into();
        Ok(())
    }

    /// Sets the size of the first axis.
    ///
    /// # Errors
    /// Fails if the tensor is allocated, or has rank 0.
    pub fn set_batch(&mut self, batch: usize) -> Result<()> {
        if self.shape.rank() == 0 {
            return Err(self.make_error("set_batch", "expected rank 1 or higher, got rank 0"));
        }
        self.set_shape(self.shape.skip(1).prepend(batch))
    }

    /// Allocates and initializes the tensor, unless it is allocated already.
    ///
    /// # Errors
    /// Fails like [`Init::tensor`].
    pub fn allocate(&mut self, rng: &mut Rng) -> Result<&mut Tensor> {
        let tensor = match self.tensor.take() {
            Some(tensor) => tensor,
            None => self.create_initial_value(rng)?,
        };
        Ok(self.tensor.insert(tensor))
    }

    /// Allocates all unallocated `tensors`, in order, in one buffer. Each is aligned to 64 bytes
    /// and can be written in place. The buffer is freed when the last of them is dropped.
    ///
    /// # Errors
    /// Fails like [`Init::tensor`], in which case none is allocated.
    pub fn allocate_together(tensors: &mut [Self], rng: &mut Rng) -> Result<()> {
        let pending: Vec<_> = tensors.iter_mut().filter(|lazy| lazy.tensor.is_none()).collect();
        let specs: Vec<_> = pending.iter().map(|lazy| (lazy.dtype, &lazy.shape)).collect();
        let mut allocated = Tensor::zeros_in_shared_buffer(&specs)?;
        for (tensor, lazy) in allocated.iter_mut().zip(&pending) {
            if lazy.init != Init::Zeros {
                tensor.view_mut()?.assign(&lazy.create_initial_value(rng)?)?;
            }
        }
        for (lazy, tensor) in pending.into_iter().zip(allocated) {
            lazy.tensor = Some(tensor);
        }
        Ok(())
    }

    /// Returns the tensor, if it is allocated.
    pub fn tensor(&self) -> Option<&Tensor> {
        self.tensor.as_ref()
    }

    /// Returns the tensor mutably, if it is allocated.
    pub fn tensor_mut(&mut self) -> Option<&mut Tensor> {
        self.tensor.as_mut()
    }

    /// Removes and returns the tensor, and keeps its metadata.
    pub fn deallocate(&mut self) -> Option<Tensor> {
        self.tensor.take()
    }

    fn create_initial_value(&self, rng: &mut Rng) -> Result<Tensor> {
        self.init.tensor(self.dtype, &self.shape, rng).map_err(|cause| match cause {
            Error::OutOfMemory { .. } | Error::Overflow { .. } => cause,
            _ => self.make_error("allocate", cause),
        })
    }

    fn make_error(&self, op: &'static str, reason: impl std::fmt::Display) -> Error {
        Error::invalid(op, format!("tensor {:?}: {reason}", self.name))
    }
}
