//! Sparse-dense matrix multiplication.

use std::ops::{AddAssign, Mul};

use tensor_core::{DType, Element, Error, Result, Tensor, TensorView};

use super::SparseMatrix;
use crate::api::CowTensor;
use crate::kernel::{create_with_kernel, index_add};
use crate::threads::parallel_for_each_chunk;
use crate::{Operand, TensorOps};

/// Approximate number of multiplications per task.
const MULTIPLIES_PER_TASK: usize = 1 << 15;

impl SparseMatrix {
    /// Multiplies by `x`, a dense vector or matrix of the same dtype.
    ///
    /// # Errors
    /// If the dtype or shape of `x` does not match this matrix, or allocation fails.
    #[doc(alias("spmm", "spmv"))]
    pub fn matmul(&self, x: impl Operand) -> Result<Tensor> {
        self.matmul_view(
            &x.to_operand_value().coerce_to_dtype("matmul", self.values.dtype())?.view(),
        )
    }

    fn matmul_view(&self, x: &TensorView) -> Result<Tensor> {
        if !matches!(x.rank(), 1 | 2) || x.shape()[0] != self.shape[1] {
            let reason =
                "`x` must be a vector or matrix with one row per column of the sparse matrix";
            return Err(Error::shape("matmul", reason, &[&self.shape, x.shape()]));
        }
        let (dtype, shape) = (x.dtype(), [&self.shape[..1], &x.shape()[1..]].concat());
        if !matches!(dtype, DType::F32 | DType::F64) {
            let entry_values = self.values.reshape(&[self.values.len(), 1][..x.rank()])?;
            let updates = x.take(0, &self.columns)?.mul(entry_values)?;
            return create_with_kernel(dtype, &shape, |out| {
                index_add(&updates.view(), 0, &self.rows.view(), out)
            });
        }
        let (x, mut out) =
            (CowTensor::from_view(x).into_contiguous(dtype)?, Tensor::zeros(dtype, shape)?);
        match dtype {
            DType::F32 => {
                self.matmul_into_slice::<f32>(x.view().as_slice()?, out.as_slice_mut()?)?
            }
            _ => self.matmul_into_slice::<f64>(x.view().as_slice()?, out.as_slice_mut()?)?,
        }
        Ok(out)
    }

    /// Overwrites `out` with `self × x`. Each task computes a block of complete rows.
    fn matmul_into_slice<T: Element + Mul<Output = T> + AddAssign>(
        &self,
        x: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let (rows, columns) = (self.rows.as_slice::<i64>()?, self.columns.as_slice::<i64>()?);
        let (values, width) = (self.values.as_slice::<T>()?, out.len() / self.shape[0].max(1));
        let rows_per_task =
            self.shape[0].div_ceil((rows.len().saturating_mul(width) / MULTIPLIES_PER_TASK).max(1));
        parallel_for_each_chunk(out, (rows_per_task * width).max(1), |task, out| {
            let first_row = task * rows_per_task;
            let [mut start, end] = [first_row, first_row + rows_per_task]
                .map(|row| rows.partition_point(|&entry_row| entry_row < row as i64));
            out.fill(T::default());
            for row_entries in rows[start..end].chunk_by(|a, b| a == b) {
                let sums = &mut out[(row_entries[0] as usize - first_row) * width..][..width];
                let entries = columns[start..][..row_entries.len()].iter().zip(&values[start..]);
                if let [sum] = sums {
                    entries.for_each(|(&column, &value)| *sum += value * x[column as usize]);
                } else {
                    for (&column, &value) in entries {
                        let row = &x[column as usize * width..];
                        sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += value * x);
                    }
                }
                start += row_entries.len();
            }
        });
        Ok(())
    }
}
