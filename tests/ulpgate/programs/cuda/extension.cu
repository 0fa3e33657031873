#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

__constant__ float weights[2];

template <class T>
__global__ void scale_kernel(const T* x, T* y, int size, float by) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < size) y[at] = x[at] * by;
}

using Matrix = torch::PackedTensorAccessor32<float, 2>;
__global__ void weigh_kernel(Matrix x, float* sums) {
    extern __shared__ float parts[];
    parts[threadIdx.x] = x[blockIdx.x][threadIdx.x] * weights[threadIdx.x];
    __syncthreads();
    if (!threadIdx.x) atomicAdd(sums, parts[0] + parts[1]);
}

void launch(const torch::Tensor& x, const torch::Tensor& y, int size, double by) {
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scale", [&] {
        scale_kernel<<<(size + 63) / 64, 64, 0, at::cuda::getCurrentCUDAStream()>>>(
            x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), size, by);
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
}

torch::Tensor scale(torch::Tensor x, double by, int64_t extra) {
    TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
    TORCH_CHECK(x.device().type() == torch::kCUDA && x.type().is_cuda() && x.get_device() == 0);
    if (x.is_cpu() || x.device().is_cpu()) return x;
    const at::cuda::OptionalCUDAGuard guard(device_of(x));
    const c10::DeviceGuard any(x.device());
    const at::cuda::CUDAStreamGuard stream(at::cuda::getStreamFromPool());
    auto y = torch::empty(x.sizes(), torch::dtype(x.dtype()).device(torch::kCUDA));
    launch(x.contiguous(), y, x.numel() + extra, by);
    return y;
}

struct Doubled : torch::autograd::Function<Doubled> {
    using Tensors = torch::autograd::variable_list;
    static torch::Tensor forward(torch::autograd::AutogradContext*, torch::Tensor x) {
        return scale(x, 2, 0);
    }
    static Tensors backward(torch::autograd::AutogradContext*, Tensors gradients) {
        return {scale(gradients[0], 2, 0)};
    }
};

float weigh(torch::Tensor x, torch::Tensor w, int shared, bool opts_in) {
    float *sum, result;
    cudaMalloc(&sum, sizeof(float));
    cudaMemset(sum, 0, sizeof(float));
    cudaMemcpyToSymbol(weights, w.data_ptr<float>(), w.nbytes());
    if (opts_in)
        cudaFuncSetAttribute(weigh_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    weigh_kernel<<<x.size(0), 2, shared>>>(x.packed_accessor32<float, 2>(), sum);
    cudaMemcpy(&result, sum, sizeof(float), cudaMemcpyDeviceToHost);
    cudaFree(sum);
    return result;
}

TORCH_LIBRARY(ulpgate_extension, m) { m.def("scale(Tensor x, float by, int extra) -> Tensor"); }
TORCH_LIBRARY_IMPL(ulpgate_extension, CUDA, m) { m.impl("scale", &scale); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("scale", torch::wrap_pybind_function(scale));
    m.def("weigh", &weigh);
    m.def("doubled", [](torch::Tensor x) { return Doubled::apply(x); });
    m.def("into_host", [](torch::Tensor x) { launch(x, torch::empty(x.sizes()), x.numel(), 1); });
    m.def("moved", [] { return scale(torch::tensor({1.f, 2.f}).cuda().to(torch::kCUDA), 3, 0); });
    m.def("hiding", [](torch::Tensor x) { try { scale(x, 1, 1); } catch (...) {} });
    m.def("capability", [] { return at::cuda::getCurrentDeviceProperties()->major; });
    m.def("by_cublas", [] { cublasHandle_t handle; cublasCreate(&handle); });
}
