// The kernel that starts a loop, and advances it after each iteration. `loop_step.rs` declares the
// same structs.

using u64 = unsigned long long;
using i64 = long long;

// The driver resolves it when it loads the module.
extern "C" void cudaGraphSetConditional(u64 handle, unsigned value);

constexpr int THREADS = 256, MAX_COPIES = 16;

struct RowCopy {
    const char* source;
    char* destination;
    i64 source_stride, destination_stride;
    u64 bytes, block_count;
};

struct StepArguments {
    // Each block has its own count of completed iterations, so blocks need no synchronization. The
    // launch before the first iteration zeroes `counter_count` counters instead of reading them.
    u64* counters;
    u64 counter_count, is_first;
    u64 trip_count, reverse;
    // The trip count of a counted loop, and the condition of a while loop. Either may be null.
    const i64* count;
    const bool* condition;
    // The first word of the plan's status, and its value if a while loop exceeds its trip count.
    u64* failed_check;
    u64 check;
    // Receives whether another iteration follows. If it is null, the launch only copies.
    u64* is_running;
    u64 has_handle, handle;
    u64 copy_count;
    RowCopy copies[MAX_COPIES];
};

struct __align__(16) Vector {
    u64 low, high;
};

template <class Word> void copy_words(const char* source, char* destination, u64 bytes, u64 first, u64 stride) {
    for (u64 index = first; index < bytes / sizeof(Word); index += stride)
        reinterpret_cast<Word*>(destination)[index] = reinterpret_cast<const Word*>(source)[index];
}

extern "C" __global__ void __launch_bounds__(THREADS) step_loop(StepArguments step) {
    u64 completed = 0, count = step.trip_count;
    if (step.count) count = *step.count < 0 ? 0 : u64(*step.count) < count ? u64(*step.count) : count;
    if (!step.is_first) {
        completed = step.counters[blockIdx.x] + 1;
        __syncthreads();
        if (threadIdx.x == 0) step.counters[blockIdx.x] = completed;
    } else if (blockIdx.x == 0) {
        for (u64 index = threadIdx.x; index < step.counter_count; index += THREADS) step.counters[index] = 0;
    }

    if (step.is_running && blockIdx.x == 0 && threadIdx.x == 0) {
        const bool holds = !step.condition || *step.condition;
        if (step.condition && holds && completed == count) atomicCAS(step.failed_check, 0ull, step.check);
        // After a failed check the carries are invalid, and the loop might never end.
        const bool is_running = holds && completed < count && *step.failed_check == 0;
        *step.is_running = is_running;
        if (step.has_handle) cudaGraphSetConditional(step.handle, is_running);
    }

    u64 block = blockIdx.x, index = 0;
    while (index < step.copy_count && block >= step.copies[index].block_count) block -= step.copies[index++].block_count;
    if (index == step.copy_count) return;
    const RowCopy copy = step.copies[index];
    if (copy.source_stride != 0 && completed == count) return;
    const i64 next_row = step.reverse ? count - 1 - completed : completed;
    const i64 previous_row = step.reverse ? next_row + 1 : next_row - 1;
    const char* source = copy.source + next_row * copy.source_stride;
    char* destination = copy.destination + previous_row * copy.destination_stride;
    const u64 first = block * THREADS + threadIdx.x, stride = copy.block_count * THREADS;
    const u64 alignment = u64(source) | u64(destination) | copy.bytes;
    if (alignment % sizeof(Vector) == 0) copy_words<Vector>(source, destination, copy.bytes, first, stride);
    else if (alignment % sizeof(unsigned) == 0) copy_words<unsigned>(source, destination, copy.bytes, first, stride);
    else copy_words<char>(source, destination, copy.bytes, first, stride);
}
