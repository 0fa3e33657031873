"""Tells whether a floating-point rewrite is safe. The names here are the public Python API."""

from ulpgate.errors import RequestError
from ulpgate.evaluation import VERSION, evaluate
from ulpgate.report import Report, Result

__all__ = ["Report", "RequestError", "Result", "__version__", "evaluate"]
__version__ = VERSION
