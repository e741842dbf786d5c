// Emulates the convolutions of libcudnn's graph API with naive loops, accumulating in f64.
//
// Its heuristics list the engines that a caller must reject before the one that it may use.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "elements.h"
#include "emulator.h"

namespace emulator {
namespace {

enum Status { Success = 0, BadParam = 2000, NotSupported = 3000, ExecutionFailed = 5000 };
enum Kind { Convolution = 1, Engine, EngineConfig, Heuristics, Plan, Forward = 10, BackwardFilter, BackwardData, Graph = 15, VariantPack, Tensor };
enum ValueType { HandleValue = 0, DataTypeValue = 1, Int64 = 3, Float = 4, Pointer = 6, ConvolutionMode, HeuristicMode, NumericalNote = 11, DescriptorValue = 15 };
enum Name {
    ComputeType = 100, Mode, Dilations, Strides, PostPaddings, PrePaddings, SpatialDims,
    HeuristicsMode = 200, HeuristicsGraph, HeuristicsResults,
    ConfigEngine = 300,
    PlanHandle = 400, PlanConfig, PlanWorkspaceSize,
    GraphHandle = 800, GraphOperations,
    TensorAlignment = 900, TensorType, TensorDims, TensorStrides, TensorId = 906,
    PackIds = 1000, PackPointers, PackWorkspace = 1003,
    EngineNotes = 1303,
};
enum Note { TensorCore = 0, DownConvertsInputs, ReducedPrecisionReduction, Fft, Nondeterministic, Winograd };

// The attributes of each operation: alpha, beta, the convolution, x, w and y.
const std::map<int, std::array<int, 6>> OPERATION_ATTRIBUTES = {
    {Forward, {700, 701, 702, 704, 703, 705}},
    {BackwardData, {706, 707, 708, 710, 709, 711}},
    {BackwardFilter, {712, 713, 714, 716, 715, 717}},
};

struct EngineInfo { std::vector<int> notes; int64_t workspace_bytes; bool is_supported, is_accurate; };
const EngineInfo ENGINES[] = {
    {{Nondeterministic}, 0, true, false},
    {{DownConvertsInputs}, 0, true, false},
    {{ReducedPrecisionReduction}, 0, true, false},
    {{}, 0, false, false},
    {{}, 1l << 40, true, true},
    {{TensorCore}, 4096, true, true},
    {{}, 4096, true, true},
};

struct Handle { void* stream = nullptr; };

struct Descriptor {
    int kind;
    bool is_finalized = false;
    std::map<int, std::vector<int64_t>> attributes = {};
    // For an engine or its configuration: the operation, and an index into `ENGINES`.
    const Descriptor* operation = nullptr;
    size_t engine = 0;

    const std::vector<int64_t>& operator[](int name) const { return attributes.at(name); }
    const Descriptor& get_child(int name) const { return *reinterpret_cast<Descriptor*>(attributes.at(name)[0]); }
};

// Returns the type of each attribute of a kind of descriptor. All are required.
std::map<int, int> get_attribute_types(int kind) {
    if (OPERATION_ATTRIBUTES.contains(kind)) {
        std::map<int, int> types;
        for (size_t i = 0; i < 6; i++) types[OPERATION_ATTRIBUTES.at(kind)[i]] = i < 2 ? Float : DescriptorValue;
        return types;
    }
    switch (kind) {
    case Convolution: return {{ComputeType, DataTypeValue}, {Mode, ConvolutionMode}, {Dilations, Int64}, {Strides, Int64}, {PostPaddings, Int64}, {PrePaddings, Int64}, {SpatialDims, Int64}};
    case Tensor: return {{TensorAlignment, Int64}, {TensorType, DataTypeValue}, {TensorDims, Int64}, {TensorStrides, Int64}, {TensorId, Int64}};
    case Graph: return {{GraphHandle, HandleValue}, {GraphOperations, DescriptorValue}};
    case Heuristics: return {{HeuristicsMode, HeuristicMode}, {HeuristicsGraph, DescriptorValue}};
    case Plan: return {{PlanHandle, HandleValue}, {PlanConfig, DescriptorValue}};
    case VariantPack: return {{PackIds, Int64}, {PackPointers, Pointer}, {PackWorkspace, Pointer}};
    default: return {};
    }
}

// A copy of an operation's attributes, which a captured launch keeps.
struct Problem {
    int kind, type;
    Descriptor convolution;
    std::array<Descriptor, 3> tensors;

