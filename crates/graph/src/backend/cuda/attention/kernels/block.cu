// The part of attention that one block computes, and its loop over the tiles of the other sequence.

// One step of the loop: a tile's first column, and the query head, relative to the block's first.
struct Cursor {
    int column, head;
};

// The rows of a block are the queries of one head, and its columns are keys. If `IsTransposed`, the
// rows are the keys of one KV head, and the columns are the queries of each head that shares it.
template <bool IsTransposed> struct Block {
    const Parameters& p;
    const int row_count = IsTransposed ? p.key_count : p.query_count;
    const int column_count = IsTransposed ? p.query_count : p.key_count;
    const int streamed_heads = IsTransposed ? p.group_size : 1;
    int batch, first_head, key_head;
    // The first row of the block, of this warp, and of this lane.
    int first_row, warp_row, lane_row;

    // Within a wave of heads, causal blocks start in order of decreasing work.
    DEVICE Block(const Parameters& parameters) : p(parameters) {
        const u32 head_count = p.head_count / streamed_heads, row_blocks = (row_count + BLOCK_ROWS - 1) / BLOCK_ROWS;
        const u32 wave_start = blockIdx.x / (p.heads_per_wave * row_blocks) * p.heads_per_wave;
        const u32 wave_size = min(p.heads_per_wave, int(p.batch_size * head_count - wave_start));
        const u32 index = blockIdx.x - wave_start * row_blocks, flat_head = wave_start + index % wave_size;
        batch = flat_head / head_count, first_head = flat_head % head_count * streamed_heads;
        key_head = first_head / p.group_size;
        first_row = (IsTransposed ? index / wave_size : row_blocks - 1 - index / wave_size) * BLOCK_ROWS;
        warp_row = first_row + get_warp_index() * WARP_ROWS, lane_row = warp_row + get_lane_index() / 4;
    }

    // The range of columns that `row` sees.
    DEVICE int get_column_start(int row) const {
        return clamp_column(row + (IsTransposed ? 1 - p.band_end : p.band_start));
    }
    DEVICE int get_column_end(int row) const {
        return clamp_column(row + (IsTransposed ? 1 - p.band_start : p.band_end));
    }
    DEVICE int clamp_column(int column) const { return max(0, min(column, column_count)); }

    DEVICE Rows get_own_rows(const TensorView<u16>& tensor) const {
        return tensor.get_rows(batch, IsTransposed ? key_head : first_head);
    }

    // Starts copying the block's rows of `tensor` to `offset`.
    DEVICE ResidentRows copy_resident_rows(u32 offset, const TensorView<u16>& tensor) const {
        copy_tile<BLOCK_ROWS>(offset, get_own_rows(tensor), first_row, row_count);
        return {offset + (warp_row - first_row) * ROW_BYTES, {}};
    }

    // Starts copying a tile of keys to `offset`, and one of values after it.
    DEVICE void copy_keys_and_values(u32 offset, int first_key) const {
        copy_tile<TILE_COLUMNS>(offset, p.keys.get_rows(batch, key_head), first_key, p.key_count);
        copy_tile<TILE_COLUMNS>(offset + TILE_BYTES, p.values.get_rows(batch, key_head), first_key, p.key_count);
    }

    // Converts the dot products at `cursor` to masked scores, and sets the `slopes` of the soft cap.
    DEVICE void compute_scores(Scores& scores, Scores& slopes, Cursor cursor, bool needs_mask) const {
        const int lane_column = cursor.column + get_lane_index() % 4 * 2;
        update_elements(scores, [&](float& score, int r, int c) {
            const int row = lane_row + 8 * r, column = lane_column + c;
            const float bias =
                load_bias(p, batch, first_head + cursor.head, IsTransposed ? column : row, IsTransposed ? row : column);
            score = compute_score(p, score, bias, get_element(slopes, r, c));
            if (needs_mask && (c < get_column_start(row) - lane_column || c >= get_column_end(row) - lane_column))
                score = get_negative_infinity();
        });
    }

    // Calls compute(cursor, stage, needs_mask) for each tile with a visible column, while
    // copy(cursor, stage) fills the other of two stages. prepare() runs once the resident rows are in.
    template <class Copy, class Prepare, class Compute>
    DEVICE void iterate_tiles(Copy copy, Prepare prepare, Compute compute) const {
        const auto count_tiles = [](int columns) { return (columns + TILE_COLUMNS - 1) / TILE_COLUMNS; };
        const int last_row = min(first_row + BLOCK_ROWS, row_count) - 1;
        const int start = get_column_start(first_row) / TILE_COLUMNS, end = count_tiles(get_column_end(last_row));
        const int unmasked_start = count_tiles(get_column_start(last_row));
        const int unmasked_steps = (get_column_end(first_row) / TILE_COLUMNS - unmasked_start) * streamed_heads;
        const int step_count = (end - start) * streamed_heads;
        // The unmasked tiles come first, and the order wraps around.
        Cursor next = {(unmasked_start < end ? unmasked_start : start) * TILE_COLUMNS, 0};

        // The warps that run a matmul together skip the tiles that none of their rows sees.
        constexpr int GROUP_ROWS = USES_WGMMA ? 4 * WARP_ROWS : WARP_ROWS;
        const int group_row = warp_row / GROUP_ROWS * GROUP_ROWS, group_start = get_column_start(group_row);
        const int group_end = group_row < row_count ? get_column_end(group_row + GROUP_ROWS - 1) : 0;

        commit_copies();
        if (step_count > 0) copy(next, 0);
        commit_copies();
        synchronize_copies<CACHES_FRAGMENTS>();
        prepare();
        int step = 0;
        // The compiler would turn a run-time branch around the mask into selects for every tile.
        const auto run_steps = [&](int end_step, bool needs_mask) {
            _Pragma("unroll 1") for (; step < end_step; ++step) {
                const Cursor cursor = next;
                if (!IsTransposed || ++next.head == streamed_heads) {
                    const int column = next.column + TILE_COLUMNS;
                    next = {column < end * TILE_COLUMNS ? column : start * TILE_COLUMNS, 0};
                }
                // After this barrier no warp reads the other stage.
                synchronize_copies<0>();
                if (step + 1 < step_count) copy(next, ~step & 1);
                commit_copies();
                const bool is_visible = cursor.column < group_end && cursor.column + TILE_COLUMNS > group_start;
                if (GROUP_ROWS == BLOCK_ROWS || is_visible) compute(cursor, step & 1, needs_mask);
            }
        };
        run_steps(unmasked_steps, false);
        run_steps(step_count, true);
    }

    // Writes `result` times `factor` to this warp's rows of `tensor`.
    //
    // A masked pair has weight 0, but 0 times infinity is NaN. So rows that are not finite are
    // recomputed from their visible pairs: `get_term(pair)` returns a `Term`
    // of the row's sum.
    template <class GetTerm>
    DEVICE void store_result(const ResidentRows& staging, Result& result, float factor, const TensorView<u16>& tensor,
                             GetTerm get_term) const {
        const Rows rows = get_own_rows(tensor);
        if (!staging.store_result(result, factor, {rows.get_row(warp_row), rows.stride}, row_count - warp_row)) return;
        for (int row = warp_row; row < min(warp_row + WARP_ROWS, row_count); ++row) {
            u16* elements = rows.get_row(row);
            const float sum = compute_dot_product(elements, elements);
            if (sum - sum != 0) recompute_row(row, elements, factor, get_term);
        }
    }

    template <class GetTerm> DEVICE void recompute_row(int row, u16* elements, float factor, GetTerm get_term) const {
        constexpr int LANE_ELEMENTS = (HEAD_DIM + 31) / 32;
        const auto get_index = [](int i) { return min(32 * i + get_lane_index(), HEAD_DIM - 1); };
        float sums[LANE_ELEMENTS] = {};
        // Stopping once all sums are NaN keeps a diverged model fast.
        bool has_number = true;
        for (int head = first_head; head < first_head + streamed_heads; ++head) {
            for (int column = get_column_start(row); column < get_column_end(row) && has_number; ++column) {
                const int query = IsTransposed ? column : row, key = IsTransposed ? row : column;
                const float bias = load_bias(p, batch, head, query, key);
                if (bias == get_negative_infinity()) continue;
                float slope;
                const float product =
                    compute_dot_product(p.queries.get_row(batch, head, query), p.keys.get_row(batch, key_head, key));
                const float score = compute_score(p, product, bias, slope);
                const Term term = get_term(Pair{batch, head, key_head, query, key, score, slope});
                has_number = false;
                UNROLL for (int i = 0; i < LANE_ELEMENTS; ++i) {
                    sums[i] = fmaf(term.factor, to_float(term.row[get_index(i)]), sums[i]);
                    has_number |= sums[i] == sums[i];
                }
                has_number = is_true_in_any_lane(has_number);
            }
        }
        UNROLL for (int i = 0; i < LANE_ELEMENTS; ++i) store_float(elements + get_index(i), sums[i] * factor);
    }
};
