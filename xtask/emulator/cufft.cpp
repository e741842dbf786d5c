// Emulates libcufft's dense one-dimensional transforms, in f64.
#include <cmath>
#include <complex>
#include <cstring>
#include <map>
#include <mutex>
#include <numbers>
#include <vector>

#include "elements.h"
#include "emulator.h"

namespace emulator {
namespace {

enum Status { Success = 0, InvalidPlan = 1, InvalidValue = 4, ExecutionFailed = 6, InvalidSize = 8, NoWorkspace = 13, NotSupported = 16 };
enum { ComplexToComplex = 0x29, RealToComplex = 0x2a, ComplexToReal = 0x2c, DoublePrecision = 0x40 };
using Complex = std::complex<double>;

struct Plan {
    bool allocates_workspace = true;
    int kind = 0, type = F32;
    size_t len = 0, line_count = 0, workspace_bytes = 0;
    void *stream = nullptr, *workspace = nullptr;
};

std::mutex plans_mutex;
std::map<int, Plan> plans;

Plan& get_plan(int handle) {
    std::lock_guard lock(plans_mutex);
    return plans.at(handle);
}

// Splits the line by its smallest prime factor.
std::vector<Complex> transform_line(const std::vector<Complex>& line, int sign) {
    const size_t len = line.size();
    if (len == 1) return line;
    size_t radix = 2;
    while (len % radix) radix++;
    std::vector<Complex> result(len), part(len / radix), twiddles(len);
    for (size_t k = 0; k < len; k++) twiddles[k] = std::polar(1.0, sign * 2 * std::numbers::pi * k / len);
    for (size_t first = 0; first < radix; first++) {
        for (size_t i = 0; i < part.size(); i++) part[i] = line[first + i * radix];
        const auto spectrum = transform_line(part, sign);
        for (size_t k = 0; k < len; k++) result[k] += first ? spectrum[k % part.size()] * twiddles[first * k % len] : spectrum[k % part.size()];
    }
    return result;
}

size_t count_floats_per_line(const Plan& plan, bool is_input) {
    if (plan.kind == ComplexToComplex) return 2 * plan.len;
    return (plan.kind == RealToComplex) == is_input ? plan.len : 2 * (plan.len / 2 + 1);
}

void transform_lines(const Plan& plan, void* input, void* output, int sign) {
    const size_t len = plan.len, input_len = count_floats_per_line(plan, true), output_len = count_floats_per_line(plan, false);
    memset(plan.workspace, 0xff, plan.workspace_bytes);
    for (size_t index = 0; index < plan.line_count; index++) {
        const auto load = [&](size_t i) { return load_element(plan.type, input, index * input_len + i); };
        std::vector<Complex> line(len);
        for (size_t i = 0; i < len; i++) {
            if (plan.kind == RealToComplex) line[i] = load(i);
            else if (2 * i < input_len) line[i] = {load(2 * i), load(2 * i + 1)};
            else line[i] = std::conj(line[len - i]);
            // The result for an input that is not Hermitian is undefined.
            if (plan.kind == ComplexToReal && (2 * i) % len == 0 && line[i].imag() != 0) line[i] = NAN;
        }
        line = transform_line(line, sign);
        for (size_t i = 0; i < output_len; i++)
            store_element(plan.type, output, index * output_len + i, plan.kind == ComplexToReal ? line[i].real() : i % 2 ? line[i / 2].imag() : line[i / 2].real());
    }
    if (plan.kind == ComplexToReal) memset(input, 0xff, plan.line_count * input_len * get_element_bytes(plan.type));
}

}  // namespace

extern "C" {

int cufftCreate(int* handle) {
    std::lock_guard lock(plans_mutex);
    return plans[*handle = plans.empty() ? 1 : plans.rbegin()->first + 1], Success;
}
int cufftDestroy(int handle) {
    std::lock_guard lock(plans_mutex);
    return plans.erase(handle) ? Success : InvalidPlan;
}
int cufftSetAutoAllocation(int handle, int allocates) { return get_plan(handle).allocates_workspace = allocates, Success; }
int cufftSetStream(int handle, void* stream) { return get_plan(handle).stream = stream, Success; }
int cufftSetWorkArea(int handle, void* workspace) { return get_plan(handle).workspace = workspace, Success; }

// Concurrent launches would share a workspace that the plan allocates, so that is not supported.
int cufftMakePlanMany64(int handle, int rank, int64_t* lens, void* input_layout, int64_t, int64_t, void* output_layout, int64_t, int64_t,
                        int type, int64_t line_count, size_t* workspace_bytes) {
    Plan& plan = get_plan(handle);
    if (plan.len || !current_context) return InvalidPlan;
    if (rank != 1 || input_layout || output_layout || plan.allocates_workspace) return NotSupported;
    if (lens[0] < 1 || line_count < 1) return InvalidSize;
    plan.kind = type & ~DoublePrecision, plan.type = type & DoublePrecision ? F64 : F32, plan.len = lens[0], plan.line_count = line_count;
    return *workspace_bytes = plan.workspace_bytes = 2 * plan.len * line_count * get_element_bytes(plan.type), Success;
}

int cufftXtExec(int handle, void* input, void* output, int sign) {
    const Plan plan = get_plan(handle);
    if (!is_allocated(plan.workspace, plan.workspace_bytes)) return NoWorkspace;
    if (abs(sign) != 1 || (plan.kind == RealToComplex && sign != -1) || (plan.kind == ComplexToReal && sign != 1) || input == output) return InvalidValue;
    const size_t element_bytes = get_element_bytes(plan.type);
    for (void* data : {input, output})
        if (uintptr_t(data) % (2 * element_bytes) || !is_allocated(data, plan.line_count * count_floats_per_line(plan, data == input) * element_bytes)) return InvalidValue;
    return submit_work(plan.stream, [=] { transform_lines(plan, input, output, sign); }) == 0 ? Success : ExecutionFailed;
}

}  // extern "C"
}  // namespace emulator
