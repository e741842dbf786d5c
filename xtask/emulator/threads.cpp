// Runs a grid. Blocks run one after another, and a block's threads are fibers that yield only at
// barriers and shuffles. Each warp runs as far ahead as it may, so a missing barrier shows as a wrong
// result. Compile with -U_FORTIFY_SOURCE, for the sake of longjmp.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "emulator.h"

dim3 threadIdx, blockIdx;

namespace emulator {

unsigned dynamic_shared_bytes;

namespace {

constexpr unsigned WARP = 32, STACK_BYTES = 256 << 10;
enum State { NotStarted, Ready, AtShuffle, AtBarrier, Done };

struct Thread {
    jmp_buf registers;
    dim3 index;
    State state;
    int line;               // of the barrier
    unsigned mask, source;  // of the shuffle
    unsigned long long sent, received;
};

Thread threads[1024], *current;
jmp_buf scheduler;
const Kernel* kernel;
void* const* arguments;

[[noreturn]] void abort_kernel(const char* message) {
    fprintf(stderr, "emulator: %s, in block (%u, %u, %u)\n", message, blockIdx.x, blockIdx.y, blockIdx.z);
    abort();
}

[[gnu::noinline]] void yield_fiber(State state) {
    current->state = state;
    if (!_setjmp(current->registers)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume_fiber(Thread& thread) {
    current = &thread, threadIdx = thread.index;
    if (!_setjmp(scheduler)) _longjmp(thread.registers, 1);
}

// ucontext only gives the fiber its stack: swapcontext would cost a system call at each switch.
[[gnu::noinline]] void start_fiber(Thread& thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, [] { for (;; kernel->call(arguments)) yield_fiber(Done); }, 0);
    current = &thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Completes the shuffles whose lanes have all arrived with the same mask.
bool complete_shuffles(Thread* warp, unsigned lanes) {
    unsigned waiting = 0, released = 0;
    for (unsigned i = 0; i < lanes; i++) waiting |= unsigned(warp[i].state == AtShuffle) << i;
    for (unsigned i = 0; i < lanes && waiting; i++) {
        Thread& it = warp[i];
        if (it.state != AtShuffle || it.mask & ~waiting) continue;
        bool masks_agree = true;
        for (unsigned rest = it.mask; rest && masks_agree; rest &= rest - 1) masks_agree = warp[__builtin_ctz(rest)].mask == it.mask;
        if (!masks_agree) continue;
        it.received = warp[it.source].sent, it.state = Ready, released++;
    }
    if (waiting && !released) abort_kernel("a shuffle waits for a lane that never arrives");
    return released;
}

void run_block(unsigned count, bool reversed) {
    const auto ordered_index = [=](unsigned i, unsigned extent) { return reversed ? extent - 1 - i : i; };
    const unsigned warps = (count + WARP - 1) / WARP;
    for (unsigned i = 0; i < count; i++) threads[i].state = Ready;
    for (;;) {
        for (unsigned w = 0; w < warps; w++) {
            const unsigned first = ordered_index(w, warps) * WARP, lanes = count - first < WARP ? count - first : WARP;
            do {
                for (unsigned i = 0; i < lanes; i++)
                    if (Thread& it = threads[first + ordered_index(i, lanes)]; it.state == Ready) resume_fiber(it);
            } while (complete_shuffles(threads + first, lanes));
        }
        const Thread& first = threads[0];
        for (unsigned i = 1; i < count; i++)
            if (threads[i].state != first.state || (first.state == AtBarrier && threads[i].line != first.line))
                abort_kernel("not all threads reach the same barrier");
        if (first.state == Done) return;
        for (unsigned i = 0; i < count; i++) threads[i].state = Ready;
    }
}

dim3 unflatten(size_t i, dim3 extent) { return {unsigned(i % extent.x), unsigned(i / extent.x % extent.y), unsigned(i / extent.x / extent.y)}; }

}  // namespace

void barrier(int line) { current->line = line, yield_fiber(AtBarrier); }

unsigned long long shuffle(unsigned mask, unsigned long long sent, unsigned bits) {
    current->mask = mask, current->sent = sent, current->source = ((current - threads) ^ bits) % WARP;
    yield_fiber(AtShuffle);
    return current->received;
}

void run_grid(const Kernel& function, dim3 grid, dim3 block, bool reversed, void* const* values) {
    kernel = &function, arguments = values;
    for (size_t i = 0; i < block.size(); i++) {
        threads[i].index = unflatten(i, block);
        if (threads[i].state == NotStarted) start_fiber(threads[i]);
    }
    for (size_t i = 0; i < grid.size(); i++) {
        blockIdx = unflatten(reversed ? grid.size() - 1 - i : i, grid);
        run_block(block.size(), reversed);
    }
}

}  // namespace emulator
