//! Kernels that write into a caller-provided output. This is an unstable API for `tensor-graph`.

#![allow(clippy::missing_errors_doc, reason = "all fail on invalid dtypes or shapes")]

mod arg_reduce;
mod block;
mod complex;
mod copy;
mod cumulative;
mod dtypes;
mod elementwise;
mod elimination;
mod index;
mod integer;
mod matmul;
mod partition;
mod reduce;
mod resample;
mod search;
mod sort;
mod tiles;
mod unfold;

pub use arg_reduce::{arg_reduce, argsort};
pub(crate) use block::main_diagonal;
pub use complex::complex_from_parts;
pub(crate) use copy::{cast, create_with_kernel};
pub use copy::{concat, copy, fill};
pub use cumulative::cumulative_reduce;
pub(crate) use dtypes::require_supported_dtype;
pub use elementwise::{binary, compare, select, unary};
pub use elimination::{AugmentedMatrix, ElementArithmetic};
pub(crate) use index::{PREFETCH_DISTANCE, prefetch_indexed_row};
pub use index::{ScatterMode, gather, index_add, scatter, take};
pub use index::{check_indices, scatter_needs_f64};
pub use matmul::matmul_any_dtype;
pub use reduce::reduce;
pub use resample::{Tap, resample_u8};
pub use search::search_sorted;
pub(crate) use sort::sort_rows;
pub use unfold::{fold, unfold};

pub use crate::attention::{
    Attention, AttentionOptions, CachedAttention, Dropout, MIX_MULTIPLIERS, mix_bits,
};
pub use crate::conv::{
    ConvOptions, Convolution, MaxPool, MaxPoolMode, PackFilters, WeightGrad, Window,
};
pub use crate::conv::{
    conv, conv_input_grad, conv_weight_grad, max_pool, max_pool_gather, max_pool_scatter,
};
pub use crate::einsum::{EinsumOperand, einsum};
pub use crate::environment::check_environment;
pub use crate::formula::{Formula, FormulaOperand};
pub use crate::fourier::{Fourier, fourier};
pub use crate::gemm::{
    IntegerMatmulKernel, MatmulKernel, PackInt8Rhs, PackRhs, SmallMatmul, compute_group_rows,
    grouped_matmul, grouped_matmul_weight_grad, integer_matmul, matmul,
};
#[cfg(feature = "linalg")]
pub use crate::linalg::batch::linalg;
pub use crate::math::{GELU_CUBIC, GELU_LINEAR};
pub use crate::op::{BinaryOp, CompareOp, LinalgOp, ReduceOp, UnaryOp};
pub use crate::prepared::{MemoryFormat, PreparedKernel, partition_range};
pub use crate::quantized::{Rounding, dequantize_rows, low_precision_matmul};
pub use crate::region::{
    Access, AffineMap, AxisSet, ElementwiseOp, PreparedRegion, Region, StepKind, Value,
};
pub use crate::simd::SimdIsa;
pub use crate::sparse::conjugate_gradients;
#[cfg(feature = "linalg")]
pub use crate::sparse::sparse_solve;
pub use crate::threads::{
    MAX_THREADS, current_thread_budget, parallel_for, set_default_threads, simulate_critical_path,
    with_pool_client, with_scratch_ptr, with_thread_budget,
};
