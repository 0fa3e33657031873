"""CUDA source, PTX or a formula's kernel as candidate or baseline: on a device, or simulated."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from ulpgate.approximations.errors import FormulaError, suggestion
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.candidates.batches import calibrated
from ulpgate.candidates.formula import Formula
from ulpgate.candidates.launch import RESULT, SCRATCH, Binding, last_store
from ulpgate.candidates.simulation import KernelCandidate, simulate, simulator_for
from ulpgate.cpu.backend import CpuBackend
from ulpgate.gpu.backend import GpuBackend
from ulpgate.gpu.compiler import SIMULATED_ARCHITECTURE, Compiled, compile_source, toolkit
from ulpgate.gpu.ptx.blame import Tracker
from ulpgate.gpu.ptx.fusing import without_fusing
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    Call,
    Kernel,
    Location,
    UnsupportedError,
)
from ulpgate.gpu.ptx.linker import link, parameters_of
from ulpgate.gpu.ptx.parser import Module, parse
from ulpgate.gpu.ptx.simulator import Outcome, Simulator, check_call
from ulpgate.gpu.simulated import SimulatedDevice
from ulpgate.gpu.standalone import Subject, standalone_kernel
from ulpgate.programs.cuda import source as user_source
from ulpgate.programs.cuda.signatures import declared_types
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.implementation import Implementation, Launch
from ulpgate.schema.request import Request
from ulpgate.sweep.blocks import Columns
from ulpgate.sweep.case import Case
from ulpgate.sweep.launcher import backend_named
from ulpgate.sweep.protocols import Candidate

_FLAG_OF_OPTION = {"ftz": "--ftz=true", "fast_math": "--use_fast_math"}
_SOURCE_OPTIONS = {"cuda", "launch", "flags", "compute", "contract", "saturate", *_FLAG_OF_OPTION}


@lru_cache(maxsize=32)
def _parsed(ptx: str, is_compiled: bool) -> Module:
    return parse(ptx, user_source.is_users if is_compiled else None)


@lru_cache(maxsize=32)
def _linked(module: Module, entry: str, may_fuse: bool) -> Kernel:
    return link(module, entry) if may_fuse else without_fusing(link(module, entry))


@dataclass(frozen=True)
class _Built:
    code: Compiled
    module: Module
    launch: Launch
    compiler: str = ""
    names: tuple[str, ...] = ()
    may_fuse: bool = True
    scratch_bytes: int = 0  # for each row


class _OneKernel(KernelCandidate):
    is_thread_safe = True
    _text = ""  # in which a line is looked up
    _simulator: Simulator | None = None
    _on_device: Callable[[Call], None] | None = None

    @abstractmethod
    def _build(self, target: str) -> _Built:
        """`target` is `compute_90`, or a device's own, such as `sm_80`."""

    def _refuse_options(self, allowed: set[str], advice: str) -> None:
        if others := sorted(self.given.model_dump(exclude_defaults=True).keys() - allowed):
            raise FormulaError(f"`{others[0]}` does not apply to {advice}")

    def _line(self, location: Location) -> str:
        return "".join(self._text.split("\n")[location.line - 1 : location.line])

    def _prepare(self, backend: str) -> None:
        """A device cannot tell of a fault, so a kernel is simulated first wherever it can be."""
        gpu = backend_named(backend)
        device = gpu.devices[0] if isinstance(gpu, GpuBackend) else None
        built = self._build(
            f"sm_{device.architecture}" if device else f"compute_{SIMULATED_ARCHITECTURE}"
        )
        self._compiler, self.is_simulated = built.compiler, device is None
        entry, module = built.code.entry, built.module
        kernel = Kernel(entry, parameters_of(module.functions[entry]), [], None, MAX_THREADS)
        with suppress(UnsupportedError) if device else nullcontext():
            self._bind(built, kernel := _linked(module, entry, built.may_fuse))
            self._simulator = simulator_for(kernel, self._binding.pointers)
            self._calibrate()
        if device:
            loaded = device.load(built.code.cubin or built.code.ptx.encode(), entry)

            def on_device(call: Call) -> None:
                check_call(kernel, call)
                device.call(loaded, call, [parameter.size for parameter in kernel.parameters])

            self._on_device, self._place = on_device, f"ran on {device}"
            self._place += "" if self._simulator else ", unchecked for accesses out of bounds"
            self._bind(built, kernel)
            self._calibrate()

    def _bind(self, built: _Built, kernel: Kernel) -> None:
        types = declared_types(built.module)
        self._binding = Binding(
            kernel, built.names, types, built.launch, self._case, built.scratch_bytes
        )
        self._last_store = last_store(kernel)

    def _calibrate(self) -> None:
        binding = self._binding
        self._batches = calibrated(self._launch, self._case, binding.threads, binding.single_rows)

    def _launch(self, inputs: Columns, filler: int, tracker: Tracker | None = None) -> Array:
        call, results = self._binding.call(inputs, filler)
        if self._on_device and not tracker:
            self._on_device(call)
        elif self._simulator:
            simulate(self._simulator, call, self._outcome, tracker)
        return results

    def _outcomes(self) -> list[Outcome]:
        return self._simulator.other_outcomes() if self._simulator and self.is_simulated else []


