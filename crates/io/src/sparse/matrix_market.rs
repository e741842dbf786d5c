//! The Matrix Market format: a banner, comments, the sizes, and a line for each entry.

use std::io::Write;
use std::str::FromStr;

use tensor_core::{DType, Element, c128};
use tensor_ops::SparseMatrix;

use super::to_vector;
use crate::error::{Error, Result, quote_truncated};

type Tokens<'a> = std::str::SplitWhitespace<'a>;

/// How an off-diagonal entry determines the transposed entry.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Symmetry {
    General,
    Symmetric,
    SkewSymmetric,
    Hermitian,
}

/// The lines after the banner, with their line numbers, and the banner's description of them.
struct Body<'a> {
    lines: &'a mut dyn Iterator<Item = (&'a str, usize)>,
    symmetry: Symmetry,
    /// Whether the entries have no coordinates, and list all elements in column-major order.
    is_dense: bool,
}

pub(super) fn parse_matrix(text: &str) -> Result<SparseMatrix> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..);
    let mut lines = lines.filter(|(line, _)| !line.is_empty());
    let banner = lines.next().map_or("", |(line, _)| line);
    let keywords = banner.trim_start_matches('%').to_ascii_lowercase();
    let ["matrixmarket", "matrix", layout @ ("coordinate" | "array"), field, symmetry] =
        keywords.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return Err(Error::invalid(format!(
            "expected the banner `%%MatrixMarket matrix coordinate|array FIELD SYMMETRY`, got {}",
            quote_truncated(banner)
        )));
    };
    let symmetry = match symmetry {
        "general" => Symmetry::General,
        "symmetric" => Symmetry::Symmetric,
        "skew-symmetric" => Symmetry::SkewSymmetric,
        "hermitian" => Symmetry::Hermitian,
        other => {
            return Err(Error::invalid(format!(
                "symmetry must be general, symmetric, skew-symmetric or hermitian, got {}",
                quote_truncated(other)
            )));
        }
    };
    let lines = &mut lines.filter(|(line, _)| !line.starts_with('%'));
    let body = Body { lines, symmetry, is_dense: layout == "array" };
    let is_skew = symmetry == Symmetry::SkewSymmetric;
    let mirror_real = |x: f64| Some(if is_skew { -x } else { x });
    match field {
        "real" | "double" => body.parse_entries(parse_real, mirror_real),
        "pattern" if !body.is_dense => body.parse_entries(|_| Ok(1.0), mirror_real),
        "integer" => {
            body.parse_entries(
                parse_number::<i64>,
                |x| if is_skew { x.checked_neg() } else { Some(x) },
            )
        }
        "unsigned-integer" => {
            body.parse_entries(
                parse_number::<u64>,
                |x| if is_skew { x.checked_neg() } else { Some(x) },
            )
        }
        "complex" => body.parse_entries(
            |tokens| Ok(c128::new(parse_real(tokens)?, parse_real(tokens)?)),
            |z| {
                Some(match symmetry {
                    Symmetry::SkewSymmetric => c128::new(-z.re, -z.im),
                    Symmetry::Hermitian => c128::new(z.re, -z.im),
                    _ => z,
                })
            },
        ),
        other => Err(Error::unsupported(format!(
            "field must be real, double, integer, unsigned-integer, complex or, with coordinates, \
             pattern, got {}",
            quote_truncated(other)
        ))),
    }
}

fn parse_number<T: FromStr>(tokens: &mut Tokens) -> Result<T, String> {
    let token = tokens.next().ok_or("a number is missing at the end of the line")?;
    token.parse().map_err(|_| {
        format!("{} is not a number of type {}", quote_truncated(token), std::any::type_name::<T>())
    })
}

/// Parses an f64, which may have Fortran's exponent letter, as in `1.5D+02`.
fn parse_real(tokens: &mut Tokens) -> Result<f64, String> {
    let token = tokens.clone().next().unwrap_or_default();
    parse_number(tokens).or_else(|error| token.replace(['D', 'd'], "e").parse().map_err(|_| error))
}

/// Calls `parse_tokens`, which must consume all the tokens of the line.
fn parse_line<T>(
    (line, line_number): (&str, usize),
    parse_tokens: impl FnOnce(&mut Tokens) -> Result<T, String>,
) -> Result<T> {
    let mut tokens = line.split_whitespace();
    let result = parse_tokens(&mut tokens).and_then(|parsed| match tokens.next() {
        Some(token) => Err(format!("unexpected trailing token {}", quote_truncated(token))),
        None => Ok(parsed),
    });
    result.map_err(|reason| Error::invalid(format!("line {line_number}: {reason}")))
}