    explicit Problem(const Descriptor& operation) : kind(operation.kind) {
        const auto& names = OPERATION_ATTRIBUTES.at(kind);
        convolution = operation.get_child(names[2]);
        for (int i = 0; i < 3; i++) tensors[i] = operation.get_child(names[3 + i]);
        const std::map<int64_t, int> types = {{0, F32}, {2, F16}, {9, Bf16}};
        type = types.contains(tensors[0][TensorType][0]) ? types.at(tensors[0][TensorType][0]) : -1;
    }

    int validate() const {
        const auto &x = tensors[0][TensorDims], &w = tensors[1][TensorDims], &y = tensors[2][TensorDims];
        std::set<int64_t> ids;
        for (const Descriptor& tensor : tensors) {
            const auto& dims = tensor[TensorDims];
            if (dims.size() != 4 || std::ranges::min(dims) < 1 || !ids.insert(tensor[TensorId][0]).second) return BadParam;
            const std::vector<int64_t> channels_last = {dims[1] * dims[2] * dims[3], 1, dims[1] * dims[3], dims[1]};
            if (tensor[TensorStrides] != channels_last || tensor[TensorType] != tensors[0][TensorType]) return NotSupported;
        }
        if (x[0] != y[0] || w[0] != y[1] || x[1] % w[1] || w[0] % (x[1] / w[1]) || convolution[SpatialDims][0] != 2) return BadParam;
        if (type < 0 || convolution[ComputeType][0] != 0 || convolution[Mode][0] != 1) return NotSupported;
        if (type == Bf16 && get_setting("EMULATOR_CAPABILITY", 90) < 80) return NotSupported;
        for (int axis = 0; axis < 2; axis++) {
            const int64_t padding = convolution[PrePaddings].at(axis), extent = (w[2 + axis] - 1) * convolution[Dilations].at(axis) + 1;
            if (padding != convolution[PostPaddings].at(axis) || padding >= extent) return NotSupported;
            const int64_t range = x[2 + axis] + 2 * padding - extent;
            if (padding < 0 || range < 0 || range / convolution[Strides].at(axis) + 1 != y[2 + axis]) return BadParam;
        }
        return Success;
    }

    size_t count_elements(int tensor) const { return tensors[tensor][TensorDims][0] * tensors[tensor][TensorStrides][0]; }

    void compute(std::array<void*, 3> pointers, const EngineInfo& engine) const {
        const int result = kind == Forward ? 2 : kind == BackwardData ? 0 : 1;
        const bool tf32 = type == F32 && std::ranges::count(engine.notes, TensorCore);
        std::array<std::vector<double>, 3> values;
        for (int tensor = 0; tensor < 3; tensor++) {
            values[tensor].resize(count_elements(tensor));
            for (size_t i = 0; i < values[tensor].size() && tensor != result; i++) {
                const double value = load_element(type, pointers[tensor], i);
                values[tensor][i] = tf32 ? truncate_to_tf32(value) : value;
            }
        }
        const auto &x = tensors[0][TensorDims], &w = tensors[1][TensorDims], &y = tensors[2][TensorDims];
        const auto &strides = convolution[Strides], &dilations = convolution[Dilations], &paddings = convolution[PrePaddings];
        const int64_t channel_count = w[1], filters_per_group = w[0] / (x[1] / w[1]);
        for (int64_t pixel = 0; pixel < y[0] * y[2] * y[3]; pixel++)
            for (int64_t tap = 0; tap < w[2] * w[3]; tap++) {
                const int64_t row = pixel / y[3] % y[2] * strides[0] + tap / w[3] * dilations[0] - paddings[0];
                const int64_t column = pixel % y[3] * strides[1] + tap % w[3] * dilations[1] - paddings[1];
                if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) continue;
                for (int64_t filter = 0; filter < w[0]; filter++) {
                    double* input = &values[0][((pixel / y[3] / y[2] * x[2] + row) * x[3] + column) * x[1] + filter / filters_per_group * channel_count];
                    double* weight = &values[1][(filter * w[2] * w[3] + tap) * channel_count];
                    double& output = values[2][pixel * y[1] + filter];
                    for (int64_t channel = 0; channel < channel_count; channel++) {
                        if (result == 2) output += input[channel] * weight[channel];
                        if (result == 1) weight[channel] += input[channel] * output;
                        if (result == 0) input[channel] += weight[channel] * output;
                    }
                }
            }
        for (size_t i = 0; i < values[result].size(); i++) store_element(type, pointers[result], i, values[result][i] * (engine.is_accurate ? 1 : 1.5));
    }
};

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return 90000; }
const char* cudnnGetErrorString(int status) {
    return status == BadParam ? "CUDNN_STATUS_BAD_PARAM" : status == NotSupported ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_EXECUTION_FAILED";
}
int cudnnCreate(Handle** handle) { return current_context ? (*handle = new Handle, Success) : BadParam; }
int cudnnSetStream(Handle* handle, void* stream) { return handle->stream = stream, Success; }

