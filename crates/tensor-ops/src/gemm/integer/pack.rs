//! Packing of 8-bit values into the 32-bit words that the int8 microkernel multiplies.

use tensor_core::{DType, Layout};

use crate::simd::{Int8Backend, MAX_TILE_COLUMNS};
use crate::strided_view::Matrix;

/// The offset that maps `i8` to `u8` and preserves order.
pub(super) const SIGN_OFFSET: i32 = 128;

/// Packs the rhs of an [`IntegerMatmulKernel`](super::IntegerMatmulKernel). Operands: the rhs, and
/// an output of [`Self::packed_bytes`] bytes.
///
/// A panel has one line of words per 2 or 4 rows of the rhs, followed by a line of column sums,
/// and by overflow flags if the backend needs them.
/// The last byte of the output is 1 if all values have 7 bits, which may select another backend.
#[derive(Clone, Debug)]
pub struct PackInt8Rhs {
    pub(super) multiplier: Int8Backend,
    pub(super) dtype: DType,
    pub(crate) layout: Layout,
}

impl PackInt8Rhs {
    /// Returns the size of the packed rhs.
    pub fn packed_bytes(&self) -> usize {
        let panel_count = self.shape()[1].div_ceil(self.multiplier.packing_and_tile_width().1);
        panel_count * self.panel_bytes().max(self.specialize_for_7_bit_rhs().panel_bytes()) + 1
    }

    fn specialize_for_7_bit_rhs(&self) -> Self {
        Self { multiplier: self.multiplier.specialize_for_7_bit_rhs(), ..self.clone() }
    }

    /// Returns the kernel with the backend that `packed` was packed for.
    pub(super) fn specialize_for_packed(&self, packed: &[u8]) -> Self {
        if packed.last() == Some(&1) { self.specialize_for_7_bit_rhs() } else { self.clone() }
    }

    /// Returns the depth and the column count.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.layout.shape()[0], self.layout.shape()[1]]
    }

    /// Returns the number of words in an rhs column, which equals that in an lhs row.
    pub(super) fn words_per_column(&self) -> usize {
        let words = self.shape()[0].div_ceil(self.multiplier.packing_and_tile_width().0);
        if self.multiplier.needs_overflow_flags() { words.next_multiple_of(2) } else { words }
    }

    fn line_bytes(&self) -> usize {
        self.multiplier.packing_and_tile_width().1 * size_of::<u32>()
    }

    fn panel_bytes(&self) -> usize {
        let (words, line_bytes) = (self.words_per_column(), self.line_bytes());
        let flag_count = if self.multiplier.needs_overflow_flags() { words / 2 } else { 0 };
        (words + 1 + flag_count.div_ceil(line_bytes)) * line_bytes
    }

    /// Packs `b` into `packed`, which must be zero-initialized.
    pub(crate) fn pack(&self, b: Matrix<'_, u8>, packed: &mut [u8]) {
        let ([depth, columns], flip) =
            (self.shape(), if self.dtype == DType::U8 { SIGN_OFFSET as u8 } else { 0 });
        let get_code = |row: usize, column: usize| (b.get([row, column]) ^ flip).cast_signed();
        let has_7_bits = (0..depth)
            .all(|row| (0..columns).all(|column| get_code(row, column).unsigned_abs() <= 64));
        packed[self.packed_bytes() - 1] = has_7_bits.into();
        self.specialize_for_packed(packed).pack_panels(get_code, packed);
    }

    fn pack_panels(&self, get_code: impl Fn(usize, usize) -> i8, packed: &mut [u8]) {
        let ((values_per_word, width), [depth, columns]) =
            (self.multiplier.packing_and_tile_width(), self.shape());
        for (panel, first) in
            packed.chunks_exact_mut(self.panel_bytes()).zip((0..columns).step_by(width))
        {
            let (mut sums, size) = ([0_i32; MAX_TILE_COLUMNS], size_of::<u32>() / values_per_word);
            for row in 0..depth {
                let line = &mut panel
                    [row / values_per_word * self.line_bytes() + row % values_per_word * size..];
                for (lane, column) in (first..columns.min(first + width)).enumerate() {
                    let code = get_code(row, column);
                    sums[lane] = sums[lane].wrapping_add(code.into());
                    line[lane * size_of::<u32>()..][..size]
                        .copy_from_slice(&i16::from(code).to_le_bytes()[..size]);
                }
            }
            let (lines, rest) = panel.split_at_mut(self.words_per_column() * self.line_bytes());
            let (stored_sums, overflow_flags) = rest.split_at_mut(self.line_bytes());
            stored_sums.copy_from_slice(bytemuck::cast_slice(&sums[..width]));
            for (flag, line_pair) in
                overflow_flags.iter_mut().zip(lines.chunks_exact(2 * self.line_bytes()))
            {
                *flag = can_overflow_16_bit_sum(line_pair).into();
            }
        }
    }

    /// Returns the lines and the overflow flags of panel `index`, and its column sums.
    #[inline(always)]
    pub(super) fn panel<'a>(
        &self,
        packed: &'a [u8],
        index: usize,
    ) -> ([&'a [u8]; 2], [i32; MAX_TILE_COLUMNS]) {
        let panel = &packed[index * self.panel_bytes()..][..self.panel_bytes()];
        let (lines, rest) = panel.split_at(self.words_per_column() * self.line_bytes());
        let (stored, overflow_flags) = rest.split_at(self.line_bytes());
        let mut sums = [0; MAX_TILE_COLUMNS];
        bytemuck::cast_slice_mut(&mut sums)[..stored.len()].copy_from_slice(stored);
        ([lines, overflow_flags], sums)
    }
}

