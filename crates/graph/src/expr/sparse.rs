//! Sparse matrices in COO format, stored as three vector expressions.

use tensor_core::DType::I64;
use tensor_ops::SparseMatrix;

use crate::error::ensure;
use crate::ir::{BitwiseEq, Op};
use crate::{Dim, Expr, Graph, Result, ScatterMode};

/// A sparse matrix of expressions in COO format: the row, column and value of each entry, in any
/// order. Duplicate entries are summed, and an index outside the matrix fails the run. Ops are
/// differentiable with respect to the values and the dense operands.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// // Each node of a graph sums the weighted features of its neighbours.
/// let g = Graph::new();
/// let [to, from] = ["to", "from"].map(|name| g.input(name, I64, shape!["edges"]));
/// let weights = g.input("weights", F32, shape!["edges"]);
/// let features = g.input("features", F32, shape!["nodes", 16]);
/// let adjacency = Sparse::from_triplets(["nodes", "nodes"], to, from, weights);
/// assert_eq!(adjacency.matmul(features).shape()?, shape!["nodes", 16]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sparse<'g> {
    shape: [Dim; 2],
    rows: Expr<'g>,
    columns: Expr<'g>,
    values: Expr<'g>,
}

impl Graph {
    /// Embeds `matrix` in the graph as a constant.
    #[track_caller]
    pub fn sparse(&self, matrix: &SparseMatrix) -> Sparse<'_> {
        let [rows, columns, values] =
            [matrix.rows(), matrix.columns(), matrix.values()].map(|x| self.constant(x));
        Sparse::from_triplets(matrix.shape(), rows, columns, values)
    }
}

impl<'g> Sparse<'g> {
    /// Creates a matrix from three vectors of equal length. `rows` and `columns` are integers.
    #[track_caller]
    #[doc(alias = "coo", alias = "sparse_coo_tensor")]
    pub fn from_triplets(
        shape: [impl Into<Dim>; 2],
        rows: Expr<'g>,
        columns: Expr<'g>,
        values: Expr<'g>,
    ) -> Self {
        let values = values.graph.define("sparse matrix", || {
            let [i, j, values_shape] = [
                rows.cast_to_indices()?.shape()?,
                columns.cast_to_indices()?.shape()?,
                values.shape()?,
            ];
            ensure!(
                values_shape.len() == 1 && i == values_shape && j == values_shape,
                "`rows`, `columns` and `values` must be vectors of equal length, got shapes \
                 {i}, {j} and {values_shape}"
            );
            Ok(values)
        });
        Self {
            shape: shape.map(Into::into),
            rows: rows.cast(I64),
            columns: columns.cast(I64),
            values,
        }
    }

    /// Creates a matrix from CSR format: row `i` has the entries
    /// `row_starts[i]..row_starts[i + 1]`. The run fails unless `row_starts` is non-decreasing from
    /// 0 to the number of entries.
    #[track_caller]
    pub fn from_csr(
        shape: [impl Into<Dim>; 2],
        row_starts: Expr<'g>,
        columns: Expr<'g>,
        values: Expr<'g>,
    ) -> Self {
        let (g, shape, count) = (values.graph, shape.map(Into::into), columns.dim(0));
        let rows = g.define("sparse matrix", || {
            let (starts, starts_shape) = (row_starts.cast_to_indices()?, row_starts.shape()?);
            let is_valid =
                starts_shape.len() == 1 && !starts_shape[0].is_provably_unequal(shape[0] + 1);
            ensure!(
                is_valid,
                "`row_starts` must be a vector of length {} (rows + 1), got shape {starts_shape}",
                shape[0] + 1
            );
            let starts = starts.reshape([shape[0] + 1]);
            let covers_all_entries = starts.index(0, 0).equal(0) & starts.index(0, -1).equal(count);
            let is_valid_csr = covers_all_entries & starts.diff(0).greater_equal(0).all(..);
            let started_rows =
                is_valid_csr.select(starts, -1).bincount(count + 1).narrow(0, 0, count).cumsum(0);
            Ok(started_rows - 1)
        });
        Self::from_triplets(shape, rows, columns, values)
    }

    /// Returns a matrix with the same sparsity pattern and other `values`, such as a parameter.
    #[track_caller]
    pub fn with_values(self, values: Expr<'g>) -> Self {
        Self::from_triplets(self.shape, self.rows, self.columns, values)
    }

