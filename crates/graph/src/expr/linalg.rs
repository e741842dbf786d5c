//! Linear algebra on the matrices in the last two axes.

use tensor_core::DType::{C128, F64, I64};

use crate::error::ensure;
use crate::ir::LinalgOp;
use crate::{Dim, Dims, Expr, Result, keep};

/// Linear algebra on the last two axes. It requires the feature `linalg`.
///
/// `solve`, `inverse`, the determinants, `eig`, `eigh` and `svd` also accept complex matrices.
impl Expr<'_> {
    /// Solves `self.matmul(x) = b` for `x`, where `b` is a vector or matrices. Leading axes
    /// broadcast. A singular matrix fails the run.
    #[track_caller]
    pub fn solve(self, b: Self) -> Self {
        self.define_solve_op("solve", b, |a, b| Ok(a.apply_linalg(LinalgOp::Solve, &[b])))
    }

    /// Solves like [`solve`](Self::solve), but a singular or non-finite matrix gives NaN and gets
    /// no gradient, so one invalid matrix does not fail the whole batch.
    #[track_caller]
    #[doc(alias = "solve_ex")]
    pub fn solve_or_nan(self, b: Self) -> Self {
        self.define_solve_op("solve_or_nan", b, |a, b| {
            a.map_valid_matrices(a.log_abs_det().is_finite(), |a| {
                a.apply_linalg(LinalgOp::Solve, &[b])
            })
        })
    }

    /// Solves a system with the lower triangle. A zero on the diagonal gives infinities or NaN.
    #[track_caller]
    #[doc(alias = "solve_triangular")]
    pub fn solve_lower(self, b: Self) -> Self {
        self.define_solve_op(
            "solve_lower",
            b,
            |a, b| Ok(a.apply_linalg(LinalgOp::SolveLower, &[b])),
        )
    }

    /// Solves a system with the upper triangle. A zero on the diagonal gives infinities or NaN.
    #[track_caller]
    pub fn solve_upper(self, b: Self) -> Self {
        self.define_solve_op(
            "solve_upper",
            b,
            |a, b| Ok(a.apply_linalg(LinalgOp::SolveUpper, &[b])),
        )
    }

    /// Solves `a.matmul(x) = b`, where `self` is the [`cholesky`](Self::cholesky) factor of `a`.
    #[track_caller]
    #[doc(alias = "cho_solve")]
    pub fn cholesky_solve(self, b: Self) -> Self {
        self.define_solve_op("cholesky_solve", b, |l, b| Ok(l.t().solve_upper(l.solve_lower(b))))
    }

    /// Computes the inverse. A singular matrix fails the run.
    #[track_caller]
    #[doc(alias = "inv")]
    pub fn inverse(self) -> Self {
        self.graph.define("inverse", || Ok(self.solve(self.identity_like()?)))
    }

    /// Computes the pseudo-inverse, with the cutoff of [`tensor_ops::linalg::pinv`]. The
    /// derivatives assume a constant rank.
    #[track_caller]
    pub fn pinv(self) -> Self {
        self.apply_linalg(LinalgOp::Pinv, &[])
    }

    /// Computes the minimum-norm least-squares solution of `self.matmul(x) = b`, via
    /// [`pinv`](Self::pinv).
    #[track_caller]
    pub fn lstsq(self, b: Self) -> Self {
        self.graph.define("lstsq", || {
            let (expected, actual) = (self.dtype()?, b.dtype()?);
            ensure!(expected == actual, "`b` must have dtype {expected}, got {actual}");
            self.with_f32_upcast(|a| Ok(a.pinv().matmul(b.upcast_half())))
        })
    }

    /// Computes the determinant. Its gradient at a singular matrix fails the run, unless the size
    /// is 2 or 3.
    #[track_caller]
    pub fn det(self) -> Self {
        if !self.is_complex() {
            return self.apply_linalg(LinalgOp::Det, &[]);
        }
        self.graph.define("det", || Ok(self.compute_complex_log_det()?.exp().cast(self.dtype()?)))
    }

    /// Computes the logarithm of the determinant's magnitude.
    #[track_caller]
    pub fn log_abs_det(self) -> Self {
        self.graph.define("log_abs_det", || match self.is_complex() {
            true => Ok(self.compute_complex_log_det()?.real().cast(self.dtype()?.real())),
            false => Ok(self.apply_linalg(LinalgOp::LogDet, &[])),
        })
    }

    /// Computes the determinant as `[sign, log_abs_det]`, without overflow. The sign of a complex
    /// determinant has magnitude 1. A singular matrix gives 0 and `-inf`.
    #[track_caller]
    pub fn slogdet(self) -> [Self; 2] {
        let sign = self.graph.define("slogdet", || {
            if !self.is_complex() {
                let lu = self.stop_gradient().cast(F64).apply_linalg(LinalgOp::Lu, &[]);
                return Ok(lu.index(-2, -1).sign().prod(-1).cast(self.require_float_dtype()?));
            }
            let log_det = self.compute_complex_log_det()?;
            let phase = log_det.imag().cos().complex(log_det.imag().sin());
            Ok(log_det.real().equal(f64::NEG_INFINITY).select(0.0, phase).cast(self.dtype()?))
        });
        [sign, self.graph.define("slogdet", || Ok(self.log_abs_det()))]
    }

    /// Computes the LU decomposition `[p, l, u]` of real square matrices, with partial pivoting:
    /// `self` is `p.matmul(l).matmul(u)`, as in SciPy, and `l` has a unit diagonal. The derivatives
    /// require a nonsingular matrix.
    #[track_caller]
    pub fn lu(self) -> [Self; 3] {
        let (g, n) = (self.graph, self.dim(-1));
        let parts = g.try_define("lu", || {
            let (dtype, matrix) = (self.require_square_matrices()?.dtype()?, self.upcast_half());
            let packed = matrix.apply_linalg(LinalgOp::Lu, &[]);
            let factors = packed.narrow(-2, 0, n).cast(dtype);
            let permutation = packed.index(-2, n).cast(I64).one_hot(dtype, n).t();
            Ok([permutation, factors.tril(-1) + self.identity_like()?, factors.triu(0)])
        });
        parts.unwrap_or_else(|error| [g.create_poisoned_expr(error); 3])
    }

    /// Computes the lower triangular `l` with `l.matmul(l.t())` equal to this symmetric matrix. A
    /// matrix that is not positive definite fails the run. The two triangles are averaged, so the
    /// gradient is symmetric, as in PyTorch.
    #[track_caller]
    pub fn cholesky(self) -> Self {
        self.graph
            .define("cholesky", || Ok(self.symmetrize().apply_linalg(LinalgOp::Cholesky, &[])))
    }

    /// Factors like [`cholesky`](Self::cholesky), but a matrix that is not positive definite gives
    /// NaN and gets no gradient.
    #[track_caller]
    #[doc(alias = "cholesky_ex")]
    pub fn cholesky_or_nan(self) -> Self {
        self.graph.define("cholesky_or_nan", || {
            let is_definite =
                self.symmetrize().apply_linalg(LinalgOp::IsDefinite, &[]).greater(0.0);
            self.symmetrize()
                .map_valid_matrices(is_definite, |a| a.apply_linalg(LinalgOp::Cholesky, &[]))
        })
    }

    /// Computes the reduced QR decomposition `[q, r]`: `q` has `min(m, n)` orthonormal columns, and
    /// `r` is upper triangular. The derivatives require the first `min(m, n)` columns to be
    /// independent.
    #[track_caller]
    pub fn qr(self) -> [Self; 2] {
        let (m, n) = (self.dim(-2), self.dim(-1));
        let min_dim = m.min(n);
        let packed = self
            .graph
            .define("qr", || Ok(self.narrow(-1, 0, min_dim).apply_linalg(LinalgOp::Qr, &[])));
        let (q, r) = (packed.narrow(-2, 0, m), packed.narrow(-2, m, min_dim).t());
        let rest = || q.t().matmul(self.narrow(-1, min_dim, n - min_dim));
        [q, if min_dim == n { r } else { self.graph.concat([r, rest()], -1) }]
    }

    /// Computes the reduced SVD `[u, s, vt]`, with `(u * s.unsqueeze(-2)).matmul(vt)` equal to
    /// `self` and the `min(m, n)` singular values in descending order. A non-finite matrix gives
    /// NaN. For a complex matrix, `vt` is the conjugate transpose of the right vectors, and the
    /// largest element of each left vector is real and positive.
    ///
    /// Where singular values repeat, a gradient exists if it flows only through the values, or only
    /// through a function of the vectors that is independent of their choice, such as
    /// `u.matmul(vt)`. Other derivatives that involve those vectors are NaN.
    #[track_caller]
    pub fn svd(self) -> [Self; 3] {
        let (m, n) = (self.dim(-2), self.dim(-1));
        if !self.is_complex() {
            let packed = self.apply_linalg(LinalgOp::Svd, &[]);
            return [packed.narrow(-2, 0, m), packed.index(-2, m), packed.narrow(-2, m + 1, n).t()];
        }
        let packed = self.graph.define("svd", || {
            Ok(self.stack_complex_rows().apply_linalg(LinalgOp::ComplexSvd, &[]))
        });
        let [u, v] =
            [(0.into(), m), (m + 1, n)].map(|(start, len)| packed.read_complex_rows(start, len));
        let phases = u.compute_canonical_phases();
        [u * phases, packed.index(-2, m), (v * phases).adjoint()]
    }

    /// Computes the eigenvalues of this symmetric matrix in ascending order, and the eigenvectors
    /// as columns. The two triangles are averaged, and a non-finite matrix gives NaN. Repeated
    /// eigenvalues affect the derivatives as in [`svd`](Self::svd).
    ///
    /// A complex matrix is Hermitian, and the largest element of each of its eigenvectors is real
    /// and positive.
    #[track_caller]
    pub fn eigh(self) -> [Self; 2] {
        if self.is_complex() {
            let packed = self.graph.define("eigh", || {
                let matrix = self.require_square_matrices()?.symmetrize();
                Ok(matrix.stack_complex_rows().apply_linalg(LinalgOp::ComplexEigh, &[]))
            });
            let vectors = packed.read_complex_rows(Dim::ONE, self.dim(-1));
            return [packed.index(-2, 0), vectors * vectors.compute_canonical_phases()];
        }
        let packed =
            self.graph.define("eigh", || Ok(self.symmetrize().apply_linalg(LinalgOp::Eigh, &[])));
        [packed.index(-2, 0), packed.narrow(-2, 1, self.dim(-1))]
    }

    /// Computes the complex eigenvalues of general square matrices, sorted by real part and then by
    /// imaginary part, and the right eigenvectors as columns. Each has norm 1, and its largest
    /// element is real and positive. A non-finite matrix gives NaN.
    ///
    /// The derivatives require a diagonalizable matrix, and those of the vectors also require
    /// distinct eigenvalues.
    #[track_caller]
    #[doc(alias = "eigvals")]
    pub fn eig(self) -> [Self; 2] {
        let packed = self.graph.define("eig", || {
            let matrix = self.require_square_matrices()?.upcast_half();
            Ok(match matrix.is_complex() {
                true => matrix.stack_complex_rows().apply_linalg(LinalgOp::ComplexEig, &[]),
                false => matrix.apply_linalg(LinalgOp::Eig, &[]),
            })
        });
        let vectors = packed.read_complex_rows(Dim::ONE, self.dim(-1));
        let scales = vectors.compute_canonical_phases() / vectors.norm(2.0, keep(-2)).complex(0.0);
        [packed.read_complex_rows(0.into(), Dim::ONE).squeeze(-2), vectors * scales]
    }

    /// Returns `len` complex rows from `start` of a packed result.
    fn read_complex_rows(self, start: Dim, len: Dim) -> Self {
        self.narrow(-2, start, len).complex(self.narrow(-2, self.dim(-2) / 2 + start, len))
    }

    /// Returns a row of the unit factors that make the largest element of each column real and
    /// positive. A function of such columns does not depend on the kernel's choice of phase, as the
    /// gradient rules require.
    fn compute_canonical_phases(self) -> Self {
        self.gather(-2, self.abs().argmax(keep(-2))).sign().conj()
    }

    /// Returns a logarithm of the determinant of complex matrices, as c128.
    fn compute_complex_log_det(self) -> Result<Self> {
        let rows = self.require_square_matrices()?.cast(C128).stack_complex_rows();
        Ok(rows
            .apply_linalg(LinalgOp::ComplexLogDet, &[])
            .unstack_complex_rows()
            .squeeze(-1)
            .squeeze(-1))
    }

    fn require_square_matrices(self) -> Result<Self> {
        let shape = self.shape()?;
        let is_square = shape.len() >= 2 && self.dim(-2) == self.dim(-1);
        ensure!(is_square, "`self` must be square matrices [.., n, n], got shape {shape}");
        Ok(self)
    }

    fn symmetrize(self) -> Self {
        self * 0.5 + self.adjoint() * 0.5
    }

    fn identity_like(self) -> Result<Self> {
        Ok(self.graph.eye(self.dtype()?, self.dim(-1)))
    }

    /// Applies `function` to each valid matrix. Invalid ones are replaced by the identity and give
    /// NaN.
    fn map_valid_matrices(
        self,
        is_valid_matrix: Self,
        function: impl FnOnce(Self) -> Self,
    ) -> Result<Self> {
        let is_valid_matrix = is_valid_matrix.unsqueeze(-1).unsqueeze(-1);
        Ok(is_valid_matrix
            .select(function(is_valid_matrix.select(self, self.identity_like()?)), f64::NAN))
    }

    /// Defines a solve op. `solve` receives `self` and `b` as matrices with the same batch axes.
    #[track_caller]
    fn define_solve_op(
        self,
        op: &'static str,
        b: Self,
        solve: impl FnOnce(Self, Self) -> Result<Self>,
    ) -> Self {
        self.graph.define(op, || {
            let rhs = if b.rank()? == 1 { b.unsqueeze(1) } else { b };
            let (left, right) = (self.shape()?, rhs.shape()?);
            ensure!(left.len() >= 2, "`self` must be matrices [.., m, n], got shape {left}");
            ensure!(right.len() >= 2, "`b` must be a vector or matrices, got shape {right}");
            let ([rows, columns], rhs_rows) = ([-2, -1].map(|axis| self.dim(axis)), rhs.dim(-2));
            ensure!(
                !rows.is_provably_unequal(columns),
                "`self` must be square, got shape {left}; `lstsq` takes other matrices"
            );
            ensure!(
                !rows.is_provably_unequal(rhs_rows),
                "`b` must have {rows} rows, as `self` {left} has, got shape {}; for a batch of \
                 vectors, use `b.unsqueeze(-1)`",
                b.shape()?
            );
            let leading = |shape: &Dims| Dims::from(&shape[..shape.len() - 2]);
            let batch = leading(&left).broadcast(&leading(&right))?;
            let batched =
                |x: Self, shape: &Dims| x.try_broadcast(&shape.splice(0..shape.len() - 2, &batch));
            let x = solve(batched(self, &left)?, batched(rhs, &right)?)?;
            Ok(if b.rank()? == 1 { x.squeeze(-1) } else { x })
        })
    }
}
