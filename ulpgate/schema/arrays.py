"""Arrays of other libraries, as NumPy arrays and back. None of those libraries is imported here."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpgate.approximations.numbers.formats import Array, numpy_type

# The types that DLPack has and NumPy's reader lacks, by DLPack's (code, bits).
_DLPACK_TYPES = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
}
_DLPACK_UNSIGNED = 1
_DLPACK_HOSTS = (1, 3, 11)  # the CPU, and its memory when pinned for CUDA or for ROCm
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Relabelled:
    """Hands a tensor on, with a type that NumPy would refuse marked as unsigned integers."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.storage: Any = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        name = capsule_name(capsule)
        address = capsule_pointer(capsule, name)
        if name == b"dltensor_versioned":
            address += _VersionedTensor.tensor.offset
        tensor = _Tensor.from_address(address)
        if name := _DLPACK_TYPES.get((tensor.code, tensor.bits)):
            self.storage = numpy_type(name)
            tensor.code = _DLPACK_UNSIGNED
        return capsule


def _from_dlpack(given: Any, is_copy: bool = False) -> Array:
    # PyTorch exports neither a tensor that needs gradients nor one whose sign is still pending.
    for method in ("detach", "resolve_neg"):
        given = getattr(given, method)() if hasattr(given, method) else given
    device: Any = None if given.__dlpack_device__()[0] in _DLPACK_HOSTS else "cpu"
    # Only recent releases copy to the host through DLPack itself.
    for method in ("cpu", "get", "__array__") if device and not is_copy else ():
        if hasattr(given, method):
            copied = getattr(given, method)()
            return copied if isinstance(copied, np.ndarray) else _from_dlpack(copied, True)
    relabelled = _Relabelled(given)
    values = np.from_dlpack(relabelled, device=device)
    return values if relabelled.storage is None else values.view(relabelled.storage)


def is_array(given: Any) -> bool:
    return not isinstance(given, np.generic | type) and (
        hasattr(given, "__dlpack__") or hasattr(given, "__array__")
    )


def check_real(dtype: np.dtype[Any]) -> None:
    """Raises `ValueError` unless every value of this type is a double or a 64-bit integer."""
    is_narrow = dtype.type.__module__ == "ml_dtypes" and "complex" not in dtype.name
    if not is_narrow and (dtype.kind not in "fiu" or dtype.itemsize > 8):
        raise ValueError(f"expected real numbers of up to 64 bits, not {str(dtype)[:60]}")


def as_numpy(given: Any) -> Array:
    """Shares memory with an array on the host. Raises `ValueError` with the cause."""
    if np.ma.is_masked(given):
        raise ValueError("the array is masked; fill it, or take its compressed() values")
    try:
        foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
        values = _from_dlpack(given) if foreign else np.asarray(given)
    except (TypeError, BufferError, RuntimeError) as error:
        raise ValueError(f"the array cannot be read: {error}") from None
    check_real(values.dtype)
    return values


@dataclass(frozen=True)
class Library:
    """A kind of array that a user's function may take. `make` is given the library's module."""

    module: str
    arrays: str
    make: Callable[[Any, Array], Any]
    values_per_call: int = 1 << 16
    is_on_gpu: bool = False
    is_usable: Callable[[Any], bool] = lambda module: True

    def array(self, values: Array) -> Any:
        return self.make(sys.modules[self.module], values)

    def owns(self, thing: Any) -> bool:
        """Whether an array, a type or a function is this library's."""
        kinds = (thing, *type(thing).__mro__)
        return any(str(getattr(kind, "__module__", "")).startswith(self.module) for kind in kinds)


def _torch_tensor(torch: Any, values: Array) -> Any:
    bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
    return bits.view(getattr(torch, values.dtype.name))


NUMPY = Library("numpy", "NumPy arrays", lambda _, values: values)
_LIBRARIES = (
    NUMPY,
    # Past 2**14 values PyTorch splits the work among threads, and each part's tail then goes
    # through scalar code that rounds differently.
    Library("torch", "PyTorch tensors", _torch_tensor, 1 << 14),
    Library(
        "torch",
        "PyTorch CUDA tensors",
        lambda torch, values: _torch_tensor(torch, values).cuda(),
        1 << 20,
        True,
        lambda torch: bool(torch.cuda.is_available()),
    ),
    Library("jax", "JAX arrays", lambda jax, values: jax.numpy.asarray(values), 1 << 18),
    Library("cupy", "CuPy arrays", lambda cupy, values: cupy.asarray(values), 1 << 20, True),
)


def loaded_libraries() -> list[Library]:
    """Those that the program has imported already, NumPy first."""
    return [
        library
        for library in _LIBRARIES
        if (module := sys.modules.get(library.module)) and library.is_usable(module)
    ]
