"""What a file that Inductor generated for a CUDA device needs, on the simulated one."""

from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics

from ulpgate.programs.device import current_device, in_force
from ulpgate.programs.patches import Patches, instead
from ulpgate.programs.triton.driver import in_order_of_speed


class _Kernel:
    """Inductor compiles and launches it, and the device's outcome picks the configuration."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._launchers: dict[tuple[int, int], Any] = {}

    def run(self, *args: Any, stream: int = 0, **keywords: Any) -> None:
        tuner, gpu = self._tuner, current_device()
        config = in_order_of_speed(gpu, tuner.configs)[0]
        if (key := (gpu.arch, id(config))) not in self._launchers:
            tuner.device_props = tuner.device_props._replace(cc=gpu.arch)
            self._launchers[key] = tuner._precompile_config(config).make_launcher()
        self._launchers[key](*args, **keywords, stream=stream)


def _kernel(original: Any, self: Any, name: str, source: str, device_str: str = "cuda") -> _Kernel:
    return _Kernel(getattr(PyCodeCache.load(source), name))


def _empty(original: Any, size: Any, stride: Any, dtype: Any) -> Any:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _nothing(original: Any, *args: Any) -> None:
    """The driver is ours already, and there is no machine code to launch directly."""


_static = getattr(triton_heuristics, "StaticTritonCompileResult", None)  # not in PyTorch 2.6
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
GENERATED_FILES = Patches(
    instead(AsyncCompile, "triton", _kernel, in_force),
    instead(triton_helpers, "set_driver_to_gpu", _nothing, in_force),
    *([instead(_static, "can_statically_launch", _nothing, in_force)] if _static else []),
    instead(torch._C._dynamo.guards, "_empty_strided_cuda", _empty, in_force),
    (
        torch._C,
        "_cuda_getCurrentRawStream",
        lambda index: _raw_stream(index) if _raw_stream and not in_force.get() else 0,
    ),
)
