// Writes the output and the log-sum-exp, by online softmax (FlashAttention-2).
// Shared memory holds the queries, and two stages of keys and values.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_BLOCKS) attention(const Parameters p) {
    const Block<false> block(p);
    ResidentRows queries = block.copy_resident_rows(0, p.queries);
    const auto get_stage_offset = [](int stage) { return RESIDENT_BYTES + stage * 2 * TILE_BYTES; };
    Result output = {};
    // Plain maxima are scaled to base 2. They start finite, so that a fully masked row has weights of 0.
    float maxima[LANE_ROWS], sums[LANE_ROWS] = {}, factors[LANE_ROWS];
    u32 seeds[LANE_ROWS];
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
        maxima[r] = LOWEST_FLOAT, seeds[r] = load_seed(p, block.batch, block.first_head, block.lane_row + 8 * r);
    }

    const auto copy = [&](Cursor cursor, int stage) {
        block.copy_keys_and_values(get_stage_offset(stage), cursor.column);
    };
    block.iterate_tiles(copy, [&] { queries.fill_cache(); }, [&](Cursor cursor, int stage, bool needs_mask) {
        Scores scores, slopes;
        queries.start_dot_products(scores, get_stage_offset(stage));
        finish_matmul(scores);
        block.compute_scores(scores, slopes, cursor, needs_mask);
        float tile_maxima[LANE_ROWS] = {};
        update_elements(scores, [&](float& score, int r, int c) {
            tile_maxima[r] = c ? fmaxf(tile_maxima[r], score) : score;
        });
        UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
            float maximum = fmaxf(tile_maxima[r], __shfl_xor_sync(~0u, tile_maxima[r], 1));
            maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
            maximum = fmaxf(maxima[r], HAS_PLAIN_SCORES ? maximum * (p.scale * LOG2_E) : maximum);
            factors[r] = approximate_exp2((maxima[r] - maximum) * (HAS_PLAIN_SCORES ? 1 : LOG2_E));
            maxima[r] = maximum, sums[r] *= factors[r];
        }
        update_elements(output, [&](float& element, int r, int) { element *= factors[r]; });
        update_elements(scores, [&](float& score, int r, int c) {
            const RowStatistics row = {HAS_PLAIN_SCORES ? maxima[r] : 0, 0, maxima[r], seeds[r]};
            score = compute_weight(p, score, row);
            sums[r] += score;
            score *= get_dropout_factor(p, row, cursor.column + get_lane_index() % 4 * 2 + c);
        });
        start_weighted_sum(output, scores, get_stage_offset(stage) + TILE_BYTES);
        finish_matmul(output);
    });

    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
        const float sum = sum_lanes<4>(sums[r]);
        const int query = block.lane_row + 8 * r, term = get_lane_index() % 4;
        factors[r] = sum == 0 ? 0 : approximate_reciprocal(sum);
        const float value = term == 0 ? maxima[r] * (HAS_PLAIN_SCORES ? LN_2 : 1) : logf(sum);
        if (term < 2 && query < p.query_count)
            p.log_sum_exp.get_row(block.batch, block.first_head, query)[term] = sum == 0 ? 0 : value;
    }
    update_elements(output, [&](float& element, int r, int) { element *= factors[r]; });
    block.store_result(queries, output, 1, p.output, [&](Pair pair) {
        return Term{pair.compute_dropped_weight(p), pair.get_key_row(p.values)};
    });
}
