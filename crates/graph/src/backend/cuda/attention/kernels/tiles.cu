// Tiles of rows in shared memory, and their matmuls on mma.sync or wgmma.
//
// A block keeps BLOCK_ROWS rows resident, split among its warps, and streams tiles of TILE_COLUMNS
// rows of the other sequence. `source.rs` defines the upper-case constants.

constexpr int THREAD_COUNT = 32 * WARP_COUNT, WARP_ROWS = BLOCK_ROWS / WARP_COUNT;
constexpr int ROW_FRAGMENTS = WARP_ROWS / 16, LANE_ROWS = 2 * ROW_FRAGMENTS;
// A row is padded with zeros to whole panels of 64 elements, and is copied in chunks of 8.
constexpr int PANEL_COUNT = (HEAD_DIM + 63) / 64, ROW_CHUNKS = 8 * PANEL_COUNT, ROW_BYTES = 128 * PANEL_COUNT;
constexpr int DEPTH_STEPS = (HEAD_DIM + 15) / 16, RESULT_FRAGMENTS = USES_WGMMA ? ROW_CHUNKS : 2 * DEPTH_STEPS;
constexpr u32 RESIDENT_BYTES = BLOCK_ROWS * ROW_BYTES, TILE_BYTES = TILE_COLUMNS * ROW_BYTES;
static_assert(!USES_WGMMA || (TILE_COLUMNS % 64 == 0 && (CACHES_FRAGMENTS || WARP_ROWS == 16)));

// Accumulators: [m][n][i] is at row 16 m + i / 2 * 8 + lane / 4, and column 8 n + lane % 4 * 2 + i % 2.
using Scores = float[ROW_FRAGMENTS][TILE_COLUMNS / 8][4];
using Result = float[ROW_FRAGMENTS][RESULT_FRAGMENTS][4];

struct __align__(16) Chunk {
    u32 pairs[4];
};

// The rows of one head in global memory. Each starts at a multiple of 16 bytes.
struct Rows {
    u16* data;
    int stride;

    DEVICE u16* get_row(int row) const { return data + i64(row) * stride; }
};

DEVICE int get_lane_index() { return threadIdx.x % 32; }

// The shuffle lets the compiler treat the result, and branches on it, as warp-uniform.
DEVICE int get_warp_index() { return broadcast_first_lane(threadIdx.x / 32); }

// Calls update(element, r, c) for each element, which is at row 8 r + lane / 4 and column c + lane % 4 * 2.
template <int N, class Update> DEVICE void update_elements(float (&accumulators)[ROW_FRAGMENTS][N][4], Update update) {
    UNROLL for (int n = 0; n < N; ++n) {
        UNROLL for (int m = 0; m < ROW_FRAGMENTS; ++m) {
            UNROLL for (int i = 0; i < 4; ++i) update(accumulators[m][n][i], 2 * m + i / 2, 8 * n + i % 2);
        }
    }
}

DEVICE float& get_element(Scores& scores, int r, int c) { return scores[r / 2][c / 8][r % 2 * 2 + c % 2]; }

// The byte offset of a chunk in a tile. Eight rows of one panel take 1,024 bytes, and the XOR puts
// their chunks in distinct banks. This is the 128-byte swizzle of wgmma.
DEVICE u32 get_chunk_offset(u32 row, u32 chunk) {
    return row / 8 * 8 * ROW_BYTES + chunk / 8 * 1024 + row % 8 * 128 + (chunk % 8 ^ row % 8) * 16;
}

// Equals get_chunk_offset(16 * row_step + row, 2 * column_step + chunk) for `chunk` below 2, in a
// form that needs only four registers if the steps are constants.
DEVICE u32 get_fragment_offset(u32 row, u32 chunk, int row_step, int column_step) {
    return (get_chunk_offset(row, chunk) ^ column_step % 4 * 32) + (column_step / 4 * 1024 + row_step * 16 * ROW_BYTES);
}

