"""Compiles a file where it stands, with nvcc and the real headers, and keeps what comes of it."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from ulpgate.cpu.cache import cached
from ulpgate.gpu.compiler import MissingError, run_compiler
from ulpgate.io.includes import included_files
from ulpgate.programs.cuda.libraries import declarations
from ulpgate.schema.errors import RequestError

COMPILE_SECONDS = 600  # PyTorch's headers alone take about a minute
GENERATED = "generated.cu"
# The name of a temporary folder is no part of what was compiled in it.
_TEMPORARY = re.compile(r"/[^\n\"']*/ulpgate-sources-\w+")
_PYTORCH_HEADER = re.compile(r'#\s*include\s*[<"]((torch|ATen|c10|pybind11)/|Python\.h)')
_PYTORCH_FLAGS = [
    f"-D__CUDA_NO_{name}__"
    for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]
_TARGET_FLAG = re.compile(r"-arch|-code|-gencode|--gpu-(architecture|code)|--generate-code")
_ENVIRONMENT = re.compile(r"NVCC_\w+|CPATH|CPLUS_INCLUDE_PATH")
_PLACE = r"(?P<file>[^\s:(][^:(\n]*)(?:\((?P<line>\d+)\)|:(?P<row>\d+)(?::(?P<column>\d+))?): +"
_ERROR = re.compile(
    rf"(?m)^(?:{_PLACE})?.*?\b(?:error|fatal)(?: error| #[\w-]+)? *: *(?P<cause>.*)"
)
_upload_folders: list[Path] = []


@cache
def host_compiler() -> str:
    if found := shutil.which(os.environ.get("CXX") or "g++"):
        return found
    raise MissingError("this needs a C++ compiler; install g++, or set CXX")


@cache
def nvcc() -> str:
    """NVIDIA's wheel comes first, then an installed toolkit."""
    found = None
    with suppress(ImportError):
        from cuda import pathfinder

        found = pathfinder.find_nvidia_binary_utility("nvcc")
    if found := found or shutil.which("nvcc"):
        return str(found)
    raise MissingError(
        "this needs nvcc; install `ulpgate[kernels]`, which brings CUDA 13's, or put one on PATH"
    )


@cache
def version_of(compiler: str) -> str:
    return subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout


def nvcc_name() -> str:
    return " ".join(["nvcc", *re.findall(r"release ([\d.]+)", version_of(nvcc()))])


def pytorch_folder() -> Path | None:
    """Importing PyTorch to ask would take seconds."""
    found = find_spec("torch")
    return Path(found.origin).parent if found and found.origin else None


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ulpgate-sources-") as folder:
        yield Path(folder).resolve()


def confine_includes(folder: Path) -> None:
    """For the rest of this process, which runs code that was uploaded to `folder`."""
    _upload_folders[:] = [folder]


