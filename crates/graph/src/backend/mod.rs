//! Device backends, which lower an IR graph to kernels and execute them.

mod bindings;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod device_tensor;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod inspect;
mod lower;
mod pipeline;
mod run_io;
mod runtime;
mod timings;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::{Encoding, Layout, Shape};

pub(crate) use self::bindings::{BindingIndices, ParamsRef};
pub(crate) use self::cpu::{PackedWeights, compute_negative_stride_offset};
pub use self::device::{Device, Precision};
pub use self::device_tensor::DeviceTensor;
#[cfg(test)]
pub(crate) use self::pipeline::optimize_graph;
pub use self::run_io::RunInput;
pub(crate) use self::run_io::{InputValue, OutputLocation, RunOutputs};
use self::runtime::Runtime;
pub(crate) use self::runtime::{Executable, Executor, Recorder, RunArguments};
pub(crate) use self::timings::NestedTimings;
use crate::Result;
use crate::ir::{self, IrGraph};
use crate::optimize::OptimizeOptions;

/// A node with a concrete shape.
type Node = ir::Node<Shape>;

/// Which tensors of a run are not plain contiguous memory, and which approximations are allowed.
#[derive(Debug, Default)]
pub(crate) struct StorageOptions {
    /// The stored form of the parameters that are quantized or file-backed.
    pub(crate) encoded: FxHashMap<Arc<str>, Encoding>,
    /// The inputs that are strided views.
    pub(crate) strided: FxHashMap<Arc<str>, Layout>,
    /// Whether convolutions may use Winograd's method.
    pub(crate) fast_convolutions: bool,
    pub(crate) precision: Precision,
    /// For each argument of a nested plan, whether it is f32 data upcast from bf16.
    pub(crate) upcast_from_bf16: Vec<bool>,
}

/// Runs the passes on symbolic dimensions.
pub(crate) type OptimizeFn<'a> = dyn Fn() -> Result<IrGraph> + 'a;

/// The inputs of compilation other than the IR graph.
pub(crate) struct CompileRequest<'a> {
    #[cfg_attr(
        not(any(feature = "cuda", feature = "wgpu")),
        expect(dead_code, reason = "only GPU backends read it")
    )]
    pub(crate) device: Device,
    pub(crate) dim_values: &'a [(&'a str, usize)],
    pub(crate) options: &'a OptimizeOptions,
    /// Returns the graph that is cached for `options`, or else calls its argument.
    pub(crate) get_or_optimize: &'a dyn Fn(&OptimizeFn<'_>) -> Result<Arc<IrGraph>>,
    pub(crate) storage: StorageOptions,
    pub(crate) binding_indices: BindingIndices<'a>,
    /// The maximum arena size in bytes.
    pub(crate) budget: Option<usize>,
    pub(crate) packed: &'a PackedWeights,
}

pub(crate) struct CompiledProgram {
    pub(crate) executable: Box<dyn Executable>,
    /// An estimate of the memory that only `executable` references.
    pub(crate) retained_bytes: usize,
}

/// Returns the number of elements of `node`, saturating on overflow.
fn element_count(node: &Node) -> usize {
    node.shape.element_count().unwrap_or(usize::MAX)
}

fn byte_count(node: &Node) -> usize {
    element_count(node).saturating_mul(node.dtype.size())
}
