"""Calls a user's Python function on arrays of the library that it takes."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulpgate.approximations.numbers.formats import Array, find_format
from ulpgate.candidates.batches import Adapter, CodeError, RefusalError, taken
from ulpgate.candidates.conformance import MOST_VALUES
from ulpgate.candidates.planned import Interface
from ulpgate.gpu.ptx.kernel import KernelError
from ulpgate.programs.calling import call, described
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.python import PythonProgram, has_real_device
from ulpgate.programs.simulation import patched
from ulpgate.schema.arrays import NUMPY, Library, as_numpy, is_array, loaded_libraries
from ulpgate.schema.implementation import function_name
from ulpgate.sweep.blocks import Columns, size_of

_UNIT_VALUES = 1 << 14
_LONGEST_VECTOR_LOOP = 64  # elements that PyTorch's CPU kernels take at a time


@dataclass(frozen=True, eq=False)
class Caller(Adapter):
    program: PythonProgram
    interface: Interface
    positional: tuple[str, ...]
    keywords: dict[str, str]
    library: Library = NUMPY
    shared: tuple[str, ...] = ()  # each is passed as one row, with no axis for inputs
    launches: bool = False

    def __post_init__(self) -> None:
        length = self.interface.length
        most = MOST_VALUES if self.launches else self.library.values_per_call
        unit, most = (
            1 << max((size // length).bit_length() - 1, 0) for size in (_UNIT_VALUES, most)
        )
        if not self.launches and unit * length % _LONGEST_VECTOR_LOOP:
            unit = most = 1  # or else the last row of a call would end in a tail
        keywords = [f"{parameter}={name}" for parameter, name in self.keywords.items()]
        name = f"{function_name(self.program.function)}({', '.join([*self.positional, *keywords])})"
        vars(self).update(name=name, unit=unit, most=most)

    @patched()
    def run(self, inputs: Columns, size: int, gpu: SimulatedGpu) -> Array:
        count, results = size_of(inputs), None
        for at in range(0, count, size):
            values = self._checked(self.invoke(taken(inputs, slice(at, at + size)), gpu), size)
            if gpu.tracker:  # which knows a result by its address
                return values
            results = (
                np.empty((count, values.shape[1]), values.dtype) if results is None else results
            )
            results[at : at + size] = values  # a function may use that memory again
        assert results is not None
        return results

    def _passed(self, inputs: Columns) -> Columns:
        """In the format's own type. Beside rows, a scalar is a column, so that it broadcasts."""
        storage, has_rows, passed = self.interface.dtype.storage, bool(self.interface.lengths), {}
        for name in (*self.positional, *self.keywords.values()):
            values = inputs[name][0] if name in self.shared else inputs[name]
            is_flat = name in self.shared or not has_rows
            passed[name] = values.astype(storage).reshape(-1 if is_flat else (len(values), -1))
        return passed

    def arrays(self, inputs: Columns) -> dict[str, Any]:
        """Copies, since a function may write to them."""
        return {name: self.library.array(values) for name, values in self._passed(inputs).items()}

    def apply(self, arrays: Mapping[str, Any]) -> Any:
        return call(
            self.program.function,
            *(arrays[name] for name in self.positional),
            **{parameter: arrays[name] for parameter, name in self.keywords.items()},
        )

    def invoke(self, inputs: Columns, gpu: SimulatedGpu) -> Any:
        arrays = self.arrays(inputs)
        try:
            with self.program.running(gpu):
                returned = self.apply(arrays)
        except KernelError:
            raise
        except Exception as error:
            shape = max((values.shape for values in self._passed(inputs).values()), key=math.prod)
            raised = f"on {self.library.arrays} of shape {shape} it raised {described(error)}"
            raise RefusalError(raised) from error
        # In PyTorch, working in place is usual.
        for name, values in self._passed(inputs).items() if self.library.module != "torch" else ():
            if as_numpy(arrays[name]).tobytes() != values.tobytes():
                raise CodeError(f"it changed its input '{name}'; it must work on a copy")
        return returned

    def _checked(self, returned: Any, count: int) -> Array:
        values, output, length = (
            _as_array(returned),
            self.interface.output,
            self.interface.result_length,
        )
        shapes = [(count, length)] if length else [(count,), (count, 1)]
        is_squeezed = count == 1 and values.size == (length or 1)
        if length is None:
            shapes = [(count, *values.shape[1:])]
        if values.shape not in shapes and not is_squeezed:
            raise CodeError(f"it returned shape {values.shape} where {shapes[0]} was expected")
        if values.dtype.type is not output.storage and find_format(values.dtype.name) != output:
            other = find_format(values.dtype.name)
            advice = f", or set output_dtype to {other.name}" if other else ""
            raise CodeError(
                f"it returned dtype {values.dtype.name} where {np.dtype(output.storage).name} "
                f"was expected; convert its result{advice}"
            )
        return values.reshape(count, -1)


def _as_array(returned: Any) -> Array:
    if not is_array(returned) and not isinstance(returned, np.generic):
        advice = "; pick one, as in `lambda x: f(x)[0]`" if isinstance(returned, tuple) else ""
        raise CodeError(f"it returned {type(returned).__name__}, not an array{advice}")
    try:
        return as_numpy(returned)
    except ValueError as error:
        raise CodeError(f"it returned the wrong dtype or kind of array: {error}") from None


def with_library(caller: Caller, inputs: Columns, clues: Iterable[Any], arch: int) -> Caller:
    """With the first library whose arrays it takes, starting with those that the clues point to."""

    def is_hinted(library: Library) -> bool:
        return library is not NUMPY and any(
            clue.startswith(library.module) if isinstance(clue, str) else library.owns(clue)
            for clue in clues
        )

    def tried(library: Library) -> tuple[Caller, Any]:
        program = replace(caller.program, place="gpu") if library.is_on_gpu else caller.program
        gpu, taking = SimulatedGpu(arch), replace(caller, program=program, library=library)
        returned = None
        with suppress(KernelError):  # the check of conformance tells of that, and at which size
            returned = taking.invoke(inputs, gpu)
        return replace(taking, launches=bool(gpu.record.launches or gpu.faults)), returned

    # A real device goes before the simulated one, unless the request asks for the CPU.
    wants_gpu = (
        caller.interface.request.backend in ("auto", "gpu") and caller.program.place != "cpu"
    )
    libraries = sorted(
        (one for one in loaded_libraries() if not one.is_on_gpu or has_real_device()),
        key=lambda one: (not is_hinted(one), one is not NUMPY, one.is_on_gpu != wants_gpu),
    )
    failures: dict[str, RefusalError] = {}  # the first of each message
    for library in libraries:
        try:
            found, returned = tried(library)
        except RefusalError as failure:
            failures.setdefault(repr(failure.__cause__), failure)
            continue
        # JAX takes NumPy's arrays too, but operators on those would be NumPy's and not its own.
        if library is NUMPY and not library.owns(returned):
            for other in filter(lambda other: other.owns(returned), libraries):
                with suppress(RefusalError):
                    return tried(other)[0]
        return found
    told = list(failures.values())[: 1 if libraries[0].owns(caller.program.function) else None]
    raise RefusalError("; ".join(map(str, told))) from told[0].__cause__