@dataclass(frozen=True)
class Unit:
    """A source file and its options. One that is `confined_to` a folder came from a request."""

    path: Path
    include: tuple[Path, ...] = ()
    flags: tuple[str, ...] = ()
    confined_to: Path | None = None

    @cached_property
    def files(self) -> dict[Path, str]:
        """The user's own, as opposed to the toolchain's."""
        return included_files(self.path, self.include)

    @property
    def _temporary(self) -> str:
        return "".join(_TEMPORARY.findall(str(self.path))[:1])

    def relocated(self, ptx: str) -> str:
        """Names each file plainly, and where it is now."""

        def renamed(found: re.Match[str]) -> str:
            path = _TEMPORARY.sub(lambda _: self._temporary, os.path.normpath(found[2]))
            return f'{found[1]}"{path}"'

        return re.sub(r'(\.file\s+\d+\s+)"([^"]*)"', renamed, ptx)

    @property
    def may_fuse(self) -> bool:
        return not re.search(r"fmad[= ]false", " ".join(self.flags))

    def ptx(self, arch: int, before: str = "", after: str = "") -> str:
        """`before` and `after` are text to compile around the file."""
        command = [*self._nvcc(arch), "-ptx"]
        return self.relocated(self._built(command, before, after).decode(errors="replace"))

    def object_code(self, arch: int, after: str = "") -> bytes:
        """Host code is not optimized, so that `runtime.cpp` can replace inline functions."""
        host = ["-fPIC", "-O0", "-fno-inline"]
        if not is_cuda(self.path):
            headers = [f"-isystem{folder}" for folder in _toolkit_headers()]
            command = [host_compiler(), *self._options(self.flags), *headers, *host]
            return self._built([*command, *self._preprocessing, "-c", "-x", "c++"], after=after)
        readable = ["-Xfatbin", "-compress=false"]  # the PTX is read back from the program
        return self._built(
            [*self._nvcc(arch), "-O0", "-Xcompiler", ",".join(host), *readable, "-c"]
        )

    @property
    def _preprocessing(self) -> list[str]:
        """Installed headers come before the declarations that stand in for them."""
        return ["-idirafter", ".", *(["-v", "-H"] if self.confined_to else [])]

    def _options(self, flags: Sequence[str]) -> list[str]:
        options, standard = [f"-I{folder}" for folder in self.include], "-std=c++17"
        if any(map(_PYTORCH_HEADER.search, self.files.values())) and (torch := pytorch_folder()):
            folders = [torch / "include", torch / "include/torch/csrc/api/include"]
            for folder in (*folders, sysconfig.get_path("include")):
                options += ["-isystem", str(folder)]
            options += ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
            standard = "-std=c++20"
        has_standard = any(flag.startswith(("-std", "--std")) for flag in flags)
        return ["-w", *([] if has_standard else [standard]), *flags, *options]

    def _nvcc(self, arch: int) -> list[str]:
        """The simulated device decides the target, whatever the flags say."""
        flags = [
            flag
            for previous, flag in zip(("", *self.flags), self.flags, strict=False)
            if not _TARGET_FLAG.match(flag) and not _TARGET_FLAG.fullmatch(previous)
        ]
        target = "compute_90a" if arch == 90 else f"compute_{arch}"
        return [
            nvcc(), "-ccbin", host_compiler(), "-gencode", f"arch={target},code={target}",
            "-lineinfo", "--expt-relaxed-constexpr", "--extended-lambda", *self._options(flags),
            "-Xcompiler", ",".join(self._preprocessing),
        ]  # fmt: skip

    def _built(self, command: list[str], before: str = "", after: str = "") -> bytes:
        """The key has the user's files, which shows a new header that hides an older one."""
        text = f'{before}#include "{self.path}"\n{after}\n'
        settings = sorted(item for item in os.environ.items() if _ENVIRONMENT.fullmatch(item[0]))
        versions = [version_of(compiler) for compiler in (command[0], host_compiler())]
        written = {GENERATED: text, **declarations("\n".join(self.files.values()))}
        key = _TEMPORARY.sub("", repr([command, written, self.files, settings, versions]))
        return _kept(key, partial(self._compile, command, written), self._temporary)

    def _compile(self, command: list[str], written: dict[str, str]) -> tuple[bytes, list[str]]:
        with temporary_folder() as folder:
            for name, text in written.items():
                (folder / name).write_text(text, "utf-8")
            files = [GENERATED, "-o", "output", "-MD", "-MF", "read"]
            code, log = run_compiler([*command, *files], folder, COMPILE_SECONDS)
            if self.confined_to:
                self._refuse_other_files(log, folder)
            if code:
                error = self._first_error(log)
                is_ambiguous = "more than one" in error.cause and "Half" in log
                if not is_ambiguous or _PYTORCH_FLAGS[0] in command:
                    raise error
                # The file may ship with these, without which `c10::Half`'s operators are ambiguous.
                return self._compile([*command, *_PYTORCH_FLAGS], written)
            read = shlex.split((folder / "read").read_text().replace("\\\n", "").partition(":")[2])
            return (folder / "output").read_bytes(), [path for path in read if path[0] == "/"]

    def _refuse_other_files(self, log: str, folder: Path) -> None:
        """The preprocessor lists where it searches and what it opens, however that was spelled."""
        searched = log.partition("search starts here:")[2].partition("End of search list")[0]
        toolchain = {*re.findall(r"(?m)^ (.+)", searched)} - {*map(str, self.include)}
        roots = [self.confined_to, self._temporary or folder, *toolchain]
        allowed = [os.path.join(os.path.realpath(folder / str(root)), "") for root in roots]
        for opened in {os.path.dirname(path) for path in re.findall(r"(?m)^\.+ (.+)", log)}:
            if not os.path.join(os.path.realpath(folder / opened), "").startswith(tuple(allowed)):
                cause = "only the files of the request and the toolchain's can be included"
                raise RequestError(str(self.path), cause)

    def _first_error(self, log: str) -> RequestError:
        """An error in the toolchain's headers is put at the user's line that leads to it."""
        if not (found := _ERROR.search(log)):
            return RequestError(str(self.path), f"it does not compile: {log.strip()[-300:]}")
        file, cause = os.path.normpath(found["file"] or self.path), found["cause"][:1000]
        line = int(found["line"] or found["row"] or 0)
        if re.match("(torch|ATen|c10)/.*No such file", cause) and not pytorch_folder():
            cause += "; install PyTorch"
        if file != GENERATED and Path(file) not in self.files:
            cause += f" (in {os.path.basename(file)}, line {line})"
            leads = re.findall(r"at line (\d+) of (.+)", log[found.end() :])
            leads += [pair[::-1] for pair in re.findall(r"(/[^:\n]+):(\d+)", log[: found.end()])]
            places = ((os.path.normpath(name), int(number)) for number, name in leads)
            file, line = next(
                (at for at in places if Path(at[0]) in self.files), (str(self.path), 0)
            )
        return RequestError(file, cause, (line, int(found["column"] or 1)) if line else None)