impl Body<'_> {
    /// Parses the line of sizes, and returns the shape and the number of entries.
    fn parse_sizes(&mut self) -> Result<([usize; 2], u128)> {
        parse_line(self.lines.next().ok_or_else(Error::truncated)?, |tokens| {
            let shape @ [height, width]: [usize; 2] =
                [parse_number(tokens)?, parse_number(tokens)?];
            let (element_count, diagonal_count) = (height as u128 * width as u128, height as u128);
            let entry_count = match self.symmetry {
                symmetry if symmetry != Symmetry::General && height != width => {
                    return Err(format!(
                        "a symmetric matrix must be square, got {height} rows and {width} columns"
                    ));
                }
                _ if !self.is_dense => parse_number(tokens)?,
                Symmetry::General => element_count,
                Symmetry::SkewSymmetric => (element_count - diagonal_count) / 2,
                _ => (element_count + diagonal_count) / 2,
            };
            Ok((shape, entry_count))
        })
    }

    /// `mirror` returns the value of the transposed entry, or `None` if it overflows.
    fn parse_entries<T: Element>(
        mut self,
        parse_value: fn(&mut Tokens) -> Result<T, String>,
        mirror: impl Fn(T) -> Option<T>,
    ) -> Result<SparseMatrix> {
        let ([height, width], expected_count) = self.parse_sizes()?;
        let Self { lines, symmetry, is_dense } = self;
        // A dense array with a symmetry lists only its lower triangle.
        let first_row = |column: usize| match symmetry {
            Symmetry::General => 1,
            Symmetry::SkewSymmetric => column.saturating_add(1),
            _ => column,
        };
        let mut dense_coordinates = (1..=width)
            .take_while(|&j| first_row(j) <= height)
            .flat_map(|j| (first_row(j)..=height).map(move |i| [i, j]));
        let (mut rows, mut columns, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let mut parse_entry = |tokens: &mut Tokens| {
            let [i, j] = match is_dense {
                true => dense_coordinates.next().ok_or_else(|| {
                    format!("the header declares {expected_count} entries, got more")
                })?,
                false => [parse_number(tokens)?, parse_number(tokens)?],
            };
            if !(1..=height).contains(&i) || !(1..=width).contains(&j) {
                return Err(format!(
                    "({i}, {j}) is outside {height} rows and {width} columns (indices are 1-based)"
                ));
            }
            let value = parse_value(tokens)?;
            if is_dense && value == T::default() {
                return Ok(());
            }
            let mut push_entry = |i: usize, j: usize, value| {
                rows.push(i as u64 - 1);
                columns.push(j as u64 - 1);
                values.push(value);
            };
            if symmetry != Symmetry::General && i != j {
                let overflow_error = || format!("the negation of {value:?} overflows");
                push_entry(j, i, mirror(value).ok_or_else(overflow_error)?);
            }
            push_entry(i, j, value);
            Ok(())
        };
        let mut actual_count = 0;
        for line in lines {
            parse_line(line, &mut parse_entry)?;
            actual_count += 1;
        }
        if actual_count != expected_count {
            return Err(Error::invalid(format!(
                "the header declares {expected_count} entries, got {actual_count}"
            )));
        }
        let (rows, columns, values) = (to_vector(rows)?, to_vector(columns)?, to_vector(values)?);
        Ok(SparseMatrix::from_triplets([height, width], rows, columns, values)?)
    }
}

pub(super) fn write_matrix(matrix: &SparseMatrix, writer: &mut dyn Write) -> Result<()> {
    let ([height, width], values) = (matrix.shape(), matrix.values());
    let dtype = values.dtype();
    let field = match () {
        () if dtype.is_complex() => "complex",
        () if dtype.is_float() => "real",
        () if dtype == DType::U64 => "unsigned-integer",
        () => "integer",
    };
    writeln!(
        writer,
        "%%MatrixMarket matrix coordinate {field} general\n{height} {width} {}",
        values.len()
    )?;
    for (entry, (i, j)) in
        matrix.rows().iter::<i64>()?.zip(matrix.columns().iter::<i64>()?).enumerate()
    {
        let value = values.scalar_at([entry])?;
        let c128 { re, im } = value.to();
        write!(writer, "{} {} ", i + 1, j + 1)?;
        match dtype {
            _ if dtype.is_complex() => writeln!(writer, "{re:?} {im:?}"),
            DType::Bool => writeln!(writer, "{re}"),
            _ if dtype.is_float() => writeln!(writer, "{re:?}"),
            _ => writeln!(writer, "{value}"),
        }?;
    }
    Ok(())
}
