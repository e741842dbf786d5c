//! Instructions that read an encoded parameter in its stored form, one panel of rows at a time.

use std::ops::Range;

use tensor_core::{DType, EncodedTensor, Encoding, Error, Panel, Result};
use tensor_core::{Tensor, TensorView, TensorViewMut};
use tensor_ops::kernel::{self, MatmulKernel, PreparedKernel, Rounding};

use crate::backend::cpu::EncodedAccess;

/// Small enough that a decoded or copied panel is still in cache when it is used.
const PANEL_BYTES: usize = 2 << 20;

/// Executes `access`. `inputs` holds the other operands. The rows of `out` are contiguous.
pub(super) fn execute_encoded_access(
    name: &str,
    tensor: &EncodedTensor,
    access: EncodedAccess,
    inputs: &[TensorView<'_>],
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let weights = Weights { name, tensor, rows: 0..tensor.matrix_dims()[0], dtype: out.dtype() };
    match access {
        _ if out.is_empty() && access != EncodedAccess::Take => Ok(()),
        EncodedAccess::DecodeAll => weights.decode_all(out),
        EncodedAccess::Take => weights.gather_rows(&inputs[0], out),
        EncodedAccess::MatMul { transposed: true, rounding } => {
            weights.multiply_transposed(&inputs[0], rounding, out)
        }
        EncodedAccess::MatMul { transposed: false, rounding } => {
            weights.multiply(&inputs[0], rounding, out)
        }
        EncodedAccess::GroupedMatMul { transposed, rounding } => {
            let multiply =
                if transposed { Weights::multiply_transposed } else { Weights::multiply };
            let (row_count, matrix_rows) = (out.shape()[0], tensor.shape()[1]);
            let groups = kernel::compute_group_rows(&inputs[1], row_count)?;
            for (group, rows) in groups.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
                let matrix =
                    Weights { rows: group * matrix_rows..(group + 1) * matrix_rows, ..weights };
                let x = inputs[0].narrow(0, rows.start, rows.len())?;
                multiply(
                    &matrix,
                    &x,
                    rounding,
                    &mut out.reborrow().narrow(0, rows.start, rows.len())?,
                )?;
            }
            let end = groups.last().map_or(0, |rows| rows.end);
            out.reborrow().narrow(0, end, row_count - end)?.fill(0)
        }
    }
}

struct Weights<'a> {
    name: &'a str,
    tensor: &'a EncodedTensor,
    /// The rows of `tensor` that form the matrix.
    rows: Range<usize>,
    /// The parameter's dtype, which may differ from the stored dtype.
    dtype: DType,
}

