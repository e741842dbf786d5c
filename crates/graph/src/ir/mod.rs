//! The graph IR, for the compiler and for `tensor-io`. It is not a stable API.

mod attention;
mod bitwise_eq;
mod body;
mod collective;
mod custom;
mod dim;
mod dynamic_dim;
mod infer;
mod names;
mod node;
mod op;
mod primitives;
mod text;
mod traversal;
mod value_check;
mod verify;

pub use attention::{AttentionConfig, AttentionOperands, Causality};
pub use bitwise_eq::BitwiseEq;
pub(crate) use body::create_iteration_limit_error;
pub use body::{Body, LoopKind};
pub use collective::{AllReduceMean, ProcessGroup};
pub use custom::CustomKernel;
pub(crate) use dim::RetainedDims;
pub use dim::{Dim, Dims};
pub(crate) use dynamic_dim::{read_dim_size, validate_dim_size};
pub(crate) use infer::{infer_node_type, infer_type, validate_shape};
pub use names::Param;
pub(crate) use names::RandomKey;
pub use node::{IrGraph, Node, NodeId, Operands, Type};
pub use op::{AxisList, Distribution, Family, Op};
pub use tensor_ops::kernel::{BinaryOp, CompareOp, Fourier, LinalgOp, ReduceOp, UnaryOp, Window};
pub(crate) use text::format_attributes;
pub(crate) use traversal::{collect_postorder, collect_reachable};
pub(crate) use value_check::ValueCheck;
pub(crate) use verify::verify_graph;
