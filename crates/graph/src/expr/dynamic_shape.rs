//! Data-dependent dimensions, and the ops whose result shapes have them.

use tensor_core::DType::{Bool, I64};

use crate::error::ensure;
use crate::ir::{Op, validate_dim_size};
use crate::{Dim, Dims, Expr, Result, ScatterMode, shape};

/// Ops with data-dependent result shapes. Such a size is an ordinary symbolic dimension.
impl Expr<'_> {
    /// Converts this single integer to a dimension. A program computes it first, and then plans the
    /// nodes that depend on it. A negative value fails the run.
    ///
    /// It is computed outside all loops and branches, so it cannot depend on a loop's carries or
    /// rows, or on a `vmap` argument. Its dependencies run even if they are in a branch that is not
    /// taken.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let frames = g.input("durations", I64, shape!["n"]).sum(..).to_dim()?;
    /// let mut runner = g.program([g.arange(F32, frames)]).compile()?.runner();
    /// let durations = Tensor::from_vec(vec![2_i64, 3], [2])?;
    /// assert_eq!(runner.run(&Params::new(), [("durations", &durations)])?[0].len(), 5);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// If this is poisoned, is not a single integer, or varies between loop iterations.
    #[track_caller]
    pub fn to_dim(self) -> Result<Dim> {
        let g = self.graph;
        g.try_define("to_dim", || {
            let ty = self.ty()?;
            let is_single = ty.dtype.is_integer() && ty.shape.count() == Dim::ONE;
            ensure!(is_single, "a dimension must be a single integer, got {ty}");
            let len = self.cast(I64).reshape(shape![]);
            ensure!(
                !len.depends_on_placeholder()?,
                "a dimension cannot depend on the arguments of a loop body or of `vmap`"
            );
            if g.eager.is_some() || len.as_splat().is_some() {
                return Ok(validate_dim_size(len.get_static_value()?)?.into());
            }
            let name = format!("len#{}", len.id()?);
            _ = len.apply_op(Op::BindDim(name.as_str().into()), &[])?;
            Ok(name.as_str().into())
        })
    }

    /// Returns the coordinates of the elements that are not zero, in row-major order:
    /// `[count, rank]`.
    #[track_caller]
    #[doc(alias = "argwhere")]
    pub fn nonzero(self) -> Self {
        let g = self.graph;
        g.define("nonzero", || {
            let (shape, indices) = (self.shape()?, self.cast(Bool).flatten(0).find_true_indices()?);
            let mut columns = vec![g.zeros(I64, shape![indices.dim(0), 0])];
            columns.extend((0..shape.len()).map(|axis| {
                let stride = Dims::from(&shape[axis + 1..]).count();
                (indices / stride.max(1) % shape[axis].max(1)).unsqueeze(1)
            }));
            Ok(g.concat(columns, 1))
        })
    }

    /// Selects the elements where `mask` is true, as NumPy's `x[mask]`. The bool `mask` covers the
    /// leading axes, which are replaced by one axis.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let x = g.constant(&Tensor::from_vec(vec![3.0, -1.0, 2.0], [3])?).variable();
    /// let positive = x.masked_select(x.greater(0.0));
    /// assert_eq!(positive.value()?.to_vec::<f64>()?, [3.0, 2.0]);
    /// assert_eq!(positive.mean(..).grad(x)?.value()?.to_vec::<f64>()?, [0.5, 0.0, 0.5]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn masked_select(self, mask: Self) -> Self {
        self.graph.define("masked_select", || {
            let (shape, ty) = (self.shape()?, mask.ty()?);
            let is_valid = ty.dtype == Bool && shape.starts_with(&ty.shape);
            ensure!(
                is_valid,
                "`mask` must be bools over the leading axes of shape {shape}, got {ty}"
            );
            let rows = self.reshape(shape.splice(0..ty.shape.len(), &[ty.shape.count()]));
            Ok(rows.take(0, mask.flatten(0).find_true_indices()?))
        })
    }

    /// Returns the distinct elements, sorted. All NaNs count as one, which is last. The gradient
    /// goes to the first of equal elements.
    #[track_caller]
    pub fn unique(self) -> Self {
        self.graph.define("unique", || Ok(self.compute_unique()?[0]))
    }

    /// Returns the [`unique`](Self::unique) values, and the count of each.
    #[track_caller]
    pub fn unique_counts(self) -> (Self, Self) {
        let part =
            |index: usize| self.graph.define("unique_counts", || Ok(self.compute_unique()?[index]));
        (part(0), part(2))
    }

    /// Returns the [`unique`](Self::unique) values, and the index of each element of `self` in
    /// them.
    #[track_caller]
    pub fn unique_inverse(self) -> (Self, Self) {
        let part = |index: usize| {
            self.graph.define("unique_inverse", || Ok(self.compute_unique()?[index]))
        };
        (part(0), part(1))
    }

    /// Returns the unique values, the inverse indices and the counts.
    fn compute_unique(self) -> Result<[Self; 3]> {
        let (g, flat) = (self.graph, self.flatten(0));
        let (order, len) = (flat.argsort(0), flat.dim(0));
        let (sorted, indices) = (flat.take(0, order), g.arange(I64, len));
        let before = sorted.take(0, (indices - 1).maximum(0));
        let starts = indices.equal(0) | (sorted.not_equal(before) & !before.is_nan());
        let (values, groups) = (sorted.masked_select(starts), starts.cast(I64).cumsum(0) - 1);
        let inverse = g.zeros(I64, [len]).scatter(0, order, groups, ScatterMode::Replace);
        let zeros = g.zeros(I64, values.shape()?);
        let counts = zeros.scatter(0, groups, g.scalar(I64, 1), ScatterMode::Add);
        Ok([values, inverse.reshape(self.shape()?), counts])
    }

    /// Returns the indices at which this bool vector is true.
    fn find_true_indices(self) -> Result<Self> {
        let (g, ones) = (self.graph, self.cast(I64));
        let count = ones.sum(..).to_dim()?;
        // False elements all scatter to one extra slot, which is then dropped.
        let (targets, indices) =
            (self.select(ones.cumsum(0) - 1, count), g.arange(I64, self.dim(0)));
        let all = g.zeros(I64, [count + 1]).scatter(0, targets, indices, ScatterMode::Replace);
        Ok(all.narrow(0, 0, count))
    }

    /// Returns whether this depends on a placeholder of a function that is being traced.
    #[doc(hidden)]
    pub fn depends_on_placeholder(self) -> Result<bool> {
        let ids = self.graph.collect_dependencies(&[self.id()?], |_| false);
        Ok(ids.into_iter().any(|id| matches!(self.graph.node(id).op, Op::Argument(_))))
    }

    /// Returns the value of a literal, or of a node of an eager graph.
    fn get_static_value(self) -> Result<i64> {
        let id = self.id()?;
        let eager_value =
            || self.graph.eager.as_ref()?.values.borrow().get(id)?.as_ref()?.to_scalar().ok();
        let value = self.as_splat().or_else(eager_value);
        let unknown = || {
            crate::Error::Invalid(
                "a data-dependent dimension cannot be evaluated inside a branch; compute it \
                 before `cond`"
                    .into(),
            )
        };
        value.map(|value| value.to()).ok_or_else(unknown)
    }
}
