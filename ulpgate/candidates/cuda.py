"""CUDA source, PTX or a formula's kernel as candidate or baseline: on a device, or simulated."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np

from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.candidates.batches import Adapter, LaunchError, taken
from ulpgate.candidates.called import Called, called
from ulpgate.candidates.conformance import MOST_VALUES
from ulpgate.candidates.launch import RESULT, SCRATCH, Binding
from ulpgate.candidates.planned import Interface, Planned
from ulpgate.cpu.backend import CpuBackend
from ulpgate.gpu.backend import GpuBackend
from ulpgate.gpu.compiler import compile_source
from ulpgate.gpu.device import Device
from ulpgate.gpu.ptx.kernel import Kernel, KernelError, UnsupportedError
from ulpgate.gpu.ptx.simulator import check_call
from ulpgate.gpu.simulated import SimulatedDevice
from ulpgate.gpu.standalone import Subject, standalone_kernel
from ulpgate.programs.cuda import source as user_source
from ulpgate.programs.cuda.program import CudaProgram
from ulpgate.programs.cuda.signatures import declared_types
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.simulation import arch_number
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.errors import RequestError
from ulpgate.schema.implementation import Implementation, Launch
from ulpgate.sweep.blocks import Columns, size_of
from ulpgate.sweep.case import Case
from ulpgate.sweep.launcher import backend_named
from ulpgate.sweep.protocols import Candidate

_FLAG_OF_OPTION = {"ftz": "--ftz=true", "fast_math": "--use_fast_math"}
_PTX_OPTIONS = {"launch", "saturate", "multiple_of"}
_SOURCE_OPTIONS = {
    "cuda", "headers", "include", "path", "flags", "compute", "contract", *_FLAG_OF_OPTION,
    *_PTX_OPTIONS,
}  # fmt: skip
_PER_THREAD = 16  # scalars; a kernel that loads vectors may need a multiple of up to this many
_PER_BLOCK = 32  # rows, likewise
_ATOMIC = re.compile(r"\b(atom|red)\.(?!.*shared)")


@contextmanager
def _in_launch(role: str, kind: type[FormulaError] = FormulaError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise RequestError(f"{role}.launch", str(error), error.position) from None


class _Launches(Adapter):
    """`is_ours` says that ulpgate wrote the kernel's indexing, which is right at every size."""

    is_thread_safe = True

    def __init__(
        self, side: Candidate, program: CudaProgram, launch: Launch, interface: Interface,
        is_ours: bool, scratch_bytes: int = 0, device: Device | None = None,
    ) -> None:  # fmt: skip
        self.name, self._role, self._program, self._device = side.name, side.role, program, device
        kernel: Kernel | None = None
        with suppress(UnsupportedError):
            kernel = program.kernel
        self._outline, types = kernel or program.outline, declared_types(program.module)
        # Where the simulator cannot follow an atomic, it may be one that adds to the results.
        may_accumulate = not kernel and bool(_ATOMIC.search(program.code.ptx))
        with _in_launch(side.role):
            self._binding = binding = Binding(
                self._outline,
                program.names,
                types,
                launch,
                interface,
                scratch_bytes,
                may_accumulate,
            )
        self.shared, self.is_told_size = binding.shared, binding.is_told_size and not is_ours
        self.unit = binding.threads * (1 if is_ours else _PER_THREAD)
        if interface.lengths:
            self.unit = 1 if is_ours else _PER_BLOCK
        self.most = max(MOST_VALUES // interface.length, 1)
        if not self.is_told_size and not is_ours:
            self.notes = (f"The {side.role} is not told its size, so it ran in whole blocks only.",)
        if device:
            self._loaded = device.load(
                program.code.cubin or program.code.ptx.encode(), program.code.entry
            )
            unchecked = "" if kernel else ", unchecked for races and accesses out of bounds"
            compiled = f", compiled by {program.compiler}," if program.compiler else ""
            self.notes += (f"The {side.role}{compiled} ran on {device}{unchecked}.",)

    def run(self, inputs: Columns, size: int, gpu: SimulatedGpu) -> Array:
        starts = range(0, size_of(inputs), size)
        parts = [self._launch(taken(inputs, slice(at, at + size)), gpu) for at in starts]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(size_of(inputs), -1)

    def _launch(self, inputs: Columns, gpu: SimulatedGpu) -> Array:
        program, device = self._program, self._device
        with _in_launch(self._role):
            call, results = self._binding.call(inputs, gpu.filler)
        try:
            check_call(self._outline, call, device.limits if device else gpu.arch)
        except KernelError as error:
            raise LaunchError(str(error), field="launch") from None
        if device:
            device.call(self._loaded, call, self._outline)
            return results
        if program.compiler:
            gpu.record.compilers[program.compiler] = None
        with gpu.faulting(program.line):
            gpu.launch(program.kernel, call, program.line)
        return results


@dataclass(frozen=True, eq=False, kw_only=True)
class _OneKernel(Planned):
    program: Callable[[str], CudaProgram]  # compiles it for a target
    launches: tuple[Launch, ...]  # one for each lane that is judged

    def prepared(self, case: Case, backend: str) -> Sequence[Candidate]:
        gpu = backend_named(backend)
        device = gpu.devices[0] if isinstance(gpu, GpuBackend) else None
        simulated = f"compute_{arch_number(case.request.arch)}"
        try:
            program = self.program(f"sm_{device.architecture}" if device else simulated)
        except BackendError as error:
            raise RequestError(f"{self.role}.{self.given.field}", str(error)) from None
        except KernelError as error:
            position = (error.location.line, 1) if error.location else None
            raise RequestError(self.role, f"`{self.name}`: {error}", position) from None
        lanes: list[Adapter] = []
        for launch in self.launches:
            make = partial(
                _Launches, self, program, launch, Interface.of(case), not self.given.launch
            )
            lanes.append(make())
            lanes[-1].on_device = make(device=device) if device else None
        for lane in lanes[1:]:
            lane.notes += ("These figures are those of a pair's high lane.",)
        lanes[0].other_lanes = lanes[1:]
        return called(self, lanes[:1], case)


def _refuse_options(given: Implementation, allowed: set[str], advice: str) -> None:
    if others := sorted(given.model_dump(exclude_defaults=True).keys() - allowed):
        raise FormulaError(f"`{others[0]}` does not apply to {advice}")


def _refuse_unseen(interface: Interface, role: str, names: Collection[str], launch: Launch) -> None:
    """To sweep a variable that a kernel never gets would fail a kernel that is right."""
    passed = {str(given).strip().removesuffix("[0]") for given in launch.args.values()}
    passed |= {name for name in names if launch.args.get(name, RESULT) == RESULT}
    for node in interface.reference.nodes if interface.reference else ():
        is_unseen = node.op == "variable" and node.name not in passed
        if is_unseen and (values := _extent(interface, node.name)).min() != values.max():
            request = interface.request
            raise RequestError(
                "reference" if request.reference else "baseline",
                f"`{node.name}` is a variable here, but the {role}'s kernel never gets it; "
                "write its value in its place, or pass it to the kernel",
                node.position,
            )


def _with_defaults(launch: Launch, source: user_source.CudaSource, interface: Interface) -> Launch:
    """Of the kernel's own default arguments. A vector's is taken if it is all zeros."""
    defaults = {
        str(position): 0 if isinstance(value, tuple) else value
        for position, value in source.name.defaults.items()
        if source.parameters[position] not in interface.variables
        and not (isinstance(value, tuple) and any(value))
    }
    return launch.model_copy(update={"args": defaults | launch.args})


def _for_function(lane: int) -> Launch:
    args = {"ulpgate_results": RESULT, "ulpgate_count": "count", "ulpgate_high": str(lane)}
    return Launch.model_validate({"grid": "cdiv(count, block)", "args": args})


def _extent(interface: Interface, name: str) -> Array:
    """A variable's given values, or the ends of its range."""
    points = interface.points
    return points[name] if points else interface.dtype.values(interface.spans[name])


def _has_both_signs(interface: Interface, name: str) -> bool:
    values = _extent(interface, name)
    return bool(values.min() < 0 < values.max())


class Cuda(_OneKernel):
    """A `__device__` function or, with `launch`, a `__global__` kernel."""

    @classmethod
    def planned(
        cls, given: Implementation, role: str, interface: Interface, parsed: Graph | None = None
    ) -> Self:
        _refuse_options(given, _SOURCE_OPTIONS, "CUDA source, whose arithmetic is its own")
        text, dtype, notes = given.cuda or "", interface.dtype, []
        flags = [flag for option, flag in _FLAG_OF_OPTION.items() if getattr(given, option)]
        options = (*flags, *user_source.read_flags(given.flags or []))
        headers = tuple(given.headers.items())
        files = user_source.Files(given.path or user_source.FILE, headers, tuple(given.include))
        if given.launch:
            _refuse_options(
                given, _SOURCE_OPTIONS - {"compute"}, "a kernel, whose types are its own"
            )
            with _in_launch(role):
                source = user_source.kernel_source(text, given.launch.kernel, dtype, options, files)
            name, launches = source.kernel, [_with_defaults(given.launch, source, interface)]
        else:
            if not (working := given.options().compute or dtype).holds(dtype):
                raise FormulaError(f"compute format {working.name} is narrower than {dtype.name}")
            signs = partial(_has_both_signs, interface)
            with _in_launch(role, user_source.LaunchNeededError):
                source, signature = user_source.function_source(
                    text, interface.variables, working, options, signs, files
                )
            widths = {interface.lengths.get(name, 0) for name in interface.variables}
            if widths != {interface.result_length}:
                raise FormulaError(
                    "a `__device__` function cannot see a whole row; give a kernel and `launch`"
                )
            name, launches = signature.name, [_for_function(lane=0)]
            if user_source.takes_pairs(signature):
                other = f"{user_source.OTHER_LANE} times it, negated if inputs have both signs"
                notes.append(f"Each input went in each lane of a pair, beside {other}.")
                launches.append(_for_function(lane=1))
        if source.parameters:
            _refuse_unseen(interface, role, source.parameters, launches[0])
        program = partial(CudaProgram.of_source, source)
        return cls(
            given=given,
            role=role,
            name=name,
            notes=(*notes,),
            program=program,
            launches=(*launches,),
        )


class Ptx(_OneKernel):
    @classmethod
    def planned(
        cls, given: Implementation, role: str, interface: Interface, parsed: Graph | None = None
    ) -> Self:
        _refuse_options(given, {"ptx", *_PTX_OPTIONS}, "PTX, which is compiled already")
        if not (launch := given.launch):
            raise RequestError(
                f"{role}.launch", "PTX needs `launch`, to say what each parameter gets"
            )
        text, entry = given.ptx or "", (launch.kernel or "").strip()
        _refuse_unseen(interface, role, re.findall(r"\.param\b[^,)]*?(\w+)\s*[,)]", text), launch)

        def program(target: str) -> CudaProgram:
            with _in_launch(role):
                return CudaProgram.of_ptx(text, entry)

        return cls(given=given, role=role, name=entry or "PTX", program=program, launches=(launch,))


class _SimulatedFormula(Called):
    def blame(self, inputs: Inputs, element: int, reference: float) -> None:
        """The formula's own operations tell more than generated lines."""

    def node_values(self, inputs: Columns) -> list[Array] | None:
        """Another kernel is compiled for them only if ideal functions give another result."""
        assert self.lowered
        ideal = interpret(self.lowered, inputs)
        if not np.array_equal(ideal[-1], self.run(inputs), equal_nan=True):
            with suppress(UnsupportedError):
                return _simulated_backend(self.batches.gpu.arch).trace(self.lowered, inputs)
        return ideal


@lru_cache
def _simulated_backend(arch: int) -> GpuBackend:
    return GpuBackend([SimulatedDevice(CpuBackend(), arch)])


def simulated_formula(formula: Candidate, case: Case) -> Candidate:
    """With CUDA's library: its stand-alone kernel, on the simulator."""
    assert formula.lowered
    variables = {name: case.lengths.get(name, 0) for name in case.variables}
    made = standalone_kernel(Subject("formula", formula.lowered, case.dtype, variables))
    target = f"compute_{arch_number(case.request.arch)}"
    try:
        code = replace(compile_source(made.source, target), entry="formula")
    except BackendError as error:
        raise RequestError(f"{formula.role}.formula", str(error)) from None
    given = [*variables, RESULT, "rows", *([SCRATCH] if made.scratch_bytes else [])]
    launch = Launch(
        block=64 if case.lengths else None, args={str(at): one for at, one in enumerate(given)}
    )
    program = CudaProgram.of_generated(code, target)
    adapter = _Launches(formula, program, launch, Interface.of(case), True, made.scratch_bytes)
    return called(formula, [adapter], case, _SimulatedFormula)[0]
