"""`torch.utils.cpp_extension.load` and `load_inline`, for the simulated device.

The user's launcher is compiled and runs as it is, linked with `runtime.cpp` in the place of CUDA.
"""

import atexit
import hashlib
import inspect
import os
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.utils import cpp_extension

from ulpgate.cpu.cache import cached
from ulpgate.gpu.compiler import run_compiler
from ulpgate.programs.cuda import nvcc, runtime
from ulpgate.programs.cuda.nvcc import Unit, temporary_folder
from ulpgate.programs.device import current_device, in_force
from ulpgate.programs.patches import Patches, instead
from ulpgate.programs.scanner import code_of
from ulpgate.programs.torch.native_calls import NATIVE_DERIVATIVES, call_native, native_operators
from ulpgate.schema.errors import RequestError

_RUNTIME = Path(__file__).with_name("runtime.cpp")
_COMPILERS = 2  # at once; each takes about 3 GB
_NEEDS_A_DEVICE = re.compile(
    r"_*cu(da|blas|dnn|sparse|solver|fft|rand)?[A-Z]|(c10|at)::cuda::|(aoti_)?torch_(\w+_)?cuda_"
)
_CUDA_LIBRARY = re.compile(r"-l(cu|nv|\w+_cuda)\w*|.*/lib(cu|nv)\w*\.so.*")
_loaded: dict[str, Any] = {}  # by the digest of the program
_namespaces: set[str] = set()
_folders = ExitStack()
atexit.register(_folders.close)


def _words(flags: Sequence[str] | None) -> list[str]:
    """PyTorch hands them to a shell."""
    return shlex.split(" ".join(flags or ()))


def _units(given: dict[str, Any]) -> list[Unit]:
    common = [
        *(f"-I{str(folder).strip()}" for folder in given["extra_include_paths"] or ()),
        f"-DTORCH_EXTENSION_NAME={given['name']}",
        "-DTORCH_API_INCLUDE_EXTENSION_H",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    for_cuda = [*cpp_extension.COMMON_NVCC_FLAGS, *_words(given["extra_cuda_cflags"])]
    for_host = _words(given["extra_cflags"])
    return [
        nvcc.unit_of(path, [*common, *(for_cuda if nvcc.is_cuda(path) else for_host)])
        for path in given["sources"]
    ]


def _runtime_code(objects: Sequence[Path]) -> bytes:
    """With a stub for each function of CUDA's that the objects call."""
    listed = subprocess.run(["nm", "-u", *objects], capture_output=True, text=True).stdout
    names = {symbol: runtime.name_of(symbol) for symbol in sorted(re.findall(r" U (\S+)", listed))}
    own = _RUNTIME.read_text()
    stubs = [
        f'FORWARD(stub_{number}, "{symbol}")'
        for number, (symbol, name) in enumerate(names.items())
        if (name in runtime.ANSWERS or _NEEDS_A_DEVICE.match(name))
        and not re.search(rf"(?m)^\w[\w *]* {re.escape(name.rpartition(':')[2])}\(", own)
    ]
    gpu = current_device()
    facts = {
        "ARCH": gpu.arch,
        "MEMORY": gpu.model.memory,
        "MULTIPROCESSORS": gpu.model.multiprocessors,
        "THREADS": gpu.model.threads_per_multiprocessor,
        "SHARED": gpu.shared_per_block,
    }
    flags = [f"-isystem{sysconfig.get_path('include')}", *(f"-D{k}={v}" for k, v in facts.items())]
    return Unit(_RUNTIME, flags=tuple(flags)).object_code(gpu.arch, "\n".join(stubs))


def _linked(name: str, objects: Sequence[bytes], flags: Sequence[str]) -> bytes:
    """`-Bsymbolic-functions` keeps its calls of CUDA from a real runtime in this process."""
    with temporary_folder() as folder:
        paths = [folder / f"{number}.o" for number in range(len(objects) + 1)]
        for path, code in zip(paths, objects, strict=False):
            path.write_bytes(code)
        paths[-1].write_bytes(_runtime_code(paths[:-1]))
        libraries = cpp_extension.TORCH_LIB_PATH
        command = [
            nvcc.host_compiler(), "-shared", "-s", "-Wl,-Bsymbolic-functions", *map(str, paths),
            *flags, f"-L{libraries}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python",
            "-o", "output",
        ]  # fmt: skip
        status, log = run_compiler(command, folder, nvcc.COMPILE_SECONDS)
        if status:
            raise RequestError(name, f"it does not link: {log.strip()[:1000]}")
        return (folder / "output").read_bytes()


def _registered() -> set[str]:
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    listed = torch._C._dispatch_get_registrations_for_dispatch_key
    return {name for key in keys for name in listed(key)}


def _imported(name: str, program: bytes, units: Sequence[Unit], is_python_module: bool) -> Any:
    code = "\n".join(code_of(text) for unit in units for text in unit.files.values())
    defined = re.findall(r"\b(?:STABLE_)?TORCH_LIBRARY(?:_EXPAND)?\s*\(\s*(\w+)", code)
    namespaces = {name if one == "TORCH_EXTENSION_NAME" else one for one in defined}
    for taken in namespaces & _namespaces:  # PyTorch would end the process
        raise RequestError(name, f"another build of `TORCH_LIBRARY({taken})` is in this process")
    before = _registered()
    with temporary_folder() as folder, runtime.loading([u for u in units if nvcc.is_cuda(u.path)]):
        (folder / f"{name}{cpp_extension.LIB_EXT}").write_bytes(program)
        load = cpp_extension._import_module_from_library
        module = call_native(load, name, str(folder), is_python_module)
    _namespaces.update(namespaces)
    native_operators.update(_registered() - before)
    if re.search(r"\bFunction\s*<", code):
        native_operators.add(NATIVE_DERIVATIVES)
    for attribute, value in vars(module).items() if is_python_module else ():
        if isinstance(value, BuiltinFunctionType):
            setattr(module, attribute, partial(call_native, value))
    return module


def _build(original: Any, *args: Any, **keywords: Any) -> Any:
    given = inspect.signature(original).bind(*args, **keywords).arguments
    if not given["with_cuda"] and not any(map(nvcc.is_cuda, given["sources"])):
        return original(*args, **keywords)
    name, units, arch = given["name"], _units(given), current_device().arch
    if given["is_standalone"]:
        raise RequestError(name, "a stand-alone program cannot use the simulated device")
    with ThreadPoolExecutor(_COMPILERS) as pool:
        objects = list(pool.map(partial(Unit.object_code, arch=arch), units))
    flags = [flag for flag in _words(given["extra_ldflags"]) if not _CUDA_LIBRARY.fullmatch(flag)]
    files = [
        path for path in (str(_RUNTIME), runtime.__file__, __file__, *flags) if os.path.isfile(path)
    ]
    parts = [*objects, *(Path(path).read_bytes() for path in files), repr([flags, arch]).encode()]
    digest = hashlib.sha256(b"".join(parts)).hexdigest()
    if digest not in _loaded:
        program = cached(digest, partial(_linked, name, objects, flags), ".nvcc")
        _loaded[digest] = _imported(name, program, units, given["is_python_module"])
    return _loaded[digest]


def _build_folder(original: Any, name: str, verbose: bool) -> str:
    """PyTorch's own is shared by all processes that use the name, and each writes its source."""
    return str(_folders.enter_context(temporary_folder()))


SIMULATED_BUILDS = Patches(
    instead(cpp_extension, "_jit_compile", _build, in_force),
    instead(cpp_extension, "_get_build_directory", _build_folder, in_force),
)
