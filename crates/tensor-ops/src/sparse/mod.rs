//! Sparse matrices.

#[cfg(feature = "linalg")]
mod factorization;
mod matmul;
mod solve;

use tensor_core::{DType, Error, Result, Tensor};

#[cfg(feature = "linalg")]
pub use factorization::{SparseFactorization, sparse_solve};
pub use solve::conjugate_gradients;

use crate::kernel::{create_with_kernel, index_add};
use crate::{Operand, TensorOps};

/// A sparse matrix whose entries are unique and sorted by row, then by column. It is therefore in
/// both coalesced COO order and CSR order, and its empty rows use no memory.
///
/// ```
/// use tensor_core::Tensor;
/// use tensor_ops::SparseMatrix;
///
/// let [rows, columns] = [[0, 2, 0], [1, 0, 1]].map(|indices| Tensor::from_slice(&indices, [3]));
/// let values = Tensor::from_vec(vec![1.0, 5.0, 2.0], [3])?;
/// let a = SparseMatrix::from_triplets([3, 2], rows?, columns?, values)?;
/// let product = a.matmul(Tensor::from_vec(vec![1.0, 10.0], [2])?)?;
/// assert_eq!(product.to_vec::<f64>()?, [30.0, 0.0, 5.0]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias("coo", "csr", "BCOO"))]
#[derive(Clone, Debug, PartialEq)]
pub struct SparseMatrix {
    shape: [usize; 2],
    // All three are contiguous vectors, and the first two are i64.
    rows: Tensor,
    columns: Tensor,
    values: Tensor,
}

impl SparseMatrix {
    /// Creates a matrix from COO vectors in any order. Duplicate entries are summed.
    ///
    /// # Errors
    /// If the vectors differ in length, the indices are not integers, or an index is out of range.
    #[doc(alias("sparse_coo_tensor", "coo_matrix"))]
    pub fn from_triplets(
        shape: [usize; 2],
        rows: impl Operand,
        columns: impl Operand,
        values: impl Operand,
    ) -> Result<Self> {
        let [rows, columns] = [rows.to_operand_value(), columns.to_operand_value()]
            .map(|index| index.into_indices("sparse matrix"));
        Self::from_unsorted_entries(
            shape,
            rows?.into_tensor()?,
            columns?.into_tensor()?,
            values.to_operand_value().into_cow().into_tensor()?,
        )
    }

    /// Creates a matrix from CSR vectors. Row `i` has the entries `row_starts[i]..row_starts[i + 1]`.
    ///
    /// # Errors
    /// If `row_starts` is not non-decreasing from 0 to the number of entries, and as for
    /// [`from_triplets`](Self::from_triplets).
    #[doc(alias("sparse_csr_tensor", "csr_matrix"))]
    pub fn from_csr(
        shape: [usize; 2],
        row_starts: impl Operand,
        columns: impl Operand,
        values: impl Operand,
    ) -> Result<Self> {
        let starts = row_starts.to_operand_value().into_indices("sparse matrix")?.into_tensor()?;
        let count = columns.to_operand_value().into_cow().view().len();
        let rows = expand_row_starts(starts.as_slice()?, shape[0], count)?;
        Self::from_triplets(shape, Tensor::from_vec(rows, [count])?, columns, values)
    }

    /// Creates a sparse matrix from the nonzero elements of `matrix`.
    ///
    /// # Errors
    /// If `matrix` does not have two axes, or allocation fails.
    #[doc(alias = "to_sparse")]
    pub fn from_dense(matrix: impl Operand) -> Result<Self> {
        let matrix = matrix.to_operand_value().into_cow().into_tensor()?;
        let &[height, width] = &matrix.shape()[..] else {
            return Err(Error::shape(
                "sparse matrix",
                "`matrix` must have two axes",
                &[matrix.shape()],
            ));
        };
        let is_stored = matrix.copy_as(DType::Bool)?;
        let flat_indices: Vec<_> = (0_i64..)
            .zip(is_stored.iter()?)
            .filter_map(|(index, is_nonzero): (_, bool)| is_nonzero.then_some(index))
            .collect();
        let flat_indices = Tensor::from_slice(&flat_indices, [flat_indices.len()])?;
        let (rows, columns) = (flat_indices.div(width.max(1))?, flat_indices.rem(width.max(1))?);
        let values = matrix.reshape([matrix.len()])?.take(0, flat_indices)?;
        Ok(Self { shape: [height, width], rows, columns, values })
    }

    fn from_unsorted_entries(
        shape: [usize; 2],
        rows: Tensor,
        columns: Tensor,
        values: Tensor,
    ) -> Result<Self> {
        let shapes = [&rows, &columns, &values].map(|x| &x.shape()[..]);
        if values.rank() != 1 || shapes.iter().any(|shape| *shape != shapes[0]) {
            return Err(Error::shape(
                "sparse matrix",
                "`rows`, `columns` and `values` must be vectors of equal length",
                &shapes,
            ));
        }
        let (rows, columns) = (rows.contiguous()?, columns.contiguous()?);
        let (row_indices, column_indices) = (rows.as_slice::<i64>()?, columns.as_slice::<i64>()?);
        let coordinates = || row_indices.iter().copied().zip(column_indices.iter().copied());
        let is_inside = |index: i64, len| usize::try_from(index).is_ok_and(|index| index < len);
        let is_outside =
            |(_, (i, j)): &(usize, _)| !is_inside(*i, shape[0]) || !is_inside(*j, shape[1]);
        if let Some((entry, coordinate)) = coordinates().enumerate().find(is_outside) {
            let reason = format!("entry {entry} is at {coordinate:?}, outside the shape {shape:?}");
            return Err(Error::invalid("sparse matrix", reason));
        }
        if coordinates().is_sorted_by(|a, b| a < b) {
            return Ok(Self { shape, rows, columns, values });
        }
        let order = sort_entries(shape[0], row_indices, column_indices);
        let (mut slots, mut distinct) = (vec![0_i64; order.len()], Vec::new());
        for duplicates in order.chunk_by(|a, b| a.0 == b.0) {
            duplicates.iter().for_each(|&(_, entry)| slots[entry] = distinct.len() as i64);
            distinct.push(duplicates[0].0);
        }
        let (slots, count) = (Tensor::from_vec(slots, values.shape())?, [distinct.len()]);
        let updates =
            if values.dtype() == DType::Bool { values.cast(DType::I64)? } else { values.clone() };
        let sums = create_with_kernel(updates.dtype(), &count, |out| {
            index_add(&updates.view(), 0, &slots.view(), out)
        })?;
        let (rows, columns) = distinct.into_iter().unzip();
        let (rows, columns) = (Tensor::from_vec(rows, count)?, Tensor::from_vec(columns, count)?);
        Ok(Self { shape, rows, columns, values: sums.cast(values.dtype())? })
    }

