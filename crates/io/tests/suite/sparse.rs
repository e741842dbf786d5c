//! Sparse matrices in SciPy's and Matrix Market's files.

use std::path::Path;

use tensor_core::{DType, Tensor, c128};
use tensor_io::{Result, load_sparse, save_sparse};
use tensor_ops::SparseMatrix;

use crate::assert_error_contains;

fn parse_text(text: &str) -> Result<Tensor> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    Ok(load_sparse(&file)?.to_dense()?)
}

fn parse_matrix_market(kind: &str, body: &str) -> Result<Tensor> {
    parse_text(&format!("%%MatrixMarket matrix coordinate {kind}\r\n% note\r\n\r\n{body}"))
}

#[test]
fn reads_scipy_sparse_files() -> Result<()> {
    let load =
        |name| load_sparse(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name));
    let expected = Tensor::from_vec(vec![0.0, 1.5, 0.0, -2.0, 0.0, 3e-30], [2, 3])?;
    for name in
        ["sparse_csr.npz", "sparse_csc.npz", "sparse_coo.npz", "sparse_dia.npz", "sparse_coo.mtx"]
    {
        assert_eq!(load(name)?.to_dense()?, expected, "{name}");
    }
    let kronecker_product = Tensor::from_fn([4, 6], |index| {
        let (i, j) = (index / 6, index % 6);
        expected.get::<f64>([i / 2, j / 2]).unwrap() * (1 + 2 * (i % 2) + j % 2) as f64
    })?;
    assert_eq!(load("sparse_bsr.npz")?.to_dense()?, kronecker_product);
    assert_eq!(load("sparse_padded_dia.npz")?.to_dense()?.to_vec::<i64>()?, [1, 0, 3, 1, 2, 0]);
    Ok(())
}

#[test]
fn sparse_matrices_round_trip() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let dense = Tensor::from_fn([4, 5], |i| c128::new((i % 3) as f64 * 1.1, (i % 2) as f64))?;
    for dtype in [DType::F64, DType::I64, DType::U64, DType::C128] {
        let matrix = SparseMatrix::from_dense(dense.cast(dtype)?)?;
        for path in ["a.npz", "a.MTX"].map(|name| directory.path().join(name)) {
            save_sparse(&path, &matrix)?;
            assert_eq!(load_sparse(&path)?, matrix);
        }
    }
    Ok(())
}

#[test]
fn symmetric_matrix_market_files_are_mirrored() -> Result<()> {
    assert_eq!(
        parse_matrix_market("pattern symmetric", "2 2 2\n1 1\n2 1")?.to_vec::<f64>()?,
        [1.0, 1.0, 1.0, 0.0]
    );
    assert_eq!(
        parse_matrix_market("integer skew-symmetric", "2 2 1\n 2\t1  7 \n")?.to_vec::<i64>()?,
        [0, -7, 7, 0]
    );
    let hermitian = parse_matrix_market("Complex Hermitian", "2 2 1\n2 1 3 4E0\n")?;
    assert_eq!(hermitian.get::<c128>([0, 1])?, c128::new(3.0, -4.0));
    Ok(())
}

#[test]
fn dense_matrix_market_files_are_column_major() -> Result<()> {
    let parse = |kind: &str| parse_text(&format!("%%MatrixMarket matrix array {kind}"));
    for (text, expected) in [
        ("real general\n2 3\n1\n2\n0\n4\n5\n6", &[1, 0, 5, 2, 4, 6][..]),
        ("integer symmetric\n2 2\n1\n2\n3", &[1, 2, 2, 3]),
        ("real skew-symmetric\n3 3\n1\n2\n3", &[0, -1, -2, 1, 0, -3, 2, 3, 0]),
        ("real general\n0 18446744073709551", &[]),
    ] {
        assert_eq!(parse(text)?.cast(DType::I64)?.to_vec::<i64>()?, expected, "{text}");
    }
    assert_error_contains(parse("real general\n1 2\n1"), "declares 2 entries, got 1");
    assert_error_contains(parse("real general\n1 1\n1\n2"), "line 4: the header declares 1");
    Ok(())
}

#[test]
fn matrix_market_dialects_load() -> Result<()> {
    let unsigned =
        parse_matrix_market("unsigned-integer general", "1 1 1\n1 1 18446744073709551615")?;
    assert_eq!(unsigned.item::<u64>()?, u64::MAX);
    for text in [
        "%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 150",
        "\u{feff}\n%%MatrixMarket matrix coordinate real general\r1 1 1\r1 1 1.5D+02",
    ] {
        assert_eq!(parse_text(text)?.item::<f64>()?, 150.0);
    }
    let minimum = parse_matrix_market("integer skew-symmetric", "2 2 1\n2 1 -9223372036854775808");
    assert_error_contains(minimum, "the negation of -9223372036854775808 overflows");
    Ok(())
}

#[test]
fn matrix_market_errors_report_line_number() {
    for (body, message) in [
        ("2 2 1\n0 1 1.0", "line 5: (0, 1) is outside 2 rows and 2 columns"),
        ("2 2 1\n1 1", "line 5: a number is missing"),
        ("2 2 1\n1 1 1,5", "line 5: \"1,5\" is not a number"),
        ("2 2 1\n1 1 1 2", "line 5: unexpected trailing token \"2\""),
        ("2 2 99999999999\n1 1 1", "declares 99999999999 entries, got 1"),
        ("", "truncated"),
    ] {
        assert_error_contains(parse_matrix_market("real general", body), message);
    }
    assert_error_contains(
        parse_matrix_market("real symmetric", "2 3 0"),
        "line 4: a symmetric matrix must be square",
    );
}
