// Rounds f32 weights to the nearest bf16, with ties to even. A NaN stays a NaN.
extern "C" __global__ void downcast(const unsigned* from, unsigned short* to, unsigned long long len) {
    const unsigned long long index = (unsigned long long)blockIdx.x * 256 + threadIdx.x;
    if (index >= len) return;
    const unsigned bits = from[index];
    const bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
    to[index] = is_nan ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
