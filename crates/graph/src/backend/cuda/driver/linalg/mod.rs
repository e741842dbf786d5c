//! Batched linear algebra in f64, with cuSOLVER, cuBLAS and the kernels of `kernels/linalg.cu`.

mod launch;
mod libraries;

use self::launch::Launcher;
use self::libraries::{CUBLAS_WORKSPACE_BYTES, Cublas, Cusolver, Handle};
use super::support_kernels::SupportKernels;
use super::{Address, Gpu, Stream};
use crate::backend::cuda::ALIGNMENT;
use crate::backend::cuda::native::{LoadedCall, NativeCall};
use crate::ir::LinalgOp::{self, *};
use crate::{Error, Result};

/// The batched routines are faster up to this size, for any number of matrices.
const MAX_SMALL_ROWS: usize = 64;
/// They are also faster for this many matrices, up to this size.
const MIN_LARGE_BATCH: usize = 16;
const MAX_BATCHED_ROWS: usize = 512;

/// The operands are those of `op`, the result and a workspace. All are contiguous.
///
/// `Det` and `LogDet` take the result of `Lu`. `Solve` and `Pinv` are not supported.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinalgCall {
    pub(crate) op: LinalgOp,
    pub(crate) matrix_count: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) rhs_columns: usize,
    pub(crate) is_in_loop: bool,
}

/// The parts of the workspace.
#[derive(Clone, Copy)]
enum Scratch {
    /// The column-major matrices that a routine overwrites.
    Matrices,
    /// One value for each column: row interchanges, Householder scales, or the spectrum.
    Vectors,
    /// The left and the transposed right singular vectors.
    U,
    Vt,
    /// An i32 for each matrix, which is nonzero if its routine has failed.
    Info,
    /// An i32 for each matrix, which is nonzero if it has a non-finite element.
    Flags,
    /// The lists of addresses that batched routines take.
    LhsAddresses,
    RhsAddresses,
    Library,
}

impl LinalgCall {
    /// Returns what is wrong with a matrix for which the call fails, or `None` if it cannot fail.
    pub(crate) fn describe_failure(&self) -> Option<&'static str> {
        match self.op {
            LuSolve | LuSolveTransposed => Some("is singular"),
            Cholesky => Some("is not positive definite"),
            Eigh | Svd => Some("did not converge"),
            _ => None,
        }
    }

    pub(crate) fn fits_i32_indices(&self) -> bool {
        let library_len =
            self.compute_scratch_sizes()[Scratch::Library as usize] / size_of::<f64>();
        [self.matrix_count, self.rows * self.rhs_columns, library_len]
            .iter()
            .all(|&len| i32::try_from(len).is_ok())
    }

    pub(crate) fn compute_workspace_bytes(&self) -> usize {
        self.compute_scratch_sizes().into_iter().fold(0, usize::saturating_add)
    }

    /// Returns the bytes of each [`Scratch`].
    fn compute_scratch_sizes(&self) -> [usize; 9] {
        let Self { op, matrix_count, rows, columns, rhs_columns, .. } = *self;
        let (matrix_len, rank) = (rows * columns, rows.min(columns));
        let copy_len = match op {
            SolveLower | SolveUpper | LuSolve | Det | LogDet => 0,
            LuSolveTransposed => rows * rhs_columns,
            _ => matrix_len,
        };
        let [u_len, vt_len] = if op == Svd { [matrix_len, rank * rank] } else { [0; 2] };
        // cuSOLVER reports its workspace's size only on a GPU, so this is an upper bound.
        let solver_len =
            if self.calls_unbatched_solver() { 6 * matrix_len + 512 * (rows + columns) } else { 0 };
        let mut lens = [copy_len, rank, u_len, vt_len, 1, 1, 1, 1, 0].map(|len| len * matrix_count);
        lens[Scratch::Library as usize] = solver_len + CUBLAS_WORKSPACE_BYTES / size_of::<f64>();
        lens.map(|len| len.saturating_mul(size_of::<f64>()).next_multiple_of(ALIGNMENT))
    }

    fn is_batched(&self) -> bool {
        self.rows
            <= if self.matrix_count < MIN_LARGE_BATCH { MAX_SMALL_ROWS } else { MAX_BATCHED_ROWS }
    }

    fn calls_unbatched_solver(&self) -> bool {
        match self.op {
            Qr | Eigh | Svd => true,
            Lu | Cholesky | IsDefinite => !self.is_batched(),
            _ => false,
        }
    }
}

impl NativeCall for LinalgCall {
    fn name(&self) -> &'static str {
        match self.op {
            Det | LogDet => "determinant",
            op if op.has_rhs() || (op == Lu && self.is_batched()) => "cuBLAS",
            _ => "cuSOLVER",
        }
    }

    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        operand_bytes[..operand_bytes.len() - 1].iter().sum()
    }

    /// The iterative routines synchronize. The other unbatched ones may add memory allocation nodes
    /// to a graph, which the body of a conditional node must not have.
    fn is_capturable(&self) -> bool {
        !(matches!(self.op, Eigh | Svd) || (self.is_in_loop && self.calls_unbatched_solver()))
    }

    fn create_error(&self, matrix_index: i64) -> Error {
        let name = if self.op.has_rhs() { "solve" } else { self.op.name() };
        let reason =
            format!("matrix {matrix_index} {}", self.describe_failure().unwrap_or_default());
        tensor_core::Error::invalid(name, reason).into()
    }

    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>> {
        Ok(Box::new(LoadedLinalg {
            call: *self,
            kernels: SupportKernels::get_or_load(gpu, include_str!("../../kernels/linalg.cu"))?,
            cublas: (self.name() == "cuBLAS")
                .then(|| Handle::<Cublas>::get_or_create(gpu))
                .transpose()?,
            cusolver: (self.name() == "cuSOLVER")
                .then(|| Handle::<Cusolver>::get_or_create(gpu))
                .transpose()?,
        }))
    }
}

#[derive(Debug)]
struct LoadedLinalg {
    call: LinalgCall,
    kernels: &'static SupportKernels,
    cublas: Option<&'static Handle<Cublas>>,
    cusolver: Option<&'static Handle<Cusolver>>,
}

impl LoadedCall for LoadedLinalg {
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()> {
        // SAFETY: the caller guarantees valid `operands`.
        unsafe { Launcher::new(self, stream, operands) }.launch_op()
    }
}
