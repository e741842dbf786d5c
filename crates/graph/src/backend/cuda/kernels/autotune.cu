// Generates the operands that algorithms are compared on, and checksums of their outputs.
// The first parameter of each kernel is its thread count, a multiple of the block size.

// The finalizer of MurmurHash3, which is a bijection.
u32 mix_bits(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

extern "C" __global__ void fill_random(i64 thread_count, u32* words, u64 word_count, u64 seed, u64 random_bits, u64 set_bits) {
    for (u64 index = get_thread_index(); index < word_count; index += thread_count)
        words[index] = (mix_bits(mix_bits(u32(index)) + u32(seed)) & random_bits) | set_bits;
}

// Each thread has its own checksum.
extern "C" __global__ void update_checksums(i64 thread_count, const u32* words, u64 word_count, u32* checksums) {
    const u32 thread = get_thread_index();
    u32 checksum = checksums[thread];
#pragma unroll 8
    for (u64 index = thread; index < word_count; index += thread_count) checksum = mix_bits(checksum ^ words[index]);
    checksums[thread] = checksum;
}