def _for_function(lane: int) -> Launch:
    args = {"ulpgate_results": RESULT, "ulpgate_count": "count", "ulpgate_high": str(lane)}
    return Launch.model_validate({"grid": "cdiv(count, block)", "args": args})


def _has_both_signs(case: Case, name: str) -> bool:
    values = case.points[name] if case.points else case.dtype.values(case.spans[name])
    return bool(values.min() < 0 < values.max())


class Cuda(_OneKernel):
    """A `__device__` function or, with `launch`, a `__global__` kernel."""

    _takes_pairs = False

    def __init__(self, given: Implementation, role: str, case: Case) -> None:
        super().__init__(given, role, case)
        self._refuse_options(_SOURCE_OPTIONS, "CUDA source, whose arithmetic is its own")
        self._text, working = given.cuda or "", given.options().compute or case.dtype
        flags = [flag for option, flag in _FLAG_OF_OPTION.items() if getattr(given, option)]
        options = (*flags, *user_source.read_flags(given.flags or []))
        if given.launch:
            self._refuse_options(_SOURCE_OPTIONS - {"compute"}, "a kernel, whose types are its own")
            self._source = user_source.kernel_source(
                self._text, given.launch.kernel, case.dtype, options
            )
            self._settings, self._name = given.launch, self._source.kernel
            return
        if not working.holds(case.dtype):
            raise FormulaError(f"compute format {working.name} is narrower than {case.dtype.name}")
        self._source, signature = user_source.function_source(
            self._text, case.variables, working, options, partial(_has_both_signs, case)
        )
        widths = {case.lengths.get(name, 0) for name in case.variables}
        if widths != {case.reference.result.length}:
            raise FormulaError(
                "a `__device__` function cannot see a whole row; give a kernel and `launch`"
            )
        self._name, self._settings = signature.name, _for_function(lane=0)
        self._takes_pairs = user_source.takes_pairs(signature)
        if self._takes_pairs:
            other = f"{user_source.OTHER_LANE} times it, negated if inputs have both signs"
            self.notes += (f"Each input went in each lane of a pair, beside {other}.",)

    def on_backend(self, backend: str) -> Candidate:
        ready = super().on_backend(backend)
        if self._takes_pairs and not ready.tail:
            high = copy(self)
            high._settings, high._takes_pairs, high._ready = _for_function(lane=1), False, {}
            high.notes += ("These figures are those of a pair's high lane.",)
            ready.tail = high.on_backend(backend)
        return ready

    @property
    def name(self) -> str:
        return self._name

    def _build(self, target: str) -> _Built:
        source = self._source
        code = source.compiled(target)
        compiler = " ".join([f"NVRTC {toolkit().version} for {target}", *source.options])
        may_fuse = not any(option.endswith("fmad=false") for option in source.options)
        return _Built(
            code, _parsed(code.ptx, True), self._settings, compiler, source.parameters, may_fuse
        )


