//! Printing in NumPy's style.

use std::fmt::{self, Write};

use super::{TensorBase, TensorView};
use crate::{Data, Scalar, c128};

/// A tensor with more elements than this is elided.
const ELISION_THRESHOLD: usize = 1000;
/// The number of indices that are printed at each end of an elided axis.
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 80;
const DEFAULT_DECIMALS: usize = 4;

/// Prints nested brackets with aligned columns. Beyond 1,000 elements, only three indices at each
/// end of an axis are shown, unless the format is `{:#}`. Floats have up to four decimals, or the
/// format's precision, and use scientific notation for very large or small magnitudes.
impl<D: Data> fmt::Display for TensorBase<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shows_all = f.alternate();
        format_tensor(&self.view(), shows_all, f)
    }
}

/// Prints the dtype, the shape and the elements. Large tensors are always elided.
impl<D: Data> fmt::Debug for TensorBase<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.dtype, self.shape(), if self.rank() > 1 { '\n' } else { ' ' })?;
        format_tensor(&self.view(), false, f)
    }
}

fn format_tensor(tensor: &TensorView, shows_all: bool, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    if tensor.is_empty() {
        return f.write_str("[]");
    }
    let elides = !shows_all && tensor.len() > ELISION_THRESHOLD;
    let printed = PrintedIndices { shape: tensor.shape(), elides };
    let value = |index: &[isize]| tensor.scalar_at(index).expect("shown indices are in range");
    let values: Vec<_> = printed.indices().map(|index| value(&index)).collect();
    let cells = format_elements(&values, f.precision());
    let width = cells.iter().map(String::len).max().unwrap_or(0);

    let rank = tensor.rank();
    let mut column = 0;
    for (index, cell) in printed.indices().zip(&cells) {
        // Each trailing 0 in the index opens a bracket, and closes one of the previous element.
        let opened = index.iter().rev().take_while(|&&i| i == 0).count();
        let indent = " ".repeat(rank - opened);
        if let Some(axis) = (rank - opened).checked_sub(1) {
            f.write_str(&"]".repeat(opened))?;
            let gap = if index[axis] == -(EDGE_ITEMS as isize) { &["..."][..] } else { &[] };
            for item in gap.iter().chain([&""]) {
                let item_width = if item.is_empty() { width } else { item.len() };
                if opened > 0 || column + 1 + item_width + rank > LINE_WIDTH {
                    write!(f, "{}{indent}{item}", "\n".repeat(opened.max(1)))?;
                    column = indent.len() + item.len();
                } else {
                    write!(f, " {item}")?;
                    column += 1 + item.len();
                }
            }
        }
        write!(f, "{}{cell:>width$}", "[".repeat(opened))?;
        column += opened + width;
    }
    (0..rank).try_for_each(|_| f.write_char(']'))
}

struct PrintedIndices<'a> {
    shape: &'a [usize],
    elides: bool,
}

impl PrintedIndices<'_> {
    /// Returns the indices to print, in order. Those after a gap count from the end.
    fn indices(&self) -> impl Iterator<Item = Vec<isize>> {
        std::iter::successors(Some(vec![0; self.shape.len()]), |index| {
            let mut index = index.clone();
            for (i, &len) in index.iter_mut().zip(self.shape).rev() {
                let skips = self.elides && len > 2 * EDGE_ITEMS && *i + 1 == EDGE_ITEMS as isize;
                *i = if skips { -(EDGE_ITEMS as isize) } else { (*i + 1) % len as isize };
                if *i != 0 {
                    return Some(index);
                }
            }
            None
        })
    }
}

/// Formats `values` with a common notation and number of decimals.
fn format_elements(values: &[Scalar], decimals: Option<usize>) -> Vec<String> {
    if values[0].dtype().is_complex() {
        let parts = values.iter().map(|z| z.to::<c128>()).flat_map(|z| [z.re, z.im]);
        let parts = format_elements(&parts.map(Scalar::from).collect::<Vec<_>>(), decimals);
        let sign = |im: &str| if im.starts_with('-') { "" } else { "+" };
        return parts.chunks(2).map(|z| format!("{}{}{}i", z[0], sign(&z[1]), z[1])).collect();
    }
    if !values[0].dtype().is_float() {
        return values.iter().map(Scalar::to_string).collect();
    }
    let floats = || values.iter().map(|value| value.to::<f64>());
    let magnitudes = || floats().filter(|x| x.is_finite() && *x != 0.0).map(f64::abs);
    let is_scientific = magnitudes().any(|magnitude| magnitude >= 1e8)
        || magnitudes().any(|magnitude| magnitude < 1e-4);
    let text = |x: f64, decimals: usize| {
        if is_scientific { format!("{x:.decimals$e}") } else { format!("{x:.decimals$}") }
    };
    let required_decimals = |x| {
        let full = text(x, DEFAULT_DECIMALS);
        let zeros = full
            .bytes()
            .take_while(|&c| c != b'e')
            .fold(0, |n, c| if c == b'0' { n + 1 } else { 0 });
        DEFAULT_DECIMALS - zeros
    };
    let decimals =
        decimals.unwrap_or_else(|| magnitudes().map(required_decimals).fold(1, usize::max));
    floats().map(|x| text(x, decimals)).collect()
}