def unit_of(
    path: str | os.PathLike[str], flags: Iterable[str], include: Sequence[Path] = ()
) -> Unit:
    """Folders are taken out of the flags, since the compiler works in another one."""
    words = re.sub(r"(?m)^(-I|-isystem|--include-path)[\n=]?", "-I", "\n".join(flags)).splitlines()
    folders = [Path(os.path.abspath(word[2:])) for word in words if word.startswith("-I")]
    others = tuple(word for word in words if not word.startswith("-I"))
    path = Path(os.path.abspath(os.path.expanduser(path)))
    return Unit(path, (*include, *folders), others, next(iter(_upload_folders), None))


def is_cuda(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix in (".cu", ".cuh")


@cache
def _toolkit_headers() -> list[str]:
    """The nvcc on PATH may be a script, so it is asked."""
    command = [nvcc(), "-ccbin", host_compiler(), "--dryrun", "-E", GENERATED]
    plan = subprocess.run(command, capture_output=True, text=True).stderr
    return list(dict.fromkeys(re.findall(r'"(?:-I|-isystem" ")([^"]+)"', plan)))


def _kept(key: str, compile: Callable[[], tuple[bytes, list[str]]], temporary: str) -> bytes:
    """An entry lists the files that were read. If one has changed, its content extends the key."""

    def digests(names: Iterable[str]) -> dict[str, str]:
        paths = {name: Path(temporary, name) for name in names}
        present = {name: path for name, path in paths.items() if os.path.isfile(path)}
        return {name: hashlib.sha256(at.read_bytes()).hexdigest() for name, at in present.items()}

    def entry() -> bytes:
        output, read = compile()
        names = (path.removeprefix(f"{temporary}/") if temporary else path for path in read)
        return json.dumps(digests(names)).encode() + b"\n" + output

    while True:
        listed, _, output = cached(key, entry, ".nvcc").partition(b"\n")
        if (now := digests(then := json.loads(listed))) == then:
            return output
        key += json.dumps(now)
