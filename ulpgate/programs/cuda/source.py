"""A request's CUDA source as one kernel. A `__device__` function gets a kernel that calls it."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.numbers.formats import BF16, FORMATS, FP16, FP32, Format
from ulpgate.gpu.compiler import Compiled, CompileError, MissingError, compile_apart
from ulpgate.gpu.storage import storage
from ulpgate.programs.cuda.nvcc import GENERATED, Unit, nvcc_name, temporary_folder
from ulpgate.programs.cuda.prelude import FILE as FILE
from ulpgate.programs.cuda.prelude import (
    IMPLIED_HEADERS,
    headers_lacking,
    with_prelude,
    without_host_code,
)
from ulpgate.programs.cuda.signatures import KernelName, kernel_named, kernels_in, probed_entry
from ulpgate.programs.scanner import (
    PREFERRED,
    definitions,
    function_to_judge,
    position_of,
    without_comments,
)
from ulpgate.schema.errors import RequestError

_SCOPE = "ulpgate_source"
_OPTIONS = ("--std=c++17", "-lineinfo", "--device-as-default-execution-space")
_FLAG = re.compile(
    r"-[DU]\w+(=[^\r\n]*)?|--?use_fast_math|--?(ftz|fmad|prec-div|prec-sqrt)=(true|false)"
    r"|--?std=c\+\+(17|20)|(?P<unneeded>-O\d|-lineinfo|--expt-[\w-]+)"
)
_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]*)')
_PYTORCH_TYPES = {FP16: "c10::Half", BF16: "c10::BFloat16"}
_ONE_TYPE = re.compile(r"template\s*<\s*(typename|class)\s+\w+\s*(,[^,=<>]*=[^,<>]*)*>")
# A parameter of a type that is named here gets that type; any other gets the working format's.
_FLOAT_TYPES = {
    **{storage(entry).type: entry for entry in FORMATS.values() if not entry.is_integer},
    "double": FP32, "half": FP16, "nv_bfloat16": BF16,
}  # fmt: skip
# A function of packed pairs gets each input in one lane, and another value in the other.
OTHER_LANE = 0.625  # times the input, and negated where inputs have both signs
_PAIRS = {
    **dict.fromkeys(("__half2", "half2"), "__floats2half2_rn"),
    **dict.fromkeys(("__nv_bfloat162", "nv_bfloat162"), "__floats2bfloat162_rn"),
}
_LANE = """\
#include <cuda_fp16.h>
#include <cuda_bf16.h>
template <class T> __device__ T ulpgate_lane(T a, int high) { return a; }
__device__ inline __half ulpgate_lane(__half2 a, int high) { return high ? a.y : a.x; }
__device__ inline __nv_bfloat16 ulpgate_lane(__nv_bfloat162 a, int high) {
    return high ? a.y : a.x;
}
"""


class LaunchNeededError(FormulaError):
    """The source is a kernel, and was given as a function."""


class Files(NamedTuple):
    """Where a request's source stands among the headers that came with it."""

    path: str = FILE
    headers: tuple[tuple[str, str], ...] = ()  # each one's path and text
    include: tuple[str, ...] = ()


_ALONE = Files()


class Signature(NamedTuple):
    name: str
    parameters: tuple[tuple[str, str], ...]  # type and name, of those without a default
    position: tuple[int, int]


@dataclass(frozen=True)
class CudaSource:
    """`before` and `after` are generated. `parameters` are the kernel's names for its own."""

    text: str
    files: Files
    name: KernelName
    parameters: tuple[str, ...]
    options: tuple[str, ...]
    before: str
    after: str = ""

    @property
    def kernel(self) -> str:
        return str(self.name)

    def compiled(self, target: str) -> Compiled:
        """NVRTC is quicker, and nvcc takes over where the source needs real headers.

        Raises `FormulaError`, with a position in the source, for code that does not compile.
        """
        dropped, needed = headers_lacking(self.text)
        if needed or self.files.headers:
            return _by_nvcc(self, target)
        try:
            return self._by_nvrtc(target, _SCOPE if self.after else "")
        except CompileError as error:
            located = _located(str(error), self.kernel)
        if "instance of overloaded" in str(located) and not located.position:
            # It has the name of one of CUDA's functions, such as `norm`.
            with suppress(CompileError):
                name = replace(self.name, scope=f"{_SCOPE}::{self.name.scope}")
                return replace(self, name=name)._by_nvrtc(target, _SCOPE)
        # nvcc always has <cmath>, whose functions take mixed types.
        is_mixed = located.position and "more than one instance of overloaded" in str(located)
        if not (dropped := ["<cmath>"] if is_mixed else dropped):
            raise located
        try:
            return _by_nvcc(self, target, IMPLIED_HEADERS if is_mixed else "")
        except MissingError as error:
            cause = f"{located}; {dropped[0]} was left out: {error}"
            raise FormulaError(cause, located.position) from None
        except FormulaError as error:
            # The source may lean on the prelude, and then nvcc stops before the true error.
            raise max(error, located, key=lambda one: (one.position or (0,))[0]) from None

    def _by_nvrtc(self, target: str, scope: str) -> Compiled:
        text = with_prelude(self.text, self.before, scope)
        text += f'#line 1 "{GENERATED}"\n{self.after}\n{self.name.probe_for_nvrtc()}'
        return compile_apart(text, target, (*_OPTIONS, *self.options), self.kernel)


