"""Finds CUDA devices and launches on them. Every call that needs a driver is here."""

import ctypes
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.compiler import MissingError, compile_source, toolkit
from ulpgate.gpu.ptx.kernel import Call, Kernel, Pointer, Struct

_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUresult codes
_DEFAULT_SHARED, _MAX_DYNAMIC_SHARED = 48 * 1024, 8  # bytes, and the attribute that allows more
_ADVICE = "install the cuda13 extra (driver 580 or later) or the cuda12 extra (525 or later)"


def load_cupy() -> Any:
    """Importing it takes about a second."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import cupy
    except ImportError as error:
        raise MissingError(f"CuPy cannot be imported ({error}); {_ADVICE}") from None
    return cupy


def probe_driver() -> None:
    """Raises unless a driver shows a device. It answers at once, without CuPy."""
    library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        status = ctypes.CDLL(library).cuInit(0)
    except OSError:
        status = _STUB_LIBRARY
    if status == _STUB_LIBRARY:
        raise MissingError(f"there is no NVIDIA driver ({library}); a container needs --gpus all")
    if status == _NO_DEVICE:
        raise MissingError("the NVIDIA driver shows no device; check CUDA_VISIBLE_DEVICES")
    if status:
        raise BackendError(f"the NVIDIA driver failed to start, with CUDA error {status}")


@dataclass(eq=False)
class Device:
    number: int
    name: str
    architecture: int  # 90 for sm_90
    driver: str  # the newest CUDA version that the driver supports

    @contextmanager
    def _current(self) -> Iterator[Any]:
        cupy = load_cupy()
        try:
            with cupy.cuda.Device(self.number):
                try:
                    yield cupy
                except MemoryError:
                    cupy.get_default_memory_pool().free_all_blocks()
                    raise
        except MemoryError as error:
            raise BackendError(f"{self} is out of memory: {error}") from None
        except RuntimeError as error:
            raise BackendError(f"{self} failed: {error}") from None

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name})"

    @property
    def limits(self) -> int:
        """The simulated architecture whose launch limits are no tighter than this device's."""
        return self.architecture if self.architecture in (80, 89) else 90

    def load_source(self, source: str, entry: str) -> Any:
        return self.load(compile_source(source, f"sm_{self.architecture}").cubin, entry)

    def load(self, code: bytes, entry: str) -> Any:
        """A kernel of a cubin or of PTX. It keeps its module loaded."""
        with self._current() as cupy:
            module = cupy.cuda.Module()
            module.load(code)
            return module.get_function(entry)

    def call(self, kernel: Any, call: Call, outline: Kernel) -> None:
        """As the simulator would."""
        sizes = [parameter.size for parameter in outline.parameters]
        with self._current() as cupy:
            arguments = [
                cupy.asarray(given.array.reshape(-1).view(np.uint8))
                if isinstance(given, Pointer)
                else _by_value(given, size)
                for given, size in zip(call.arguments, sizes, strict=True)
            ]
            if outline.static_shared + call.shared > _DEFAULT_SHARED:
                cupy.cuda.driver.funcSetAttribute(kernel.ptr, _MAX_DYNAMIC_SHARED, call.shared)
            kernel(call.grid, call.block, tuple(arguments), call.shared)
            for given, on_device in zip(call.arguments, arguments, strict=True):
                if isinstance(given, Pointer):
                    given.array.reshape(-1).view(np.uint8)[:] = cupy.asnumpy(on_device)

    def run(
        self, kernel: Any, shape: tuple[int, int], given: Array, result_bytes: int,
        scratch_bytes: int, *scalars: np.generic,
    ) -> Array:  # fmt: skip
        """Launches `shape` blocks and threads on (given, results, scratch, *scalars).

        Only bytes cross, since CuPy's own conversions flush subnormals.
        """
        with self._current() as cupy:
            results = cupy.zeros(result_bytes, np.uint8)
            arguments = (
                cupy.asarray(given),
                results,
                cupy.empty(scratch_bytes, np.uint8),
                *scalars,
            )
            kernel(shape[:1], shape[1:], arguments)
            return np.asarray(cupy.asnumpy(results))  # waits, and raises if the kernel failed


def _by_value(given: Struct | int, size: int) -> Any:
    """CuPy passes the bytes of a NumPy array that has one element."""
    if isinstance(given, Struct):
        return np.frombuffer(bytearray(given.data), f"V{size}")
    return np.dtype(f"u{size}").type(given)


def find_devices() -> list[Device]:
    """Those of the first one's architecture, so that a result does not depend on which ran it."""
    try:
        probe_driver()
    except BackendError as error:
        if not isinstance(error, MissingError):
            load_cupy()  # without CuPy the driver would not be used, so its state is no matter
        raise
    cupy, nvrtc = load_cupy(), toolkit()
    if (built_for := cupy.cuda.driver.get_build_version() // 1000) != nvrtc.major:
        raise BackendError(
            f"CuPy is for CUDA {built_for} and NVRTC is {nvrtc.version}; remove both, and {_ADVICE}"
        )
    version = cupy.cuda.runtime.driverGetVersion()
    driver, devices = f"{version // 1000}.{version % 1000 // 10}", []
    try:
        for number in range(cupy.cuda.runtime.getDeviceCount()):
            facts = cupy.cuda.runtime.getDeviceProperties(number)
            architecture = facts["major"] * 10 + facts["minor"]
            devices.append(Device(number, facts["name"].decode(), architecture, driver))
    except RuntimeError as error:
        raise BackendError(
            f"CuPy with CUDA {nvrtc.version} cannot use this driver, for CUDA {driver}: {error}"
        ) from None
    return [device for device in devices if device.architecture == devices[0].architecture]
