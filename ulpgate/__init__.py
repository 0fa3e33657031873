"""Tells whether a floating-point rewrite is safe. The names here are the public Python API."""

from ulpgate.errors import RequestError
from ulpgate.evaluation import VERSION, evaluate
from ulpgate.export import witness_script
from ulpgate.gate import assert_safe
from ulpgate.report import Report, Result
from ulpgate.tensors import load_tensor

__all__ = [
    "Report",
    "RequestError",
    "Result",
    "__version__",
    "assert_safe",
    "evaluate",
    "load_tensor",
    "witness_script",
]
__version__ = VERSION
