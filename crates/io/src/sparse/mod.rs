//! Sparse matrices in SciPy's `.npz` files and in Matrix Market's `.mtx` files.

mod matrix_market;
mod scipy;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use tensor_core::{Element, Tensor};
use tensor_ops::SparseMatrix;

use crate::atomic;
use crate::error::{Error, Result, with_file_context};
use crate::text::decode_to_utf8;

/// Reads a sparse matrix, detecting the format from the file's contents.
///
/// - The `.npz` of `scipy.sparse.save_npz`: CSR, CSC, COO, BSR or DIA.
/// - Matrix Market, optionally gzipped: real numbers and patterns as f64, integers as i64 or u64,
///   and complex numbers as c128. A symmetric matrix is expanded to both triangles, and a dense
///   array yields its nonzero elements.
///
/// # Errors
/// If the file cannot be read or is invalid. The error names the line or the entry.
#[doc(alias = "load_npz", alias = "mmread")]
pub fn load_sparse(path: impl AsRef<Path>) -> Result<SparseMatrix> {
    let path = path.as_ref();
    with_file_context(path, || {
        let mut file = BufReader::new(File::open(path)?);
        if file.fill_buf()?.starts_with(b"PK") {
            return scipy::read_matrix(file);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        // Comments may be in any encoding.
        matrix_market::parse_matrix(&String::from_utf8_lossy(&decode_to_utf8(&bytes)?))
    })
}

/// Atomically writes a sparse matrix as `.npz` (CSR) or `.mtx`.
///
/// # Errors
/// If `path` has another extension, or the file cannot be written.
#[doc(alias = "save_npz", alias = "mmwrite")]
pub fn save_sparse(path: impl AsRef<Path>, matrix: &SparseMatrix) -> Result<()> {
    let path = path.as_ref();
    atomic::write_file(path, |writer| match () {
        () if has_extension(path, ".npz") => scipy::write_matrix(matrix, writer),
        () if has_extension(path, ".mtx") => matrix_market::write_matrix(matrix, writer),
        () => Err(Error::unsupported(format!(
            "the extension must be .npz or .mtx, got {:?}",
            path.extension().unwrap_or_default()
        ))),
    })
}

fn to_vector<T: Element>(elements: Vec<T>) -> Result<Tensor> {
    let len = elements.len();
    Ok(Tensor::from_vec(elements, [len])?)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(extension)
}
