//! Tensors that stay on a device between runs.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensor_core::{DType, Layout, Shape, Tensor, TensorView};

use super::{Device, InputValue, RunInput};
use crate::Result;
use crate::error::ensure;
use crate::params::DeviceMemory;

/// An immutable tensor in the memory of a [`Device`]. A run reads it without a transfer from the
/// host, and [`Runner::run_on_device`](crate::Runner::run_on_device) returns such tensors.
///
/// Clones share their elements. On the CPU it wraps a [`Tensor`], so the same code runs on any
/// device. A program on another device accepts it too, and transfers it in each run.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let g = Graph::new();
/// let program = g.program([g.input("x", F32, shape!["n"]) * 2.0]).compile()?;
/// let (mut runner, params) = (program.runner(), Params::new());
///
/// let data = Tensor::from_vec(vec![1_f32, 2., 3.], [3])?;
/// let data = DeviceTensor::upload(&data, program.device())?;
/// let doubled = runner.run_on_device(&params, [("x", &data.rows(1..3)?)])?;
/// let quadrupled = runner.run(&params, [("x", &doubled[0])])?;
/// assert_eq!(quadrupled[0].to_vec::<f32>()?, [8.0, 12.0]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "device_put", alias = "to_device")]
pub struct DeviceTensor(Storage);

#[derive(Clone, Debug)]
enum Storage {
    Host(Tensor),
    Device(DeviceSlice),
}

/// A contiguous tensor in the memory of a device other than the host. Nothing writes to it.
#[derive(Clone, Debug)]
pub(crate) struct DeviceSlice {
    pub(super) device: Device,
    pub(super) memory: Arc<dyn DeviceMemory>,
    /// Identifies the contents of `memory`, which a backend may reuse after the last slice is
    /// dropped.
    #[allow(dead_code, reason = "only optional backends read it")]
    pub(super) content_id: u64,
    /// In bytes.
    pub(super) offset: usize,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
}

impl DeviceTensor {
    /// Copies `tensor` to `device`. On the CPU, it shares the elements instead.
    ///
    /// # Errors
    /// If the device is unavailable or out of memory.
    pub fn upload(tensor: &Tensor, device: Device) -> Result<Self> {
        device.get_runtime()?.upload_tensor(tensor, device.index)
    }

    /// Copies the elements to the host. On the CPU, it shares them instead.
    ///
    /// # Errors
    /// If the device fails, or the host is out of memory.
    #[doc(alias = "to_host", alias = "device_get")]
    pub fn download(&self) -> Result<Tensor> {
        match &self.0 {
            Storage::Host(tensor) => Ok(tensor.clone()),
            Storage::Device(slice) => slice.download(),
        }
    }

    /// Like [`download`](Self::download), but does not block, which a browser forbids.
    ///
    /// # Errors
    /// As for [`download`](Self::download).
    pub async fn download_async(&self) -> Result<Tensor> {
        match &self.0 {
            Storage::Host(tensor) => Ok(tensor.clone()),
            Storage::Device(DeviceSlice { memory, offset, dtype, shape, .. }) => {
                memory.download_tensor_async(*offset, *dtype, shape).await
            }
        }
    }

    /// Returns the device that holds the elements, with the default precision.
    pub fn device(&self) -> Device {
        match &self.0 {
            Storage::Host(_) => Device::CPU,
            Storage::Device(slice) => slice.device,
        }
    }

    /// Returns the element type.
    pub fn dtype(&self) -> DType {
        match &self.0 {
            Storage::Host(tensor) => tensor.dtype(),
            Storage::Device(slice) => slice.dtype,
        }
    }

    /// Returns the shape.
    pub fn shape(&self) -> &Shape {
        match &self.0 {
            Storage::Host(tensor) => tensor.shape(),
            Storage::Device(slice) => &slice.shape,
        }
    }

    /// Returns a range of axis 0, such as one batch of a data set, without copying it.
    ///
    /// # Errors
    /// If the tensor is a scalar, or `rows` is out of bounds.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let shape = self.shape();
        ensure!(
            shape.first().is_some_and(|&len| rows.start <= rows.end && rows.end <= len),
            "`rows` must be a range within axis 0 of shape {shape}, got {rows:?}"
        );
        Ok(Self(match &self.0 {
            Storage::Host(tensor) => Storage::Host(tensor.narrow(0, rows.start, rows.len())?),
            Storage::Device(slice) => {
                let layout = Layout::contiguous(shape).slice(0, rows.start, rows.len(), 1)?;
                let skipped = if layout.is_empty() { 0 } else { layout.offset() };
                let offset = slice.offset + skipped * slice.dtype.size();
                Storage::Device(DeviceSlice {
                    offset,
                    shape: layout.shape().clone(),
                    ..slice.clone()
                })
            }
        }))
    }

    pub(super) fn from_host_tensor(tensor: Tensor) -> Self {
        Self(Storage::Host(tensor))
    }

    /// Wraps `memory`, which must not be written while the result or a clone of it exists.
    #[allow(dead_code, reason = "only optional backends call it")]
    pub(super) fn from_device_memory(
        device: Device,
        memory: Arc<dyn DeviceMemory>,
        dtype: DType,
        shape: Shape,
    ) -> Self {
        static NEXT_CONTENT_ID: AtomicU64 = AtomicU64::new(0);
        let content_id = NEXT_CONTENT_ID.fetch_add(1, Ordering::Relaxed);
        Self(Storage::Device(DeviceSlice { device, memory, content_id, offset: 0, dtype, shape }))
    }
}

impl DeviceSlice {
    pub(crate) fn download(&self) -> Result<Tensor> {
        Tensor::from_bytes_with(self.dtype, &self.shape, |bytes| {
            self.memory.download(self.offset, bytes)
        })
    }
}

impl<'a> From<&'a DeviceTensor> for RunInput<'a> {
    fn from(tensor: &'a DeviceTensor) -> Self {
        Self(match &tensor.0 {
            Storage::Host(tensor) => InputValue::Host(TensorView::from(tensor)),
            Storage::Device(slice) => InputValue::Device(slice),
        })
    }
}
