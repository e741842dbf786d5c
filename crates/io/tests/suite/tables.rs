//! Tables that are written with a header.

use tensor_core::Tensor;
use tensor_io::{Csv, Result, Table};

use crate::assert_error_contains;

#[test]
fn table_round_trips_column_names_and_values() -> Result<()> {
    let (directory, names) = (tempfile::tempdir()?, ["time; s", "a \"b\", c", "é"]);
    let values = Tensor::from_vec(vec![0.1, -2.0, 1e-300, 4.0, 5.5, 6.0], [2, 3])?;
    for path in ["a.csv", "a.tsv"].map(|name| directory.path().join(name)) {
        Table::new(names, &values)?.save(&path)?;
        let table = Csv::new().load(path)?;
        assert!(table.columns() == names && *table.values() == values, "{table:?}");
    }
    assert_error_contains(Table::new(["x"], &values), "must be a real matrix with 1 columns");
    Ok(())
}