def is_users(file: str) -> bool:
    """Of a file that the PTX names. The headers of a request have relative paths there."""
    return file.endswith(FILE) or not (os.path.isabs(file) or file == GENERATED)


@lru_cache(maxsize=32)
def _by_nvcc(source: CudaSource, target: str, implied: str = "") -> Compiled:
    """Macros go in the text, since nvcc hands its arguments to a shell."""
    flags = tuple(flag for flag in source.options if flag[:2] not in ("-D", "-U"))
    before = f"#define {_SCOPE}\n"
    for flag in source.options:
        name, sign, value = flag[2:].partition("=")
        before += f"#undef {name}\n" if flag[:2] in ("-D", "-U") else ""
        before += f"#define {name} {value if sign else 1}\n" if flag[:2] == "-D" else ""
    before += implied
    with _written(source.text, source.files) as folder:
        path = folder / source.files.path
        unit = Unit(path, tuple(folder / at for at in source.files.include), flags, folder)
        after = f"{source.before}{source.after}\n{source.name.probe()}"
        try:
            ptx = unit.ptx(int(target.partition("_")[2]), before, after)
        except RequestError as error:
            if error.field == GENERATED:
                raise FormulaError(f"`{source.kernel}` cannot be launched: {error.cause}") from None
            if error.field in (str(path), FILE):
                raise FormulaError(error.cause, error.position) from None
            raise FormulaError(str(error).replace(f"{folder}/", "")) from None
    ptx = ptx.replace(f'"{path}"', f'"{FILE}"').replace(f'"{folder}/', '"')
    return Compiled(b"", ptx, probed_entry(ptx), nvcc_name())


@contextmanager
def _written(source: str, files: Files) -> Iterator[Path]:
    with temporary_folder() as folder:
        for name, text in (*files.headers, (files.path, source)):
            for found in _INCLUDE.finditer(without_comments(text)):
                starts = (os.path.dirname(name), *files.include)
                if not any(
                    (folder / at / found[1]).resolve().is_relative_to(folder) for at in starts
                ):
                    position = position_of(text, found.start()) if name == files.path else None
                    cause = "it is not among the request's `headers`"
                    raise FormulaError(f"{found[1][:80]} cannot be included: {cause}", position)
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, "utf-8", errors="replace")
            except OSError as error:
                raise FormulaError(f"cannot write the header '{name}': {error.strerror}") from None
        yield folder


