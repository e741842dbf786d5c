//! The description of a device: all that the device-independent passes know about it.

use crate::ir::Node;

/// What a device can run, and how fast. Each backend provides one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Returns whether the device runs a node natively: a composite without its decomposition, or
    /// a half-precision op without an upcast to f32.
    pub(crate) has_kernel: fn(&Node) -> bool,
    /// Whether large f32 matmuls, convolutions and attention ops run in bf16.
    pub(crate) autocasts: bool,
    /// Whether a scatter-add accumulates its updates one by one, in their own dtype.
    pub(crate) has_sequential_scatter_add: bool,
    pub(crate) cost: CostModel,
}

/// The approximate speed of a device. Every time is in nanoseconds.
///
/// The figures are constants of a device class, not measurements, so that a plan and its rounding
/// do not vary between runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CostModel {
    /// The fixed cost of one kernel.
    pub(crate) launch_ns: usize,
    /// The rate at which a kernel reads or writes elements of 4 bytes.
    pub(crate) elements_per_ns: usize,
    /// The arithmetic rate of a matmul.
    pub(crate) multiply_adds_per_ns: usize,
    /// The fast memory in which one kernel can keep its values.
    pub(crate) local_memory_bytes: usize,
    /// The last-level cache, in which values stay between kernels.
    pub(crate) cache_bytes: usize,
    /// The maximum size of the values of a loop body that compiles to scalar code, which keeps them
    /// in registers. It is 0 if the backend has no scalar code.
    pub(crate) max_scalarized_elements: usize,
}

impl CostModel {
    /// Returns the size up to which a launch takes longer than moving the kernel's elements.
    pub(crate) fn launch_bound_elements(&self) -> usize {
        self.launch_ns * self.elements_per_ns
    }

    /// Returns the number of elements of 4 bytes that fit in the local memory.
    pub(crate) fn local_memory_elements(&self) -> usize {
        self.local_memory_bytes / size_of::<f32>()
    }

    /// Returns the time of a kernel that moves `elements` and computes `multiply_adds`, without
    /// its launch.
    pub(crate) fn estimate_time_ns(&self, elements: f64, multiply_adds: f64) -> f64 {
        elements / self.elements_per_ns as f64 + multiply_adds / self.multiply_adds_per_ns as f64
    }
}
