// Emulates libnccl's all-reduce between the processes of one host, through a shared file mapping.
//
// Where NCCL would hang or give undefined results, because the ranks' calls do not match, it aborts.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <set>

#include "elements.h"
#include "emulator.h"

namespace emulator {
namespace {

enum Status { Success = 0, CudaError = 1, SystemError = 2, InvalidArgument = 4, InvalidUsage = 5 };
enum { Float32 = 7, Float64 = 8, Sum = 0 };
constexpr int MAX_RANKS = 8;
constexpr size_t CHUNK_LEN = 1 << 16;
constexpr auto TIMEOUT = std::chrono::seconds(120);

struct UniqueId { char path[128]; };

// `sequence_number` counts the calls of a rank, so it is equal only for graphs that were captured together.
struct Call {
    size_t sequence_number, len;
    int type;
    bool operator==(const Call&) const = default;
};

struct SharedState {
    std::atomic<size_t> arrival_count;
    struct { void* context; Call call; double chunk[CHUNK_LEN]; } ranks[MAX_RANKS];
};

[[noreturn]] void abort_job(const char* reason) { fprintf(stderr, "NCCL emulator: %s\n", reason), abort(); }

struct Communicator {
    SharedState* shared;
    int rank, size;
    size_t call_count = 0;

    void wait_for_ranks() const {
        const size_t target = (shared->arrival_count++ / size + 1) * size;
        for (const auto deadline = std::chrono::steady_clock::now() + TIMEOUT; shared->arrival_count < target; usleep(100))
            if (std::chrono::steady_clock::now() > deadline) abort_job("a rank did not join a collective");
    }

    void sum_over_ranks(Call call, const void* from, void* to) const {
        shared->ranks[rank].call = call;
        for (size_t start = 0; start < call.len; start += CHUNK_LEN) {
            const size_t len = std::min(CHUNK_LEN, call.len - start);
            for (size_t i = 0; i < len; i++) shared->ranks[rank].chunk[i] = load_element(call.type, from, start + i);
            wait_for_ranks();
            for (int other = 0; other < size; other++)
                if (shared->ranks[other].call != call) abort_job("the ranks launched different collectives");
            for (size_t i = 0; i < len; i++) {
                double sum = 0;
                for (int other = 0; other < size; other++) sum += shared->ranks[other].chunk[i];
                store_element(call.type, to, start + i, sum);
            }
            wait_for_ranks();
        }
    }
};

}  // namespace

extern "C" {

const char* ncclGetErrorString(int status) { return status == InvalidUsage ? "invalid usage" : status == InvalidArgument ? "invalid argument" : "unhandled error"; }
int ncclGroupStart() { return Success; }
int ncclGroupEnd() { return Success; }

int ncclGetUniqueId(UniqueId* id) {
    snprintf(id->path, sizeof id->path, "%s", (std::filesystem::temp_directory_path() / "nccl-emulator-XXXXXX").c_str());
    const int file = mkstemp(id->path);
    return file >= 0 && ftruncate(file, sizeof(SharedState)) == 0 && close(file) == 0 ? Success : SystemError;
}

int ncclCommInitRank(Communicator** it, int size, UniqueId id, int rank) {
    if (rank < 0 || rank >= size || size > MAX_RANKS || !current_context) return InvalidArgument;
    const int file = open(id.path, O_RDWR);
    void* mapped = mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED || close(file)) return SystemError;
    const Communicator communicator{static_cast<SharedState*>(mapped), rank, size};
    communicator.shared->ranks[rank].context = current_context;
    communicator.wait_for_ranks();
    unlink(id.path);
    // Two ranks cannot share a GPU.
    std::set<void*> contexts;
    for (int other = 0; other < size; other++) contexts.insert(communicator.shared->ranks[other].context);
    return std::ssize(contexts) == size ? (*it = new Communicator(communicator), Success) : InvalidUsage;
}

int ncclAllReduce(const void* from, void* to, size_t len, int data_type, int reduction, Communicator* it, void* stream) {
    const Call call{it->call_count++, len, data_type == Float64 ? F64 : F32};
    const size_t bytes = len * get_element_bytes(call.type);
    if ((data_type != Float32 && data_type != Float64) || reduction != Sum || !is_allocated(from, bytes) || !is_allocated(to, bytes)) return InvalidArgument;
    return submit_work(stream, [=] { it->sum_over_ranks(call, from, to); }) == 0 ? Success : CudaError;
}

}  // extern "C"
}  // namespace emulator
