"""Compiles a C function into a program of its own, and calls it through shared memory.

In a process apart, a crash or an endless loop costs only that process, and whatever the code or its
libraries do to the floating-point environment stays there.
"""

import mmap
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.compiler import OverrunError, run_compiler
from ulpgate.programs.c.declarations import RENAMED_MAIN, SOURCE_NAME, Function, find_function

CALL_SECONDS = 3  # after which one call counts as endless
COMPILE_SECONDS = 120
ALIGNMENT = 64  # bytes; enough for any aligned SIMD load
_HEADER_WORDS = 512  # the call in progress, the number of calls, then each array's start and stride

_HEADERS = {
    "math.h float.h limits.h stdbool.h stddef.h stdint.h stdio.h stdlib.h string.h assert.h": "",
    "immintrin.h": r"\b(__m(128|256|512)|_mm\d*_|_cvts[sh]_)",
    "arm_neon.h": r"\b(float\d+x\d+_t|vld1q?_\w+)\b",
}
_DIALECTS = {
    # Under C99's rule an `inline` function has no body to call. C reads `auto y` as an int.
    "c": [
        "-D_GNU_SOURCE=", "-fgnu89-inline", "-Werror=implicit-function-declaration",
        "-Werror=implicit-int",
    ],
    "c++": ["-std=gnu++20", "-Drestrict=__restrict"],
}  # fmt: skip
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_CPLUSPLUS = re.compile(
    r'\w::\w|_cast\s*<|\btemplate\s*<|#\s*include\s*<\w+>|\bconstexpr\s|\bnamespace\s|extern\s*"C"'
)

# The pointer is volatile so that the compiler cannot inline the function and vectorize our loop,
# which would run other code than the function's own.
_LOOP = """
#line 1 "the call of {name}"
{linkage} long ulpgate_size(int ulpgate_slot) {{
    const long ulpgate_sizes[] = {{{sizes}, -1}};
    return ulpgate_sizes[ulpgate_slot];
}}
{linkage} void ulpgate_run(char *ulpgate_memory) {{
    static __typeof__({name}) *volatile ulpgate_function = {name};
    volatile long long *ulpgate_progress = (long long *)ulpgate_memory;
    long long ulpgate_at, ulpgate_words[{words}];
    __builtin_memcpy(ulpgate_words, ulpgate_memory, sizeof ulpgate_words);
    for (ulpgate_at = 0; ulpgate_at < ulpgate_words[1]; ulpgate_at++) {{
        *ulpgate_progress = ulpgate_at;
        {call};
    }}
}}
"""
# Its arguments are the memory's file and size, the pipes in and out, and the seconds for a call.
_MAIN = """
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

long ulpgate_size(int slot);
void ulpgate_run(char *memory);
static char *memory;
static pid_t parent;
static volatile long long last_call, stalls, most_stalls;

static void watch(int number) {
    long long call = *(volatile long long *)memory;
    stalls = call == last_call ? stalls + 1 : 0;
    if (stalls >= most_stalls || getppid() != parent) {
        signal(number, SIG_DFL);
        raise(number);
    }
    last_call = call;
}

int main(int count, char **arguments) {
    struct itimerval on = {{0}}, off = {{0}};
    char byte;
    for (int slot = 0; count == 1 && ulpgate_size(slot) >= 0; slot++)
        printf("\\n%ld", ulpgate_size(slot));
    if (count == 1) return 0;
    memory = mmap(0, atoll(arguments[2]), PROT_READ | PROT_WRITE, MAP_SHARED,
                  atoi(arguments[1]), 0);
    parent = getppid();
    on.it_value.tv_usec = on.it_interval.tv_usec = 100000;
    most_stalls = 10 * atof(arguments[5]);
    signal(SIGALRM, watch);
    while (read(atoi(arguments[3]), &byte, 1) == 1) {
        last_call = stalls = 0;
        setitimer(ITIMER_REAL, &on, 0);
        ulpgate_run(memory);
        setitimer(ITIMER_REAL, &off, 0);
        if (write(atoi(arguments[4]), &byte, 1) != 1) break;
    }
    return 0;
}
"""


