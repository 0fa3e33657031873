"""CUDA source to PTX and machine code with NVRTC, which needs neither a driver nor CuPy.

CuPy's `RawKernel` could not serve: it always adds `-ftz=true`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.gpu import nvrtc

# nvcc's defaults are NVRTC's: no flushing, IEEE division and roots, and fusing allowed. Generated
# arithmetic is all `_rn` intrinsics, which never fuse.
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=true", "--prec-div=true", "--prec-sqrt=true")
COMPILE_SECONDS = 30
SIMULATED_ARCHITECTURE = 90
# The shell kills its whole process group when its input closes, as it also does if we are killed.
_SUPERVISED = (
    'exec 3<&0; (read _ <&3; kill -s KILL 0) & "$@" <"$0"; code=$?; kill $!; '
    "wait 2>/dev/null; exit $code"
)


class MissingError(BackendError):
    """There is no driver, device, CuPy or NVRTC here, as opposed to a broken one."""


class CompileError(BackendError):
    """The message is the compiler's log."""


class OverrunError(BackendError):
    """A compiler was stopped at its time limit."""


@dataclass(frozen=True)
class Toolkit:
    library: str
    major: int
    version: str
    headers: list[str]
    architectures: list[int]


@dataclass(frozen=True)
class Compiled:
    cubin: bytes  # empty where only PTX was asked for
    ptx: str
    entry: str = ""
    compiler: str = ""  # its name and version


@cache
def toolkit() -> Toolkit:
    advice = "install `ulpgate[kernels]`"
    try:
        from cuda import pathfinder

        library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise MissingError(f"NVRTC cannot be loaded ({cause}); {advice}") from None
    runtime, libraries = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl"))
    headers = list(filter(None, (runtime, libraries)))  # the second has CUB and libcu++
    if not runtime:
        raise MissingError(f"CUDA's headers are not installed; {advice}")
    major, minor = nvrtc.version(library)
    return Toolkit(library, major, f"{major}.{minor}", headers, nvrtc.architectures(library))


def _arguments(source: str, target: str, options: tuple[str, ...], kernel: str) -> list[object]:
    found = toolkit()
    if int("".join(filter(str.isdigit, target))) not in found.architectures:
        first, *_, last = found.architectures
        raise BackendError(
            f"NVRTC {found.version} cannot compile for {target}, only for sm_{first} to sm_{last}; "
            "the cuda12 extra covers older devices, and cuda13 newer ones"
        )
    return [
        found.library,
        source,
        [*options, f"-arch={target}", *(f"-I{at}" for at in found.headers)],
        kernel,
    ]


def _compiled(answer: dict[str, str]) -> Compiled:
    if "log" in answer:
        raise CompileError(answer["log"])
    compiler = f"NVRTC {toolkit().version}"
    return Compiled(bytes.fromhex(answer["cubin"]), answer["ptx"], answer["entry"], compiler)


@lru_cache(maxsize=128)
def compile_source(source: str, target: str) -> Compiled:
    """Of our own source. `target` is such as `sm_90`, or `compute_90` for PTX alone."""
    arguments = _arguments(source, target, OPTIONS, "")
    return _compiled(nvrtc.compile_program(*arguments))  # type: ignore[arg-type]


@lru_cache(maxsize=32)
def compile_apart(source: str, target: str, options: tuple[str, ...], kernel: str) -> Compiled:
    """In a process of its own, since a user's source may crash or stall the compiler."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.json")
        exchange.write_text(json.dumps(_arguments(source, target, options, kernel)))
        command = [sys.executable, "-I", "-S", nvrtc.__file__, str(exchange)]
        code, log = run_compiler(command, Path(folder), COMPILE_SECONDS)
        if code:
            raise CompileError(f"the compiler crashed: {log.strip()[-300:]}")
        return _compiled(json.loads(exchange.read_text()))


def run_compiler(
    command: Sequence[str], folder: Path, seconds: float, source: Path | None = None
) -> tuple[int, str]:
    """Its exit code and its output. None of its processes outlive it.

    It works in `folder`, unless it reads `source` as its input: then relative paths are ours.
    """
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISED, source or os.devnull, *command],
            stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True,
            cwd=None if source else folder, env=os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)},
        ) as child:  # fmt: skip
            try:
                code = child.wait(seconds)
            except subprocess.TimeoutExpired:
                raise OverrunError(f"compiling took more than {seconds} seconds") from None
        log.seek(0)
        return code, log.read().decode(errors="replace")
