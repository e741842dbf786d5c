// The helpers of the kernels that accompany library calls. Each of their parameters has 8 bytes.

constexpr u32 BLOCK_SIZE = 256;

void fail_check(Status* status, u64 check, i64 value) {
    if (atomicCAS(&status->failed_check, 0ull, check) == 0) status->value = value;
}

i64 get_thread_index() { return i64(blockIdx.x) * BLOCK_SIZE + threadIdx.x; }

bool is_finite(double x) { return x - x == 0; }
