//! Parsing numbers with a decimal point or a decimal comma.

use crate::conversion::is_exact_in_f64;

/// The separator between the integer and fractional parts of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecimalMark {
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

use DecimalMark::{Comma, Point};

/// Thousands separators that are valid with either decimal mark: apostrophes and no-break spaces.
const GROUP_SEPARATORS: [char; 4] = ['\'', '\u{2019}', '\u{a0}', '\u{202f}'];

impl DecimalMark {
    pub(super) fn to_char(self) -> char {
        match self {
            Point => '.',
            Comma => ',',
        }
    }

    pub(super) fn opposite(self) -> Self {
        match self {
            Point => Comma,
            Comma => Point,
        }
    }

    /// Returns the decimal mark with which `cell` parses, if exactly one does.
    pub(super) fn infer_from_cell(cell: &str) -> Option<Self> {
        if !cell.contains(['.', ',']) {
            return None;
        }
        match (Point.parse_number(cell), Comma.parse_number(cell)) {
            (Some(_), None) => Some(Point),
            (None, Some(_)) => Some(Comma),
            _ => None,
        }
    }

    pub(super) fn parse_number(self, cell: &str) -> Option<f64> {
        match cell {
            "True" | "TRUE" | "true" => return Some(1.0),
            "False" | "FALSE" | "false" => return Some(0.0),
            _ => {}
        }
        let plain = if self == Point { cell.parse().ok() } else { None };
        let value: f64 = plain.or_else(|| self.normalize_number(cell)?.parse().ok())?;
        let overflowed = value.is_infinite() && cell.contains(|c: char| c.is_ascii_digit());
        (!overflowed).then_some(value)
    }

    /// Returns whether `cell` is an integer of at most 64 bits that differs from its parsed `value`.
    pub(super) fn is_rounded_integer(self, cell: &str, value: f64) -> bool {
        ((1_u64 << f64::MANTISSA_DIGITS) as f64..=u64::MAX as f64).contains(&value.abs())
            && self
                .normalize_number(cell)
                .is_some_and(|text| text.parse().is_ok_and(|x| !is_exact_in_f64(x)))
    }

    /// Rewrites a number in Rust syntax. Returns `None` if thousands separators are misplaced.
    fn normalize_number(self, cell: &str) -> Option<String> {
        let cell = cell.replace('\u{2212}', "-");
        let (sign, digits) = cell.split_at(usize::from(cell.starts_with(['-', '+'])));
        let (integer_part, fraction) =
            digits.split_at(digits.find(self.to_char()).unwrap_or(digits.len()));
        let groups: Vec<_> = integer_part
            .split(|c| c == self.opposite().to_char() || GROUP_SEPARATORS.contains(&c))
            .collect();
        if let [first, others @ ..] = &groups[..]
            && !others.is_empty()
        {
            let is_valid_grouping = (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && others.iter().all(|group| group.len() == 3)
                && groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
            is_valid_grouping.then_some(())?;
        }
        Some([sign, &groups.concat(), &fraction.replacen(self.to_char(), ".", 1)].concat())
    }
}

/// Returns whether `cell` parses with either decimal mark.
pub(super) fn is_number(cell: &str) -> bool {
    Point.parse_number(cell).or_else(|| Comma.parse_number(cell)).is_some()
}

/// Returns whether `cell` denotes a missing value.
pub(super) fn is_missing(cell: &str) -> bool {
    // Case-sensitive, because `Na` (sodium) is a valid column name.
    ["", "NA", "na", "N/A", "n/a", "#N/A", "null", "NULL", "Null"].contains(&cell)
}