def read_flags(flags: str | list[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(flags) if isinstance(flags, str) else flags
    except ValueError as error:
        raise FormulaError(f"cannot read the flags: {error}") from None
    for word in words:
        if not _FLAG.fullmatch(word):
            raise FormulaError(
                f"the flag '{word[:40]}' is not taken; those that are: -DNAME=VALUE, -U, -std, "
                "--use_fast_math, and --ftz, --fmad, --prec-div and --prec-sqrt =true or =false"
            )
    return tuple(word for word in words if not _FLAG.fullmatch(word)["unneeded"])  # type: ignore[index]


def kernel_source(
    source: str, kernel: str | None, dtype: Format, options: tuple[str, ...], files: Files = _ALONE
) -> CudaSource:
    """A template of one type, named without it, is taken at `dtype`."""
    source = source.removeprefix("\ufeff")
    if kernel is None:
        names = list(dict.fromkeys(one.name for one in kernels_in([source])))
        if len(names) != 1:
            choices = f"it has {', '.join(names[:8])}" if names else "none was found"
            raise FormulaError(
                f"`launch.kernel` must name a `__global__` kernel of the source; {choices}"
            )
        kernel = names[0]
    name = kernel_named(kernel, [source, *dict(files.headers).values()])
    if (defined := name.definition) and "<" not in kernel and _ONE_TYPE.search(defined.specifiers):
        # Such a kernel ships with PyTorch's types, whose arithmetic is not that of CUDA's.
        spelled = (
            _PYTORCH_TYPES if re.search(r"\b\w+_DISPATCH_\w*TYPE", source) and files.headers else {}
        )
        name = replace(name, name=f"{name.name}<{spelled.get(dtype, storage(dtype).type)}>")
    parameters = defined.parameter_names if defined else ()
    return CudaSource(source, files, name, parameters, options, storage(dtype).include)


def _signature(source: str) -> Signature:
    defined = definitions(without_host_code(source))
    eligible = [one for one in defined if one.name and "__device__" in one.specifiers]
    if PREFERRED not in [one.name for one in eligible] and kernels_in([source]):
        raise LaunchNeededError(
            "the source has a `__global__` kernel, which needs `launch`; to judge a `__device__` "
            f"function instead, name it `{PREFERRED}`"
        )
    if not eligible:
        raise FormulaError(
            "the source defines no `__device__` function outside a class; write one "
            "such as `__device__ float candidate(float x) { ... }`"
        )
    first, *overloads = function_to_judge(eligible, defined, is_cuda=True)
    # Without types, the working format's is passed and the compiler picks the overload.
    parameters = tuple(
        ("" if overloads else declared.rpartition(name)[0], name)
        for declared, name in zip(first.parameters, first.parameter_names, strict=True)
        if "=" not in declared
    )
    return Signature(first.scope + first.name, parameters, first.position)


def function_source(
    source: str,
    variables: tuple[str, ...],
    working: Format,
    options: tuple[str, ...],
    has_both_signs: Callable[[str], bool],
    files: Files = _ALONE,
) -> tuple[CudaSource, Signature]:
    """The kernel takes a carrier for each of the function's variables, `result`, `count`, and
    which lane of a pair to judge."""
    signature = _signature(source := source.removeprefix("\ufeff"))
    names, kind = (
        _passed_variables(signature, variables),
        "long long" if working.is_integer else "float",
    )
    includes, arguments = [], []
    for slot, (declared, _) in enumerate(signature.parameters):
        named = [_FLOAT_TYPES[w] for w in re.findall(r"\w+", declared) if w in _FLOAT_TYPES]
        passed = storage(named[0] if named else working)
        includes.append(passed.include)
        cast = "(double){}" if "double" in declared else passed.write
        if pack := _packing(declared):
            other = f"{{0}} * {-OTHER_LANE if has_both_signs(names[slot]) else OTHER_LANE}f"
            cast = f"ulpgate_high ? {pack}({other}, {{0}}) : {pack}({{0}}, {other})"
        arguments.append(cast.format(f"ulpgate_{slot}[ulpgate_at]"))
    call = f"ulpgate_lane({_SCOPE}::{signature.name}({', '.join(arguments)}), ulpgate_high)"
    pointers = ", ".join(f"const {kind}* ulpgate_{slot}" for slot in range(len(names)))
    passed_on = ", ".join(f"ulpgate_{slot}" for slot in range(len(names)))
    text = f"""#line {signature.position[0]} "{FILE}"
__device__ auto ulpgate_call(int ulpgate_at, int ulpgate_high, {pointers}) {{ return {call}; }}
#line 1 "{GENERATED}"
using ulpgate_result = decltype(ulpgate_call(0, 0{", nullptr" * len(names)}));
__global__ void ulpgate_each(
    {pointers}, ulpgate_result* ulpgate_results, int ulpgate_count, int ulpgate_high
) {{
    const int ulpgate_at = blockIdx.x * blockDim.x + threadIdx.x;
    if (ulpgate_at >= ulpgate_count) return;
    ulpgate_results[ulpgate_at] = ulpgate_call(ulpgate_at, ulpgate_high, {passed_on});
}}"""
    parameters = (*names, "ulpgate_results", "ulpgate_count", "ulpgate_high")
    name, before = KernelName("", "ulpgate_each"), "".join([_LANE, *includes])
    return CudaSource(source, files, name, parameters, options, before, text), signature


def _packing(declared: str) -> str:
    return next((_PAIRS[word] for word in re.findall(r"\w+", declared) if word in _PAIRS), "")


def takes_pairs(signature: Signature) -> bool:
    return any(_packing(declared) for declared, _ in signature.parameters)


def _passed_variables(signature: Signature, variables: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name for _, name in signature.parameters)
    if len(names) == len(variables) == 1:
        return variables
    if not names or not set(names) <= set(variables):
        raise FormulaError(
            f"'{signature.name}' takes ({', '.join(names)}); name its parameters after the "
            f"reference's variables, {', '.join(variables)}",
            signature.position,
        )
    return names


def _located(log: str, kernel: str) -> FormulaError:
    log = log.replace(f"{_SCOPE}::", "").replace("#error directive: ", "")
    errors = re.findall(
        rf"(?m)^{re.escape(FILE)}\((\d+)\): (?:catastrophic )?error[^:]*: (.*)", log
    )
    if not errors and (found := re.search(r"(?m)^generated.cu\(\d+\): error[^:]*: (.*)", log)):
        return FormulaError(f"`{kernel}` cannot be launched: {found[1]}")
    if not errors:
        in_headers = re.findall(r"([\w.]+\(\d+\): (?:catastrophic )?error.*)", log)
        return FormulaError(("; ".join(in_headers) or log)[:1000])
    text = "; ".join([errors[0][1], *(f"line {line}: {cause}" for line, cause in errors[1:5])])
    # NVRTC gives no column, but draws a caret under its copy of the line, indented by two.
    caret = re.search(r"(?m)error[^:]*: .*\n(?:.+\n)*?  ( *)\^$", log)
    return FormulaError(text, (int(errors[0][0]), len(caret[1]) + 1 if caret else 1))
