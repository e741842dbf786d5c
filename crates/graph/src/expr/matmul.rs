//! Matmul and other tensor contractions.

use tensor_core::DType::{BF16, F16, F32, F64, I32, I64, U8};
use tensor_core::Position;
use tensor_ops::kernel::{EinsumOperand, einsum};

use crate::error::ensure;
use crate::ir::{LinalgOp, Op, ReduceOp};
use crate::{Dim, Dims, Error, Expr, Graph, Result, keep, shape};

/// Matmul and other contractions.
impl<'g> Expr<'g> {
    /// Multiplies matrices in the last two axes, broadcasting the others. A vector is treated as a
    /// row on the left and as a column on the right, as in NumPy.
    #[track_caller]
    #[doc(alias = "mm", alias = "bmm", alias = "gemm")]
    pub fn matmul(self, other: Self) -> Self {
        self.graph.define("matmul", || {
            let (a, b) = (self.shape()?, other.shape()?);
            let is_valid = !b.is_empty() && a.last() == Some(&b[b.len().saturating_sub(2)]);
            ensure!(
                is_valid,
                "cannot multiply shapes {a} and {b}: expected [.., m, k] and [.., k, n]"
            );
            let last = a.len() - 1;
            if b.len() <= 2 {
                // One matmul with the batch folded into its rows is faster than a batched matmul.
                let rows = self.reshape(shape![Dims::from(&a[..last]).count(), a[last]]);
                let columns = other.reshape(shape![b[0], Dims::from(&b[1..]).count()]);
                let product = rows.apply_op(Op::MatMul, &[columns])?;
                return Ok(product.reshape(a.splice(last..last + 1, &b[1..])));
            }
            if last == 0 {
                return Ok(self.unsqueeze(0).matmul(other).squeeze(-2));
            }
            let batch = Dims::from(&a[..last - 1]).broadcast(&b[..b.len() - 2].into())?;
            let batched =
                |x: Self, shape: &Dims| x.try_broadcast(&shape.splice(0..shape.len() - 2, &batch));
            batched(self, &a)?.apply_op(Op::MatMul, &[batched(other, &b)?])
        })
    }

    /// Multiplies each group of consecutive rows of `[m, k]` by its own matrix of
    /// `weights [groups, k, n]`, giving `[m, n]`. The integer `group_sizes [groups]` are run-time
    /// values, so new sizes need no new plan. Rows after the last group give zeros, and a negative
    /// size or a total above `m` fails the run.
    ///
    /// The matrices of empty groups are not read, even if they are quantized or memory-mapped.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let weights = g.constant(&Tensor::from_vec(vec![10.0, 20.0, 30.0], [3, 1, 1])?);
    /// let group_sizes = g.constant(&Tensor::from_vec(vec![2_i64, 0, 1], [3])?);
    /// let products = g.ones(F64, [3, 1]).grouped_matmul(weights, group_sizes);
    /// assert_eq!(products.value()?.to_vec::<f64>()?, [10.0, 10.0, 30.0]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "ragged_dot", alias = "grouped_mm")]
    pub fn grouped_matmul(self, weights: Self, group_sizes: Self) -> Self {
        self.graph.define("grouped_matmul", || {
            let (x, w, sizes) = (self.shape()?, weights.shape()?, group_sizes.ty()?);
            ensure!(
                x.len() == 2 && w.len() == 3 && x[1] == w[1],
                "cannot multiply shapes {x} and {w}: expected [m, k] and [groups, k, n]"
            );
            ensure!(
                sizes.dtype.is_integer() && sizes.shape[..] == w[..1],
                "`group_sizes` must have one integer per matrix of `weights` {w}, got {sizes}"
            );
            self.apply_op(Op::GroupedMatMul, &[weights, group_sizes.cast(I64)])
        })
    }

    /// Computes the inner product of two vectors, in the dtype of a [`sum`](Self::sum).
    #[track_caller]
    pub fn dot(self, other: Self) -> Self {
        self.graph.define("dot", || {
            let (a, b) = (self.shape()?, other.shape()?);
            ensure!(
                a.len() == 1 && a == b,
                "`self` and `other` must be two vectors of equal length, got shapes {a} and {b}"
            );
            match self.dtype()? {
                // Half-precision elementwise products may overflow even if their sum does not.
                F16 | BF16 => Ok(self.matmul(other)),
                // Integers are promoted first, as their products would wrap too.
                dtype if dtype == other.dtype()? => Ok((self
                    .promote_for_reduction(ReduceOp::Sum)?
                    * other.promote_for_reduction(ReduceOp::Sum)?)
                .sum(0)),
                _ => Ok((self * other).sum(0)),
            }
        })
    }

    /// Computes the outer product. The result's shape is the concatenation of both shapes.
    #[track_caller]
    pub fn outer(self, other: Self) -> Self {
        self.graph
            .define("outer", || Ok((0..other.rank()?).fold(self, |x, _| x.unsqueeze(-1)) * other))
    }

