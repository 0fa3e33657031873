"""A Python function or module, and where it is told that it runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, Self

from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.cpu.environment import callers_environment
from ulpgate.gpu.device import probe_driver
from ulpgate.programs.device import SimulatedGpu, in_force
from ulpgate.programs.simulation import judged_on
from ulpgate.programs.torch_compile import how_to_compile

_COMPILING = {
    "compiled": "uses `torch.compile`, which compiled it for the CPU",
    "eager": "does other things on a device than `torch.compile` would compile for the CPU, so "
    "it ran in eager mode",
}


def has_real_device() -> bool:
    """Inside the simulated one, libraries would answer for that."""
    try:
        probe_driver()
    except BackendError:
        return False
    return not in_force.get()


def has_real_gpu() -> bool:
    """One that PyTorch can use."""
    is_there = has_real_device() and find_spec("torch")
    return bool(is_there and import_module("torch").cuda.is_available())


@dataclass(frozen=True)
class PythonProgram:
    function: Callable[..., Any]
    # On "cpu" it is told of no device, and what it launches is still simulated.
    place: Literal["simulator", "cpu", "gpu"] = "simulator"
    compiling: Literal["compiled", "eager"] | None = None

    def prepared(self, example: Callable[[], Any], arch: int) -> Self:
        """`example` calls the function on new arguments, and has been run already."""
        is_simulated = self.place == "simulator"
        return replace(self, compiling=how_to_compile(example, arch) if is_simulated else None)

    def notes(self, role: str) -> tuple[str, ...]:
        return (f"The {role} {_COMPILING[self.compiling]}.",) if self.compiling else ()

    @contextmanager
    def running(self, gpu: SimulatedGpu) -> Iterator[None]:
        """Around its calls. A simulator's fault is raised even if the function catches it."""
        with ExitStack() as stack:
            if self.place != "gpu":
                stack.enter_context(judged_on(gpu, self.place == "simulator"))
            if self.compiling == "eager" and "torch._dynamo" in sys.modules:
                stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
            stack.enter_context(callers_environment())
            yield
