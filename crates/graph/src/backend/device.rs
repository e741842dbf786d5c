//! Device and matmul precision selection.

use std::str::FromStr;
use std::{env, fmt};

use super::Runtime;
use crate::optimize::Target;
use crate::{Error, Result};

/// The processor that runs a program. See
/// [`ProgramBuilder::device`](crate::ProgramBuilder::device).
///
/// Parses from `cpu`, `cuda` or `wgpu`, optionally followed by a GPU index and a [`Precision`]:
/// `wgpu:1`, `cuda:0:bf16` and `cpu:int8`. `auto` parses as [`Device::auto`].
///
/// ```
/// use tensor_graph::{Device, Precision};
///
/// assert_eq!("cuda:tf32".parse::<Device>()?, Device::cuda(0).precision(Precision::Tf32));
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Device {
    kind: DeviceKind,
    /// The index among the devices of this kind.
    pub(crate) index: usize,
    pub(crate) precision: Precision,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum DeviceKind {
    #[default]
    Cpu,
    Cuda,
    Wgpu,
}

impl DeviceKind {
    /// The GPUs are in order of preference.
    const ALL: [Self; 3] = [Self::Cpu, Self::Cuda, Self::Wgpu];

    /// Returns its name in a device string, which is also the name of its Cargo feature.
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }

    /// Returns its backend, or `None` if its Cargo feature is disabled.
    fn find_runtime(self) -> Option<&'static dyn Runtime> {
        match self {
            Self::Cpu => Some(&super::cpu::CpuRuntime),
            Self::Cuda => cfg_select! {
                feature = "cuda" => Some(&super::cuda::CudaRuntime),
                _ => None,
            },
            Self::Wgpu => cfg_select! {
                feature = "wgpu" => Some(&super::wgpu::WgpuRuntime),
                _ => None,
            },
        }
    }
}

/// Minimum precision of the large matmuls, convolutions and attention ops of an f32 program.
/// Accumulation stays in f32.
#[doc(alias = "float32_matmul_precision", alias = "default_matmul_precision", alias = "allow_tf32")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Full f32 precision.
    #[doc(alias = "highest")]
    #[default]
    Exact,
    /// At least 11 significand bits.
    Tf32,
    /// At least 8 significand bits. A GPU also stores activations and their gradients in bf16, as
    /// PyTorch's autocast does. Reductions, losses, weights and optimizer state stay in f32.
    #[doc(alias = "autocast", alias = "amp")]
    Bf16,
    /// Like `Bf16`, but any CPU rounds as a GPU does, although that is slower than f32. It shows
    /// whether a model tolerates bf16.
    EmulatedBf16,
    /// Like `Bf16`. In addition, activations multiplied by block-quantized weights may be rounded
    /// as in [`linear_int8`](tensor_ops::QuantizedOps::linear_int8).
    Int8,
}

impl Device {
    /// The host CPU.
    pub const CPU: Self = Self { kind: DeviceKind::Cpu, index: 0, precision: Precision::Exact };

    /// Returns the NVIDIA GPU with the zero-based `index`. It requires the `cuda` feature, and is
    /// opened by the first run.
    pub const fn cuda(index: usize) -> Self {
        Self { kind: DeviceKind::Cuda, index, ..Self::CPU }
    }

    /// Returns the Vulkan, Metal, Direct3D 12 or WebGPU adapter with the zero-based `index`. Discrete
    /// GPUs come first, and software drivers last. It requires the `wgpu` feature.
    pub const fn wgpu(index: usize) -> Self {
        Self { kind: DeviceKind::Wgpu, index, ..Self::CPU }
    }

    /// Returns the best device that this build can use on this machine: CUDA, else a GPU through wgpu,
    /// else the CPU. In a browser, it finds only a device that is already [open](Self::open).
    pub fn auto() -> Self {
        let is_usable =
            |kind: &DeviceKind| kind.find_runtime().is_some_and(Runtime::has_accelerator);
        Self { kind: DeviceKind::ALL.into_iter().find(is_usable).unwrap_or_default(), ..Self::CPU }
    }

    /// Opens the device, which the first run otherwise does. Only this can tell in a browser whether
    /// there is a GPU.
    ///
    /// # Errors
    /// If the device is missing, or its Cargo feature is disabled.
    pub async fn open(self) -> Result<()> {
        self.get_runtime()?.open_device(self.index).await
    }

    /// Allows the device to round operands to `precision` where that is faster: on GPU
    /// tensor cores, and with the CPU's bf16 and int8 instructions.
    #[must_use]
    pub const fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Returns the default device: the value of `TENSOR_DEVICE`, or the CPU if it is unset.
    pub(crate) fn from_environment() -> Result<Self> {
        let Some(text) = env::var_os("TENSOR_DEVICE") else { return Ok(Self::CPU) };
        text.to_string_lossy()
            .parse()
            .map_err(|error| Error::Invalid(format!("TENSOR_DEVICE: {error}")))
    }

    /// Returns whether the device computes on host threads, in host memory. It then reads inputs and
    /// parameters where they are, in any layout.
    pub(crate) fn is_host(self) -> bool {
        self.kind == DeviceKind::Cpu
    }

    /// Returns the device's backend, or an error if this build has none for it.
    pub(crate) fn get_runtime(self) -> Result<&'static dyn Runtime> {
        self.kind.find_runtime().ok_or_else(|| {
            let feature = self.kind.name();
            Error::Device(format!("`{self}` needs the feature `{feature}` of tensor-graph"))
        })
    }

    pub(crate) fn get_target(self) -> Result<Target> {
        Ok(self.get_runtime()?.get_target(self))
    }

    /// Returns `self`, or an error if this build has no backend for it.
    pub(crate) fn check_supported(self) -> Result<Self> {
        self.get_runtime().map(|_| self)
    }
}

const PRECISIONS: [(&str, Precision); 4] = [
    (":tf32", Precision::Tf32),
    (":bf16", Precision::Bf16),
    (":emulated_bf16", Precision::EmulatedBf16),
    (":int8", Precision::Int8),
];

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let with_precision = PRECISIONS
            .iter()
            .find_map(|&(name, precision)| Some((text.strip_suffix(name)?, precision)));
        let (processor, precision) = with_precision.unwrap_or((text, Precision::Exact));
        if processor == "auto" {
            return Ok(Self::auto().precision(precision));
        }
        let (name, index) = processor.split_once(':').unwrap_or((processor, "0"));
        let kind = DeviceKind::ALL.into_iter().find(|kind| kind.name() == name);
        let device =
            kind.zip(index.parse().ok()).map(|(kind, index)| Self { kind, index, precision });
        // There is one host, so it takes no index.
        device.filter(|device| !device.is_host() || name == processor).ok_or_else(|| {
            let examples =
                "such as `auto`, `cpu`, `cpu:int8`, `wgpu`, `cuda`, `cuda:tf32` or `cuda:1:bf16`";
            Error::Invalid(format!("`{text}` is not a device, {examples}"))
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let precision = PRECISIONS
            .iter()
            .find(|(_, candidate)| *candidate == self.precision)
            .map_or("", |(name, _)| name);
        match self.is_host() {
            true => write!(f, "{}{precision}", self.kind.name()),
            false => write!(f, "{}:{}{precision}", self.kind.name(), self.index),
        }
    }
}
