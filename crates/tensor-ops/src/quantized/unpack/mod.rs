//! Unpacking of quantized blocks to bytes, with one weight row per SIMD lane.
//!
//! Every block scheme is `scale * code - minimum` over groups of 16 or 32. A group unpacks to one
//! vector per four codes, followed by a vector of scales and a vector of minima.

mod block;
mod schemes;

use tensor_core::Scheme;

use self::block::{Block, Bytes16};
use crate::simd::{Int8Dot, IntegerLanes, IsaToken};

/// The size and signedness of a scheme's groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GroupFormat {
    /// 16 codes in `0..=127`.
    Unsigned16,
    /// 32 codes in `0..=15`.
    Nibbles32,
    /// 32 codes in `0..=127`.
    Unsigned32,
    /// 32 signed codes.
    Signed32,
}

impl GroupFormat {
    pub(super) fn from_scheme(scheme: Scheme) -> Option<Self> {
        use Scheme::*;
        match scheme {
            Q2_K | Q3_K | Q6_K => Some(Self::Unsigned16),
            Q4_0 | Q4_1 | Q4_K => Some(Self::Nibbles32),
            Q5_0 | Q5_1 | Q5_K => Some(Self::Unsigned32),
            Q8_0 | IQ4_NL | IQ4_XS | MXFP4 => Some(Self::Signed32),
            _ => None,
        }
    }

    pub(super) fn values_per_group(self) -> usize {
        if self == Self::Unsigned16 { 16 } else { 32 }
    }

    /// Returns the words per group in one row: the codes, the scale and the minimum.
    pub(super) fn words_per_group(self) -> usize {
        self.values_per_group() / 4 + 2
    }
}

/// The same blocks of adjacent weight rows.
#[derive(Clone, Copy)]
pub(super) struct RowBlock<'a> {
    /// One row per lane, all of equal length.
    pub(super) rows: [&'a [u8]; 16],
    /// The start of the bytes to prefetch. As many bytes are prefetched as `rows` hold.
    pub(super) prefetch_ptr: *const u8,
    /// Whether signed codes are offset by 128, to make them unsigned.
    pub(super) offsets_signed: bool,
}

/// Consumes the groups of a row block, in order.
pub(super) trait GroupSink<V> {
    /// Whether each lane continues with the row after its own. The bytes ahead of each lane are
    /// then prefetched, instead of those at [`RowBlock::prefetch_ptr`].
    const READS_STREAMS: bool = false;

    /// `code_bits` is as in [`Int8Dot::accumulate_dot`].
    fn consume_group(&mut self, codes: &[V], scale: V, minimum: V, code_bits: u32);
}

/// Stores the groups in a panel, for reuse by several input rows.
pub(super) struct PanelWriter<'a, V>(pub(super) IsaToken<V>, pub(super) &'a mut [f32]);

impl<V: IntegerLanes> GroupSink<V> for PanelWriter<'_, V> {
    #[inline(always)]
    fn consume_group(&mut self, codes: &[V], scale: V, minimum: V, _: u32) {
        let (isa, words) = (self.0, codes.len());
        let scratch = crate::threads::split_off_scratch(&mut self.1, (words + 2) * V::LANES);
        for (word, &codes) in codes.iter().enumerate() {
            isa.store(&mut scratch[word * V::LANES..], codes);
        }
        isa.store(&mut scratch[words * V::LANES..], scale);
        isa.store(&mut scratch[(words + 1) * V::LANES..], minimum);
    }
}

