//! Splitting text into rows of cells.

use csv::{ReaderBuilder, StringRecord};

use super::number::{DecimalMark, is_missing, is_number};

/// Candidate delimiters, in order of preference.
const DELIMITERS: [u8; 5] = *b",;\t| ";

/// The number of rows sampled to detect the delimiter.
const SAMPLE_ROW_COUNT: usize = 200;

/// Delimited text.
#[derive(Clone, Copy)]
pub(super) struct DelimitedText<'a> {
    pub(super) text: &'a str,
    pub(super) delimiter: u8,
}

/// A row that is not blank.
pub(super) struct Row<'a> {
    source: DelimitedText<'a>,
    record: StringRecord,
}

impl<'a> DelimitedText<'a> {
    /// Selects the delimiter that yields a row with all of `names`, then the most numeric rows, and
    /// then the most numeric cells.
    pub(super) fn detect_delimiter(
        text: &'a str,
        mark: Option<DecimalMark>,
        names: &[String],
    ) -> Self {
        let score = |source: &Self| {
            let (rows, numbers) =
                source.rows().take(SAMPLE_ROW_COUNT).fold((0, 0), |(rows, numbers), row| {
                    (rows + usize::from(row.is_numeric()), numbers + row.count_numeric_cells())
                });
            let clashes = mark.is_some_and(|mark| mark.to_char() == char::from(source.delimiter));
            let has_names =
                |row: Row<'_>| names.iter().all(|name| row.cells().any(|cell| cell == name));
            (source.rows().take(SAMPLE_ROW_COUNT).any(has_names), rows, !clashes, numbers)
        };
        let candidates = DELIMITERS.map(|delimiter| Self { text, delimiter });
        candidates.into_iter().rev().max_by_key(score).unwrap_or(candidates[0])
    }

    pub(super) fn rows(self) -> impl Iterator<Item = Row<'a>> {
        ReaderBuilder::new()
            .delimiter(self.delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(self.text.as_bytes())
            .into_records()
            // Cannot fail: the text is in memory, the delimiter is ASCII and row lengths may vary.
            .flatten()
            .map(move |record| Row { source: self, record })
            // A row of just `""` is not blank: it encodes a missing value in a single column.
            .filter(|row| !row.first_nonblank_cell().is_empty() || row.record == vec![""])
    }
}

impl Row<'_> {
    /// Returns the cells, with surrounding whitespace and quotes removed.
    pub(super) fn cells(&self) -> impl Iterator<Item = &str> {
        // The `csv` crate does not recognize a quote that follows a space.
        let cells = self.record.iter().map(str::trim).map(|cell| {
            cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).map_or(cell, str::trim)
        });
        // Space-aligned columns are separated by several spaces.
        cells.filter(|cell| self.source.delimiter != b' ' || !cell.is_empty())
    }

    /// Returns the number of cells, excluding trailing blank ones.
    pub(super) fn width(&self) -> usize {
        self.cells().zip(1..).filter(|(cell, _)| !cell.is_empty()).last().map_or(0, |last| last.1)
    }

    /// Returns whether the row has fewer than `width` cells, or a non-blank cell after them.
    pub(super) fn is_ragged(&self, width: usize) -> bool {
        let mut cells = self.cells();
        cells.by_ref().take(width).count() < width || cells.any(|cell| !cell.is_empty())
    }

    /// Returns the number of numeric cells.
    pub(super) fn count_numeric_cells(&self) -> usize {
        self.cells().filter(|cell| is_number(cell)).count()
    }

    /// Returns the first non-blank cell.
    pub(super) fn first_nonblank_cell(&self) -> &str {
        self.cells().find(|cell| !cell.is_empty()).unwrap_or_default()
    }

    pub(super) fn is_numeric(&self) -> bool {
        is_number(self.first_nonblank_cell())
            && self.cells().all(|cell| cell.is_empty() || is_number(cell))
    }

    /// Returns whether the row has words and no numbers. `1O` counts as a typo, not a word.
    pub(super) fn is_header_like(&self) -> bool {
        let is_word = |cell: &str| cell.starts_with(|c: char| !c.is_ascii_digit() && c != '-');
        self.count_numeric_cells() == 0
            && self.cells().any(|cell| is_word(cell) && !is_missing(cell))
    }

    /// Returns whether the row is a NumPy-style comment or Excel's `sep=` line.
    pub(super) fn is_comment(&self) -> bool {
        let first_cell = self.first_nonblank_cell();
        let is_bare = self.source.delimiter == b' ' || self.width() == 1;
        let is_marked = |mark: &str| {
            first_cell
                .strip_prefix(mark)
                .is_some_and(|rest| rest.starts_with(' ') || rest.is_empty() && is_bare)
        };
        ["#", "%", "//"].into_iter().any(is_marked) || first_cell.starts_with("sep=")
    }

    /// Returns the 1-based line on which the row starts. Scans all the preceding text.
    pub(super) fn line_number(&self) -> usize {
        let text = self.source.text;
        // A record's offset precedes any empty lines before the record.
        let offset = self.record.position().map_or(0, |offset| offset.byte() as usize);
        let below = text.get(offset..).unwrap_or_default().trim_start_matches(['\r', '\n']);
        let above = &text[..text.len() - below.len()];
        1 + above.matches(['\r', '\n']).count() - above.matches("\r\n").count()
    }
}
