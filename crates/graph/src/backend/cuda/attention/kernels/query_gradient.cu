// Returns the statistics of `query`, and writes them for the next kernel. Four lanes share a query.
DEVICE RowStatistics compute_row_statistics(const Parameters& p, int batch, int head, int query) {
    RowStatistics row = {};
    if (query < p.query_count) {
        row = load_row_statistics(p, batch, head, query);
        const Chunk* outputs = reinterpret_cast<const Chunk*>(p.output.get_row(batch, head, query));
        const Chunk* gradients = reinterpret_cast<const Chunk*>(p.output_gradient.get_row(batch, head, query));
        UNROLL for (int step = 0; step < HEAD_DIM / 8; step += 4) {
            const int chunk = step + get_lane_index() % 4;
            if (chunk >= HEAD_DIM / 8) break;
            const Chunk output = outputs[chunk], gradient = gradients[chunk];
            UNROLL for (int i = 0; i < 8; ++i) {
                const u16 a = output.pairs[i / 2] >> i % 2 * 16, b = gradient.pairs[i / 2] >> i % 2 * 16;
                row.delta = fmaf(to_float(a), to_float(b), row.delta);
            }
        }
    }
    row.delta = sum_lanes<4>(row.delta);
    if (get_lane_index() % 4 == 0 && query < p.query_count) *p.statistics.get_row(batch, head, query) = row;
    return row;
}

// Writes the statistics, and dQ = scale * dS K, where dS = P * (dO transpose(V) - delta). If
// HAS_BIAS_GRADIENT, it writes dS to the visible tiles of that too.
// Shared memory holds the queries, the output gradients, and two stages of keys and values.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_BLOCKS) attention(const Parameters p) {
    const Block<false> block(p);
    ResidentRows queries = block.copy_resident_rows(0, p.queries);
    ResidentRows output_gradients = block.copy_resident_rows(RESIDENT_BYTES, p.output_gradient);
    const auto get_stage_offset = [](int stage) { return 2 * RESIDENT_BYTES + stage * 2 * TILE_BYTES; };
    RowStatistics statistics[LANE_ROWS];
    UNROLL for (int r = 0; r < LANE_ROWS; ++r)
        statistics[r] = compute_row_statistics(p, block.batch, block.first_head, block.lane_row + 8 * r);
    Result query_gradient = {};

    const auto copy = [&](Cursor cursor, int stage) {
        block.copy_keys_and_values(get_stage_offset(stage), cursor.column);
    };
    const auto prepare = [&] { queries.fill_cache(), output_gradients.fill_cache(); };
    block.iterate_tiles(copy, prepare, [&](Cursor cursor, int stage, bool needs_mask) {
        Scores weights, gradients, slopes;
        queries.start_dot_products(weights, get_stage_offset(stage));
        output_gradients.start_dot_products(gradients, get_stage_offset(stage) + TILE_BYTES);
        finish_matmul<1>(weights);
        block.compute_scores(weights, slopes, cursor, needs_mask);
        update_elements(weights, [&](float& weight, int r, int) { weight = compute_weight(p, weight, statistics[r]); });
        finish_matmul(gradients);
        update_elements(gradients, [&](float& gradient, int r, int c) {
            const int query = block.lane_row + 8 * r, key = cursor.column + get_lane_index() % 4 * 2 + c;
            const float weight = get_element(weights, r, c);
            gradient = weight * (gradient * get_dropout_factor(p, statistics[r], key) - statistics[r].delta);
            if (HAS_BIAS_GRADIENT && query < p.query_count && key < p.key_count) {
                Bias* row = p.bias_gradient.get_row(block.batch, block.first_head, query);
                store_float(row + key, weight == 0 ? 0 : gradient);
            }
            gradient *= get_element(slopes, r, c);
        });
        start_weighted_sum(query_gradient, gradients, get_stage_offset(stage));
        finish_matmul(query_gradient);
    });
    block.store_result(queries, query_gradient, p.scale, p.query_gradient, [&](Pair pair) {
        return Term{pair.compute_gradient(p), pair.get_key_row(p.keys)};
    });
}
