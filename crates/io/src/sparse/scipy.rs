//! SciPy's sparse `.npz`: NumPy's archive, with members named `format`, `shape`, `data` and so on.

use std::io::{Read, Seek, Write};

use tensor_core::{DType, Tensor};
use tensor_ops::{SparseMatrix, TensorOps};

use super::to_vector;
use crate::archive::Archive;
use crate::binary::npz::write_with_extra_members;
use crate::binary::zip_archive::open_zip;
use crate::error::{Error, Result, quote_truncated, with_tensor_context};
use crate::format::Format;

/// The npy encoding of the string `csr`, as NumPy writes it.
const CSR_FORMAT_NPY: &[u8] =
    b"\x93NUMPY\x01\x00\x38\x00{'descr': '|S3', 'fortran_order': False, 'shape': (), }\ncsr";

pub(super) fn read_matrix(source: impl Read + Seek) -> Result<SparseMatrix> {
    let mut zip = open_zip(source)?;
    let has_coords = zip.index_for_name("coords.npy").is_some();
    let mut read_member_bytes = |name: &str| {
        let missing =
            |_| Error::invalid(format!("not a SciPy sparse matrix: member `{name}` is missing"));
        let (mut member, mut bytes) =
            (zip.by_name(&format!("{name}.npy")).map_err(missing)?, Vec::new());
        member.read_to_end(&mut bytes)?;
        Ok::<_, Error>(bytes)
    };
    // The string follows the npy header line, encoded as bytes or as UTF-32.
    let format = read_member_bytes("format")?;
    let format = format.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let format = String::from_utf8_lossy(format).replace('\0', "");
    let mut member = |name: &str| {
        let bytes = read_member_bytes(name)?;
        with_tensor_context(name, || {
            Archive::from_bytes(&bytes, Format::Npy)?.only_tensor().cloned()
        })
    };

    let dims = to_i64_vec(&member("shape")?)?;
    let &[height @ (0..), width @ (0..)] = &dims[..] else {
        return Err(Error::invalid(format!(
            "`shape` must be two non-negative dims, got {}",
            quote_truncated(&format!("{dims:?}"))
        )));
    };
    let ([height, width], values) = ([height, width].map(|len| len as usize), member("data")?);
    Ok(match &*format {
        "csr" => {
            SparseMatrix::from_csr([height, width], member("indptr")?, member("indices")?, values)?
        }
        "csc" => {
            SparseMatrix::from_csr([width, height], member("indptr")?, member("indices")?, values)?
                .t()?
        }
        "coo" if has_coords => {
            let coords = member("coords")?;
            SparseMatrix::from_triplets(
                [height, width],
                coords.index(0, 0)?,
                coords.index(0, 1)?,
                values,
            )?
        }
        "bsr" => {
            expand_bsr_blocks([height, width], member("indptr")?, member("indices")?, &values)?
        }
        "dia" => expand_dia_diagonals([height, width], &member("offsets")?, &values)?,
        "coo" => {
            SparseMatrix::from_triplets([height, width], member("row")?, member("col")?, values)?
        }
        other => {
            return Err(Error::unsupported(format!(
                "`format` must be csr, csc, coo, bsr or dia, got {}",
                quote_truncated(other)
            )));
        }
    })
}

/// Converts BSR, which is CSR whose entries are the dense blocks in `data`.
fn expand_bsr_blocks(
    shape: [usize; 2],
    row_starts: Tensor,
    block_columns: Tensor,
    data: &Tensor,
) -> Result<SparseMatrix> {
    let &[block_count, block_height @ (1..), block_width @ (1..)] = &data.shape()[..] else {
        return Err(make_invalid_data_error("[blocks, rows, columns]", data));
    };
    let block_grid = [shape[0] / block_height, shape[1] / block_width];
    // Validates the block indices. Sorting would merge duplicates, so its entries are not used.
    SparseMatrix::from_csr(
        block_grid,
        &row_starts,
        &block_columns,
        Tensor::zeros(DType::Bool, [block_count])?,
    )?;
    let (row_starts, block_columns) = (to_i64_vec(&row_starts)?, to_i64_vec(&block_columns)?);
    let (mut rows, mut columns) = (Vec::new(), Vec::new());
    for (block_row, &[start, end]) in row_starts.array_windows().enumerate() {
        for &block_column in &block_columns[start as usize..end as usize] {
            for index in 0..block_height * block_width {
                rows.push((block_row * block_height + index / block_width) as i64);
                columns.push(block_column * block_width as i64 + (index % block_width) as i64);
            }
        }
    }
    let values = data.reshape([data.len()])?;
    Ok(SparseMatrix::from_triplets(shape, to_vector(rows)?, to_vector(columns)?, values)?)
}

/// Converts DIA, in which `data[k, j]` is the element in row `j - offsets[k]` and column `j`. Zeros
/// and elements outside `shape` are padding.
fn expand_dia_diagonals(
    shape: [usize; 2],
    offsets: &Tensor,
    data: &Tensor,
) -> Result<SparseMatrix> {
    let offsets = to_i64_vec(offsets)?;
    if data.rank() != 2 || data.shape()[0] != offsets.len() {
        return Err(make_invalid_data_error(&format!("[{}, columns]", offsets.len()), data));
    }
    let stored = SparseMatrix::from_dense(data)?;
    let (mut rows, mut columns, mut entries) = (Vec::new(), Vec::new(), Vec::new());
    let coordinates = stored.rows().iter::<i64>()?.zip(stored.columns().iter::<i64>()?);
    for (entry, (diagonal, column)) in (0_i64..).zip(coordinates) {
        let row = column.saturating_sub(offsets[diagonal as usize]);
        if (0..shape[0] as i64).contains(&row) && column < shape[1] as i64 {
            rows.push(row);
            columns.push(column);
            entries.push(entry);
        }
    }
    let values = stored.values().take(0, to_vector(entries)?)?;
    Ok(SparseMatrix::from_triplets(shape, to_vector(rows)?, to_vector(columns)?, values)?)
}

fn make_invalid_data_error(expected_shape: &str, data: &Tensor) -> Error {
    Error::invalid(format!("`data` must have the shape {expected_shape}, got {}", data.shape()))
}

fn to_i64_vec(tensor: &Tensor) -> Result<Vec<i64>> {
    Ok(tensor.cast(DType::I64)?.to_vec()?)
}

pub(super) fn write_matrix(matrix: &SparseMatrix, writer: &mut dyn Write) -> Result<()> {
    let members = [
        ("shape", Tensor::from_slice(&matrix.shape().map(|len| len as i64), [2])?),
        ("indptr", matrix.row_starts()?),
        ("indices", matrix.columns().clone()),
        ("data", matrix.values().clone()),
    ];
    write_with_extra_members(
        &Archive::from_iter(members),
        &[("format.npy", CSR_FORMAT_NPY)],
        true,
        writer,
    )
}
