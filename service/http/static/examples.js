// Requests to start from. Each is quick.

export const EXAMPLES = {
  "log(1 + x) for log1p": {
    baseline: "log1p(x)",
    candidate: "log(1 + x)",
    dtype: ["fp16", "bf16"],
  },
  "Softplus that overflows": {
    baseline: "max(x, 0) + log1p(exp(-abs(x)))",
    candidate: "log1p(exp(x))",
    dtype: ["fp16"],
    repair: true,
  },
  "tanh through exp": {
    baseline: "tanh(x)",
    candidate: "t = exp(2*x)\n(t - 1)/(t + 1)",
    dtype: ["fp16"],
  },
  "Naive hypot, two variables": {
    baseline: "hypot(x, y)",
    candidate: "sqrt(x*x + y*y)",
    dtype: ["bf16"],
    samples: 1000000,
  },
  "One-pass variance, rows": {
    baseline: "d = x - mean(x)\nmean(d*d)",
    candidate: "mean(x*x) - mean(x)*mean(x)",
    dtype: ["fp32"],
    length: 64,
  },
};

const SOFTPLUS_KERNEL = `#include <cuda_fp16.h>

__global__ void softplus(__half* out, const __half* x, int size) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size) return;
  __half grown = hexp(x[i]);
  out[i] = __float2half(log1pf(__half2float(grown)));
}`;

/** For a service that takes source. */
export const SOURCE_EXAMPLES = {
  "A CUDA kernel": {
    candidate: {
      cuda: SOFTPLUS_KERNEL,
      launch: { kernel: "softplus", args: { out: "result", size: "count" } },
    },
    reference: "log1p(exp(x))",
    dtype: ["fp16"],
  },
};

const ATTENTION = `import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def get_inputs():
    return [torch.randn(2, 64, 32, dtype=torch.float16) for _ in range(3)]
`;

const LATE_DIVISION = `import torch


class ModelNew(torch.nn.Module):
    def forward(self, q, k, v):
        scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        p = torch.exp(scores - scores.amax(-1, keepdim=True)).half()
        total = p @ v
        return total / p.sum(-1, keepdim=True)
`;

const ROW_SUM = `import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x.sum(-1)


def get_inputs():
    return [torch.randn(64, 512)]
`;

const REVERSED_SUM = `import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.flip(-1).sum(-1)
`;

export const COMPARISON_EXAMPLES = {
  "Attention that divides last": { baseline: ATTENTION, candidate: LATE_DIVISION },
  "A sum in another order": { baseline: ROW_SUM, candidate: REVERSED_SUM },
};
