// An extension on PyTorch's stable ABI, which asks about devices through functions of C.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
using torch::stable::Tensor;

__global__ void negate_kernel(const float* x, float* y) { y[threadIdx.x] = -x[threadIdx.x]; }

Tensor negate(Tensor x, bool by_cublas) {
    STD_TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    void *stream, *handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
    if (by_cublas) torch_get_current_cuda_blas_handle(&handle);
    Tensor y = torch::stable::new_empty(x, {x.numel()});
    STD_TORCH_CHECK(y.device() == x.device());
    negate_kernel<<<1, x.numel(), 0, (cudaStream_t)stream>>>(
        x.const_data_ptr<float>(), y.mutable_data_ptr<float>());
    STD_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}

STABLE_TORCH_LIBRARY(ulpgate_stable, m) { m.def("negate(Tensor x, bool by_cublas) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(ulpgate_stable, CompositeExplicitAutograd, m) {
    m.impl("negate", TORCH_BOX(&negate));
}
