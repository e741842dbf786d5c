//! Makes a doctest of each block of code in the README and the manual.

// Only the examples use this dependency.
#[cfg(feature = "plot")]
use plotters as _;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("data.md")]
struct Data;

#[cfg(doctest)]
#[doc = include_str!("formats.md")]
struct Formats;

#[cfg(all(doctest, feature = "pretrained-local"))]
#[doc = include_str!("generation.md")]
struct Generation;

#[cfg(doctest)]
#[doc = include_str!("gpu.md")]
struct Gpu;

#[cfg(doctest)]
#[doc = include_str!("graphs.md")]
struct Graphs;

#[cfg(doctest)]
#[doc = include_str!("large-models.md")]
struct LargeModels;

#[cfg(all(doctest, feature = "onnx"))]
#[doc = include_str!("onnx.md")]
struct Onnx;

#[cfg(all(doctest, feature = "pretrained-local"))]
#[doc = include_str!("pretrained.md")]
struct Pretrained;

#[cfg(doctest)]
#[doc = include_str!("quantization.md")]
struct Quantization;

#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("scaling.md")]
struct Scaling;

#[cfg(all(doctest, feature = "fft", feature = "linalg"))]
#[doc = include_str!("science.md")]
struct Science;

#[cfg(all(doctest, feature = "solvers"))]
#[doc = include_str!("solvers.md")]
struct Solvers;

#[cfg(doctest)]
#[doc = include_str!("tensors.md")]
struct Tensors;

#[cfg(doctest)]
#[doc = include_str!("training.md")]
struct Training;

#[cfg(doctest)]
#[doc = include_str!("tutorial.md")]
struct Tutorial;

#[cfg(doctest)]
#[doc = include_str!("wgpu.md")]
struct Wgpu;
