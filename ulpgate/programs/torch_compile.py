"""Code under `torch.compile`, which compiles for the CPU even on the simulated device."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

from ulpgate.programs.device import SimulatedGpu, in_force
from ulpgate.programs.patches import Patches, instead
from ulpgate.programs.simulation import entered

Compiling = Literal["", "compiled", "eager"]
NOTES: dict[Compiling, str] = {
    "compiled": "uses `torch.compile`, which compiled it for the CPU",
    "eager": "does other things on a device than `torch.compile` would compile for the CPU, so "
    "it ran in eager mode",
}


def eager_mode(is_wanted: bool = True) -> AbstractContextManager[Any]:
    if is_wanted and "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return nullcontext()


def how_to_compile(call: Callable[[], Any], arch: int) -> Compiling:
    """The compiler sees host tensors, and would take a branch for the host in the device's place.

    So code that launches kernels, or gives other results on a device, must run in eager mode.
    """
    if "torch._dynamo" not in sys.modules:
        return ""
    asked: list[Any] = []

    def stay_eager(original: Any, callback: Any) -> None:
        asked.append(callback)

    frames = sys.modules["torch._dynamo.eval_frame"]
    patches = Patches(instead(frames, "_callback_from_stance", stay_eager, in_force))

    def results(gpu: SimulatedGpu, passes_for_device: bool) -> list[Any] | None:
        with suppress(Exception), patches.applied(), entered(gpu, passes_for_device):
            return [leaf for leaf in tree_leaves(call()) if isinstance(leaf, torch.Tensor)]
        return None

    on_device = results(gpu := SimulatedGpu(arch), True)
    if not any(asked):
        return ""
    on_host = results(SimulatedGpu(arch), False)
    with suppress(AssertionError, TypeError):
        torch.testing.assert_close(on_device, on_host, rtol=0, atol=0, equal_nan=True)
        return "eager" if gpu.record.launches else "compiled"
    return "eager"
