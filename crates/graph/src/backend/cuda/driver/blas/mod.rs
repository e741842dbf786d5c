//! Matmuls with cuBLASLt. It is column-major, so the call computes `cᵀ = bᵀ aᵀ`.

mod descriptors;

use cudarc::cublaslt::sys::cublasLtMatmulAlgo_t as Algorithm;
use tensor_core::DType;

use self::descriptors::{Descriptors, Handle};
use super::autotune::{Problem, select_algorithm};
use super::{Address, Gpu, Stream};
use crate::Result;
use crate::backend::cuda::native::{LoadedCall, NativeCall};

/// The largest alignment that any algorithm requires.
const MAX_ALIGNMENT: Address = 16;

/// The memory layout of a batch of matrices. Strides are in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatrixLayout {
    pub(crate) dtype: DType,
    /// The row count, or the column count if `transposed`. Each has `inner_dim` contiguous
    /// elements.
    pub(crate) outer_dim: usize,
    pub(crate) inner_dim: usize,
    pub(crate) leading_dim: usize,
    pub(crate) batch_stride: usize,
    pub(crate) transposed: bool,
}

impl MatrixLayout {
    /// Returns the alignment in bytes of each row, if the first one is at `address`.
    fn compute_alignment(&self, address: Address) -> u32 {
        let strides = ((self.leading_dim | self.batch_stride) * self.dtype.size()) as Address;
        1 << (address | strides | MAX_ALIGNMENT).trailing_zeros()
    }

    /// Returns the element count from the first to the last element of `batches` matrices.
    fn compute_span(&self, batches: usize) -> usize {
        (batches - 1) * self.batch_stride + (self.outer_dim - 1) * self.leading_dim + self.inner_dim
    }
}

/// A term that is added to the product before it is rounded. It has the output's dtype.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Addend {
    /// A contiguous vector, which is added to each row.
    Bias,
    Matrix(MatrixLayout),
}

/// The operands are lhs, rhs, the addend if there is one, the output and a workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CublasLtMatmul {
    pub(crate) lhs: MatrixLayout,
    pub(crate) rhs: MatrixLayout,
    /// Neither the addend nor the output is transposed.
    pub(crate) addend: Option<Addend>,
    pub(crate) output: MatrixLayout,
    pub(crate) batches: usize,
    pub(crate) tf32: bool,
    pub(crate) workspace_bytes: usize,
}

impl NativeCall for CublasLtMatmul {
    fn name(&self) -> &'static str {
        "cuBLASLt"
    }

    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        operand_bytes[..operand_bytes.len() - 1].iter().sum()
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        matches!(self.addend, Some(Addend::Matrix(_))) && [output, input] == [3, 2]
    }

    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>> {
        let (handle, Self { lhs, rhs, output, batches, .. }) = (Handle::get_or_create(gpu)?, *self);
        let describe = |matrix: MatrixLayout| (matrix.dtype, matrix.compute_span(batches));
        let addend = self.addend.map(|addend| match addend {
            Addend::Bias => (output.dtype, output.inner_dim),
            Addend::Matrix(matrix) => describe(matrix),
        });
        let k = if lhs.transposed { lhs.outer_dim } else { lhs.inner_dim };
        let problem = Problem {
            description: format!("{self:?}, cuBLASLt {}", handle.query_version()),
            multiply_adds: (batches * output.outer_dim * output.inner_dim).saturating_mul(k),
            operands: [lhs, rhs]
                .map(describe)
                .into_iter()
                .chain(addend)
                .chain([describe(output)])
                .collect(),
            workspace_bytes: self.workspace_bytes,
        };
        let algorithms = Descriptors::new(handle, self, &ALIGNED_ADDRESSES)?.list_algorithms()?;
        let load = |index: usize| {
            Some(LoadedMatmul { matmul: *self, handle, algorithm: algorithms[index] })
        };
        let call = select_algorithm(gpu, &problem, algorithms.len(), load)?;
        Ok(Box::new(call.expect("`list_algorithms` returns at least one algorithm")))
    }
}

/// Placeholders for the operands' addresses, which heuristics need only for their alignment.
const ALIGNED_ADDRESSES: [Address; 5] = [256; 5];

impl CublasLtMatmul {
    /// Returns the address and layout of cuBLASLt's matrices A, B, C and D, for `D = A B + beta C`.
    fn select_matrices(&self, operands: &[Address]) -> [(Address, MatrixLayout); 4] {
        let d = (operands[operands.len() - 2], self.output);
        let c =
            if let Some(Addend::Matrix(matrix)) = self.addend { (operands[2], matrix) } else { d };
        [(operands[1], self.rhs), (operands[0], self.lhs), c, d]
    }
}

#[derive(Debug)]
struct LoadedMatmul {
    matmul: CublasLtMatmul,
    handle: &'static Handle,
    /// The algorithm for aligned operands.
    algorithm: Algorithm,
}

impl LoadedCall for LoadedMatmul {
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()> {
        let Self { matmul, handle, .. } = self;
        let descriptors = Descriptors::new(handle, matmul, operands)?;
        let is_aligned = operands.iter().all(|address| address.is_multiple_of(MAX_ALIGNMENT));
        let algorithm = if is_aligned { self.algorithm } else { descriptors.list_algorithms()?[0] };
        // SAFETY: the caller guarantees valid `operands`.
        unsafe { descriptors.launch_matmul(stream, &algorithm) }
    }
}
