//! Loads and bit manipulation of quantized blocks, with one weight row per SIMD lane.

use tensor_core::f16;

use crate::simd::{IntegerLanes, IsaToken, prefetch};

/// How far ahead of each stream to prefetch.
const STREAM_PREFETCH_BYTES: usize = 384;

/// One block of each row.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, V, const BYTES: usize> {
    pub(super) isa: IsaToken<V>,
    pub(super) rows: &'a [&'a [[u8; BYTES]]; 16],
    pub(super) index: usize,
    /// The start of the bytes to prefetch. As many bytes are prefetched as are read.
    pub(super) prefetch_ptr: Option<*const u8>,
}

impl<'a, V: IntegerLanes, const BYTES: usize> Block<'a, V, BYTES> {
    #[inline(always)]
    fn lane_bytes<const N: usize>(self, lane: usize, offset: usize) -> &'a [u8; N] {
        self.rows[lane][self.index][offset..]
            .first_chunk()
            .expect("`offset + N` must be within the block")
    }

    /// Prefetches in software, since interleaved rows are too short for the hardware prefetcher.
    /// Requests are issued a few at a time, because a burst would stall the arithmetic.
    #[inline(always)]
    fn prefetch_bytes(self, offset: usize, count: usize) {
        let Some(prefetch_ptr) = self.prefetch_ptr else { return };
        for line in 0..(count * V::LANES).div_ceil(64) {
            prefetch(prefetch_ptr.wrapping_add(offset * V::LANES + 64 * line));
        }
    }

    /// Prefetches ahead of each lane. The hardware prefetcher loses a stream whose blocks are not
    /// read in order, as those of `Q6_K` are.
    #[inline(always)]
    pub(super) fn prefetch_streams(self) {
        if self.index.is_multiple_of((64 / BYTES).max(1)) {
            for row in &self.rows[..V::LANES] {
                let block = row.as_ptr().wrapping_add(self.index).cast::<u8>();
                for line in 0..BYTES.div_ceil(64) {
                    prefetch(block.wrapping_add(STREAM_PREFETCH_BYTES + 64 * line));
                }
            }
        }
    }

    /// Loads 16 bytes at `offset` from each row.
    #[inline(always)]
    pub(super) fn load_16_bytes(self, offset: usize) -> Bytes16<V> {
        self.prefetch_bytes(offset, 16);
        let mut quads = [self.isa.splat(0.0); 4];
        for (row, vector) in quads.iter_mut().enumerate() {
            *vector = V::load_quads(
                self.isa,
                #[inline(always)]
                |quad| self.lane_bytes(4 * quad + row, offset),
            );
        }
        Bytes16(V::transpose_quads(quads))
    }

    /// Loads 16 bytes at `offset`, and returns their low nibbles and their high nibbles.
    #[inline(always)]
    pub(super) fn load_nibbles(self, offset: usize) -> [Bytes16<V>; 2] {
        let pairs = self.load_16_bytes(offset);
        [pairs.extract_bits(0, 4), pairs.extract_bits(4, 4)]
    }

    /// Loads 4 bytes at `offset` from each row.
    #[inline(always)]
    pub(super) fn load_word(self, offset: usize) -> V {
        self.prefetch_bytes(offset, 4);
        let mut words = [0.0; 16];
        for (lane, word) in words[..V::LANES].iter_mut().enumerate() {
            *word = f32::from_le_bytes(*self.lane_bytes(lane, offset));
        }
        self.isa.load(&words)
    }

    #[inline(always)]
    pub(super) fn load_f16(self, offset: usize) -> V {
        self.prefetch_bytes(offset, 2);
        let mut f16_values = [f16::ZERO; 16];
        for (lane, half) in f16_values[..V::LANES].iter_mut().enumerate() {
            *half = f16::from_le_bytes(*self.lane_bytes(lane, offset));
        }
        V::load_f16(self.isa, &f16_values)
    }
}

/// Sixteen bytes of each row, in four words.
#[derive(Clone, Copy)]
pub(super) struct Bytes16<V>(pub(super) [V; 4]);

impl<V: IntegerLanes> Bytes16<V> {
    #[inline(always)]
    pub(super) fn map(self, f: impl Fn(usize, V) -> V) -> Self {
        let [a, b, c, d] = self.0;
        Self([f(0, a), f(1, b), f(2, c), f(3, d)])
    }

    /// Extracts `count` bits of each byte, starting at bit `first`.
    #[inline(always)]
    pub(super) fn extract_bits(self, first: usize, count: usize) -> Self {
        let mask = self.0[0].splat_bits(((1 << count) - 1) * 0x0101_0101);
        self.map(
            #[inline(always)]
            |_, word| word.shift_bits_right(first as i32).and_bits(mask),
        )
    }

    /// Inserts the bits of `high` above the low `count` bits of each byte.
    #[inline(always)]
    pub(super) fn insert_high_bits(self, count: usize, high: Self) -> Self {
        self.map(
            #[inline(always)]
            |index, word| word.or_bits(high.0[index].shift_bits_left(count as i32)),
        )
    }

    #[inline(always)]
    pub(super) fn lookup_table(self, table: [i8; 16]) -> Self {
        self.map(
            #[inline(always)]
            |_, word| word.lookup_bytes(table),
        )
    }

    /// Extracts `count` bits of `byte`, starting at bit `first`, and converts them to a float.
    #[inline(always)]
    pub(super) fn extract_as_float(self, byte: usize, first: usize, count: usize) -> V {
        extract_bit_field(self.0[byte / 4], byte % 4 * 8 + first, count).convert_i32_to_f32()
    }

    /// Expands 16 bits of `word`, starting at bit `first`, to one byte each.
    #[inline(always)]
    pub(super) fn from_bits(word: V, first: usize) -> Self {
        let expanded = Self([word; 4]).map(
            #[inline(always)]
            |index, word| {
                let four = extract_bit_field(word, first + 4 * index, 4);
                let twice = four.or_bits(four.shift_bits_left(7));
                twice.or_bits(twice.shift_bits_left(14))
            },
        );
        expanded.extract_bits(0, 1)
    }
}

#[inline(always)]
pub(super) fn extract_bit_field<V: IntegerLanes>(word: V, first: usize, count: usize) -> V {
    word.shift_bits_right(first as i32).and_bits(word.splat_bits((1 << count) - 1))
}
