"""Declarations for cuBLAS and its like, where their headers are not installed.

PyTorch's CUDA headers include them, and many files name them in host code, yet their packages take
a gigabyte. No call of one is simulated, so it is enough to declare the names that a file uses.
"""

import re
from pathlib import Path

from ulpgate.programs.scanner import without_comments

LIBRARIES = {
    "cublas": ("cuBLAS", "cublas_v2.h cublas.h cublas_api.h cublasLt.h"),
    "cudnn": ("cuDNN", "cudnn.h"),
    "cusparse": ("cuSPARSE", "cusparse.h"),
    "cusolver": ("cuSOLVER", "cusolverDn.h cusolver_common.h"),
}
_USED_BY_PYTORCH = """cublasHandle_t cublasLtHandle_t cusparseHandle_t cusolverDnHandle_t
    CUBLAS_STATUS_SUCCESS CUDNN_STATUS_SUCCESS CUSPARSE_STATUS_SUCCESS CUSOLVER_STATUS_SUCCESS"""
_OWN_NAME = re.compile(r"(?:#\s*define|\bvoid|\bconst\s+\w+_t)\s+(\w+)")


def write_declarations(folder: Path, source: str) -> None:
    code = f"{_USED_BY_PYTORCH} {without_comments(source)}"
    own = set(_OWN_NAME.findall(code))
    for prefix, (_, headers) in LIBRARIES.items():
        status = f"{prefix}Status_t"
        types, constants, functions = (
            dict.fromkeys(re.findall(pattern, f"{code} {status}"))
            for pattern in (
                rf"\b{prefix}[A-Z]\w*_t\b",
                rf"\b{prefix.upper()}_\w+",
                rf"\b({prefix}[A-Z]\w*(?<!_t))\s*\(",
            )
        )
        lines = [
            f"#ifndef ulpgate_{prefix}\n#define ulpgate_{prefix}",
            *(f"#include <{name}.h>" for name in ("cuComplex", "cuda_fp16", "cuda_bf16")),
            *(f"typedef {_definition(name)} {name};" for name in types),
            f"enum {{ {', '.join(name for name in constants if name not in own)} }};",
            *(
                f'extern "C" {"const char*" if name.endswith("String") else status} {name}(...);'
                for name in functions
                if name not in own
            ),
            "#endif\n",
        ]
        for header in headers.split():
            (folder / header).write_text("\n".join(lines))


def _definition(type: str) -> str:
    is_handle = re.search("Handle|Desc|Layout|Preference", type)
    return f"struct {type}_opaque*" if is_handle else "int"
