//! Expressions without operands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;
use tensor_core::{DType, Scalar, Tensor, c128};

use crate::error::ensure;
use crate::ir::{BitwiseEq, Distribution, Op, Type};
use crate::{Dim, Dims, Expr, Graph, Operand, Param, Result, shape};

impl Graph {
    /// Declares an input that each run supplies under `name`. The same name returns the same input.
    #[track_caller]
    #[doc(alias = "placeholder")]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Into<Dims>) -> Expr<'_> {
        self.define("input", || {
            ensure!(
                self.eager.is_none(),
                "cannot declare input `{name}` in an eager graph; use `constant`"
            );
            self.add_leaf(Op::Input(name.into()), dtype, shape)
        })
    }

    /// Declares a parameter, whose value each run reads from its [`Params`](crate::Params).
    #[track_caller]
    pub fn parameter(&self, param: &Param) -> Expr<'_> {
        if let Some(is_shared) = self.store().shared_parameter_flags.get(&param.name) {
            is_shared.store(true, Ordering::Relaxed);
        }
        let op = Op::Parameter(param.name.clone());
        self.define("parameter", || self.add_leaf(op, param.dtype(), param.shape()))
    }

    /// Declares a parameter, and sets `is_shared` if this graph also declares it, earlier or later,
    /// through [`parameter`](Self::parameter).
    pub(crate) fn declare_tracked_parameter(
        &self,
        param: &Param,
        is_shared: &Arc<AtomicBool>,
    ) -> Expr<'_> {
        let was_tracked = self.store_mut().shared_parameter_flags.remove(&param.name).is_some();
        let (node_count, node) = (self.node_count(), self.parameter(param));
        if !was_tracked && node.id().is_ok_and(|id| id < node_count) {
            is_shared.store(true, Ordering::Relaxed);
        }
        self.store_mut().shared_parameter_flags.insert(param.name.clone(), is_shared.clone());
        node
    }

    /// Embeds `value` in the graph as a constant.
    #[track_caller]
    pub fn constant(&self, value: &Tensor) -> Expr<'_> {
        self.define("constant", || {
            if value.len() == 1 {
                return self.add_splat(value.to_scalar()?, &value.shape().into());
            }
            let op = Op::Constant(BitwiseEq(Arc::new(value.contiguous()?)));
            self.add_leaf(op, value.dtype(), value.shape())
        })
    }

    /// Creates a rank-0 expression from a number or a [`Dim`].
    #[track_caller]
    pub fn scalar<'g>(&'g self, dtype: DType, value: impl Operand<'g>) -> Expr<'g> {
        self.full(dtype, shape![], value)
    }

    /// Broadcasts `value` to `shape`. The result uses no memory.
    #[track_caller]
    pub fn full<'g>(
        &'g self,
        dtype: DType,
        shape: impl Into<Dims>,
        value: impl Operand<'g>,
    ) -> Expr<'g> {
        self.define("full", || {
            Ok(self.operand_to_expr(value, dtype)?.cast(dtype).broadcast_to(shape))
        })
    }

    /// Creates an expression filled with zeros.
    #[track_caller]
    pub fn zeros(&self, dtype: DType, shape: impl Into<Dims>) -> Expr<'_> {
        self.full(dtype, shape, 0)
    }

    /// Creates an expression filled with ones.
    #[track_caller]
    pub fn ones(&self, dtype: DType, shape: impl Into<Dims>) -> Expr<'_> {
        self.full(dtype, shape, 1)
    }

    /// Returns the vector `0, 1, …, len - 1`.
    #[track_caller]
    #[doc(alias = "iota")]
    pub fn arange(&self, dtype: DType, len: impl Into<Dim>) -> Expr<'_> {
        self.define("arange", || self.add_leaf(Op::Iota, dtype, [len]))
    }

    /// Returns the identity matrix.
    #[track_caller]
    pub fn eye(&self, dtype: DType, len: impl Into<Dim>) -> Expr<'_> {
        let len = len.into();
        self.define("eye", || Ok(self.arange(DType::I64, len).one_hot(dtype, len)))
    }

    /// Samples uniformly from `[0, 1)`.
    ///
    /// Each call creates an independent node. Each step, each run and each eager graph draws new
    /// samples, from a sequence that the seed of the [`Params`](crate::Params) determines.
    /// [`run_seeded`](crate::Runner::run_seeded) repeats them.
    #[track_caller]
    #[doc(alias = "rand")]
    pub fn uniform(&self, dtype: DType, shape: impl Into<Dims>) -> Expr<'_> {
        self.define("uniform", || self.add_random_node(Distribution::Uniform, dtype, shape))
    }

    /// Samples the standard normal distribution. See [`uniform`](Self::uniform).
    #[track_caller]
    #[doc(alias = "randn")]
    pub fn normal(&self, dtype: DType, shape: impl Into<Dims>) -> Expr<'_> {
        self.define("normal", || self.add_random_node(Distribution::Normal, dtype, shape))
    }

    /// Samples 1 with probability `p`, and 0 otherwise. See [`uniform`](Self::uniform).
    #[track_caller]
    pub fn bernoulli(&self, dtype: DType, shape: impl Into<Dims>, p: f64) -> Expr<'_> {
        self.define("bernoulli", || {
            ensure!((0.0..=1.0).contains(&p), "`p` must be a probability in [0, 1], got {p}");
            self.add_random_node(Distribution::Bernoulli(BitwiseEq(p)), dtype, shape)
        })
    }

    pub(crate) fn add_random_node(
        &self,
        distribution: Distribution,
        dtype: DType,
        shape: impl Into<Dims>,
    ) -> Result<Expr<'_>> {
        self.add_leaf(
            Op::Random { distribution, stream: self.allocate_random_stream() },
            dtype,
            shape,
        )
    }

    fn add_leaf(&self, op: Op, dtype: DType, shape: impl Into<Dims>) -> Result<Expr<'_>> {
        self.add_op(op, &[], Some(Type::new(dtype, shape)))
    }

    /// Adds a splat of `value` in canonical form: a literal, reshaped and broadcast to `shape`.
    pub(crate) fn add_splat(&self, value: Scalar, shape: &Dims) -> Result<Expr<'_>> {
        if value.dtype().is_complex() {
            let c128 { re, im } = value.to();
            let part = |x: f64| self.add_splat(Scalar::from(x).cast(value.dtype().real()), shape);
            return part(re)?.apply_op(Op::Complex, &[part(im)?]);
        }
        let ty = |shape| Type { dtype: value.dtype(), shape };
        let mut x =
            self.intern_node(Op::Literal(BitwiseEq(value)), SmallVec::new(), ty(shape![]))?;
        if !shape.is_empty() {
            let ones = shape.iter().map(|_| Dim::ONE).collect();
            x = self.intern_node(Op::Reshape, SmallVec::from([x.id()?]), ty(ones))?;
        }
        if shape.iter().any(|&len| len != Dim::ONE) {
            x = self.intern_node(Op::Broadcast, SmallVec::from([x.id()?]), ty(shape.clone()))?;
        }
        Ok(x)
    }
}

impl<'g> Expr<'g> {
    /// Broadcasts `value` to this expression's dtype and shape.
    #[track_caller]
    pub fn full_like(self, value: impl Operand<'g>) -> Self {
        self.graph.define("full_like", || Ok(self.graph.full(self.dtype()?, self.shape()?, value)))
    }

    /// Returns zeros with this expression's dtype and shape.
    #[track_caller]
    pub fn zeros_like(self) -> Self {
        self.full_like(0)
    }
}
