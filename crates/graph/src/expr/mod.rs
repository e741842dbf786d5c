//! Graph construction. Each op validates its operands, simplifies, and deduplicates equal nodes.

mod associative_scan;
mod attention;
mod closure;
mod complex;
mod composite;
mod construct;
mod control;
mod conv3d;
mod conv_options;
mod conv_pool;
mod custom;
mod custom_results;
mod custom_vjp;
mod dct;
mod decompose;
mod distributions;
mod dynamic_shape;
mod dynamic_slice;
mod eager;
mod elementwise;
mod expm;
mod formula;
mod fourier;
mod graph;
mod half_precision;
mod handle;
mod import_export;
mod index;
mod interpolation;
mod leaves;
#[cfg(feature = "linalg")]
mod linalg;
mod matmul;
mod mode;
mod moments;
mod movement;
mod neighbors;
mod norm;
mod operand;
mod order_statistics;
mod query;
mod reduce;
mod resample;
mod results;
mod rewrite;
mod scan;
mod segment;
mod signal;
mod sparse;
mod special;
mod state_updates;
mod text;
mod traced_function;
mod tree;
mod typed_control;
mod update;

pub use attention::{Attention, Rotary};
pub(crate) use attention::{DecomposedAttention, KvCacheOperands, build_masked_attention};
pub(crate) use closure::{Closure, Tracer};
pub use control::WhileLoop;
pub use conv_options::{Extent, Sliding};
pub use custom::{CustomOp, unwrap_custom_op, wrap_custom_op};
#[expect(deprecated, reason = "it is still public")]
pub use custom_results::CustomResults;
pub use decompose::decompose;
pub(crate) use decompose::decompose_results;
pub(crate) use eager::EagerState;
pub use graph::Graph;
pub(crate) use graph::{NodeStore, Scope};
pub(crate) use half_precision::get_epsilon;
pub use handle::Expr;
pub use interpolation::{Border, Interpolation};
pub use mode::Mode;
pub(crate) use moments::BatchStatistics;
pub use operand::Operand;
pub(crate) use rewrite::{RewriteCandidate, RewriteRules};
pub(crate) use scan::LoopControl;
pub use scan::Scan;
pub use signal::Taper;
pub use sparse::Sparse;
pub(crate) use text::{infix_symbol, is_broadcast_alignment, is_reduction_squeeze};
pub(crate) use traced_function::TracedFunction;
pub use tree::ExprTree;
pub use typed_control::{TypedScan, TypedWhileLoop};
pub(crate) use update::TrainedPass;
pub use update::Update;
#[cfg(feature = "solvers")]
pub(crate) use {
    complex::split_complex_values, control::format_value_types, tree::check_same_structure,
    tree::replace_leaves,
};
