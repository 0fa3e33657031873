"""NVRTC through ctypes. It imports nothing of ours, so that as a script it starts at once.

The script reads `compile_program`'s arguments from a JSON file, and writes its answer there.
"""

import ctypes
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any


@cache
def load(path: str) -> ctypes.CDLL:
    # NVRTC 13.0 opens its built-ins by bare name, which finds a wheel's only once they are loaded.
    for builtins in Path(path).parent.glob("*nvrtc-builtins*.[sd][ol]*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(path)


def version(path: str) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    load(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def architectures(path: str) -> list[int]:
    count = ctypes.c_int()
    load(path).nvrtcGetNumSupportedArchs(ctypes.byref(count))
    load(path).nvrtcGetSupportedArchs(found := (ctypes.c_int * count.value)())
    return list(found)


def compile_program(path: str, source: str, options: list[str], kernel: str) -> dict[str, str]:
    """`log` alone if it fails; else `ptx`, `cubin` in hex, and the `entry` that `kernel` names."""
    library, program = load(path), ctypes.c_void_p()
    text = source.encode(errors="replace")
    library.nvrtcCreateProgram(ctypes.byref(program), text, b"generated.cu", 0, None, None)

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
        library[f"nvrtcGet{name}"](program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    try:
        if kernel:
            library.nvrtcAddNameExpression(program, kernel.encode())
        words: Any = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if status := library.nvrtcCompileProgram(program, len(options), words):
            log = output("ProgramLog").decode(errors="replace").strip("\0\n ")
            return {"log": log or f"NVRTC failed with status {status}"}
        entry = ctypes.c_char_p(b"")
        if kernel:
            library.nvrtcGetLoweredName(program, kernel.encode(), ctypes.byref(entry))
        ptx = output("PTX").decode(errors="replace").rstrip("\0")
        return {"ptx": ptx, "cubin": output("CUBIN").hex(), "entry": (entry.value or b"").decode()}
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_text(json.dumps(compile_program(*json.loads(exchange.read_text()))))