    /// Returns `[row_count, column_count]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Returns the row index of each entry, as i64.
    pub fn rows(&self) -> &Tensor {
        &self.rows
    }

    /// Returns the column index of each entry, as i64.
    #[doc(alias = "col_indices")]
    pub fn columns(&self) -> &Tensor {
        &self.columns
    }

    /// Returns the value of each entry.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Returns CSR's `indptr` as i64: the index of each row's first entry, then the entry count.
    ///
    /// # Errors
    /// If allocation fails.
    #[doc(alias("indptr", "crow_indices"))]
    pub fn row_starts(&self) -> Result<Tensor> {
        let (rows, mut start) = (self.rows.as_slice::<i64>()?, 0);
        Tensor::from_fn([self.shape[0].saturating_add(1)], |row| {
            start += rows[start..].iter().take_while(|&&entry_row| entry_row < row as i64).count();
            start as i64
        })
    }

    /// Returns a copy with the values cast to `dtype`.
    ///
    /// # Errors
    /// If allocation fails.
    #[doc(alias = "astype")]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        Ok(Self { values: self.values.cast(dtype)?, ..self.clone() })
    }

    /// Returns the transpose. Its CSR form is this matrix's CSC form.
    ///
    /// # Errors
    /// If allocation fails.
    #[doc(alias = "transpose")]
    pub fn t(&self) -> Result<Self> {
        let Self { shape: [height, width], rows, columns, values } = self.clone();
        Self::from_unsorted_entries([width, height], columns, rows, values)
    }

    /// Converts to a dense tensor.
    ///
    /// # Errors
    /// If allocation fails.
    #[doc(alias("toarray", "todense"))]
    pub fn to_dense(&self) -> Result<Tensor> {
        let mut dense = Tensor::zeros(self.values.dtype(), self.shape)?;
        let flat_indices = self.rows.mul(self.shape[1] as i64)?.add(&self.columns)?;
        let count = dense.len();
        let mut flat = dense.view_mut()?.reshape([count])?;
        flat.in_place().scatter(0, flat_indices, &self.values, crate::ScatterMode::Replace)?;
        Ok(dense)
    }
}

/// Returns the coordinates and the index of each entry, in sorted order. `rows` are below `height`.
fn sort_entries(height: usize, rows: &[i64], columns: &[i64]) -> Vec<((i64, i64), usize)> {
    // A counting sort into at most as many bins as there are entries leaves only short sorts.
    let shift =
        height.div_ceil(rows.len().max(1)).checked_next_power_of_two().map_or(63, usize::ilog2);
    let get_bin = |row: i64| (row >> shift) as usize;
    let mut bin_ends = vec![0; (height as u64 >> shift) as usize + 2];
    rows.iter().for_each(|&row| bin_ends[get_bin(row) + 1] += 1);
    (1..bin_ends.len()).for_each(|bin| bin_ends[bin] += bin_ends[bin - 1]);
    let mut order = vec![((0, 0), 0); rows.len()];
    for (entry, (&row, &column)) in rows.iter().zip(columns).enumerate() {
        order[bin_ends[get_bin(row)]] = ((row, column), entry);
        bin_ends[get_bin(row)] += 1;
    }
    let mut start = 0;
    for end in bin_ends {
        order[std::mem::replace(&mut start, end)..end].sort_unstable_by_key(|entry| entry.0);
    }
    order
}

/// Returns the row index of each of `count` entries, given the CSR row offsets `starts`.
fn expand_row_starts(starts: &[i64], height: usize, count: usize) -> Result<Vec<i64>> {
    let reject = |reason: String| Err(Error::invalid("sparse matrix", reason));
    if starts.len().checked_sub(1) != Some(height) {
        return reject(format!(
            "`row_starts` must have one element more than the {height} rows, got {}",
            starts.len()
        ));
    } else if [starts[0], starts[height]] != [0, count as i64] {
        return reject(format!(
            "`row_starts` must range from 0 to {count}, got {} to {}",
            starts[0], starts[height]
        ));
    } else if let Some(row) = starts.windows(2).position(|bounds| bounds[0] > bounds[1]) {
        return reject(format!(
            "`row_starts` must be non-decreasing: row {row} starts at {}, but ends at {}",
            starts[row],
            starts[row + 1]
        ));
    }
    let rows = (0..).zip(starts.windows(2));
    Ok(rows
        .flat_map(|(row, bounds)| std::iter::repeat_n(row, (bounds[1] - bounds[0]) as usize))
        .collect())
}