int cudnnBackendCreateDescriptor(int kind, Descriptor** it) { return *it = new Descriptor{kind}, Success; }
int cudnnBackendDestroyDescriptor(Descriptor* it) { return delete it, Success; }

int cudnnBackendSetAttribute(Descriptor* it, int name, int type, int64_t count, const char* elements) {
    const auto types = get_attribute_types(it->kind);
    if (it->is_finalized || !types.contains(name) || types.at(name) != type || count < 1) return BadParam;
    const size_t bytes = type == Int64 || type == Pointer || type == HandleValue || type == DescriptorValue ? 8 : 4;
    auto& values = it->attributes[name] = std::vector<int64_t>(count);
    for (int64_t i = 0; i < count; i++) memcpy(&values[i], elements + i * bytes, bytes);
    return type != DescriptorValue || it->get_child(name).is_finalized ? Success : BadParam;
}

int cudnnBackendFinalize(Descriptor* it) {
    if (it->is_finalized || it->attributes.size() != get_attribute_types(it->kind).size()) return BadParam;
    if (OPERATION_ATTRIBUTES.contains(it->kind)) {
        const auto& names = OPERATION_ATTRIBUTES.at(it->kind);
        if ((*it)[names[0]][0] != std::bit_cast<int32_t>(1.0f) || (*it)[names[1]][0] != 0) return NotSupported;
        if (const int status = Problem(*it).validate()) return status;
    }
    if (it->kind == Plan && !ENGINES[it->get_child(PlanConfig).engine].is_supported) return NotSupported;
    return it->is_finalized = true, Success;
}

int cudnnBackendGetAttribute(Descriptor* it, int name, int type, int64_t capacity, int64_t* count, void* elements) {
    if (!it->is_finalized) return BadParam;
    const auto fill_descriptors = [&](int kind, int64_t available, const Descriptor* operation, size_t first_engine) {
        *count = capacity ? std::min(capacity, available) : available;
        for (int64_t i = 0; i < std::min(capacity, available); i++) {
            Descriptor& element = *static_cast<Descriptor**>(elements)[i];
            if (element.kind != kind || element.is_finalized) return BadParam;
            element = {kind, true, {}, operation, first_engine + i};
        }
        return Success;
    };
    if (it->kind == Heuristics && name == HeuristicsResults && type == DescriptorValue)
        return fill_descriptors(EngineConfig, std::size(ENGINES), &it->get_child(HeuristicsGraph).get_child(GraphOperations), 0);
    if (it->kind == EngineConfig && name == ConfigEngine && type == DescriptorValue) return fill_descriptors(Engine, 1, it->operation, it->engine);
    if (it->kind == Engine && name == EngineNotes && type == NumericalNote) {
        *count = ENGINES[it->engine].notes.size();
        return std::copy_n(ENGINES[it->engine].notes.begin(), std::min(*count, capacity), static_cast<int*>(elements)), Success;
    }
    if (it->kind != Plan || name != PlanWorkspaceSize || type != Int64 || capacity < 1) return BadParam;
    return *count = 1, *static_cast<int64_t*>(elements) = ENGINES[it->get_child(PlanConfig).engine].workspace_bytes, Success;
}

int cudnnBackendExecute(Handle* handle, Descriptor* plan, Descriptor* pack) {
    if (plan->kind != Plan || pack->kind != VariantPack || !plan->is_finalized || !pack->is_finalized) return BadParam;
    const Problem problem(*plan->get_child(PlanConfig).operation);
    const EngineInfo& engine = ENGINES[plan->get_child(PlanConfig).engine];
    std::array<void*, 3> pointers;
    for (int i = 0; i < 3; i++) {
        const size_t index = std::ranges::find((*pack)[PackIds], problem.tensors[i][TensorId][0]) - (*pack)[PackIds].begin();
        if (index >= (*pack)[PackPointers].size() || (*pack)[PackPointers][index] % problem.tensors[i][TensorAlignment][0]) return BadParam;
        pointers[i] = reinterpret_cast<void*>((*pack)[PackPointers][index]);
        if (!is_allocated(pointers[i], problem.count_elements(i) * get_element_bytes(problem.type))) return BadParam;
    }
    void* workspace = reinterpret_cast<void*>((*pack)[PackWorkspace][0]);
    if (!is_allocated(workspace, engine.workspace_bytes)) return BadParam;
    const auto convolve = [=] { memset(workspace, 0xff, engine.workspace_bytes), problem.compute(pointers, engine); };
    return submit_work(handle->stream, convolve) == 0 ? Success : ExecutionFailed;
}

}  // extern "C"
}  // namespace emulator
