"""Code as a function of scalars or rows, and the calls in which a sweep's inputs reach it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import KernelError, UnsupportedError
from ulpgate.programs.blame import last_store
from ulpgate.programs.device import FILLERS, SimulatedGpu, quoted
from ulpgate.sweep.blocks import Columns, rows_agree, size_of


class CodeError(Exception):
    """Code did something that leaves no verdict. The message is a clause."""

    def __init__(self, cause: str, line: int | None = None, field: str = "") -> None:
        super().__init__(cause)
        self.line, self.field = line, field  # the field is one inside the side's own


class RefusalError(CodeError):
    """Code raised or asserted on the host, as it may at a size that it does not take."""


class LaunchError(CodeError):
    """CUDA would not start the kernel."""


class LackingError(CodeError):
    """The code may be sound, but the simulator lacks something that it uses."""


class Adapter(ABC):
    """One way to call a program on scalars or rows. Each kind of code has a subclass."""

    name: str
    notes: tuple[str, ...] = ()
    unit: int = 1  # inputs in a call that no loop or block is likely to leave a tail of
    most: int = 1  # inputs in a call of a long sweep
    is_told_size = True
    shared: Collection[str] = ()  # variables of which a call has one row for all its inputs
    is_thread_safe = False
    calls_are_cheap = False
    # Each is judged too: the same code in its other lanes, and on a real device.
    other_lanes: Sequence["Adapter"] = ()
    on_device: "Adapter | None" = None

    @abstractmethod
    def run(self, inputs: Columns, size: int, gpu: SimulatedGpu) -> Array:
        """A row of results for each input, from calls on `size` of them at a time.

        Each byte that the code may read before anything writes it starts as `gpu.filler`. Raises
        `CodeError` or `KernelError`.
        """


class Tail(NamedTuple):
    """Some places in a call of one size, where other code runs than in a sweep's calls."""

    size: int
    positions: Array
    known: Array  # the hashes of inputs that fare otherwise there
    period: int = 1  # one other input in so many runs there, by its hash


def taken(inputs: Columns, chosen: Array | slice) -> Columns:
    return {name: values[chosen] for name, values in inputs.items()}


def hashes(inputs: Columns) -> Array:
    """Of each input's values, so that it is treated alike wherever it stands."""
    columns = (values.astype(np.float32).reshape(len(values), -1) for values in inputs.values())
    codes = sum(values.view(np.uint32).sum(axis=1, dtype=np.uint64) for values in columns)
    return np.asarray(codes * 0x9E3779B97F4A7C15 >> 24)


def _bits(results: Array) -> Array:
    return results.view(f"u{results.itemsize}")


@dataclass(frozen=True)
class Batches:
    """Calls have one of `sizes`, in which an input is known to get the same results."""

    adapter: Adapter
    gpu: SimulatedGpu
    sizes: tuple[int, ...]  # ascending
    tail: Tail | None = None

    def once(self, inputs: Columns, size: int, filler: int = FILLERS[0]) -> Array:
        try:
            return self.adapter.run(inputs, size, replace(self.gpu, filler=filler))
        except KernelError as error:
            kind = LackingError if isinstance(error, UnsupportedError) else CodeError
            raise kind(str(error), error.location.line if error.location else None) from None

    def calls(self, inputs: Columns, size: int, is_doubted: bool = False) -> Array:
        """A true result may have the filler's bits, but not those of another filler too."""
        results = self.once(inputs, size)
        blank = 256**results.itemsize - 1
        if is_doubted or _bits(results).max() == blank:
            for filler in FILLERS[1 : None if is_doubted else 2]:
                unlike = np.flatnonzero(_bits(results) != _bits(self.once(inputs, size, filler)))
                if len(unlike):
                    count = size * results.shape[1]
                    is_blank = _bits(results).flat[unlike[0]] == blank
                    raise self._unwritten(f"result {unlike[0] % count:,} of {count:,}", is_blank)
        return results

    def _unwritten(self, result: str, is_blank: bool) -> CodeError:
        cause = f"{result} is left unwritten, or is read before it is written"
        if not is_blank:
            cause = f"{result} depends on memory that is read before it is written"
        if not (store := last_store(record := self.gpu.record)):
            return CodeError(f"{cause}, or the code read past the end of its input")
        line = f"{store}: `{quoted(store, record.lines)}`"
        return CodeError(f"{cause}; the last store is at {line}", store.line)

    def run(self, inputs: Columns) -> Array:
        """A row of results for each input."""
        if not rows_agree(inputs, self.adapter.shared):
            each = (taken(inputs, slice(at, at + 1)) for at in range(size_of(inputs)))
            return np.concatenate(list(map(self.run, each)))
        if not self.tail:
            return self._in_body(inputs)
        if self.tail.period == 1:
            return self.in_tail(inputs, self.tail)
        results, codes = self._in_body(inputs), hashes(inputs)
        chosen = np.flatnonzero((codes % self.tail.period == 0) | np.isin(codes, self.tail.known))
        if len(chosen):
            results[chosen] = self.in_tail(taken(inputs, chosen), self.tail)
        return results

    def _in_body(self, inputs: Columns) -> Array:
        count, most = size_of(inputs), self.sizes[-1]
        bulk = count - count % most
        parts = [self.calls(taken(inputs, slice(bulk)), most)] if bulk else []
        if rest := count - bulk:
            size = self.sizes[0] if rest <= self.sizes[0] else self.sizes[-2:][0]
            padded = bulk + np.arange(rest + -rest % size) % rest
            parts.append(self.calls(taken(inputs, padded), size)[:rest])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def in_tail(self, inputs: Columns, tail: Tail) -> Array:
        count, room = size_of(inputs), len(tail.positions)
        groups = np.minimum(np.arange(count + -count % room), count - 1).reshape(-1, room)
        chosen = groups[:, :1].repeat(tail.size, axis=1)
        chosen[:, tail.positions] = groups
        results = self.calls(taken(inputs, chosen.ravel()), tail.size)
        placed = results.reshape(len(groups), tail.size, -1)[:, tail.positions]
        return np.asarray(placed.reshape(groups.size, -1)[:count])

    def alone(self, inputs: Columns) -> tuple[Columns, int]:
        """One call that holds a single input as `run` would, and its position there."""
        size, position = self.sizes[0], 0
        if (tail := self.tail) and (
            (code := hashes(inputs)[0]) % tail.period == 0 or code in tail.known
        ):
            size, position = tail.size, int(tail.positions[0])
        return taken(inputs, np.zeros(size, int)), position
