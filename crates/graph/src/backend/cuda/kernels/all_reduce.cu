// Exchanges each rank's weight and status along with an all-reduce, so that all ranks fail together.
// The first parameter of each kernel is its thread count.

// Each rank fills its own entry and zeroes the others, so their sum over the ranks gathers them.
struct RankState {
    double weight, has_failed;
};

// A check's value is `REASON_COUNT * rank + reason`. These must match `driver/nccl.rs`.
enum Reason { RankFailed, InvalidWeight, ZeroWeights, REASON_COUNT };

extern "C" __global__ void write_rank_states(i64 rank_count, i64 own_rank, const double* weight, const Status* status, RankState* states) {
    if (const i64 rank = get_thread_index(); rank < rank_count)
        states[rank] = rank == own_rank ? RankState{*weight, double(status->failed_check != 0)} : RankState{};
}

extern "C" __global__ void check_rank_states(i64, i64 rank_count, const RankState* states, double* total_weight, Status* status, u64 check) {
    if (get_thread_index() > 0) return;
    double total = 0;
    for (i64 rank = 0; rank < rank_count; rank++) {
        const RankState state = states[rank];
        if (state.has_failed != 0) fail_check(status, check, REASON_COUNT * rank + RankFailed);
        if (!(state.weight >= 0 && is_finite(state.weight))) fail_check(status, check, REASON_COUNT * rank + InvalidWeight);
        total += state.weight;
    }
    if (total == 0) fail_check(status, check, ZeroWeights);
    *total_weight = total;
}

extern "C" __global__ void divide_f32(i64 len, const float* sums, const double* total_weight, float* means) {
    if (const i64 index = get_thread_index(); index < len) means[index] = sums[index] / float(*total_weight);
}

extern "C" __global__ void divide_f64(i64 len, const double* sums, const double* total_weight, double* means) {
    if (const i64 index = get_thread_index(); index < len) means[index] = sums[index] / *total_weight;
}