impl Weights<'_> {
    fn decode_all(&self, out: &mut TensorViewMut<'_>) -> Result<()> {
        let purpose = "to be fully decoded for an op other than a plain matmul or embedding";
        self.check_resident_limit(out.len() * self.dtype.size(), purpose)?;
        let mut out = out.reborrow().reshape(self.tensor.matrix_dims())?;
        self.for_each_panel(|rows, panel| {
            decode_panel(panel, &mut out.reborrow().narrow(0, rows.start, rows.len())?)
        })
    }

    fn gather_rows(&self, indices: &TensorView<'_>, out: &mut TensorViewMut<'_>) -> Result<()> {
        let len = self.tensor.matrix_dims()[0];
        self.check_resident_limit(self.tensor.row_bytes(), "for one row")?;
        for (output_row, index) in indices.iter::<i64>()?.enumerate() {
            let row = usize::try_from(index).ok().filter(|&row| row < len);
            let row = row.ok_or(Error::Index { op: "take", index, len })?;
            let mut out = out.reborrow().narrow(0, output_row, 1)?;
            self.tensor.with_rows(row..row + 1, |panel| decode_panel(panel, &mut out))?;
        }
        Ok(())
    }

    /// Computes `out = x Wᵀ`. Each panel produces a range of columns.
    fn multiply_transposed(
        &self,
        x: &TensorView<'_>,
        rounding: Rounding,
        out: &mut TensorViewMut<'_>,
    ) -> Result<()> {
        let has_direct_kernel =
            self.dtype == DType::F32 && self.tensor.encoding().dtype() != DType::F64;
        let multiply = |rows: Range<usize>, panel: Panel<'_>| {
            let mut out = out.reborrow().narrow(1, rows.start, rows.len())?;
            match panel {
                _ if has_direct_kernel => {
                    kernel::low_precision_matmul(x, &panel, rounding, &mut out)
                }
                panel => {
                    kernel::matmul(x, &self.decode_to_tensor(panel)?.view().t(), 0.0, &mut out)
                }
            }
        };
        let needs_no_decoding = self.tensor.resident_limit().is_none() && has_direct_kernel;
        self.for_each_panel_with_rows(
            if needs_no_decoding { usize::MAX } else { self.rows_per_panel()? },
            multiply,
        )
    }

    /// Computes `out = x W`. Each panel produces a partial sum.
    fn multiply(
        &self,
        x: &TensorView<'_>,
        rounding: Rounding,
        out: &mut TensorViewMut<'_>,
    ) -> Result<()> {
        out.fill(0)?;
        self.for_each_panel(|rows, panel| {
            let (x, panel) = (x.narrow(1, rows.start, rows.len())?, self.decode_to_tensor(panel)?);
            let matmul = MatmulKernel::new(self.dtype, x.layout(), panel.layout(), out.layout())
                .with_bf16_rounding(rounding >= Rounding::Bf16);
            let (matmul, sum) = (matmul.with_epilogue(Some(out.layout()), false), out.as_mut_ptr());
            // SAFETY: the kernel was prepared for these layouts, and its bias may alias its output.
            unsafe { matmul.run(&[x.as_ptr().cast_mut(), panel.as_ptr().cast_mut(), sum, sum]) };
            Ok(())
        })
    }

    fn decode_to_tensor(&self, panel: Panel<'_>) -> Result<Tensor> {
        let shape = match &panel {
            Panel::Dense(rows) => return rows.cast(self.dtype),
            Panel::Quantized(rows) => [rows.row_count(), rows.column_count()],
        };
        let mut decoded = Tensor::for_overwrite(self.dtype, shape)?;
        decode_panel(panel, &mut decoded.view_mut()?)?;
        Ok(decoded)
    }

    fn for_each_panel(
        &self,
        read: impl FnMut(Range<usize>, Panel<'_>) -> Result<()>,
    ) -> Result<()> {
        self.for_each_panel_with_rows(self.rows_per_panel()?, read)
    }

    fn for_each_panel_with_rows(
        &self,
        max_rows: usize,
        mut read: impl FnMut(Range<usize>, Panel<'_>) -> Result<()>,
    ) -> Result<()> {
        let (first, count) = (self.rows.start, self.rows.len());
        (0..count).step_by(max_rows).try_for_each(|start| {
            let rows = start..start + max_rows.min(count - start);
            self.tensor.with_rows(first + rows.start..first + rows.end, |panel| read(rows, panel))
        })
    }

    fn rows_per_panel(&self) -> Result<usize> {
        let decoded = (self.tensor.matrix_dims()[1] * self.dtype.size()).max(1);
        // A row can be resident three times: mapped, copied for alignment, and converted.
        let copies = if matches!(self.tensor.encoding(), Encoding::Dense(_)) { 2 } else { 1 };
        let resident = copies * self.tensor.row_bytes() + decoded;
        self.check_resident_limit(resident, "for one row")?;
        let allowed = self.tensor.resident_limit().unwrap_or(usize::MAX) / resident;
        Ok((PANEL_BYTES / decoded).clamp(1, allowed))
    }

    fn check_resident_limit(&self, bytes: usize, purpose: &str) -> Result<()> {
        let Some(limit) = self.tensor.resident_limit().filter(|&limit| limit < bytes) else {
            return Ok(());
        };
        let reason =
            format!("`{}` needs {bytes} bytes {purpose}, but the limit is {limit}", self.name);
        Err(Error::invalid("resident limit", reason))
    }
}

fn decode_panel(panel: Panel<'_>, out: &mut TensorViewMut<'_>) -> Result<()> {
    match panel {
        Panel::Dense(rows) => kernel::copy(&rows.view(), out),
        Panel::Quantized(rows) => {
            let row_indices =
                Tensor::from_vec((0..rows.row_count() as i64).collect(), [rows.row_count()])?;
            kernel::dequantize_rows(rows, &row_indices.view(), out)
        }
    }
}
