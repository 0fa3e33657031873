"""Puts the simulated device in the place of a real one, for the libraries that launch kernels."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ulpgate.programs.device import SimulatedGpu, in_force
from ulpgate.schema.errors import RequestError
from ulpgate.schema.fields import Arch

_is_patched = ContextVar("the libraries are patched", default=False)


class _OnImport:
    """Applies patches until `stack` closes, once a module that is slow to import is there."""

    def __init__(self, module: str, patches: str, stack: ExitStack) -> None:
        self._module, self._patches, self._stack = module, f"{__package__}.{patches}", stack
        if module in sys.modules:
            self._apply()
        else:
            sys.meta_path.insert(0, self)
            stack.callback(sys.meta_path.remove, self)

    def _apply(self) -> Any:
        return self._stack.enter_context(resolve_name(self._patches).applied())

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == self._module else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._apply())
        return spec


@cache
def arch_number(arch: str | int) -> int:
    try:
        return int(TypeAdapter(Arch).validate_python(arch).removeprefix("sm_"))
    except ValidationError as error:
        raise RequestError("arch", error.errors()[0]["msg"]) from None


@contextmanager
def simulated_gpu(arch: str | int = "sm_90") -> Iterator[SimulatedGpu]:
    """Inside, PyTorch reports one CUDA device, and each Triton or CUDA launch is simulated.

    The device's tensors live on the host, and PyTorch's own operators run their CPU kernels. A
    kernel's fault, such as a race, is raised with its source line.
    """
    gpu = SimulatedGpu(arch_number(arch))
    if _is_installed("torch"):
        import_module("torch")
    with entered(gpu):
        yield gpu


@contextmanager
def patched() -> Iterator[None]:
    """Patches do nothing outside `entered`. Around many stays, this spares applying them anew."""
    if _is_patched.get() or "torch" not in sys.modules:
        yield
        return
    from ulpgate.programs.torch.host_tensors import DEVICE_QUERIES

    with ExitStack() as stack:
        stack.callback(_is_patched.reset, _is_patched.set(True))
        stack.enter_context(DEVICE_QUERIES.applied())
        _OnImport("torch.utils.cpp_extension", "cuda.extensions:SIMULATED_BUILDS", stack)
        if _is_installed("triton"):  # a wrapper may import it only when it is called
            from ulpgate.programs.triton.driver import SIMULATED_DRIVER

            stack.enter_context(SIMULATED_DRIVER.applied())
            _OnImport("torch._inductor.async_compile", "triton.inductor:GENERATED_FILES", stack)
        yield


@contextmanager
def entered(gpu: SimulatedGpu, passes_for_device: bool = True) -> Iterator[None]:
    """Without `passes_for_device` PyTorch shows no device, and launches are still simulated."""
    token = in_force.set(gpu)
    try:
        if "torch" not in sys.modules:
            yield
            return
        from ulpgate.programs.torch.host_tensors import host_tensors

        with patched(), host_tensors(passes_for_device):
            yield
    finally:
        in_force.reset(token)


@contextmanager
def judged_on(gpu: SimulatedGpu, passes_for_device: bool = True) -> Iterator[None]:
    """`entered`, and a fault is raised at the end even if the code inside has caught it."""
    try:
        with entered(gpu, passes_for_device):
            yield
    except Exception:
        if not gpu.faults:
            raise
    if gpu.faults:
        raise gpu.faults[0]


@cache
def _is_installed(library: str) -> bool:
    return find_spec(library) is not None