    /// Contracts `axes` with `other_axes` of `other`. The remaining axes of `self` come first.
    #[track_caller]
    pub fn tensordot<P: Position>(self, other: Self, axes: &[P], other_axes: &[P]) -> Self {
        self.graph.define("tensordot", || {
            let rows = |x: Self, axes: &[P]| -> Result<(Self, Dims)> {
                let axes =
                    axes.iter().map(|&a| Ok(x.shape_and_axis(a)?.1)).collect::<Result<Vec<_>>>()?;
                Ok((x.merge_axes_to_end(&axes)?.0, axes.iter().map(|&axis| x.dim(axis)).collect()))
            };
            let ((a, contracted), (b, other_contracted)) =
                (rows(self, axes)?, rows(other, other_axes)?);
            ensure!(
                contracted == other_contracted,
                "`axes` have sizes {contracted}, but `other_axes` have {other_contracted}"
            );
            let [left, right] = [a.shape()?, b.shape()?].map(|s| Dims::from(&s[..s.len() - 1]));
            let columns = b.reshape(shape![right.count(), contracted.count()]).t();
            Ok(a.matmul(columns).reshape(right.splice(0..0, &left)))
        })
    }

    /// Computes the sum of the diagonal of the last two axes.
    #[track_caller]
    pub fn trace(self) -> Self {
        self.diagonal(0).sum(-1)
    }

    /// Computes the cross product of vectors along the last axis, which must have size 3.
    #[track_caller]
    pub fn cross(self, other: Self) -> Self {
        self.graph.define("cross", || {
            let (a, b) = (self.shape()?, other.shape()?);
            let is_valid = [self, other].iter().all(|x| x.dim(-1).fixed() == Some(3));
            ensure!(
                is_valid,
                "the last axes of `self` and `other` must have size 3, got shapes {a} and {b}"
            );
            let term = |i: usize, j: usize| self.index(-1, i) * other.index(-1, j);
            Ok(self.graph.stack([(1, 2), (2, 0), (0, 1)].map(|(i, j)| term(i, j) - term(j, i)), -1))
        })
    }

    /// Applies the linear algebra primitive `op` to these matrices and any right-hand sides `rhs`.
    #[doc(hidden)]
    #[track_caller]
    pub fn apply_linalg(self, op: LinalgOp, rhs: &[Self]) -> Self {
        self.graph.define(op.name(), || self.apply_op(Op::Linalg(op), rhs))
    }
}

impl Expr<'_> {
    /// Multiplies quantized u8 or i8 values by the quantized matrix `other` exactly, giving i32.
    /// `zero_points` are subtracted first: per row of `self` and per column of `other`, or per
    /// tensor.
    #[doc(hidden)]
    #[track_caller]
    pub fn integer_matmul(self, other: Self, zero_points: [Self; 2]) -> Self {
        self.graph.define("integer_matmul", || {
            let (shape, last) = self.shape_and_axis(-1)?;
            let rows = Dims::from(&shape[..last]);
            // The kernel converts floats while it packs them, which saves a pass.
            let floats =
                self.match_op(&Op::Cast).filter(|[x]| x.dtype().is_ok_and(|dtype| dtype == F32));
            let quantized = floats
                .filter(|_| self.dtype().is_ok_and(|dtype| dtype == U8))
                .map_or(self, |[x]| x);
            let row_zero_points = zero_points[0].cast(I32).broadcast_to(&rows).flatten(0);
            let column_zero_points = zero_points[1].cast(I32).broadcast_to([other.dim(-1)]);
            let product = (quantized.reshape([rows.count(), shape[last]]))
                .apply_op(Op::IntegerMatMul, &[other, row_zero_points, column_zero_points])?;
            Ok(product.reshape(shape.with_dim(last, other.dim(-1))))
        })
    }
}

impl Graph {
    /// Computes an Einstein summation in NumPy's notation, such as `"bij,bjk->bik"`, with ellipses,
    /// repeated labels and implicit results.
    #[track_caller]
    pub fn einsum<'g>(&'g self, equation: &str, operands: impl AsRef<[Expr<'g>]>) -> Expr<'g> {
        self.define("einsum", || match operands.as_ref() {
            // Upcast, or each intermediate contraction would be rounded to half precision.
            all @ [first, _, _, ..] if all.iter().all(|x| x.dtype().ok() == first.dtype().ok()) => {
                let upcast: Vec<_> = all.iter().map(|x| x.upcast_half()).collect();
                Ok(einsum(equation, &upcast)?.cast(first.dtype()?))
            }
            all => einsum(equation, all),
        })
    }
}

#[doc(hidden)]
impl EinsumOperand for Expr<'_> {
    type Size = Dim;
    type Error = Error;

    fn axis_sizes(&self) -> Result<Vec<Dim>> {
        Ok(self.shape()?.to_vec())
    }

    fn reshape_to(&self, lengths: &[Dim]) -> Result<Self> {
        Ok(self.reshape(lengths))
    }

    fn permute_axes(&self, axes: &[usize]) -> Result<Self> {
        Ok(self.permute(axes))
    }

    fn main_diagonal(&self) -> Result<Self> {
        Ok(self.diagonal(0))
    }

    fn sum_over_axes(&self, axes: &[usize]) -> Result<Self> {
        Ok(self.sum(axes).cast(self.dtype()?))
    }

    fn batched_matmul(&self, other: &Self) -> Result<Self> {
        let (one, a, b) = (Dim::from(1), self.shape()?, other.shape()?);
        // Elementwise forms can fuse with adjacent ops, and process the whole batch at once.
        Ok(match self.dtype()? {
            _ if a[2] == one => *self * *other,
            F32 | F64 if a[1] == one && b[2] == one => (*self * other.t()).sum(keep(2)),
            _ => self.matmul(*other),
        })
    }
}