// The wgmma descriptor of the matrix at row 16 * row_step and column 16 * column_step of `tile`.
DEVICE u64 get_matrix_descriptor(u32 tile, int row_step, int column_step) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62, GROUP_STRIDE = u64(8 * ROW_BYTES / 16) << 32;
    const u32 offset = row_step * 16 * ROW_BYTES + column_step / 4 * 1024 + column_step % 4 * 32;
    return SWIZZLE_128_BYTES | GROUP_STRIDE | (get_shared_address(tile) % (1 << 18) / 16 + (1 << 16) + offset / 16);
}

// Starts copying `RowCount` of `rows` from `first_row` on into `tile`. Those from `length` on become 0.
template <int RowCount> DEVICE void copy_tile(u32 tile, Rows rows, int first_row, int length) {
    constexpr int ROWS_PER_PASS = THREAD_COUNT / ROW_CHUNKS;
    const int row = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;
    const int remaining_rows = 8 * chunk < HEAD_DIM ? length - first_row - row : 0;
    const u16* source = rows.get_row(first_row + row) + 8 * chunk;
    UNROLL for (int step = 0; step < RowCount; step += ROWS_PER_PASS) {
        copy_async(tile + get_chunk_offset(row, chunk) + step * ROW_BYTES, source, step < remaining_rows);
        source += i64(ROWS_PER_PASS) * rows.stride;
    }
}

// Makes all but the latest `PendingCount` groups of copies visible to the matmuls of the block.
template <int PendingCount> DEVICE void synchronize_copies() {
    wait_for_copies<PendingCount>();
    if constexpr (USES_WGMMA) fence_async_proxy();
    __syncthreads();
}

// Waits for all but the latest `PendingCount` matmuls, and makes their `accumulators` readable.
template <int PendingCount = 0, class Accumulators> DEVICE void finish_matmul(Accumulators& accumulators) {
    if constexpr (USES_WGMMA) {
        wait_for_warpgroup<PendingCount>();
        update_elements(accumulators, [](float& element, int, int) { pin_register(element); });
    }
}

// A warp's resident rows, as the left operand of matmuls.
struct ResidentRows {
    u32 offset;
    u32 fragments[DEPTH_STEPS][ROW_FRAGMENTS][4];

    DEVICE void load_fragments(int k) {
        const u32 lane = get_lane_index();
        UNROLL for (int m = 0; m < ROW_FRAGMENTS; ++m)
            load_matrices<false>(fragments[k][m], offset + get_fragment_offset(lane % 16, lane / 16, m, k));
    }

    DEVICE void fill_cache() {
        if constexpr (CACHES_FRAGMENTS) {
            UNROLL for (int k = 0; k < DEPTH_STEPS; ++k) load_fragments(k);
        }
    }

