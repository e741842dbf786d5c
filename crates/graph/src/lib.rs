//! Expression graphs, differentiated symbolically and compiled for CPUs and GPUs.
//!
//! A model is written once, as [`Expr`]essions in a [`Graph`]. Its gradients and its optimizer's
//! [`Update`] are more nodes of that graph, and a [`Program`] runs them all on [`Params`].
//!
//! ```
//! use tensor_graph::prelude::*;
//!
//! // Fits the slope of a line through the origin.
//! let mut params = Params::new();
//! let slope = params.add("slope", F64, [1], Init::Zeros)?;
//! let g = Graph::new();
//! let [x, y] = ["x", "y"].map(|name| g.input(name, F64, shape!["n"]));
//! let loss = (g.parameter(&slope) * x).mse(y);
//! let update = Sgd::new(0.1).minimize(loss, &mut params)?;
//! let mut runner = g.program([loss]).with(update).compile()?.runner();
//!
//! let x = Tensor::from_vec(vec![1.0, 2.0, 3.0], [3])?;
//! let y = x.mul(0.5)?;
//! for _ in 0..20 {
//!     runner.step(&mut params, [("x", &x), ("y", &y)])?;
//! }
//! assert!((params.value("slope")?.item::<f64>()? - 0.5).abs() < 1e-9);
//! # Ok::<(), tensor_graph::Error>(())
//! ```
//!
//! The [`prelude`] has all that most programs need, tensors included. [`nn`] has the layers,
//! [`loss`] the losses, [`solver`] the optimizers and [`data`] the data loader.
//! The features `cuda` and `wgpu` run on GPUs, `linalg` adds linear algebra, `solvers` equation
//! solvers and `fft` Fourier transforms, `jit` compiles long loops over small tensors to machine code,
//! `pretrained` has model architectures, and `mpi` enables distributed training.

mod backend;
mod error;
mod expr;
mod interpret;
#[doc(hidden)]
pub mod ir;
mod optimize;
mod origin;
mod params;
mod plan;
#[cfg(feature = "pretrained")]
pub mod pretrained;
mod program;
#[cfg(feature = "solvers")]
mod solvers;
mod train;
mod transform;

pub use backend::{Device, DeviceTensor, Precision, RunInput};
pub use error::{Error, Result};
#[expect(deprecated, reason = "it is still public")]
pub use expr::CustomResults;
pub use expr::{
    Attention, CustomOp, Expr, Extent, Graph, Operand, Scan, Sliding, Update, WhileLoop,
};
pub use expr::{Border, Interpolation, Rotary, Sparse, Taper};
pub use expr::{ExprTree, TypedScan, TypedWhileLoop};
#[doc(hidden)]
pub use expr::{decompose, unwrap_custom_op, wrap_custom_op};
pub use ir::{Dim, Dims, Param, Type};
pub use origin::Origin;
pub use params::{ParamKind, Params};
pub use program::{GradientCheck, Memory, NO_INPUTS, Plan, Profile, Program, ProgramBuilder};
pub use program::{Queue, Runner, TensorFormulas, Traced, petgraph_0_8};
#[cfg(feature = "solvers")]
pub use solvers::{
    Crossing, EulerMaruyama, LinearSolver, NonlinearSolver, OdeMethod, OdeSolution, OdeSolver,
};
pub use tensor_ops::{Axes, Padding, ScatterMode, keep};
pub use tensor_ops::{set_threads, threads};
#[cfg(feature = "mpi")]
pub use train::World;
pub use train::data::{Batch, BatchIter, Batches};
pub use train::{data, loss, metrics, nn, optimizer as solver};
pub use transform::Vmap;
pub use {tensor_core, tensor_ops};

/// The most commonly used items: `use tensor_graph::prelude::*;`.
pub mod prelude {
    pub use tensor_core::DType::{
        self, BF16, Bool, C64, C128, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
    };
    pub use tensor_core::{Init, Rng, Scheme, Shape, Tensor, TensorView, TensorViewMut, c64, c128};
    pub use tensor_ops::{SparseMatrix, TensorOps};

    #[expect(deprecated, reason = "it is still public")]
    pub use crate::CustomResults;
    pub use crate::ExprTree;
    pub use crate::loss::{CrossEntropy, Ctc, Loss};
    pub use crate::nn::{
        BatchNorm, Conv1d, Conv2d, Conv3d, Dropout, Embedding, GroupNorm, Gru, KeyValueCache,
        Layer, LayerNorm, Linear, Lora, Lstm, Mode, MultiheadAttention, Residual, RmsNorm, Rnn,
        Sampler, Sequential, Spec,
    };
    pub use crate::train::optimizer::{
        AdaGrad, Adam, BarzilaiBorwein, Gradients, Lbfgs, RmsProp, Sgd, Solver, schedule,
    };
    pub use crate::{
        Attention, Batches, CustomOp, Device, DeviceTensor, Dim, Dims, Expr, GradientCheck, Graph,
        NO_INPUTS, Padding, Param, ParamKind, Params, Program, RunInput, Runner, ScatterMode,
        Sliding, Type, Update, keep, shape,
    };
    pub use crate::{Border, Interpolation, Precision, Rotary, Sparse, Taper, TensorFormulas};
    #[cfg(feature = "solvers")]
    pub use crate::{Crossing, EulerMaruyama, LinearSolver, NonlinearSolver, OdeMethod, OdeSolver};
}
