// The interface between the emulated driver and a module of kernels.
#pragma once

struct dim3 {
    unsigned x = 1, y = 1, z = 1;
    unsigned long size() const { return 1ul * x * y * z; }
};

extern dim3 threadIdx, blockIdx;

namespace emulator {

struct Kernel {
    const unsigned long* parameter_bytes;  // ends with 0
    void (*call)(void* const* arguments);
    unsigned max_dynamic_shared_bytes = 48 << 10;
};

// The dynamic shared memory of the running grid's blocks.
extern unsigned dynamic_shared_bytes;

void barrier(int line);

// Returns the value sent by the lane whose index is this one xor `bits`.
unsigned long long shuffle(unsigned mask, unsigned long long sent, unsigned bits);

}  // namespace emulator
