"""CUDA's runtime for a PyTorch extension: `runtime.cpp` forwards each call here, as raw words."""

import ctypes
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import WARP, Kernel, KernelError, Pointer, UnsupportedError
from ulpgate.programs.cuda.launches import Library, from_bytes, parameter_names, pointer_into
from ulpgate.programs.cuda.libraries import LIBRARIES
from ulpgate.programs.cuda.nvcc import Unit
from ulpgate.programs.cuda.signatures import demangled, split_signature
from ulpgate.programs.device import current_device
from ulpgate.programs.torch.native_calls import known_storages, native_call
from ulpgate.programs.torch.places import is_on_host

_DEFAULT_SHARED = 48 << 10  # bytes that a block may have without opting in
_MAX_DYNAMIC_SHARED = 8  # in `cudaFuncAttribute`
_SUFFIX = re.compile(r"(_v\d|_ptsz|_ptds|Async)+$")


@dataclass
class _Function:
    library: Library
    entry: str
    arch: int
    dynamic_shared: int | None = None  # what it has opted in to

    @property
    def kernel(self) -> Kernel:
        return self.library.kernel(self.entry)


_loading: ContextVar[list[Unit]] = ContextVar("the CUDA files whose PTX is yet to be registered")
_configurations: ContextVar[tuple[tuple[int, ...], ...]] = ContextVar("<<<>>>", default=())
# Each of these is keyed by an address on the host.
_libraries: dict[int, Library] = {}
_functions: dict[int, _Function] = {}
_symbols: dict[int, Array] = {}
_allocations: dict[int, Array] = {}


@contextmanager
def loading(units: list[Unit]) -> Iterator[None]:
    """Static constructors register each file's PTX, in the order in which they were linked."""
    token = _loading.set(list(units))
    try:
        yield
    finally:
        _loading.reset(token)


