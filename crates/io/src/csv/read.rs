//! Header and decimal mark detection, and cell parsing.

use tensor_core::Tensor;

use super::number::{DecimalMark, is_missing, is_number};
use super::rows::{DelimitedText, Row};
use super::{Csv, Table, find_column_index};
use crate::error::{Error, ErrorKind, Result, quote_truncated};

impl Csv {
    pub(super) fn parse_table(&self, text: &str) -> Result<Table> {
        let source = match self.delimiter {
            None => DelimitedText::detect_delimiter(
                text,
                self.decimal_mark,
                self.columns.as_deref().unwrap_or_default(),
            ),
            Some(delimiter) if delimiter.is_ascii() => {
                DelimitedText { text, delimiter: delimiter as u8 }
            }
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "`delimiter` must be an ASCII character, got {other:?}"
                )));
            }
        };
        let (title_count, has_header) = match self.header {
            Some(present) => (0, present),
            None => self.detect_header(source)?,
        };
        let table = || source.rows().skip(self.skip_rows).skip(title_count);
        // If columns may hold text, a full-width row that starts with `#` may be data.
        let header_width =
            self.columns.as_ref().and_then(|_| table().next()).map(|header| header.width());
        let is_comment = |row: &Row<'_>| {
            row.is_comment() && header_width.is_none_or(|width| row.is_ragged(width))
        };
        let data = || table().skip(usize::from(has_header)).filter(|row| !is_comment(row));

        let Some(first_data_row) = data().next() else {
            return Err(Error::invalid(
                "there are no rows of data, expected at least one after the titles, comments and \
                 header",
            ));
        };
        let first = table().next().filter(|_| has_header).unwrap_or(first_data_row);
        let names = if has_header { first.width() } else { 0 };
        let header: Vec<_> = first.cells().take(names).map(String::from).collect();
        // Trailing blank cells count as columns only if they can be missing values.
        let counts_blank_cells = !has_header && self.missing.is_some();
        let width = if counts_blank_cells { first.cells().count() } else { first.width().max(1) };

        let selected_columns: Vec<usize> = match &self.columns {
            Some(names) => {
                names.iter().map(|name| find_column_index(&header, name)).collect::<Result<_>>()?
            }
            None => (0..width).collect(),
        };

        let default_mark =
            if source.delimiter == b';' { DecimalMark::Comma } else { DecimalMark::Point };
        let infer_from_row = |row: Row<'_>| {
            let cells: Vec<_> = row.cells().collect();
            selected_columns
                .iter()
                .find_map(|&column| DecimalMark::infer_from_cell(cells.get(column)?))
        };
        let infer_mark = || data().find_map(infer_from_row);
        let mark = self.decimal_mark.or_else(infer_mark).unwrap_or(default_mark);

        let (mut values, mut rows) = (Vec::new(), 0);
        for row in data() {
            if row.is_ragged(width) {
                return Err(Error::invalid(format!(
                    "row {} ends at column {}, but row {} at column {width}; all rows must have \
                     the same column count",
                    row.line_number(),
                    row.width(),
                    first.line_number(),
                )));
            }
            let cells: Vec<_> = row.cells().collect();
            for &column in &selected_columns {
                let location = || format!("row {}, column {}", row.line_number(), column + 1);
                values.push(self.parse_cell(cells[column], mark, location)?);
            }
            rows += 1;
        }
        let columns = self.columns.clone().unwrap_or(header);
        Ok(Table { columns, values: Tensor::from_vec(values, [rows, selected_columns.len()])? })
    }

    /// Returns the number of title rows, and whether a header follows them. A row that could be
    /// malformed data is never skipped, so that its error is reported.
    fn detect_header(&self, source: DelimitedText<'_>) -> Result<(usize, bool)> {
        let rows = || source.rows().skip(self.skip_rows);
        let last = || rows().filter(|row| !row.is_comment()).last();
        let Some(data) = rows().find(Row::is_numeric).or_else(last) else {
            return Ok((0, false));
        };
        let width = data.width();
        let is_data =
            |cell: &str| is_number(cell) || is_missing(cell) && (!cell.is_empty() || width == 1);
        let is_title = |row: &Row<'_>| {
            row.is_comment() || !is_data(row.first_nonblank_cell()) && row.width() < width
        };
        let mut title_count = rows().take_while(is_title).count();

        // In a single column, only a blank line shows that the text above a header is a title.
        if width == 1 {
            let leading = rows().enumerate().take_while(|(_, row)| row.count_numeric_cells() == 0);
            let texts = leading.filter(|(_, row)| row.is_header_like());
            if let Some((index, header)) = texts.skip(1).last()
                && rows().nth(index - 1).is_some_and(|row| {
                    row.line_number() + 1 < header.line_number()
                        || row.first_nonblank_cell().is_empty()
                })
            {
                title_count = index;
            }
        }
        let has_header = rows().nth(title_count).is_some_and(|row| row.is_header_like());

        // An apparent title directly above the data may be a header with too few columns.
        let above =
            title_count.checked_sub(1).filter(|_| !has_header).and_then(|row| rows().nth(row));
        if let Some(above) = above.filter(|row| !row.is_comment()) {
            let split_within_numbers = match source.delimiter {
                _ if self.delimiter.is_some() || self.decimal_mark.is_some() => false,
                b',' => is_number(&data.cells().collect::<Vec<_>>().join(",")),
                b' ' => is_number(&data.cells().collect::<Vec<_>>().join("\u{a0}")),
                _ => false,
            };
            if above.width() > 1 || split_within_numbers {
                return Err(ErrorKind::Ambiguous(format!(
                    "row {} ends at column {}, but row {} at column {width}; if the first is a \
                     title, skip it, and if numbers were split, set the decimal mark or delimiter",
                    above.line_number(),
                    above.width(),
                    data.line_number(),
                ))
                .into());
            }
        }
        Ok((title_count, has_header))
    }

    fn parse_cell(
        &self,
        cell: &str,
        mark: DecimalMark,
        location: impl Fn() -> String,
    ) -> Result<f64> {
        let format_error =
            |problem: &str| format!("{}: {} {problem}", location(), quote_truncated(cell));
        let other = mark.opposite();
        let Some(value) = mark.parse_number(cell) else {
            let is_missing = is_missing(cell);
            let problem = match self.missing {
                Some(value) if is_missing => return Ok(value),
                None if is_missing => {
                    "is not a number; set a value for missing cells with `missing` to allow it"
                }
                _ if is_number(cell) => {
                    &format!("does not use the decimal mark {:?}", mark.to_char())
                }
                _ => "is not a number",
            };
            return Err(Error::invalid(format_error(problem)));
        };
        if !self.round_integers && mark.is_rounded_integer(cell, value) {
            let problem =
                format!("would round to {value:.0} in f64; set `round_integers` to allow it");
            return Err(Error::unsupported(format_error(&problem)));
        }
        if self.decimal_mark.is_none()
            && cell.contains(other.to_char())
            && let Some(fraction) = other.parse_number(cell)
        {
            let problem =
                format!("may be {value} or {fraction}; set the decimal mark with `decimal_mark`");
            return Err(ErrorKind::Ambiguous(format_error(&problem)).into());
        }
        Ok(value)
    }
}
