"""C source as candidate or baseline: a function of scalars, of SIMD vectors, or an array loop."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array, Format
from ulpgate.candidates.batches import Adapter, CodeError, RefusalError, taken
from ulpgate.candidates.called import NO_TRACE, called, refusing
from ulpgate.candidates.planned import Interface, Planned
from ulpgate.candidates.signatures import match_arguments
from ulpgate.programs.c.declarations import Declared
from ulpgate.programs.c.program import ALIGNMENT, CProgram, StoppedError
from ulpgate.programs.device import SimulatedGpu
from ulpgate.schema.errors import RequestError
from ulpgate.schema.implementation import Implementation
from ulpgate.sweep.blocks import Columns, size_of
from ulpgate.sweep.case import Case
from ulpgate.sweep.protocols import Candidate

# An array loop's n for scalars. Loops unrolled by 3, 5 or any power of two to 128 leave no tail.
_LOOP_LENGTH = 1920
_BYTES_AT_ONCE = 1 << 24
_AFTER_RESULTS = 0xA5
_OUTPUT_NAMES = ("o", "out", "output", "d", "dst", "dest", "r", "res", "result", "y", "z")
# A request's cases share one compilation. The next compiles again, since a header may have changed.
_programs: WeakValueDictionary[tuple[int, str], CProgram] = WeakValueDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class NativeC(Planned):
    flags: Sequence[str]

    @classmethod
    def planned(
        cls, given: Implementation, role: str, interface: Interface, parsed: Graph | None = None
    ) -> Self:
        if options := sorted(given.model_fields_set - {"c", "flags", "multiple_of"}):
            raise FormulaError(f"`{options[0]}` applies to formulas; for C, give `flags`")
        try:
            flags = shlex.split(given.flags) if isinstance(given.flags, str) else given.flags
        except ValueError as error:
            raise RequestError(f"{role}.flags", str(error)) from None
        return cls(given=given, role=role, name="C source", arithmetic=NO_TRACE, flags=flags or [])

    def prepared(self, case: Case, backend: str) -> Sequence[Candidate]:
        key = id(self.given), self.given.model_dump_json()
        program = _programs[key] = _programs.get(key) or CProgram(self.given.c or "", self.flags)
        name = program.function.name

        def adapters() -> Iterator[Adapter]:
            """With no `const` and no telling name, the result may be the last pointer."""
            yield (first := _Calls(program, Interface.of(case), self.role, guess=0))
            if first.may_swap:
                yield _Calls(program, Interface.of(case), self.role, guess=-1)

        try:
            with refusing(self.role, name):
                return called(replace(self, name=name), adapters(), case)
        except RequestError:
            _programs.pop(key).close()  # or the error's traceback would keep its folder
            raise


class _Calls(Adapter):
    is_thread_safe = calls_are_cheap = True

    def __init__(self, program: CProgram, interface: Interface, role: str, guess: int) -> None:
        self.name, self.may_swap = program.function.name, False
        self._program, self._interface = program, interface
        self._bind(role, guess)

    def _bind(self, role: str, guess: int) -> None:
        """Decides what each parameter is given, and how many inputs one call takes."""
        interface, function = self._interface, self._program.function
        parameters, intended = function.parameters, interface.order
        has_pointers = any(parameter.is_pointer for parameter in parameters)
        free = [parameter for parameter in parameters if parameter.name not in interface.variables]
        counts = [one for one in free if has_pointers and not one.is_pointer and _is_integer(one)]
        self._count = counts[0] if counts else None
        takers = [parameter for parameter in parameters if parameter is not self._count]
        writable = [one for one in takers if one.is_pointer and not one.is_const]
        spare = [one for one in writable if one in free] or writable
        gives_status = bool(
            self._count and writable and (interface.width > 1 or not interface.lengths)
        )
        if spare and len(takers) > len(intended):
            named = [one for one in spare if one.name in _OUTPUT_NAMES]
            self._output, self.may_swap = (named or spare)[guess], len(named or spare) > 1
            takers.remove(self._output)
        elif function.result.element is not None and not gives_status:
            self._output = function.result
        elif writable:
            self._output = writable[0]  # it works in place
        else:
            raise CodeError("it returns nothing, and has no pointer to write a result to")
        try:
            wanted = [Parameter(one.name, Parameter.POSITIONAL_ONLY) for one in takers]
            self._variables = dict(
                zip(takers, match_arguments(wanted, intended, interface.variables)[0], strict=True)
            )
        except ValueError as error:
            raise CodeError(f"it cannot be called: {error}") from None
        self._takes_rows = has_pointers and bool(interface.lengths)
        self._types = {one: self._type_of(one, interface.dtype) for one in takers}
        self._types[self._output] = self._types.get(self._output) or self._type_of(
            self._output, interface.output
        )
        self.unit = self._lanes_per_call()
        self.is_told_size = bool(self._count and not self._takes_rows)
        described: dict[Declared | None, str] = {self._count: "n", self._output: "result"}
        described.update(self._variables.items())
        call = f"{function.name}({', '.join(described[one] for one in parameters)})"
        self.notes = (
            f"The {role} was compiled by `{self._program.command}` and called as `{call}`.",
        )
        for one, kind in self._types.items():
            if _is_integer(one) and kind.kind not in "iu":
                self.notes += (f"Its `{one.type} {one.name}` was taken as the bits of {kind}.",)

    def _type_of(self, declared: Declared, held: Format) -> np.dtype[Any]:
        """An unsigned integer as wide as a float format holds its bits."""
        element = declared.element
        assert element is not None
        holds_bits = element.kind == "u" and 8 * element.itemsize == held.bits
        if _is_integer(declared) and (declared.is_vector or (holds_bits and not held.is_integer)):
            storage: np.dtype[Any] = np.dtype(held.storage)
            return storage
        if _is_integer(declared) and not held.is_integer and declared in self._variables:
            raise CodeError(
                f"it takes `{declared.type} {declared.name}`, which cannot hold {held.name}; "
                f"take a float, or its bits as a uint{held.bits}_t"
            )
        return element

    def _lanes_per_call(self) -> int:
        interface, function = self._interface, self._program.function
        if any(one.is_vector for one in function.slots):
            lanes = {self._program.sizes[one] // kind.itemsize for one, kind in self._types.items()}
            if len(lanes) > 1 or any(one.is_pointer or not one.is_vector for one in function.slots):
                raise CodeError("it must take and return SIMD vectors of one length, by value")
        elif self._takes_rows:
            for one, name in self._variables.items():
                if name in interface.lengths and not one.is_pointer:
                    raise CodeError(f"it takes '{one.name}' by value, but '{name}' is a row")
            if self._count and len(set(interface.lengths.values())) > 1:
                raise CodeError(f"it has one length, '{self._count.name}', but the rows differ")
            is_in_place = self._output in self._variables
            room = (
                interface.lengths.get(self._variables[self._output], 1)
                if is_in_place
                else interface.width
            )
            if (room if self._output.is_pointer else 1) != interface.width:
                raise CodeError(f"it does not give the reference's {interface.width} results a row")
            return 1
        if interface.lengths and set(interface.lengths.values()) != {interface.result_length}:
            raise CodeError("it cannot see a whole row; write it as `(n, output, input)`")
        if self._count:
            if not all(one.is_pointer for one in self._types):
                raise CodeError("it mixes arrays and single values; give `length` for the arrays")
            return _LOOP_LENGTH
        if self._output.is_vector:
            return self._program.sizes[self._output] // self._types[self._output].itemsize
        return 1

    def run(self, inputs: Columns, size: int, gpu: SimulatedGpu) -> Array:
        count, width = size_of(inputs), self._interface.width
        if self._takes_rows:
            return self._results(inputs, 1, width, gpu.filler)
        if self._interface.lengths:  # it is given the rows' elements
            rows = {name: values.reshape(count, -1) for name, values in inputs.items()}
            inputs = {name: np.broadcast_to(rows[name], (count, width)).ravel() for name in rows}
        if spare := -size_of(inputs) % (lanes := size if self._count else self.unit):
            inputs = {name: np.pad(values, (0, spare), "edge") for name, values in inputs.items()}
        return (
            self._results(inputs, lanes, lanes, gpu.filler)
            .ravel()[: count * width]
            .reshape(count, -1)
        )

    def _results(self, inputs: Columns, lanes: int, width: int, filler: int) -> Array:
        """A row of `width` results for each call, which takes `lanes` inputs."""
        by_call = {
            name: values.reshape(len(values) // lanes, -1) for name, values in inputs.items()
        }
        longest = max(width, *(values.shape[1] for values in by_call.values()))
        step = max(1, _BYTES_AT_ONCE // (8 * longest + 2 * ALIGNMENT * self._output.is_pointer))
        parts = []
        for start in range(0, size_of(by_call), step):
            try:
                parts.append(self._call(taken(by_call, slice(start, start + step)), width, filler))
            except StoppedError as stop:
                at = (start + stop.call) * lanes
                raise self._stopped(
                    stop, taken(inputs, slice(at, at + lanes)), width, filler
                ) from None
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _stopped(self, stop: StoppedError, inputs: Columns, width: int, filler: int) -> CodeError:
        """It names one input, if that one stops the function among copies of itself too."""
        lanes, kind = size_of(inputs), RefusalError if stop.is_assertion else CodeError
        try:
            if 1 < lanes <= _LOOP_LENGTH:
                copies = {name: values[:, None].repeat(lanes, 1) for name, values in inputs.items()}
                self._call(copies, width, filler)
        except StoppedError as again:
            return kind(f"it {again} at {_described(inputs, again.call)}")
        place = "at" if lanes == 1 else f"on {lanes:,} inputs that start at"
        return kind(f"it {stop} {place} {_described(inputs, 0)}")

    def _call(self, inputs: Columns, width: int, filler: int) -> Array:
        """`inputs` and the results have a row for each call."""
        function, output = self._program.function, self._output
        given = {one: inputs[name] for one, name in self._variables.items()}
        types = dict(self._types)
        if self._count and self._count.element:
            n = max(values.shape[1] for values in given.values())
            given[self._count], types[self._count] = np.array([[n]]), self._count.element
        sizes = {one: values.shape[1] * types[one].itemsize for one, values in given.items()}
        sizes[output] = end = width * types[output].itemsize
        strides = [_stride(one, sizes.get(one, self._program.sizes[one])) for one in function.slots]
        with self._program.calls(size_of(inputs), strides) as (memory, run):
            arrays = dict(zip(function.slots, memory, strict=True))
            for one in (one for one in sizes if one.is_pointer):
                arrays[one][:, sizes[one] if one in given else 0 :] = filler
            # A loop that copies one element too many must not leave the room as it was.
            room = arrays[output][:, end:]
            room[:] = blank = filler if output in given else _AFTER_RESULTS
            for one, values in given.items():
                arrays[one][:, : sizes[one]].view(types[one])[:] = values
            run()
            if output.is_pointer and (beyond := (room != blank).any(axis=1)).any():
                raise StoppedError("wrote past the end of its results", int(beyond.argmax()))
            results = arrays[output][:, :end].view(types[output])
            # A long double has bytes that mean nothing.
            return self._interface.output.round(results) if results.itemsize > 8 else results.copy()


def _is_integer(declared: Declared) -> bool:
    return declared.element is not None and declared.element.kind in "iu"


def _stride(declared: Declared, size: int) -> int:
    """An array is aligned, and followed by room in which a write past its end is seen."""
    return -(-size // ALIGNMENT) * ALIGNMENT + ALIGNMENT if declared.is_pointer else size


def _described(inputs: Columns, at: int) -> str:
    def shown(value: Array) -> str:
        if value.ndim:
            return f"[{', '.join(map(shown, value[:4]))}{', ...' * (len(value) > 4)}]"
        return str(value) if value.dtype.kind in "iu" else f"{float(value):.9g}"

    return ", ".join(f"{name} = {shown(values[at])}" for name, values in inputs.items())
