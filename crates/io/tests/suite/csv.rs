use tensor_io::{Csv, DecimalMark};

fn assert_csv_parses_to(reader: Csv, text: &str, columns: &[&str], width: usize, values: &[f64]) {
    let table = reader.parse(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
    assert_eq!(table.columns(), columns, "{text:?}");
    assert_eq!(table.values().shape(), &[values.len() / width, width], "{text:?}");
    assert_eq!(table.values().to_vec::<f64>().unwrap(), values, "{text:?}");
}

const VALUES: [f64; 4] = [1.5, -2.0, 1234.25, 0.004];

#[test]
fn csv_dialects_parse_to_same_table() {
    for text in [
        "a,b\n1.5,-2\n1234.25,4e-3\n",
        "\u{feff}a,b\r\n1.5,-2\r\n1234.25,0.004",
        "a,b\r1.5,-2\r1234.25,0.004\r",
        "a;b\n1,5;-2\n1234,25;0,004\n",
        "a;b\n1.5;-2\n1234.25;0.004\n",
        "sep=;\na;b\n1,5;\u{2212}2\n1.234,25;4E-03\n",
        "a\tb\n1,5\t-2\n1\u{a0}234,25\t0,004\n",
        "a|b\n+1.5|-2.\n1'234.25|.004\n",
        "\"a\",\"b\"\n\"1,5\",\"-2\"\n\"1234,25\",\"0,004\"\n",
        " a , b \n 1.5 , \"-2\"\n\"1,234.25\",\t0.004\n",
        "      a      b\n    1.5     -2\n1234.25  0.004\n",
        "\n\na,b\n,\n1.5,-2\n  \n1234.25,0.004\n,\n\n",
        "a,b,\n1.5,-2,\n1234.25,0.004,\n",
        "Trial 3 of 4,\n\na,b\n1.5,-2\n1234.25,0.004\n",
        "\"Trials, 2024\"\nSecond title\na,b\n1.5,-2\n1234.25,0.004\n",
        "# made by a script, version 2, today\na,b\n1.5,-2\n1234.25,0.004\n",
    ] {
        assert_csv_parses_to(Csv::new(), text, &["a", "b"], 2, &VALUES);
    }
}

#[test]
fn headerless_csv_keeps_first_row() {
    for text in [
        "1.5,-2\n1234.25,0.004\n",
        "\u{feff}1,5;-2\r\n1234,25;0,004\r\n",
        "Results\n1.5,-2\n1234.25,0.004\n",
        "# a b\n1.5e+00 -2.0e+00\n1.23425e+03 4.0e-03\n",
    ] {
        assert_csv_parses_to(Csv::new(), text, &[], 2, &VALUES);
    }
    assert_csv_parses_to(Csv::new(), "1,5\n2,5\n", &[], 2, &[1.0, 5.0, 2.0, 5.0]);
    assert_csv_parses_to(Csv::new(), "inf\n-inf\n", &[], 1, &[f64::INFINITY, f64::NEG_INFINITY]);
}

#[test]
fn single_column_csv_skips_title_rows() {
    for text in
        ["x\n1.5\n2\n", "Trial\n\nx\n1.5\n2\n", "Trial\n\"\"\nx\n1.5\n2", "sep=,\nx\n1.5\n\n2\n"]
    {
        assert_csv_parses_to(Csv::new(), text, &["x"], 1, &[1.5, 2.0]);
    }
}

#[test]
fn explicit_options_resolve_ambiguous_csv() {
    let with = |mark| Csv::new().decimal_mark(mark);
    assert_csv_parses_to(with(DecimalMark::Point), "1.234;5\n", &[], 2, &[1.234, 5.0]);
    assert_csv_parses_to(with(DecimalMark::Comma), "1.234;5\n", &[], 2, &[1234.0, 5.0]);
    assert_csv_parses_to(with(DecimalMark::Comma), "x\n1,5\n2\n", &["x"], 1, &[1.5, 2.0]);
    assert_csv_parses_to(Csv::new().delimiter(';'), "x\n1,5\n", &["x"], 1, &[1.5]);
    assert_csv_parses_to(
        Csv::new().header(true),
        "id,2024\n1,2\n",
        &["id", "2024"],
        2,
        &[1.0, 2.0],
    );
    assert_csv_parses_to(Csv::new().skip_rows(1), "May 3, 2024\nx\n1\n", &["x"], 1, &[1.0]);
    assert_csv_parses_to(Csv::new().missing(9.0), "1,\nNA,2\n", &[], 2, &[1.0, 9.0, 9.0, 2.0]);
    for text in ["NA,NA\n3,4\n", "null,\n3,4\n"] {
        assert_csv_parses_to(Csv::new().missing(9.0), text, &[], 2, &[9.0, 9.0, 3.0, 4.0]);
    }
    assert_csv_parses_to(Csv::new().missing(9.0), "\"\"\n3\n", &[], 1, &[9.0, 3.0]);
}

#[test]
fn column_selection_ignores_text_columns() {
    let text = "Staff\nname;b;version;a\nAda;1,5;1.2;2\nAlan;3;1.10;4\n";
    assert_csv_parses_to(
        Csv::new().columns(["a", "b"]),
        text,
        &["a", "b"],
        2,
        &[2.0, 1.5, 4.0, 3.0],
    );
    crate::assert_error_contains(
        Csv::new().columns(["c"]).parse(text),
        "\"c\"; the header is \"name, b,",
    );
    crate::assert_error_contains(Csv::new().columns(["name"]).parse(text), "row 3, column 1");
    for text in ["name;x\nAda;1,5\nAlan;2,5\n", "x,note\n1.5,2 or 3 days\n2.5,4 or 5\n"] {
        assert_csv_parses_to(Csv::new().columns(["x"]), text, &["x"], 1, &[1.5, 2.5]);
    }
    assert_csv_parses_to(Csv::new().missing(0.0), "Na\n140\n", &["Na"], 1, &[140.0]);
    let table = Csv::new().parse("a,b,a\n1,2,3\n4,5,6").unwrap();
    assert_eq!(table.column("b").unwrap().to_vec::<f64>().unwrap(), [2.0, 5.0]);
    crate::assert_error_contains(table.column("a"), "several columns");
}

#[test]
fn csv_errors_report_row_and_column() {
    for (text, expected) in [
        ("a,b\n1,2\n3\n", "row 3 ends at column 1, but row 1 at column 2"),
        ("1,2\r\n\r\n\r\n3,4,5\r\n", "row 4 ends at column 3, but row 1 at column 2"),
        ("a,b,c\n1,2\n4,5,6\n", "row 2 ends at column 2"),
        ("a,b\n1,5,2,5\n", "row 1 ends at column 2, but row 2 at column 4"),
        ("a,b\n1,2\n\n3,x\n", "row 4, column 2: \"x\" is not a number"),
        ("1,x\n3,4\n", "row 1, column 2: \"x\" is not a number"),
        ("1O\n3\n", "row 1, column 1: \"1O\" is not a number"),
        ("a,b\nNA,NA\n3,4\n", "row 2, column 1: \"NA\" is not a number"),
        ("a,b\n1,\n3,4\n", "row 2, column 2: \"\" is not a number"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "row 1, column 3: \"setosa\""),
        ("a,b\n1,1e999\n", "row 2, column 2: \"1e999\""),
        ("a;b\n1,5;2.5\n", "row 2, column 2: \"2.5\" does not use the decimal mark ','"),
        ("a;b\n1.234;2\n", "row 2, column 1: \"1.234\" may be 1234 or 1.234"),
        ("a,b\n\"1,234\",2\n", "row 2, column 1: \"1,234\" may be 1234 or 1.234"),
        ("x\n1,5\n2,5\n", "if numbers were split"),
        ("x\n1 234\n2 500\n", "if numbers were split"),
        ("x\n1\n\"\"\n3\n", "row 3, column 1: \"\" is not a number"),
        ("x\nunknown\n3\n", "row 2, column 1: \"unknown\" is not a number"),
        ("a,b\n", "no rows of data"),
        ("\n,,\n", "no rows of data"),
    ] {
        crate::assert_error_contains(Csv::new().parse(text), expected);
    }
    crate::assert_error_contains(Csv::new().parse(b"\xb0C\n1"), "save it as UTF-8");
}

#[test]
fn parses_numpy_savetxt_output() {
    for text in [
        "1.0e+00 0.0e+00\n0.0e+00 1.0e+00\n# the end, at last\n",
        "# title\n# \n# a,b\n1,0\n0,1\n# 3,4\n# \n",
        "% a b c\n1 0\n% between\n0 1\n",
        "True,False\nFalse,True\n",
    ] {
        let table = Csv::new().parse(text).unwrap();
        assert_eq!(table.values().to_vec::<f64>().unwrap(), [1.0, 0.0, 0.0, 1.0], "{text}");
        assert_eq!(*table.values().shape(), [2, 2]);
    }
    let labelled = Csv::new().columns(["x"]).parse("label,x\n# 1,5\n# 2,6\n# the end\n").unwrap();
    assert_eq!(labelled.values().to_vec::<f64>().unwrap(), [5.0, 6.0]);
}
