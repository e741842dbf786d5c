// The operands of attention, and the formulas for one pair of a query and a key.

// A tensor [batch, head, row, ..] whose last axis is contiguous. Strides are in elements.
template <class T> struct TensorView {
    T* data;
    i64 batch_stride, head_stride;
    int row_stride;

    DEVICE T* get_head(int batch, int head) const { return data + batch * batch_stride + head * head_stride; }
    DEVICE Rows get_rows(int batch, int head) const { return {get_head(batch, head), row_stride}; }
    DEVICE T* get_row(int batch, int head, int row) const { return get_head(batch, head) + i64(row) * row_stride; }
};

// What the weights of one query and their gradients depend on, besides the scores.
struct __align__(16) RowStatistics {
    // The base-2 log-sum-exp of the scores minus `maximum`, which is 0 if HAS_PLAIN_SCORES.
    float log2_sum;
    // The dot product of the output and its gradient.
    float delta;
    float maximum;
    u32 seed;
};

// Mirrors `Parameters` in `launch.rs`. A kernel leaves alone the tensors that it does not need.
struct Parameters {
    TensorView<u16> queries, keys, values, output, output_gradient, query_gradient, key_gradient, value_gradient;
    TensorView<Bias> bias, bias_gradient;
    TensorView<u32> seeds;
    TensorView<float> log_sum_exp;
    TensorView<RowStatistics> statistics;
    int batch_size, head_count, group_size, query_count, key_count;
    // Query i sees the keys from i + band_start to before i + band_end.
    int band_start, band_end;
    // The number of consecutive heads whose blocks are interleaved.
    int heads_per_wave;
    float scale, soft_cap, dropout_factor;
    u32 keep_threshold;
};

constexpr float LOG2_E = 1.4426950409f, LN_2 = 0.6931471806f, LOWEST_FLOAT = -3.4028234664e38f;

DEVICE float get_negative_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(u16 x) { return widen_element<IS_BF16>(x); }
DEVICE void store_float(float* to, float x) { *to = x; }
DEVICE void store_float(u16* to, float x) { *to = pack_pair<IS_BF16>(x, 0); }

// Returns the score of a dot `product`, and sets `slope` to the derivative of the soft cap. If
// HAS_PLAIN_SCORES, the score excludes the scale, which is positive and multiplies the exponent instead.
DEVICE float compute_score(const Parameters& p, float product, float bias, float& slope) {
    float score = HAS_PLAIN_SCORES ? product : product * p.scale;
    slope = 1;
    if constexpr (HAS_SOFT_CAP) {
        const float tanh = fmaf(-2, approximate_reciprocal(approximate_exp2(score * (2 * LOG2_E / p.soft_cap)) + 1), 1);
        score = tanh * p.soft_cap, slope = fmaf(-tanh, tanh, 1);
    }
    if constexpr (HAS_BIAS) score = bias == get_negative_infinity() ? bias : score + bias;
    return score;
}

// Returns the softmax weight of `score`. Subtracting the maximum first is exact under a large bias.
DEVICE float compute_weight(const Parameters& p, float score, const RowStatistics& row) {
    return approximate_exp2(HAS_PLAIN_SCORES ? fmaf(score, p.scale * LOG2_E, -row.log2_sum)
                                             : fmaf(score - row.maximum, LOG2_E, -row.log2_sum));
}

// Equals `mix_bits` of tensor-ops.
DEVICE u32 mix_bits(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

DEVICE float get_dropout_factor(const Parameters& p, const RowStatistics& row, int key) {
    if constexpr (!HAS_DROPOUT) return 1;
    return mix_bits(mix_bits(key) ^ row.seed) >> 1 < p.keep_threshold ? p.dropout_factor : 0;
}

DEVICE float load_bias(const Parameters& p, int batch, int head, int query, int key) {
    if constexpr (!HAS_BIAS) return 0;
    const bool is_in_range = key < p.key_count && (!BIAS_VARIES_BY_QUERY || query < p.query_count);
    return is_in_range ? to_float(p.bias.get_row(batch, head, BIAS_VARIES_BY_QUERY ? query : 0)[key]) : 0;
}

DEVICE u32 load_seed(const Parameters& p, int batch, int head, int query) {
    return HAS_DROPOUT && query < p.query_count ? *p.seeds.get_row(batch, head, query) : 0;
}

// Converts the log-sum-exp that the forward kernel stored. `delta` is left 0.
DEVICE RowStatistics load_row_statistics(const Parameters& p, int batch, int head, int query) {
    const float* terms = p.log_sum_exp.get_row(batch, head, query);
    const u32 seed = load_seed(p, batch, head, query);
    if constexpr (HAS_PLAIN_SCORES) return {(terms[0] + terms[1]) * LOG2_E, 0, 0, seed};
    return {terms[1] * LOG2_E, 0, terms[0], seed};
}

// Sums over aligned groups of `LaneCount` lanes. Four lanes hold one row of an accumulator.
template <int LaneCount> DEVICE float sum_lanes(float x) {
    UNROLL for (int distance = 1; distance < LaneCount; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

// The rest is for the slow path, in which a warp processes one visible pair at a time.

DEVICE float compute_dot_product(const u16* a, const u16* b) {
    float sum = 0;
    for (int i = get_lane_index(); i < HEAD_DIM; i += 32) sum = fmaf(to_float(a[i]), to_float(b[i]), sum);
    return sum_lanes<32>(sum);
}

struct Pair {
    int batch, head, key_head, query, key;
    float score, slope;

    DEVICE const u16* get_query_row(const TensorView<u16>& tensor) const { return tensor.get_row(batch, head, query); }
    DEVICE const u16* get_key_row(const TensorView<u16>& tensor) const { return tensor.get_row(batch, key_head, key); }

    DEVICE float compute_dropped_weight(const Parameters& p) const {
        const RowStatistics row = load_row_statistics(p, batch, head, query);
        return compute_weight(p, score, row) * get_dropout_factor(p, row, key);
    }

    // Returns the gradient of the scaled dot product.
    DEVICE float compute_gradient(const Parameters& p) const {
        const RowStatistics row = load_row_statistics(p, batch, head, query);
        const u16* output_gradient = get_query_row(p.output_gradient);
        const float gradient =
            compute_dot_product(output_gradient, get_key_row(p.values)) * get_dropout_factor(p, row, key);
        return compute_weight(p, score, row) * (gradient - p.statistics.get_row(batch, head, query)->delta) * slope;
    }
};

// A multiple of a row.
struct Term {
    float factor;
    const u16* row;
};