def _store(address: int, layout: str, *values: float) -> None:
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def _load(address: int, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _register_file(wrapper: int) -> int:
    """`__fatBinC_Wrapper_t` points to a header that ends in the size of what follows it."""
    (start,) = _load(wrapper + 8, "P")
    found = re.search(rb"\.version [^\0]*", ctypes.string_at(start + 16, *_load(start + 8, "Q")))
    unit = _loading.get().pop(0)
    ptx = unit.relocated(found[0].decode(errors="replace") if found else "")
    _libraries[wrapper] = Library(ptx, unit, {})
    return wrapper


def _register_function(file: int, function: int, _: int, name: int) -> None:
    entry = ctypes.string_at(name).decode()
    _functions[function] = _Function(_libraries[file], entry, current_device().arch)


def _register_variable(file: int, symbol: int, _: int, name: int) -> None:
    if (held := _libraries[file].variables.get(ctypes.string_at(name).decode())) is not None:
        _symbols[symbol] = held


def _push(*words: int) -> None:
    _configurations.set((*_configurations.get(), words))


def _pop(grid: int, block: int, shared: int, stream: int) -> None:
    *others, words = _configurations.get()
    _configurations.set(tuple(others))
    _store(grid, "3I", *_axes(*words[:2]))
    _store(block, "3I", *_axes(*words[2:4]))
    _store(shared, "Q", words[4])
    _store(stream, "Q", words[5])


def _axes(xy: int, z: int) -> tuple[int, ...]:
    return struct.unpack("3I4x", struct.pack("2Q", xy, z))


def _locate(name: str, address: int, for_kernel: bool = True) -> Pointer | None:
    arrays = [*_allocations.values(), *_symbols.values()]
    for storage in list(known_storages):
        if 0 <= (offset := address - storage.data_ptr()) <= storage.nbytes():
            if for_kernel and is_on_host(storage) and offset < storage.nbytes():
                raise KernelError(f"`{name}` is a tensor on the host, which a kernel cannot reach")
            memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            arrays.append(np.frombuffer(memoryview(memory), np.uint8))
    return pointer_into(name, address, arrays)


def _launch(function: _Function, grid: Any, block: Any, values: int, shared: int) -> None:
    kernel, library = function.kernel, function.library
    name = re.findall(r"\w+", re.sub("<.*>", "", demangled(function.entry)).partition("(")[0])[-1]
    if function.arch != current_device().arch:
        raise UnsupportedError(f"`{name}` was built for sm_{function.arch}; load it on this device")
    if not native_call.get():
        raise UnsupportedError(f"`{name}` is launched outside an extension's function or operator")
    allowed = function.dynamic_shared or _DEFAULT_SHARED - kernel.static_shared
    if shared > allowed:
        raise KernelError(
            f"`{name}` is launched with {shared:,} bytes of dynamic shared memory, and may have "
            f"{allowed:,}; `cudaFuncSetAttribute` can raise that"
        )
    names = parameter_names(library.definitions.get(name), len(kernel.parameters))
    addresses = _load(values, f"{len(names)}P") if names else ()
    arguments = [
        from_bytes(name, ctypes.string_at(address, parameter.size), _locate)
        for name, address, parameter in zip(names, addresses, kernel.parameters, strict=True)
    ]
    library.launch(function.entry, arguments, grid, block, shared)


def _launch_kernel(
    function: int, xy: int, z: int, txy: int, tz: int, values: int, shared: int
) -> None:
    _launch(_functions[function], _axes(xy, z), _axes(txy, tz), values, shared)


def _launch_configured(configuration: int, function: int, values: int) -> None:
    *sizes, shared = _load(configuration, "6IQ")
    _launch(_functions[function], tuple(sizes[:3]), tuple(sizes[3:]), values, shared)


def _set_attribute(function: int, attribute: int, value: int) -> None:
    if ctypes.c_int(attribute).value == _MAX_DYNAMIC_SHARED:
        size, found = ctypes.c_int(value).value, _functions[function]
        if size + found.kernel.static_shared > (most := current_device().shared_per_block):
            raise KernelError(
                f"`cudaFuncSetAttribute` asks for over {most:,} bytes of shared memory"
            )
        found.dynamic_shared = size


def _allocate(result: int, size: int) -> None:
    """CUDA aligns to 256 bytes, which vector accesses rely on."""
    room = np.full(size + 256, current_device().filler, np.uint8)
    array = room[-room.ctypes.data % 256 :][:size]
    _allocations[array.ctypes.data] = array
    _store(result, "P", array.ctypes.data)


def _free(address: int) -> None:
    _allocations.pop(address, None)


def _checked(address: int, size: int) -> int:
    if (found := _locate("", address, False)) and size > (
        room := found.array.nbytes - found.offset
    ):
        raise KernelError(f"a `cudaMemcpy` or `cudaMemset` of {size:,} bytes has room for {room:,}")
    if size and not address:
        raise KernelError("a `cudaMemcpy` or `cudaMemset` is given a null pointer")
    return address


def _copy(target: int, source: int, size: int) -> None:
    ctypes.memmove(_checked(target, size), _checked(source, size), size)


def _fill(target: int, byte: int, size: int) -> None:
    ctypes.memset(_checked(target, size), byte & 0xFF, size)


def _symbol(symbol: int) -> int:
    return int(_symbols[symbol].ctypes.data)


def _occupancy(result: int, function: int, threads: int) -> None:
    most = current_device().model.threads_per_multiprocessor
    _store(result, "i", most // max(ctypes.c_int(threads).value, 64))


def _is_cuda(tensor: int) -> bool:
    return not (call := native_call.get()) or tensor not in call.on_host


def _constants(value: int, prefix: str, names: str) -> dict[str, Callable[[], int]]:
    return {prefix + name: lambda: value for name in names.split()}


# A launch has ended when it returns, so streams and events have nothing to order.
ANSWERS: dict[str, Callable[..., int | None]] = {
    **_constants(0, "__cuda", "RegisterFatBinaryEnd UnregisterFatBinary InitModule"),
    **_constants(0, "cuda", """GetLastError PeekAtLastError SetDevice DeviceSynchronize
        StreamSynchronize StreamQuery StreamWaitEvent StreamDestroy EventRecord EventSynchronize
        EventQuery EventDestroy FuncSetCacheConfig DeviceSetCacheConfig"""),
    **_constants(0, "c10::cuda::", """c10_cuda_check_implementation current_device set_device
        SetDevice MaybeSetDevice ExchangeDevice MaybeExchangeDevice device_synchronize
        setCurrentCUDAStream CUDAStream::stream CUDAStream::synchronize"""),
    # As a stream, this word is CUDA's device 0.
    **_constants(1, "c10::cuda::", """getCurrentCUDAStream getDefaultCUDAStream getStreamFromPool
        getStreamFromExternal device_count CUDAStream::query"""),
    **_constants(0, "at::", "checkAllSameGPU checkSameGPU"),
    **_constants(WARP, "at::cuda::", "warp_size"),
    **{
        f"cuda{kind}Create{variant}": lambda result: _store(result, "P", 0)
        for kind in ("Stream", "Event")
        for variant in ("", "WithFlags", "WithPriority")
    },
    **{f"cuda{name}": _allocate for name in ("Malloc", "MallocManaged", "MallocHost", "HostAlloc")},
    **{f"cudaOccupancyMaxActiveBlocksPerMultiprocessor{s}": _occupancy for s in ("", "WithFlags")},
    "c10::cuda::GetDevice": lambda result: _store(result, "b", 0),
    "cudaGetDevice": lambda result: _store(result, "i", 0),
    "cudaGetDeviceCount": lambda result: _store(result, "i", 1),
    "cudaStreamIsCapturing": lambda stream, result: _store(result, "i", 0),
    "cudaEventElapsedTime": lambda result: _store(result, "f", 0),
    "cudaFree": _free,
    "cudaFreeHost": _free,
    "cudaMemcpy": _copy,
    "cudaMemset": _fill,
    "cudaMemcpyToSymbol": lambda to, source, size, at: _copy(_symbol(to) + at, source, size),
    "cudaMemcpyFromSymbol": lambda to, source, size, at: _copy(to, _symbol(source) + at, size),
    "cudaGetSymbolAddress": lambda result, symbol: _store(result, "P", _symbol(symbol)),
    "cudaFuncSetAttribute": _set_attribute,
    "cudaLaunchKernel": _launch_kernel,
    "cudaLaunchKernelExC": _launch_configured,
    "__cudaLaunchKernel": _launch_kernel,
    "__cudaGetKernel": lambda result, function: _store(result, "P", function),
    "__cudaPushCallConfiguration": lambda a, b, c, d, e, f: _push(a, b, c, d, e, f),
    "__cudaPopCallConfiguration": _pop,
    "__cudaRegisterFatBinary": _register_file,
    "__cudaRegisterFunction": _register_function,
    "__cudaRegisterVar": _register_variable,
    "most_threads": lambda function: _functions[function].kernel.most_threads,
    "static_shared": lambda function: _functions[function].kernel.static_shared,
    "is_cuda": _is_cuda,
    # PyTorch's stable ABI. Its handle of a tensor points to the address of the `TensorImpl`.
    **_constants(0, "aoti_torch_", """delete_device_guard device_guard_set_index delete_cuda_guard
        cuda_guard_set_index delete_stream"""),
    **_constants(0, "torch_", "c10_cuda_check_msg cuda_stream_synchronize"),
    **{
        name: lambda _, result: _store(result, "P", 0)
        for name in ("aoti_torch_create_device_guard", "aoti_torch_create_cuda_guard",
            "aoti_torch_get_current_cuda_stream", "aoti_torch_get_current_stream",
            "aoti_torch_stream_id", "torch_stream_native_handle")
    },
    "aoti_torch_get_current_device_index": lambda result: _store(result, "i", 0),
    "aoti_torch_get_device_type": lambda of, to: _store(to, "i", _is_cuda(*_load(of, "P"))),
    "aoti_torch_get_device_index": lambda of, to: _store(to, "i", _is_cuda(*_load(of, "P")) - 1),
}  # fmt: skip


def name_of(symbol: str) -> str:
    return _SUFFIX.sub("", split_signature(demangled(symbol).removesuffix(" const"))[0])


def answer(symbol: str, words: int) -> int:
    """An error unwinds the C++ code, and is raised again when that has returned."""
    try:
        with current_device().faulting():
            if not (function := ANSWERS.get(name := name_of(symbol))):
                named = (title for key, (title, _) in LIBRARIES.items() if key[2:] in name.lower())
                lacking = next(named, "it")
                raise UnsupportedError(
                    f"the extension calls `{name}`, and the simulator lacks {lacking}"
                )
            count = function.__code__.co_argcount
            return int(function(*(_load(words, f"{count}Q") if count else ())) or 0)
    except BaseException as error:
        if call := native_call.get():
            call.errors.append(error)
        if _loading.get(None) is None:  # a static constructor that throws ends the process
            raise
        return 0