class Ptx(_OneKernel):
    def __init__(self, given: Implementation, role: str, case: Case) -> None:
        super().__init__(given, role, case)
        self._refuse_options({"ptx", "launch", "saturate"}, "PTX, which is compiled already")
        self._text = given.ptx or ""
        if not given.launch:
            raise FormulaError("PTX needs `launch`, to say what each parameter gets")
        self._settings = given.launch

    @property
    def name(self) -> str:
        return self._settings.kernel or "PTX"

    def _build(self, target: str) -> _Built:
        """A C++ kernel may go by the identifier in its mangled name."""
        module, wanted = _parsed(self._text, False), (self._settings.kernel or "").strip()
        entries = [name for name in module.entries if wanted in (name, "")]
        entries = entries or [name for name in module.entries if f"{len(wanted)}{wanted}" in name]
        if len(entries) != 1:
            listed = ", ".join((entries or module.entries)[:8]) or "none"
            raise FormulaError(
                f"`launch.kernel` must name one `.entry` of the PTX, which has {listed}"
                f"{suggestion(wanted, module.entries) if wanted else ''}"
            )
        return _Built(Compiled(b"", self._text, entries[0]), module, self._settings)


class CudaFormula(_OneKernel):
    """A formula with CUDA's library: on the CPU, its stand-alone kernel is simulated."""

    needs_trust = False

    def __init__(self, given: Implementation, role: str, case: Case) -> None:
        super().__init__(given, role, case)
        self._formula = Formula(given, role, case)
        self.parsed, self.lowered = self._formula.parsed, self._formula.lowered
        self.warnings = self._formula.warnings

    @classmethod
    def formula_of(cls, given: Implementation, request: Request) -> Graph | None:
        return Formula.formula_of(given, request)

    @property
    def name(self) -> str:
        return self._formula.name

    def on_backend(self, backend: str) -> Candidate:
        return self._formula if backend == "gpu" else super().on_backend(backend)

    def _build(self, target: str) -> _Built:
        assert self.lowered
        variables = {name: self._case.lengths.get(name, 0) for name in self._case.variables}
        made = standalone_kernel(Subject("formula", self.lowered, self._case.dtype, variables))
        code = replace(compile_source(made.source, target), entry="formula")
        given = [*variables, RESULT, "rows", *[SCRATCH] * bool(made.scratch_bytes)]
        launch = Launch(
            block=64 if self._case.lengths else None,
            args=dict(zip(map(str, range(len(given))), given, strict=True)),
        )
        compiler = f"NVRTC {toolkit().version} for {target}"
        return _Built(
            code, _parsed(code.ptx, True), launch, compiler, scratch_bytes=made.scratch_bytes
        )

    def blame(self, inputs: Inputs, element: int) -> None:
        """The formula's own operations tell more than generated lines."""

    def node_values(self, inputs: Columns) -> list[Array] | None:
        """Another kernel is compiled for them only if ideal functions give another result."""
        assert self.lowered
        ideal = interpret(self.lowered, inputs)
        if not np.array_equal(ideal[-1], self.run(inputs), equal_nan=True):
            with suppress(UnsupportedError):
                return _simulated_gpu().trace(self.lowered, inputs)
        return ideal

    def arithmetic(self, backend: str) -> str:
        return self._formula.arithmetic(backend)


@lru_cache(maxsize=1)
def _simulated_gpu() -> GpuBackend:
    return GpuBackend([SimulatedDevice(CpuBackend())])