class StoppedError(Exception):
    """The function did not come back from call number `call`."""

    def __init__(self, what: str, call: int, is_assertion: bool = False) -> None:
        super().__init__(what)
        self.call = call
        self.is_assertion = is_assertion


class CProgram:
    """Raises `FormulaError` where the source does not compile."""

    def __init__(self, source: str, flags: Sequence[str]) -> None:
        source = source.removeprefix("\ufeff")
        code = _COMMENT.sub(" ", source)
        if re.search(r"\b__(device|global)__\b", code):
            raise FormulaError('this is CUDA source; give it as {"cuda": ...}')
        is_cplusplus = any("++" in flag for flag in flags if flag.startswith("-std")) or bool(
            _CPLUSPLUS.search(code) and "__cplusplus" not in code
        )
        # Nothing is fused unasked, as in a formula.
        unfused = [] if {"-ffast-math", "-Ofast"} & set(flags) else ["-ffp-contract=off"]
        self._flags = ["-O2", "-march=native", *unfused, *flags]
        self._folder = Path(tempfile.mkdtemp(prefix="ulpgate-"))
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._idle: list[_Process] = []
        headers = " ".join(names for names, sign in _HEADERS.items() if re.search(sign, code))
        # The usual headers may declare a name that the source has its own use for, and C++ may
        # show in nothing but an `auto` or a reference.
        attempts = [(is_cplusplus, headers), (is_cplusplus, ""), (True, headers)]
        errors = []
        _compiler(is_cplusplus)  # a missing one is no reason to try the other
        for attempt in dict.fromkeys(attempts):
            try:
                self.function = self._build(source, *attempt)
                break
            except FormulaError as error:
                errors.append(error)
            except OverrunError as error:  # another attempt would pass the limit
                self.close()
                raise FormulaError(str(error)) from None
        else:
            self.close()
            raise errors[0]
        sizes = self._run([str(self._folder / "program")], "").split()
        self.sizes = dict(zip(self.function.slots[::-1], map(int, sizes[::-1]), strict=False))

    def _build(self, source: str, is_cplusplus: bool, headers: str) -> Function:
        compiler, language = _compiler(is_cplusplus), "c++" if is_cplusplus else "c"
        self.command = " ".join([Path(compiler[0]).name, *self._flags])
        lines = [f"#include <{name}>" for name in headers.split()]
        lines += [f"#define main {RENAMED_MAIN}", f'#line 1 "{SOURCE_NAME}"', source, ""]
        text, main = "\n".join(lines), str(self._folder / "main.o")
        command = [*compiler, "-x", language, "-", "-x", "none", *_DIALECTS[language], *self._flags]
        try:
            self._run([*command, "-E", "-o", str(expanded := self._folder / "expanded")], text)
            function = find_function(expanded.read_text("utf-8", "replace"))
        except FormulaError:
            self._run([*command, "-fsyntax-only"], text)  # the compiler's own complaint comes first
            raise
        # Or else a call of the source's own `sqrtf` would become the instruction.
        command += [f"-fno-builtin-{name}" for name in function.neighbours]
        self._run([*compiler, "-x", "c", "-", "-c", "-o", main], _MAIN)
        loop = _loop(function, 'extern "C"' * is_cplusplus)
        self._run([*command, main, "-lm", "-o", str(self._folder / "program")], text + loop)
        return function

    def _run(self, command: list[str], text: str) -> str:
        (source := self._folder / "source").write_text(text, "utf-8", "replace")
        try:
            code, log = run_compiler(command, self._folder, COMPILE_SECONDS, source)
        except (OSError, ValueError) as error:
            raise FormulaError(f"it could not be compiled and started: {error}") from None
        if code:
            raise _compile_error(log.strip() or _ending(code))
        return log

    @contextmanager
    def calls(
        self, count: int, widths: Sequence[int]
    ) -> Iterator[tuple[list[Array], Callable[[], None]]]:
        """Memory for `count` calls, and the function that makes them.

        `widths` has the bytes of each argument and then of the result. Each gets an array of bytes,
        with a row for each call.
        """
        sizes = [-(-count * width // ALIGNMENT) * ALIGNMENT for width in widths]
        *starts, end = np.cumsum([8 * _HEADER_WORDS, *sizes]).tolist()
        try:
            process = self._idle.pop()
        except IndexError:
            process = None
        if process is None or len(process.memory) < end:
            process = _Process(self._folder / "program", 2 * end)
        header = [0, count, *(word for pair in zip(starts, widths, strict=True) for word in pair)]
        process.memory[: 8 * len(header)].view(np.int64)[:] = header
        arrays = [
            process.memory[start : start + count * width].reshape(count, width)
            for start, width in zip(starts, widths, strict=True)
        ]
        yield arrays, process.run
        self._idle.append(process)


class _Process:
    def __init__(self, program: Path, size: int) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        (commands, self._commands), (self._replies, replies) = os.pipe(), os.pipe()
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            self.memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
            self._child = subprocess.Popen(
                [program, *map(str, (file.fileno(), size, commands, replies, CALL_SECONDS))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=(file.fileno(), commands, replies),
            )
        os.close(commands)
        os.close(replies)
        self._end = weakref.finalize(
            self, _end, self._child, self._log, self._commands, self._replies
        )

    def run(self) -> None:
        """Raises `StoppedError`."""
        try:
            if os.write(self._commands, b".") and os.read(self._replies, 1):
                return
        except BrokenPipeError:
            pass
        what = _ending(code := self._child.wait())
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._end()
        call = int(self.memory[:8].view(np.int64)[0])
        said = said.removeprefix("program: ")
        raise StoppedError(
            f'{what}, saying "{said}",' if said else what, call, code == -signal.SIGABRT
        )


def _compiler(is_cplusplus: bool) -> list[str]:
    variable, default = ("CXX", "c++") if is_cplusplus else ("CC", "cc")
    compiler = shlex.split(os.environ.get(variable) or default)
    if not shutil.which(compiler[0]):
        cause = f"C needs a compiler, and there is no `{compiler[0]}` here"
        raise FormulaError(f"{cause}; install GCC or Clang, or set {variable}")
    return compiler


def _compile_error(log: str) -> FormulaError:
    """The first error, at its line of the user's source or else the nearest that leads to it."""
    first = re.search(r"^.*?error: (?!ld |linker )(.*)|undefined.*", log, re.MULTILINE)
    said, start = ((first[1] or first[0]), first.start()) if first else (log, 0)
    if re.search("option mismatch|requires target feature|(arm_neon|immintrin).h", said):
        said += f"; this machine ({platform.machine()}) seems to lack those instructions"
    place = re.compile(rf"^{re.escape(SOURCE_NAME)}:(\d+):(\d+):", re.MULTILINE)
    found = place.search(log, start)
    position = (int(found[1]), int(found[2])) if found else None
    return FormulaError(f"it does not compile: {said[:500]}", position)


def _end(child: subprocess.Popen[bytes], log: Any, *pipes: int) -> None:
    child.kill()
    child.wait()
    log.close()
    for pipe in pipes:
        os.close(pipe)


def _ending(code: int) -> str:
    if code == -signal.SIGALRM:
        return f"seems to be in an endless loop: it did not return within {CALL_SECONDS} s"
    if code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return f"ended its process with exit code {code}"


def _loop(function: Function, linkage: str) -> str:
    *arguments, result = (
        f"{'' if declared.is_pointer else '*'}({declared.type} *)"
        f"(ulpgate_memory + ulpgate_words[{2 * slot}]"
        f" + ulpgate_at * ulpgate_words[{2 * slot + 1}])"
        for slot, declared in enumerate(function.slots, 1)
    )
    call, is_void = f"ulpgate_function({', '.join(arguments)})", function.result.element is None
    return _LOOP.format(
        name=function.name,
        linkage=linkage,
        sizes=", ".join(f"sizeof({one.type})" if one.element else "0" for one in function.slots),
        words=2 * len(arguments) + 4,
        call=call if is_void else f"{result} = {call}",
    )
