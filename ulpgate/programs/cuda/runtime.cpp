// Linked into a PyTorch extension in the place of CUDA's runtime. runtime.py answers most calls.
#include <Python.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <exception>
#include <stdexcept>

// On x86-64 and Arm, each argument of these functions travels as whole words, and so does a result.
struct Words { long low, high; };
#define FORWARD(stub, symbol)                                                                \
    __attribute__((weak)) Words stub(long, long, long, long, long, long, long, long)         \
        asm(symbol);                                                                         \
    Words stub(long a, long b, long c, long d, long e, long f, long g, long h) {             \
        const long words[] = {a, b, c, d, e, f, g, h};                                       \
        return ask(symbol, words);                                                           \
    }

static Words ask(const char* symbol, const void* words) {
    Words result{};
    if (!Py_IsInitialized()) return result;  // a static object's destructor
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject* module = PyImport_ImportModule("ulpgate.programs.cuda.runtime");
    PyObject* answer = module ? PyObject_CallMethod(module, "answer", "sn", symbol, words) : nullptr;
    const bool has_failed = !answer;
    if (answer) result.low = PyLong_AsLong(answer);
    PyErr_Clear();
    Py_XDECREF(answer);
    Py_XDECREF(module);
    PyGILState_Release(lock);
    if (has_failed && !std::uncaught_exceptions())
        throw std::runtime_error(std::string("the simulated device stopped at ") + symbol);
    return result;
}

// These replace PyTorch's inline functions of the same names, for the extension's own code only.
// A tensor's first word points to its TensorImpl.
namespace c10 {
enum class DeviceType : signed char { CPU, CUDA };
struct Device {
    DeviceType type;
    signed char index;
    Device(DeviceType, signed char);
};
// For `.cuda()` with no index, PyTorch would ask a real runtime for the current device.
Device::Device(DeviceType type, signed char index)
    : type(type), index(type == DeviceType::CUDA && index < 0 ? 0 : index) {}
namespace impl {
extern void* device_guard_impl_registry[];
void* getDeviceGuardImpl(DeviceType) { return device_guard_impl_registry[0]; }
}
namespace cuda::CUDACachingAllocator {
void* get() { return (void*)ask("c10::cuda::CUDACachingAllocator", nullptr).low; }
}
}
namespace at {
struct TensorBase {
    bool is_cuda() const, is_cpu() const;
    c10::Device device() const;
    signed char get_device() const;
};
bool TensorBase::is_cuda() const { return ask("is_cuda", this).low; }
bool TensorBase::is_cpu() const { return !is_cuda(); }
signed char TensorBase::get_device() const { return is_cuda() ? 0 : -1; }
c10::Device TensorBase::device() const { return {c10::DeviceType(is_cuda()), get_device()}; }
struct DeprecatedTypeProperties {
    bool is_cuda() const;
    c10::DeviceType device_type() const;
};
bool DeprecatedTypeProperties::is_cuda() const { return true; }
c10::DeviceType DeprecatedTypeProperties::device_type() const { return c10::DeviceType::CUDA; }
}

// The layout of these structures changes with CUDA's version, so they are filled in here.
static cudaDeviceProp properties = [] {
    cudaDeviceProp device{};
    std::strcpy(device.name, "Simulated GPU");
    device.major = ARCH / 10, device.minor = ARCH % 10, device.warpSize = 32;
    device.totalGlobalMem = MEMORY, device.totalConstMem = 1 << 16;
    device.multiProcessorCount = MULTIPROCESSORS, device.maxThreadsPerMultiProcessor = THREADS;
    device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
    device.maxThreadsDim[2] = 64, device.maxBlocksPerMultiProcessor = ARCH == 89 ? 24 : 32;
    device.maxGridSize[0] = 0x7fffffff, device.maxGridSize[1] = device.maxGridSize[2] = 0xffff;
    device.regsPerBlock = device.regsPerMultiprocessor = 1 << 16;
    device.sharedMemPerBlock = 48 << 10, device.sharedMemPerBlockOptin = SHARED;
    device.sharedMemPerMultiprocessor = SHARED + 1024;
    return device;
}();
namespace at::cuda {
cudaDeviceProp* getCurrentDeviceProperties() { return &properties; }
cudaDeviceProp* getDeviceProperties(signed char) { return &properties; }
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
    return *device = properties, cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
#define ANSWER(name, field) case cudaDevAttr##name: return *value = properties.field, cudaSuccess;
        ANSWER(ComputeCapabilityMajor, major) ANSWER(ComputeCapabilityMinor, minor)
        ANSWER(WarpSize, warpSize) ANSWER(MultiProcessorCount, multiProcessorCount)
        ANSWER(MaxThreadsPerBlock, maxThreadsPerBlock) ANSWER(MaxGridDimX, maxGridSize[0])
        ANSWER(MaxGridDimY, maxGridSize[1]) ANSWER(MaxGridDimZ, maxGridSize[2])
        ANSWER(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor)
        ANSWER(MaxSharedMemoryPerBlock, sharedMemPerBlock)
        ANSWER(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin)
        ANSWER(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor)
        default: return cudaError_t(ask("this cudaDeviceGetAttribute", nullptr).low);
    }
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void* function) {
    *kernel = {};
    kernel->ptxVersion = kernel->binaryVersion = ARCH, kernel->numRegs = 32;
    kernel->maxThreadsPerBlock = ask("most_threads", &function).low;
    kernel->sharedSizeBytes = ask("static_shared", &function).low;
    return cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t error) { return error ? "error" : "no error"; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
