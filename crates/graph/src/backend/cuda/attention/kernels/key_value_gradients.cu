// Writes dV = transpose(P) dO and dK = scale * transpose(dS) Q, summed over the heads of a group.
// Recomputing the weights here gives each element one writer, so the results are deterministic.
// Shared memory holds the keys, the values, two stages of queries and output gradients, and two of
// statistics.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_BLOCKS) attention(const Parameters p) {
    const Block<true> block(p);
    ResidentRows keys = block.copy_resident_rows(0, p.keys);
    ResidentRows values = block.copy_resident_rows(RESIDENT_BYTES, p.values);
    const auto get_stage_offset = [](int stage) { return 2 * RESIDENT_BYTES + stage * 2 * TILE_BYTES; };
    const auto get_statistics_offset = [&](int stage, int column) {
        return get_stage_offset(2) + (stage * TILE_COLUMNS + column) * u32(sizeof(RowStatistics));
    };
    Result key_gradient = {}, value_gradient = {};

    const auto copy = [&](Cursor cursor, int stage) {
        const int head = block.first_head + cursor.head, query = cursor.column + threadIdx.x;
        const u32 tile = get_stage_offset(stage);
        copy_tile<TILE_COLUMNS>(tile, p.queries.get_rows(block.batch, head), cursor.column, p.query_count);
        const Rows gradients = p.output_gradient.get_rows(block.batch, head);
        copy_tile<TILE_COLUMNS>(tile + TILE_BYTES, gradients, cursor.column, p.query_count);
        const RowStatistics* statistics = p.statistics.get_row(block.batch, head, query);
        if (threadIdx.x < TILE_COLUMNS)
            copy_async(get_statistics_offset(stage, threadIdx.x), statistics, query < p.query_count);
    };
    const auto prepare = [&] { keys.fill_cache(), values.fill_cache(); };
    block.iterate_tiles(copy, prepare, [&](Cursor cursor, int stage, bool needs_mask) {
        const u32 query_tile = get_stage_offset(stage), gradient_tile = query_tile + TILE_BYTES;
        const auto get_statistics = [&](int c) -> const RowStatistics& {
            return get_shared<RowStatistics>(get_statistics_offset(stage, get_lane_index() % 4 * 2 + c));
        };
        Scores weights, gradients, slopes;
        keys.start_dot_products(weights, query_tile);
        values.start_dot_products(gradients, gradient_tile);
        finish_matmul<1>(weights);
        block.compute_scores(weights, slopes, cursor, needs_mask);
        update_elements(weights, [&](float& weight, int, int c) {
            weight = compute_weight(p, weight, get_statistics(c));
        });
        finish_matmul(gradients);
        update_elements(gradients, [&](float& gradient, int r, int c) {
            float& weight = get_element(weights, r, c);
            const float dropout_factor = get_dropout_factor(p, get_statistics(c), block.lane_row + 8 * r);
            gradient = weight * (gradient * dropout_factor - get_statistics(c).delta) * get_element(slopes, r, c);
            weight *= dropout_factor;
        });
        start_weighted_sum(value_gradient, weights, gradient_tile);
        start_weighted_sum(key_gradient, gradients, query_tile);
        finish_matmul(value_gradient), finish_matmul(key_gradient);
    });
    block.store_result(keys, key_gradient, p.scale, p.key_gradient, [&](Pair pair) {
        return Term{pair.compute_gradient(p), pair.get_query_row(p.queries)};
    });
    block.store_result(values, value_gradient, 1, p.value_gradient, [&](Pair pair) {
        return Term{pair.compute_dropped_weight(p), pair.get_query_row(p.output_gradient)};
    });
}