/// Unpacks `row_block` into `sink`, which may use the instructions of `dot`.
pub(super) fn unpack_row_block<D: Int8Dot, S: GroupSink<D::Vector>>(
    dot: D,
    scheme: Scheme,
    row_block: &RowBlock<'_>,
    sink: S,
) -> S {
    macro_rules! dispatch_scheme {
        ($($scheme:ident $code_bits:literal $format:ident),*) => {
            match scheme {
                $(Scheme::$scheme => for_each_block::<_, _, _, _, $code_bits>(dot, row_block, sink, #[inline(always)] |block, out| schemes::$format(block, out)),)*
                _ => unreachable!("`scheme` must have a `GroupFormat`, got {scheme}"),
            }
        };
    }
    dispatch_scheme!(
        Q4_0 4 unpack_q4_0, Q4_1 4 unpack_q4_1, Q5_0 5 unpack_q5_0, Q5_1 5 unpack_q5_1,
        Q8_0 8 unpack_q8_0, Q2_K 2 unpack_q2_k, Q3_K 3 unpack_q3_k, Q4_K 4 unpack_q4_k,
        Q5_K 5 unpack_q5_k, Q6_K 6 unpack_q6_k, IQ4_NL 8 unpack_iq4_nl, IQ4_XS 8 unpack_iq4_xs,
        MXFP4 8 unpack_mxfp4
    )
}

#[inline(always)]
fn for_each_block<
    D: Int8Dot<Vector = V>,
    V: IntegerLanes,
    S: GroupSink<V>,
    const BYTES: usize,
    const CODE_BITS: u32,
>(
    dot: D,
    row_block: &RowBlock<'_>,
    sink: S,
    format: impl Fn(Block<'_, V, BYTES>, &mut GroupEmitter<V, S>),
) -> S {
    let isa = dot.isa();
    dot.with_target_features(
        #[inline(always)]
        move || {
            let (RowBlock { rows, prefetch_ptr, offsets_signed }, mut blocks) =
                (*row_block, [&[][..]; 16]);
            let (len, count) = (rows[0].len(), rows[0].len() / BYTES);
            for (blocks, row) in blocks[..V::LANES].iter_mut().zip(rows) {
                *blocks = &row[..len].as_chunks::<BYTES>().0[..count];
            }
            let mut out = GroupEmitter { isa, sink, offsets_signed, code_bits: CODE_BITS };
            for index in 0..count {
                let prefetch_ptr = (!S::READS_STREAMS)
                    .then(|| prefetch_ptr.wrapping_add(index * V::LANES * BYTES));
                let block = Block { isa, rows: &blocks, index, prefetch_ptr };
                if S::READS_STREAMS {
                    block.prefetch_streams();
                }
                format(block, &mut out);
            }
            out.sink
        },
    )
}

struct GroupEmitter<V, S> {
    isa: IsaToken<V>,
    sink: S,
    offsets_signed: bool,
    code_bits: u32,
}

impl<V: IntegerLanes, S: GroupSink<V>> GroupEmitter<V, S> {
    #[inline(always)]
    fn emit_group_with_minimum<const N: usize>(
        &mut self,
        codes: [Bytes16<V>; N],
        scale: V,
        minimum: V,
    ) {
        let mut words = [codes[0].0; N];
        for (words, codes) in words.iter_mut().zip(&codes) {
            *words = codes.0;
        }
        self.sink.consume_group(words.as_flattened(), scale, minimum, self.code_bits);
    }

    /// Emits a group whose zero point is `zero`.
    #[inline(always)]
    fn emit_group_with_zero_point<const N: usize>(
        &mut self,
        codes: [Bytes16<V>; N],
        scale: V,
        zero: f32,
    ) {
        self.emit_group_with_minimum(codes, scale, scale * self.isa.splat(zero));
    }

    #[inline(always)]
    fn emit_signed_group(&mut self, [a, b]: [Bytes16<V>; 2], scale: V) {
        let signs = scale.splat_bits(if self.offsets_signed { 0x8080_8080 } else { 0 });
        let codes = [
            a.map(
                #[inline(always)]
                |_, word| word.xor_bits(signs),
            ),
            b.map(
                #[inline(always)]
                |_, word| word.xor_bits(signs),
            ),
        ];
        let zero = self.isa.splat(if self.offsets_signed { 128.0 } else { 0.0 });
        self.emit_group_with_minimum(codes, scale, scale * zero);
    }
}
