"""Code under `torch.compile`, which compiles for the CPU even on the simulated device."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from ulpgate.cpu.environment import callers_environment
from ulpgate.programs.device import SimulatedGpu, in_force
from ulpgate.programs.patches import Patches, instead
from ulpgate.programs.simulation import entered


def how_to_compile(call: Callable[[], Any], arch: int) -> Literal["compiled", "eager"] | None:
    """The compiler sees host tensors, and would take a branch for the host in the device's place.

    So code that launches kernels, or gives other results on a device, must run in eager mode.
    """
    if "torch._dynamo" not in sys.modules:
        return None
    import torch
    from torch.utils._pytree import tree_leaves

    asked: list[Any] = []

    def stay_eager(original: Any, callback: Any) -> None:
        asked.append(callback)

    frames = sys.modules["torch._dynamo.eval_frame"]
    patches = Patches(instead(frames, "_callback_from_stance", stay_eager, in_force))

    def results(gpu: SimulatedGpu, passes_for_device: bool) -> list[Any] | None:
        with suppress(Exception), patches.applied(), entered(gpu, passes_for_device):
            returned = callers_environment()(call)()
            return [leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
        return None

    on_device = results(gpu := SimulatedGpu(arch), True)
    if not any(asked):
        return None
    on_host = results(SimulatedGpu(arch), False)
    with suppress(AssertionError, TypeError):
        torch.testing.assert_close(on_device, on_host, rtol=0, atol=0, equal_nan=True)
        return "eager" if gpu.record.launches else "compiled"
    return "eager"