    /// Returns the numbers of rows and of columns.
    pub fn shape(self) -> [Dim; 2] {
        self.shape
    }

    /// Returns the row of each entry, as i64.
    pub fn rows(self) -> Expr<'g> {
        self.rows
    }

    /// Returns the column of each entry, as i64.
    pub fn columns(self) -> Expr<'g> {
        self.columns
    }

    /// Returns the value of each entry.
    pub fn values(self) -> Expr<'g> {
        self.values
    }

    /// Returns the transpose, without copying.
    pub fn t(self) -> Self {
        Self {
            shape: [self.shape[1], self.shape[0]],
            rows: self.columns,
            columns: self.rows,
            ..self
        }
    }

    /// Converts to a dense matrix.
    #[track_caller]
    pub fn to_dense(self) -> Expr<'g> {
        let g = self.values.graph;
        g.define("to_dense", || {
            let coordinates = g.stack([self.rows, self.columns], -1);
            Ok(g.zeros(self.values.dtype()?, self.shape).scatter_nd(
                coordinates,
                self.values,
                ScatterMode::Add,
            ))
        })
    }

    /// Multiplies by the dense vector or matrix `x`.
    #[track_caller]
    pub fn matmul(self, x: Expr<'g>) -> Expr<'g> {
        x.graph.define("matmul", || {
            self.check_dense_operand(x, 1..=2)?;
            Ok((self.values.align_to_axis(x, 0) * x.take(0, self.columns))
                .segment_sum(self.rows, self.shape[0])
                .cast(x.dtype()?))
        })
    }

    /// Solves like [`SparseMatrix::conjugate_gradients`], whose errors fail the run. Each
    /// derivative runs at most one more solve, and stores no intermediate iterates.
    #[track_caller]
    pub fn conjugate_gradients(
        self,
        b: Expr<'g>,
        tolerance: f64,
        max_iterations: usize,
    ) -> Expr<'g> {
        b.graph.define("conjugate_gradients", || {
            self.check_dense_operand(b, 1..=1).and(self.t().check_dense_operand(b, 1..=1))?;
            let op = Op::ConjugateGradients { tolerance: BitwiseEq(tolerance), max_iterations };
            self.values.apply_op(op, &[b, self.rows, self.columns])
        })
    }

    /// Solves `self.matmul(x) = b` for a vector or matrix `b`, by a sparse LU factorization. It
    /// requires the feature `linalg`. A singular matrix fails the run.
    ///
    /// Each thread keeps its last factorization, so gradients and later solves with an equal matrix
    /// do not factorize again.
    #[cfg(feature = "linalg")]
    #[track_caller]
    #[doc(alias = "spsolve", alias = "splu")]
    pub fn solve(self, b: Expr<'g>) -> Expr<'g> {
        b.graph.define("solve", || self.solve_by_factorization(b, false))
    }

    /// Solves like [`solve`](Self::solve), by a sparse Cholesky factorization. The run fails unless
    /// the matrix, which has both triangles, is symmetric and positive definite.
    #[cfg(feature = "linalg")]
    #[track_caller]
    #[doc(alias = "cholesky_solve", alias = "cholmod")]
    pub fn solve_positive_definite(self, b: Expr<'g>) -> Expr<'g> {
        b.graph.define("solve_positive_definite", || self.solve_by_factorization(b, true))
    }

    #[cfg(feature = "linalg")]
    fn solve_by_factorization(self, b: Expr<'g>, is_positive_definite: bool) -> Result<Expr<'g>> {
        self.check_dense_operand(b, 1..=2).and(self.t().check_dense_operand(b, 1..=2))?;
        let op = Op::SparseSolve { is_positive_definite, is_transposed: false };
        self.values.apply_op(op, &[b, self.rows, self.columns])
    }

    fn check_dense_operand(
        self,
        x: Expr<'g>,
        ranks: std::ops::RangeInclusive<usize>,
    ) -> Result<()> {
        let ([height, width], shape) = (self.shape, x.shape()?);
        self.values.id()?;
        let is_valid = ranks.contains(&shape.len()) && shape[0] == width;
        ensure!(
            is_valid,
            "the dense operand of a {height} by {width} sparse matrix must have {width} \
             rows and a rank in {ranks:?}, got shape {shape}"
        );
        Ok(())
    }
}
