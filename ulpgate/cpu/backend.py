"""Compiles kernels for this machine and runs them without the GIL."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from ulpgate.approximations.codegen.arithmetic import ROUND_ON_HOST
from ulpgate.approximations.codegen.backend import STATISTICS
from ulpgate.approximations.codegen.ir import NUMPY_TYPES, Program
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import FORMATS, Array
from ulpgate.approximations.numbers.operations import OPERATIONS
from ulpgate.approximations.semantics.exact import correctly_rounded
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.cpu.cache import cached
from ulpgate.cpu.emitter import ENTRY, LAUNCHED, emit
from ulpgate.cpu.tables import TABLE, table, with_tables
from ulpgate.schema.arrays import capsule_name, capsule_pointer

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_compiling = threading.Lock()
# llvmlite's memory manager reserves whole pages in advance, but counts none for the offset table
# of calls. This byte makes it reserve a writable one.
_ROOM_FOR_GOT = "\n@room_for_got = global i8 1\n"
_LINE = 64  # bytes in a cache line


def _round_on_host(operation: float, target: float, a: float, b: float) -> float:
    name = list(OPERATIONS)[int(operation)]
    return correctly_rounded(name, list(FORMATS.values())[int(target)], a, b)


@cache
def _scipy_address(name: str) -> int:
    """SciPy's C function, whose last argument is a flag that these functions never read."""
    overloads = {
        capsule_name(capsule): capsule
        for exported, capsule in import_module("scipy.special.cython_special").__pyx_capi__.items()
        if re.fullmatch(rf"(__pyx_fuse_\d)?{name}", exported)
    }
    signature = next(found for found in overloads if found.startswith(b"double (double"))
    return int(capsule_pointer(overloads[signature], signature))


@cache
def _initialize() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    callback = ctypes.CFUNCTYPE(*[ctypes.c_double] * 5)(_round_on_host)
    llvm.add_symbol(ROUND_ON_HOST, ctypes.cast(callback, ctypes.c_void_p).value)
    return callback  # cached, so that it lives as long as the code that calls it


def _machine(processor: tuple[str, str], level: int = 2) -> Any:
    # The default code model for a JIT spends an instruction on each constant's address.
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(*processor, opt=level, reloc="pic", codemodel="small")


def _machine_code(text: str, processor: tuple[str, str], level: int) -> bytes:
    """Level 3 also runs LLVM's passes, which take too long for any but small programs."""
    # A context of its own, since the global one never frees its constants.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(processor, level)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        if level == 3:
            tuning = llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_unrolling = tuning.loop_vectorization = False
            passes = llvm.create_pass_builder(machine, tuning)
            passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))


class CpuKernel:
    def __init__(
        self, program: Program, lanes: int, processor: tuple[str, str], is_shared: bool = False
    ) -> None:
        buffers, self._statistic_count = program.buffers, len(program.statistics)
        self._lanes = lanes
        self._tables = {b.name: table(b.name) for b in buffers if b.name.startswith(TABLE)}
        self._named = [(slot, b) for slot, b in enumerate(buffers) if b.role != "scratch"]
        # One array holds all scratch buffers, since a simulated kernel has thousands.
        sizes = [(b.size + 2 * lanes) * np.dtype(NUMPY_TYPES[b.type]).itemsize for b in buffers]
        starts = np.cumsum([0, *(size + _LINE - 1 & -_LINE for size in sizes)], dtype=np.uintp)
        self._scratch_offsets, self._scratch_size = starts[:-1], int(starts[-1])
        text, launched = emit(program, lanes, processor[1])
        text += _ROOM_FOR_GOT
        self._launched = [_shared_kernel(other, lanes, processor, True) for other in launched]
        with _compiling:
            _initialize()
            for name in ("erfinv", "erfcinv"):
                if f"@{name}(" in text:  # SciPy is slow to load
                    llvm.add_symbol(name, _scipy_address(name))
            # The text is all that this engine made of the request.
            level = 3 if is_shared else 0 if program.is_brief else 2
            description = f"{llvm.llvm_version_info} {processor} {level} {text}"
            code = cached(description, lambda: _machine_code(text, processor, level))
            # LLVM's own memory manager may put code and constants too far apart for a small model.
            empty, machine = llvm.parse_assembly(""), _machine(processor)
            self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.address = self._engine.get_function_address(ENTRY)
            self._entry = _Entry(self.address)
            if launched:
                table_at = self._engine.get_global_value_address(LAUNCHED)
                entries = (ctypes.c_void_p * len(launched)).from_address(table_at)
                entries[:] = [kernel.address for kernel in self._launched]

    def launch(
        self, blocks: int, inputs: Mapping[str, Array], outputs: Mapping[str, int]
    ) -> dict[str, Array]:
        arrays = {STATISTICS: np.empty((blocks, self._statistic_count))}
        scratch = np.zeros(self._scratch_size + _LINE, np.uint8)
        pointers = self._scratch_offsets + (scratch.ctypes.data + _LINE - 1 & -_LINE)
        for slot, buffer in self._named:
            kind = NUMPY_TYPES[buffer.type]
            if buffer.name in self._tables:
                arrays[buffer.name] = self._tables[buffer.name]
            elif buffer.role == "input":
                arrays[buffer.name] = np.ascontiguousarray(inputs[buffer.name], kind)
            elif buffer.name in outputs:
                size = outputs[buffer.name]
                arrays[buffer.name] = np.zeros(size + 2 * self._lanes, kind)[:size]
            pointers[slot] = arrays[buffer.name].ctypes.data if buffer.name in arrays else 0
        self._entry(pointers.ctypes.data, blocks, arrays[STATISTICS].ctypes.data)
        return {name: arrays[name] for name in (STATISTICS, *outputs) if name in arrays}


_shared_kernel = lru_cache(maxsize=256)(CpuKernel)


class CpuBackend:
    """`processor` is LLVM's (name, features), for code that must suit a lesser machine."""

    name = "cpu"
    shard_inputs = 1 << 24
    arithmetic = staticmethod(with_tables)

    def __init__(self, processor: tuple[str, str] | None = None) -> None:
        usable = getattr(os, "sched_getaffinity", None)
        self.workers = len(usable(0)) if usable else os.cpu_count() or 1
        self._processor = processor or (
            llvm.get_host_cpu_name(),
            llvm.get_host_cpu_features().flatten(),
        )

    def compile(self, program: Program, long_running: bool) -> CpuKernel:
        lanes = 16 if "+avx512f" in self._processor[1] else 8
        # Two vectors at a time hide latency, but in 16 registers only a polynomial's path fits.
        fits = lanes == 16 or any(buffer.name == "pieces" for buffer in program.buffers)
        return CpuKernel(program, lanes * 2 if long_running and fits else lanes, self._processor)

    def trace(self, graph: Graph, inputs: Mapping[str, Array]) -> list[Array]:
        return interpret(graph, inputs)

    def describe(self) -> dict[str, str]:
        return {
            "cpu": f"{platform.machine()} {self._processor[0]}",
            "llvm": ".".join(map(str, llvm.llvm_version_info)),
        }
