// Just enough of CUDA to run generated kernels on the host. It tests our source, not a GPU:
// library functions are the host's, and each intrinsic is written from its documented meaning.
#pragma once
#include <math.h>

#define __CUDA_ARCH__ 750  // so that fp16 takes its native fma and bf16 the emulated one
#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define __shared__ static  // one block runs at a time
#define CUDART_INF_F INFINITY

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
// Runs `thread(arguments)` for every thread of every block.
extern "C" void run_grid(void (*thread)(long long*), long long* arguments, int blocks, int threads);

template <class T> void atomicAdd(T* at, T value) { *at += value; }
template <class T> void atomicMax(T* at, T value) { if (value > *at) *at = value; }

#define __fadd_rn(a, b) ((float)(a) + (float)(b))
#define __fsub_rn(a, b) ((float)(a) - (float)(b))
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __fdiv_rn(a, b) ((float)(a) / (float)(b))
#define __dadd_rn(a, b) ((double)(a) + (double)(b))
#define __dsub_rn(a, b) ((double)(a) - (double)(b))
#define __dmul_rn(a, b) ((double)(a) * (double)(b))
#define __ddiv_rn(a, b) ((double)(a) / (double)(b))
#define __fsqrt_rn sqrtf
#define __dsqrt_rn sqrt
#define __fmaf_rn fmaf
#define __fma_rn fma
#define __float_as_int(a) __builtin_bit_cast(int, (float)(a))
#define __int_as_float(a) __builtin_bit_cast(float, (int)(a))
#define __double_as_longlong(a) __builtin_bit_cast(long long, (double)(a))
#define __longlong_as_double(a) __builtin_bit_cast(double, (long long)(a))
#define __double2ll_rz (long long)
#define __float2ll_rz (long long)
#define __double2int_rz (int)
#define __float2int_rz (int)
#define __expf expf
float __fmaf_rd(float a, float b, float c);
float __fmaf_ru(float a, float b, float c);

double erfinv(double a);
double erfcinv(double a);
inline float erfinvf(float a) { return erfinv(a); }
inline float erfcinvf(float a) { return erfcinv(a); }
inline float normcdff(float a) { return erfc(-a * M_SQRT1_2) / 2; }
inline float rsqrtf(float a) { return 1 / sqrt((double)a); }

// The code nearest to a value, and back. A format with 4 exponent bits has no infinity.
unsigned encode(double value, int bits, int precision);
float decode(unsigned code, int bits, int precision);

template <class Code, int precision> struct Narrow {
    Code __x;
    Narrow() = default;
    explicit Narrow(double value) : __x(encode(value, 8 * sizeof(Code), precision)) {}
    explicit operator float() const { return decode(__x, 8 * sizeof(Code), precision); }
};
using __half = Narrow<unsigned short, 11>;
using __nv_bfloat16 = Narrow<unsigned short, 8>;
using __nv_fp8_e4m3 = Narrow<unsigned char, 4>;
using __nv_fp8_e5m2 = Narrow<unsigned char, 3>;

#define __float2half_rn __half
#define __float2bfloat16_rn __nv_bfloat16
#define __half2float (float)
#define __bfloat162float (float)
enum { __NV_NOSAT, __NV_E4M3 = 4, __NV_E5M2 = 3 };
#define __nv_cvt_float_to_fp8(a, saturation, precision) encode(a, 8, precision)

// A double holds each of these exactly, or with bits enough that rounding twice does no harm.
template <class T> T __hadd_rn(T a, T b) { return T((double)(float)a + (float)b); }
template <class T> T __hsub_rn(T a, T b) { return T((double)(float)a - (float)b); }
template <class T> T __hmul_rn(T a, T b) { return T((double)(float)a * (float)b); }
inline __half __hfma(__half a, __half b, __half c) {
    return __half((double)(float)a * (float)b + (float)c);
}
