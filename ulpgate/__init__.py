"""Tells whether a floating-point rewrite is safe. The names here are the public Python API."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ulpgate.api import VERSION as __version__
    from ulpgate.api import evaluate
    from ulpgate.gate import assert_safe
    from ulpgate.io.tensors import load_tensor
    from ulpgate.programs.cuda.module import cuda_module
    from ulpgate.programs.simulation import simulated_gpu
    from ulpgate.render.script import witness_script
    from ulpgate.scanning import scan
    from ulpgate.schema.errors import RequestError
    from ulpgate.schema.report import Report, Result
    from ulpgate.tensors.judge import assert_close, compare

# Each is loaded on first use, so that the command line starts with only what it needs.
_HOMES = {
    "Report": "schema.report:Report",
    "RequestError": "schema.errors:RequestError",
    "Result": "schema.report:Result",
    "__version__": "api:VERSION",
    "assert_close": "tensors.judge:assert_close",
    "compare": "tensors.judge:compare",
    "assert_safe": "gate:assert_safe",
    "cuda_module": "programs.cuda.module:cuda_module",
    "evaluate": "api:evaluate",
    "load_tensor": "io.tensors:load_tensor",
    "scan": "scanning:scan",
    "simulated_gpu": "programs.simulation:simulated_gpu",
    "witness_script": "render.script:witness_script",
}
__all__ = [
    "Report",
    "RequestError",
    "Result",
    "__version__",
    "assert_close",
    "assert_safe",
    "compare",
    "cuda_module",
    "evaluate",
    "load_tensor",
    "scan",
    "simulated_gpu",
    "witness_script",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ulpgate' has no attribute '{name}'")
    return resolve_name(f"ulpgate.{_HOMES[name]}")


def __dir__() -> list[str]:
    return __all__
