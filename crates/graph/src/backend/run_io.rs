//! The inputs and outputs of a run, on the host or on a device.

use tensor_core::{DType, Shape, Tensor, TensorView};

use super::device_tensor::DeviceSlice;
use super::{Device, DeviceTensor, Precision};
use crate::Result;

/// An input of a run: a reference to a [`Tensor`] or to a [`DeviceTensor`], or a [`TensorView`].
///
/// Runs convert their inputs, so only a list of mixed kinds needs this type:
/// `[("data", RunInput::from(&device_tensor)), ("rows", RunInput::from(&tensor))]`.
#[derive(Clone, Debug)]
pub struct RunInput<'a>(pub(crate) InputValue<'a>);

impl<'a, T: Into<TensorView<'a>>> From<T> for RunInput<'a> {
    #[inline]
    fn from(tensor: T) -> Self {
        Self(InputValue::Host(tensor.into()))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum InputValue<'a> {
    Host(TensorView<'a>),
    Device(&'a DeviceSlice),
    /// Output `index` of the step in flight.
    PreviousOutput {
        #[cfg_attr(
            not(any(feature = "cuda", feature = "wgpu")),
            expect(dead_code, reason = "only GPU backends read it")
        )]
        index: usize,
        dtype: DType,
        shape: Shape,
    },
}

impl<'a> InputValue<'a> {
    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        match self {
            Self::Host(view) => view.dtype(),
            Self::Device(DeviceSlice { dtype, .. }) | Self::PreviousOutput { dtype, .. } => *dtype,
        }
    }

    #[inline]
    pub(crate) fn shape(&self) -> &Shape {
        match self {
            Self::Host(view) => view.shape(),
            Self::Device(DeviceSlice { shape, .. }) | Self::PreviousOutput { shape, .. } => shape,
        }
    }

    #[inline]
    pub(crate) fn as_host_view(&self) -> Option<&TensorView<'a>> {
        if let Self::Host(view) = self { Some(view) } else { None }
    }

    /// Returns the value if it is in the memory of a device other than `device` and the host.
    #[inline]
    pub(crate) fn as_foreign_slice(&self, device: Device) -> Option<&'a DeviceSlice> {
        match self {
            Self::Device(slice) if slice.device != device.precision(Precision::Exact) => {
                Some(slice)
            }
            _ => None,
        }
    }
}

/// Where a run leaves its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutputLocation {
    Host,
    Device,
}

#[derive(Debug)]
pub(crate) enum RunOutputs {
    Host(Vec<Tensor>),
    Device(Vec<DeviceTensor>),
}

impl RunOutputs {
    #[inline]
    pub(crate) fn into_host_tensors(self) -> Result<Vec<Tensor>> {
        match self {
            Self::Host(tensors) => Ok(tensors),
            Self::Device(tensors) => tensors.iter().map(DeviceTensor::download).collect(),
        }
    }

    /// Returns the outputs where they are, without a transfer.
    pub(crate) fn into_device_tensors(self) -> Vec<DeviceTensor> {
        match self {
            Self::Host(tensors) => {
                tensors.into_iter().map(DeviceTensor::from_host_tensor).collect()
            }
            Self::Device(tensors) => tensors,
        }
    }
}