    // Starts scores = rows * transpose(tile).
    DEVICE void start_dot_products(Scores& scores, u32 tile) {
        if constexpr (USES_WGMMA) {
            const u32 warpgroup_offset = offset - offset % (64 * ROW_BYTES);
            fence_warpgroup();
            UNROLL for (int k = 0; k < DEPTH_STEPS; ++k) {
                UNROLL for (int i = 0; i < ROW_FRAGMENTS * (TILE_COLUMNS / 64); ++i) {
                    const int m = i % ROW_FRAGMENTS, n = i / ROW_FRAGMENTS;
                    const u64 a = get_matrix_descriptor(warpgroup_offset, 0, k);
                    const u64 b = get_matrix_descriptor(tile, 4 * n, k);
                    if constexpr (CACHES_FRAGMENTS) {
                        start_warpgroup_multiply<IS_BF16, false>(scores[m] + 8 * n, fragments[k][m], b, k > 0);
                    } else {
                        start_warpgroup_multiply<IS_BF16>(scores[m] + 8 * n, a, b, k > 0);
                    }
                }
            }
            commit_warpgroup();
        } else {
            const u32 lane = get_lane_index();
            update_elements(scores, [](float& score, int, int) { score = 0; });
            UNROLL for (int k = 0; k < DEPTH_STEPS; ++k) {
                if constexpr (!CACHES_FRAGMENTS) load_fragments(k);
                UNROLL for (int n = 0; n < TILE_COLUMNS / 16; ++n) {
                    u32 b[4];
                    load_matrices<false>(b, tile + get_fragment_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2, n, k));
                    UNROLL for (int m = 0; m < ROW_FRAGMENTS; ++m) {
                        multiply_accumulate<IS_BF16>(scores[m][2 * n], fragments[k][m], b[0], b[1]);
                        multiply_accumulate<IS_BF16>(scores[m][2 * n + 1], fragments[k][m], b[2], b[3]);
                    }
                }
            }
        }
    }

    // Writes `result` to the first `row_count` of `rows` in 16-byte stores, through the shared memory
    // of the resident rows. Returns whether any element that the warp holds is not finite.
    DEVICE bool store_result(Result& result, float factor, Rows rows, int row_count) const {
        const int lane = get_lane_index();
        float zero_or_nan = 0;
        update_elements(result, [&](float& element, int, int) { zero_or_nan = fmaf(element, 0, zero_or_nan); });
        synchronize_warp();
        UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
            UNROLL for (int n = 0; n < HEAD_DIM / 8; ++n) {
                const float* pair = result[r / 2][n] + r % 2 * 2;
                get_shared<u32>(offset + get_chunk_offset(8 * r + lane / 4, n) + lane % 4 * 4) =
                    pack_pair<IS_BF16>(pair[0] * factor, pair[1] * factor);
            }
        }
        synchronize_warp();
        UNROLL for (int step = 0; step < WARP_ROWS; step += 32 / ROW_CHUNKS) {
            const int row = step + lane / ROW_CHUNKS, chunk = lane % ROW_CHUNKS;
            if (row < row_count && 8 * chunk < HEAD_DIM)
                reinterpret_cast<Chunk*>(rows.get_row(row))[chunk] =
                    get_shared<Chunk>(offset + get_chunk_offset(row, chunk));
        }
        synchronize_warp();
        return is_true_in_any_lane(zero_or_nan != 0);
    }
};

// Starts result += round(weights) * tile. Two adjacent accumulators have the layout of one left operand.
DEVICE void start_weighted_sum(Result& result, const Scores& weights, u32 tile) {
    u32 a[TILE_COLUMNS / 16][ROW_FRAGMENTS][4];
    UNROLL for (int k = 0; k < TILE_COLUMNS / 16; ++k) {
        UNROLL for (int i = 0; i < 4 * ROW_FRAGMENTS; ++i) {
            const float* pair = weights[i / 4][2 * k + i % 4 / 2] + i % 2 * 2;
            a[k][i / 4][i % 4] = pack_pair<IS_BF16>(pair[0], pair[1]);
            if constexpr (USES_WGMMA) pin_register(a[k][i / 4][i % 4]);
        }
    }
    if constexpr (USES_WGMMA) {
        update_elements(result, [](float& element, int, int) { pin_register(element); });
        fence_warpgroup();
        UNROLL for (int k = 0; k < TILE_COLUMNS / 16; ++k) {
            UNROLL for (int i = 0; i < ROW_FRAGMENTS * PANEL_COUNT; ++i) {
                const int m = i % ROW_FRAGMENTS, panel = i / ROW_FRAGMENTS;
                const u64 b = get_matrix_descriptor(tile, k, 4 * panel);
                start_warpgroup_multiply<IS_BF16, true>(result[m] + 8 * panel, a[k][m], b, true);
            }
        }
        commit_warpgroup();
    } else {
        const u32 lane = get_lane_index();
        UNROLL for (int k = 0; k < TILE_COLUMNS / 16; ++k) {
            UNROLL for (int n = 0; n < DEPTH_STEPS; ++n) {
                u32 b[4];
                load_matrices<true>(b, tile + get_fragment_offset(lane % 16, lane / 16, k, n));
                UNROLL for (int m = 0; m < ROW_FRAGMENTS; ++m) {
                    multiply_accumulate<IS_BF16>(result[m][2 * n], a[k][m], b[0], b[1]);
                    multiply_accumulate<IS_BF16>(result[m][2 * n + 1], a[k][m], b[2], b[3]);
                }
            }
        }
    }
}
