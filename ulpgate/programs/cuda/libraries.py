"""Declarations for cuBLAS and its like, where their headers are not installed.

PyTorch's CUDA headers include them, and many files name them in host code, yet their packages take
a gigabyte. No call of one is simulated, so it is enough to declare the names that a file uses.
"""

import re

from ulpgate.programs.scanner import without_comments

LIBRARIES = {
    "cublas": ("cuBLAS", "cublas_v2.h cublas.h cublas_api.h cublasLt.h"),
    "cudnn": ("cuDNN", "cudnn.h"),
    "cusparse": ("cuSPARSE", "cusparse.h"),
    "cusolver": ("cuSOLVER", "cusolverDn.h cusolver_common.h"),
}
_USED_BY_PYTORCH = """cublasHandle_t cublasLtHandle_t cusparseHandle_t cusolverDnHandle_t
    CUBLAS_STATUS_SUCCESS CUDNN_STATUS_SUCCESS CUSPARSE_STATUS_SUCCESS CUSOLVER_STATUS_SUCCESS"""
_INCLUDED = "stdint stdio cuComplex cuda_fp16 cuda_bf16"  # files rely on the real ones for these
_PROFILER = 'extern "C" cudaError_t cudaProfilerStart(), cudaProfilerStop();'
_OWN_NAME = re.compile(r"\b(?:void|const\s+\w+_t)\s+(\w+)")


def declarations(source: str) -> dict[str, str]:
    """The text of each header."""
    code = f"{_USED_BY_PYTORCH} {without_comments(source)}"
    own, texts = set(_OWN_NAME.findall(code)), {"cuda_profiler_api.h": _PROFILER}
    for prefix, (_, headers) in LIBRARIES.items():
        pattern = rf"\b(?:{prefix}[A-Z]\w*(?:_t\b|(?=\s*\())|{prefix.upper()}(?:LT)?_\w+)"
        names = dict.fromkeys([f"{prefix}Status_t", *re.findall(pattern, code)])
        lines = [f"#include <{name}.h>" for name in _INCLUDED.split()]
        for number, name in enumerate(names):
            if name not in own:
                lines += [f"#ifndef {name}", _declaration(name, prefix, number), "#endif"]
        text = "\n".join(
            [f"#ifndef ulpgate_{prefix}", f"#define ulpgate_{prefix}", *lines, "#endif"]
        )
        texts |= dict.fromkeys(headers.split(), text)
    return texts


def _declaration(name: str, prefix: str, number: int) -> str:
    if name.startswith(prefix.upper()):
        return f"constexpr int {name} = {0 if name.endswith('SUCCESS') else number};"
    if name.endswith("HeuristicResult_t"):
        return f"struct {name} {{ int algo; size_t workspaceSize; }};"
    if name.endswith("_t"):
        is_handle = re.search("Handle|Desc|Layout|Preference", name)
        return f"typedef {f'struct {name}_opaque*' if is_handle else 'int'} {name};"
    return f'extern "C" {"const char*" if name.endswith("String") else "int"} {name}(...);'
