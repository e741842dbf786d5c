//! Gather, scatter and other indexing ops.

use tensor_core::DType::{self, I64};
use tensor_core::Position;

use crate::error::ensure;
use crate::ir::{CompareOp, Op};
use crate::{Dim, Dims, Expr, Result, ScatterMode, shape};

/// Indexing. Indices may have any integer dtype. One that is negative or too large fails the run.
impl<'g> Expr<'g> {
    /// Selects `indices` along `axis`, which the axes of `indices` replace. An embedding lookup is
    /// `table.take(0, tokens)`.
    #[track_caller]
    #[doc(alias = "index_select", alias = "embedding")]
    pub fn take(self, axis: impl Position, indices: Self) -> Self {
        self.graph.define("take", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            let taken =
                self.apply_op(Op::Take { axis }, &[indices.cast_to_indices()?.flatten(0)])?;
            Ok(taken.reshape(shape.splice(axis..axis + 1, &indices.shape()?)))
        })
    }

    /// Gathers one element per index: along axis 1, `out[i][j] = x[i][indices[i][j]]`. `indices`
    /// has the same rank as `self`, and may be smaller along the other axes.
    #[track_caller]
    #[doc(alias = "take_along_axis", alias = "take_along_dim")]
    pub fn gather(self, axis: impl Position, indices: Self) -> Self {
        self.graph.define("gather", || {
            let axis = self.shape_and_axis(axis)?.1;
            self.crop_to_indices(indices, axis)?
                .apply_op(Op::Gather { axis }, &[indices.cast_to_indices()?])
        })
    }

    /// Returns a copy with `values` written where [`gather`](Self::gather) would read. `values`
    /// broadcasts to the shape of `indices`.
    #[track_caller]
    #[doc(alias = "put_along_axis", alias = "scatter_add")]
    pub fn scatter(
        self,
        axis: impl Position,
        indices: Self,
        values: Self,
        mode: ScatterMode,
    ) -> Self {
        let g = self.graph;
        g.define("scatter", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            let operands = [indices.cast_to_indices()?, values.broadcast_to(indices.shape()?)];
            let mut result = self
                .crop_to_indices(indices, axis)?
                .apply_op(Op::Scatter { axis, mode }, &operands)?;
            for other in (0..shape.len()).filter(|&other| indices.dim(other) != shape[other]) {
                let covered_len = result.dim(other);
                if other != axis {
                    let untouched =
                        (other + 1..shape.len()).fold(self, |x, a| x.narrow(a, 0, result.dim(a)));
                    result = g.concat(
                        [result, untouched.narrow(other, covered_len, shape[other] - covered_len)],
                        other,
                    );
                }
            }
            Ok(result)
        })
    }

    /// Gathers by coordinates. The last axis of `indices` holds a coordinate in the leading axes of
    /// `self`, and the other axes of `indices` replace those.
    #[track_caller]
    pub fn gather_nd(self, indices: Self) -> Self {
        self.graph.define("gather_nd", || {
            let (rows, flat_indices) = self.flatten_coordinates(indices)?;
            Ok(rows.take(0, flat_indices))
        })
    }

    /// Returns a copy with `values` written where [`gather_nd`](Self::gather_nd) would read.
    #[track_caller]
    pub fn scatter_nd(self, indices: Self, values: Self, mode: ScatterMode) -> Self {
        self.graph.define("scatter_nd", || {
            let (rows, flat_indices) = self.flatten_coordinates(indices)?;
            let (index_shape, row) = (flat_indices.shape()?, Dims::from(&rows.shape()?[1..]));
            let flat = shape![index_shape.count(), row.count()];
            let values = values.broadcast_to(row.splice(0..0, &index_shape)).reshape(&flat);
            let flat_indices = flat_indices.reshape(flat.with_dim(1, 1)).broadcast_to(&flat);
            let table = rows.reshape(flat.with_dim(0, rows.dim(0)));
            Ok(table.scatter(0, flat_indices, values, mode).reshape(self.shape()?))
        })
    }

    /// Appends an axis of size `classes`, with 1 at each index and 0 elsewhere.
    #[track_caller]
    pub fn one_hot(self, dtype: DType, classes: impl Into<Dim>) -> Self {
        let g = self.graph;
        g.define("one_hot", || {
            let classes = classes.into();
            let hot = self.check_index_bounds(classes).unsqueeze(-1).equal(g.arange(I64, classes));
            Ok(hot.cast(dtype))
        })
    }

    /// Returns the elements `[i, i + offset]` of the last two axes.
    #[track_caller]
    pub fn diagonal(self, offset: isize) -> Self {
        self.graph.define("diagonal", || {
            let (shape, axis) = self.shape_and_axis(-2)?;
            let (rows, columns) = (shape[axis], shape[axis + 1]);
            let (down, right) = ((-Dim::from(offset)).max(0), Dim::from(offset).max(0));
            let len = (rows - down).min(columns - right).max(0);
            let flat_indices =
                self.graph.arange(I64, len) * (columns + 1) + (down * columns + right);
            Ok(self.flatten(axis).take(axis, flat_indices))
        })
    }

    /// Zeroes the elements above diagonal `offset` of the last two axes.
    #[track_caller]
    pub fn tril(self, offset: impl Into<Dim>) -> Self {
        self.graph.define("tril", || self.mask_triangle(CompareOp::Le, offset.into()))
    }

    /// Zeroes the elements below diagonal `offset` of the last two axes.
    #[track_caller]
    pub fn triu(self, offset: impl Into<Dim>) -> Self {
        self.graph.define("triu", || self.mask_triangle(CompareOp::Ge, offset.into()))
    }

    fn mask_triangle(self, side: CompareOp, offset: Dim) -> Result<Self> {
        let (shape, axis) = self.shape_and_axis(-2)?;
        let [row, column] = [axis, axis + 1].map(|axis| self.graph.arange(I64, shape[axis]));
        Ok((column - row.unsqueeze(1)).compare(side, offset).select(self, 0))
    }

    pub(super) fn cast_to_indices(self) -> Result<Self> {
        let dtype = self.dtype()?;
        ensure!(dtype.is_integer(), "`indices` must be integers, got {dtype}");
        Ok(self.cast(I64))
    }

    /// Fails the run with the message of `check` if an element is true. Returns i64 zeros, which a result
    /// must depend on, or else the check is dead code.
    pub(crate) fn fail_if_true(self, check: crate::ir::ValueCheck) -> Self {
        self.graph.group(check.group_name(), || self.cast(I64).check_index_bounds(Dim::ONE))
    }

    /// Returns the same indices, with a run-time check that they are in `0..len`.
    pub(crate) fn check_index_bounds(self, len: Dim) -> Self {
        // Broadcast zeros use no memory, so the cost is independent of `len`.
        self.graph.zeros(I64, [len]).take(0, self) + self.cast(I64)
    }

    /// Crops `self` to the shape of `indices` on every axis except `axis`.
    fn crop_to_indices(self, indices: Self, axis: usize) -> Result<Self> {
        let (shape, covered) = (self.shape()?, indices.shape()?);
        let others = || (0..shape.len()).filter(|&other| other != axis);
        ensure!(
            shape.len() == covered.len(),
            "`indices` must have the rank of shape {shape}, got shape {covered}"
        );
        ensure!(
            !others().any(|a| (shape[a] - covered[a]).is_negative()),
            "`indices` must not exceed shape {shape} except on axis {axis}, got shape {covered}"
        );
        Ok(others().fold(self, |x, other| x.narrow(other, 0, covered[other])))
    }

    /// Merges the axes that `coordinates` address, and returns the result with the flat indices.
    fn flatten_coordinates(self, coordinates: Self) -> Result<(Self, Self)> {
        let (shape, (coordinate_shape, last)) = (self.shape()?, coordinates.shape_and_axis(-1)?);
        let coordinate_len = coordinate_shape[last]
            .fixed()
            .map_or(usize::MAX, |coordinate_len| coordinate_len as usize);
        ensure!(
            coordinate_shape[last].fixed().is_some(),
            "the last axis of `indices` must have a static size, got shape {coordinate_shape}"
        );
        ensure!(
            coordinate_len <= shape.len(),
            "the last axis of `indices` must have a size of at most the rank of shape {shape}, \
             got {coordinate_len}"
        );
        let first = self.graph.zeros(I64, &coordinate_shape[..last]);
        let flat_indices = (0..coordinate_len).fold(first, |position, axis| {
            position * shape[axis] + coordinates.index(-1, axis).check_index_bounds(shape[axis])
        });
        Ok((
            self.reshape(
                shape.splice(0..coordinate_len, &[Dims::from(&shape[..coordinate_len]).count()]),
            ),
            flat_indices,
        ))
    }
}
