"""A GPU for the tests: the real one if there is one, and the simulator behind CuPy's interface.

So the product's own launch code runs the PTX that NVRTC made of the product's own source.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest

from ulpgate.cpu.backend import CpuBackend
from ulpgate.gpu import compiler, device
from ulpgate.gpu.ptx.kernel import Call, Pointer
from ulpgate.gpu.simulated import SimulatedDevice
from ulpgate.programs.cuda import source as user_source
from ulpgate.sweep import launcher as backends

_SIMULATOR = SimulatedDevice(CpuBackend())
_loaded = cache(_SIMULATOR.load)


class SimulatedCupy:
    """The part of CuPy that `gpu.device` uses. Memory is NumPy's, and a "cubin" is PTX."""

    __version__ = "simulated"
    zeros = staticmethod(np.zeros)
    asarray = asnumpy = staticmethod(np.array)

    def __init__(self):
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(
                driverGetVersion=lambda: 13020,
                getDeviceCount=lambda: 1,
                getDeviceProperties=lambda number: {"name": b"simulator", "major": 9, "minor": 0},
            ),
            driver=SimpleNamespace(get_build_version=lambda: compiler.toolkit().major * 1000),
            Device=nullcontext,
            Module=lambda: _Module(self),
        )

    @staticmethod
    def empty(size, dtype):
        return np.full(size, 0x7F, dtype)  # not zeros, which would hide a read before a write

    @staticmethod
    def get_default_memory_pool():
        return SimpleNamespace(free_all_blocks=lambda: None)

    def launch(self, kernel, grid, block, arguments, shared=0):
        given = [Pointer("array", one) if np.ndim(one) else int(one) for one in arguments]
        _SIMULATOR.call(kernel, Call(given, grid, block, shared))


class _Module:
    def __init__(self, cupy):
        self._cupy = cupy

    def load(self, code):
        self._code = code

    def get_function(self, name):
        kernel = _loaded(self._code, name)
        function = partial(lambda *launch: self._cupy.launch(kernel, *launch))
        function.ptr = id(kernel)
        return function


def _to_ptx(compile):
    def patched(source, target, *rest):
        made = compile(source, target.replace("sm", "compute"), *rest)
        return replace(made, cubin=made.ptx.encode())

    return patched


@pytest.fixture
def cupy(monkeypatch):
    """Makes the simulator this process's GPU, for one test."""
    simulated = SimulatedCupy()
    monkeypatch.setattr(device, "probe_driver", lambda: None)
    monkeypatch.setattr(device, "load_cupy", lambda: simulated)
    monkeypatch.setattr("ulpgate.gpu.backend.load_cupy", lambda: simulated)
    monkeypatch.setattr(device, "compile_source", _to_ptx(compiler.compile_source))
    monkeypatch.setattr(user_source, "compile_apart", _to_ptx(compiler.compile_apart))
    named = cache(backends.backend_named.__wrapped__)
    monkeypatch.setattr(backends, "backend_named", named)
    monkeypatch.setattr("ulpgate.candidates.cuda.backend_named", named)
    on_cpu, on_gpu = backends._compiled, cache(backends._compiled.__wrapped__)
    monkeypatch.setattr(
        backends, "_compiled", lambda spec, name: (on_cpu if name == "cpu" else on_gpu)(spec, name)
    )
    return simulated


@pytest.fixture
def real_gpu():
    try:
        return backends.backend_named("gpu")
    except compiler.MissingError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(params=["simulator", pytest.param("device", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """Each test that takes this runs on the simulator, and again on a device if there is one."""
    if request.param == "device":
        return request.getfixturevalue("real_gpu")
    request.getfixturevalue("cupy")
    monkeypatch.setattr(backends, "check_device", lambda found: None)  # it has tests of its own
    return backends.backend_named("gpu")