/// Returns whether two adjacent bytes in both lines of `line_pair`, times any `u8` values, can sum to
/// more than an `i16` holds.
fn can_overflow_16_bit_sum(line_pair: &[u8]) -> bool {
    const MAX_TOTAL: i32 = i16::MAX as i32 / u8::MAX as i32;
    let (first, second) = line_pair.split_at(line_pair.len() / 2);
    first.as_chunks().0.iter().zip(second.as_chunks().0).any(|(&[a, b], &[c, d])| {
        let values = [a, b, c, d].map(|byte: u8| i32::from(byte.cast_signed()));
        [1, -1].iter().any(|sign| values.iter().map(|x| (sign * x).max(0)).sum::<i32>() > MAX_TOTAL)
    })
}

/// The lhs, with contiguous rows.
#[derive(Clone, Copy)]
pub(crate) enum LhsMatrix<'a> {
    Unsigned(Matrix<'a, u8>),
    Signed(Matrix<'a, i8>),
    Floats(Matrix<'a, f32>),
}

impl LhsMatrix<'_> {
    /// Packs `row` into `words` as unsigned values, and returns their sum.
    #[inline(always)]
    pub(super) fn pack_row(
        self,
        row: usize,
        values_per_word: usize,
        words_per_column: &mut [u32],
    ) -> i32 {
        match self {
            Self::Unsigned(a) => {
                pack_words(a.row(row), values_per_word, words_per_column, |code| code)
            }
            Self::Signed(a) => pack_words(a.row(row), values_per_word, words_per_column, |code| {
                code.cast_unsigned() ^ SIGN_OFFSET as u8
            }),
            // Equivalent to `x as u8`, in a form that the compiler vectorizes. NaN becomes 0.
            Self::Floats(a) => pack_words(a.row(row), values_per_word, words_per_column, |x| {
                let bounded = if x > 0.0 { x.min(255.0) } else { 0.0 };
                (bounded.trunc() + (1 << 23) as f32).to_bits() as u8
            }),
        }
    }
}

#[inline(always)]
fn pack_words<T: Copy>(
    row: &[T],
    values_per_word: usize,
    words_per_column: &mut [u32],
    quantize: impl Fn(T) -> u8,
) -> i32 {
    #[inline(always)]
    fn convert_and_sum_row<T: Copy, C: From<u8>>(
        row: &[T],
        slots: &mut [C],
        quantize: impl Fn(T) -> u8,
    ) -> i32 {
        let mut sum = 0_i32;
        for (slot, &x) in slots.iter_mut().zip(row) {
            (*slot, sum) = (quantize(x).into(), sum.wrapping_add(quantize(x).into()));
        }
        sum
    }
    // The unwritten tail of the last word is multiplied by the zero padding of the rhs.
    match values_per_word {
        2 => {
            convert_and_sum_row::<T, u16>(row, bytemuck::cast_slice_mut(words_per_column), quantize)
        }
        _ => {
            convert_and_sum_row::<T, u8>(row, bytemuck::cast_slice_mut(words_per_column), quantize)
        }
    }
}
