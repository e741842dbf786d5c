//! Selects the tile sizes of an attention kernel, and assembles its source.

use std::fmt::Write;

use tensor_core::DType;

/// One of the three kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Forward,
    /// It also computes the statistics that [`Self::KeyValueGradients`] reads.
    QueryGradient,
    KeyValueGradients,
}

/// The compile-time options of a kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    pub(super) pass: Pass,
    pub(super) dtype: DType,
    pub(super) head_dim: usize,
    pub(super) bias_dtype: Option<DType>,
    /// If not, the bias is a padding mask, and one load serves many queries.
    pub(super) bias_varies_by_query: bool,
    pub(super) has_bias_gradient: bool,
    pub(super) has_soft_cap: bool,
    pub(super) has_dropout: bool,
    pub(super) has_positive_scale: bool,
}

/// How a kernel divides its work. See `kernels/tiles.cu`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) block_rows: usize,
    tile_columns: usize,
    pub(super) warp_count: usize,
    /// Whether the resident rows stay in registers.
    caches_fragments: bool,
    /// The number of blocks that must fit on a multiprocessor, which limits their registers.
    min_blocks: usize,
    uses_wgmma: bool,
}

impl Variant {
    /// Returns whether a score is just a dot product times a positive scale.
    fn has_plain_scores(&self) -> bool {
        self.bias_dtype.is_none() && !self.has_soft_cap && self.has_positive_scale
    }

    /// Returns the bytes of one row in shared memory.
    pub(super) fn count_row_bytes(&self) -> usize {
        2 * self.head_dim.next_multiple_of(64)
    }

    /// Selects the tiling that is fastest on an H100. Without `wgmma`, it needs at most the 99 KiB of shared memory that a block
    /// has on every GPU with bf16 tensor cores.
    pub(super) fn select_tiling(&self, uses_wgmma: bool) -> Tiling {
        use Pass::{Forward, KeyValueGradients, QueryGradient};
        let is_wide = self.head_dim > 64;
        let (block_rows, tile_columns, warp_count, caches_fragments, mut min_blocks) =
            match (uses_wgmma, is_wide, self.pass) {
                (true, false, Forward) => (64, 64, 4, false, 5),
                (true, false, QueryGradient) => (64, 64, 4, false, 4),
                (true, false, KeyValueGradients) => (64, 64, 4, true, 2),
                (true, true, Forward) => (128, 64, 8, false, 2),
                (true, true, _) => (64, 64, 4, false, 2),
                (false, false, Forward) => (64, 64, 4, true, 4),
                (false, false, QueryGradient) => (64, 64, 4, true, 3),
                (false, true, KeyValueGradients) => (64, 32, 4, false, 2),
                (false, _, _) => (64, 64, 4, true, 2),
            };
        // Each option needs more registers.
        if !self.has_plain_scores() || self.has_dropout {
            min_blocks = (min_blocks - 1).max(8 / warp_count);
        }
        Tiling { block_rows, tile_columns, warp_count, caches_fragments, min_blocks, uses_wgmma }
    }

    pub(super) fn count_shared_bytes(&self, tiling: &Tiling) -> usize {
        let (resident_tensors, statistics_bytes) = match self.pass {
            Pass::Forward => (1, 0),
            Pass::QueryGradient => (2, 0),
            Pass::KeyValueGradients => (2, 16),
        };
        let stage_bytes = tiling.tile_columns * (2 * self.count_row_bytes() + statistics_bytes);
        resident_tensors * tiling.block_rows * self.count_row_bytes() + 2 * stage_bytes
    }

    /// Returns the source of a module whose one kernel is named `attention`.
    pub(super) fn generate_source(&self, tiling: &Tiling) -> String {
        let integers = [
            ("HEAD_DIM", self.head_dim),
            ("BLOCK_ROWS", tiling.block_rows),
            ("TILE_COLUMNS", tiling.tile_columns),
            ("WARP_COUNT", tiling.warp_count),
            ("MIN_BLOCKS", tiling.min_blocks),
        ];
        let flags = [
            ("IS_BF16", self.dtype == DType::BF16),
            ("USES_WGMMA", tiling.uses_wgmma),
            ("CACHES_FRAGMENTS", tiling.caches_fragments),
            ("HAS_PLAIN_SCORES", self.has_plain_scores()),
            ("HAS_BIAS", self.bias_dtype.is_some()),
            ("BIAS_VARIES_BY_QUERY", self.bias_varies_by_query),
            ("HAS_BIAS_GRADIENT", self.has_bias_gradient),
            ("HAS_SOFT_CAP", self.has_soft_cap),
            ("HAS_DROPOUT", self.has_dropout),
        ];
        let bias = if self.bias_dtype == Some(self.dtype) { "unsigned short" } else { "float" };
        let mut source = format!("using Bias = {bias};\n");
        for (name, value) in integers {
            _ = writeln!(source, "constexpr int {name} = {value};");
        }
        for (name, value) in flags {
            _ = writeln!(source, "constexpr bool {name} = {value};");
        }
        source.extend([
            include_str!("kernels/ptx.cu"),
            include_str!("kernels/tiles.cu"),
            include_str!("kernels/scores.cu"),
            include_str!("kernels/block.cu"),
            match self.pass {
                Pass::Forward => include_str!("kernels/forward.cu"),
                Pass::QueryGradient => include_str!("kernels/query_gradient.cu"),
                Pass::KeyValueGradients => include_str!("kernels/key_value_gradients.cu"),
            },
        ]);
        source
    }
}
