"""One check for every kind of code: an input must fare alike at each size and in each place.

A user means one call on all inputs, of any count. A sweep needs many calls, and looks at single
inputs again. So probes are run at ragged sizes, in every position, and beside other neighbours.
A fault there gets no verdict. A place where other code runs is a tail, and is swept too.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.candidates.batches import (
    Adapter,
    Batches,
    CodeError,
    LackingError,
    LaunchError,
    RefusalError,
    Tail,
    hashes,
    taken,
)
from ulpgate.candidates.planned import Interface
from ulpgate.inputs.hard_cases import Space
from ulpgate.programs.device import SimulatedGpu
from ulpgate.sweep.blocks import Columns, size_of
from ulpgate.sweep.case import Case

MOST_VALUES = 1 << 18  # in a call of a sweep
_HARD = 320  # scalars, as far as the halves in the order of hard cases
# At these sizes each hard probe takes each position. The first makes the cheapest tail to sweep.
_THOROUGH_SIZES = (15, 1, 127)
_OTHER_SIZES, _ROW_COUNTS = (2, 3, 8, 48, 1000), (1, 2, 3, 7, 33)
_CLASSIFIED = 8  # probes that tell the positions of one size apart
_MOST_TAILS, _MOST_ROW_TAILS = 6, 2
# What the sweep of a tail may cost, in calls and in values.
_TAIL_BUDGET, _CHEAP_TAIL_BUDGET = (1 << 13, 1 << 23), (1 << 32, 1 << 34)


class Conformance(NamedTuple):
    body: Batches
    tails: list[Tail]  # the furthest from the body first
    has_more_tails: bool  # than are swept
    refused: list[int]  # sizes


def usual_sizes(adapter: Adapter, interface: Interface, multiple: int, own: int) -> list[int]:
    """Those to sweep in, the best first. Code that asserts its size may take only a later one."""
    others = (64, own, 1) if interface.lengths else (1 << 14, 1024, 64, own, 1)
    return [*dict.fromkeys(math.lcm(size, multiple) for size in (adapter.unit, *others))]


def conformance(
    adapter: Adapter, case: Case, gpu: SimulatedGpu, multiple: int, is_judged: bool
) -> Conformance:
    """Raises `CodeError`. Code that is not itself judged, as a baseline, needs only a body."""
    check = _Check(adapter, case, gpu, multiple)
    sizes = check.ragged_sizes() if is_judged and adapter.is_told_size else []
    refused = [size for size in dict.fromkeys([*sizes, check.own]) if not check.takes(size)]
    tails = [tail for _, tail in sorted(check.tails, key=lambda pair: -pair[0]) if is_judged]
    most = _MOST_ROW_TAILS if case.lengths else _MOST_TAILS
    body = check.body
    if gpu.record.launches and not tails and multiple in set(sizes) - set(refused):
        # Blame follows a launch step by step, so it needs a small one.
        body = replace(body, sizes=tuple(sorted({multiple, *body.sizes})))
    return Conformance(body, list(map(check.budgeted, tails[:most])), len(tails) > most, refused)


class _Check:
    def __init__(self, adapter: Adapter, case: Case, gpu: SimulatedGpu, multiple: int) -> None:
        self.adapter, self.case, self.multiple = adapter, case, multiple
        self.interface = interface = Interface.of(case)
        self.random, self.probes = np.random.default_rng(0), _probes(adapter, case, interface)
        self.count = size_of(self.probes)
        self.tails: list[tuple[float, Tail]] = []  # each with how far it is from the body
        # The case's own size, less whole calls where that is large.
        size, most = case.work // interface.length, max(MOST_VALUES // interface.length, 1)
        if case.points is not None:
            size = case.points[name := case.variables[0]].size // case.lengths.get(name, 1)
        elif case.lengths:
            size = case.sample_count
        self.inputs, size = size, size if size <= most else adapter.unit + size % adapter.unit
        self.own = size + -size % multiple
        self._find_body(gpu)

    def _cycled(self, size: int) -> Columns:
        return taken(self.probes, np.arange(size) % self.count)

    @contextmanager
    def _at(self, size: int) -> Iterator[None]:
        try:
            yield
        except LackingError:
            raise
        except CodeError as error:
            length = self.interface.length
            sizes = f"n = {length:,} and rows" if self.case.lengths else "count"
            is_ragged = size % self.adapter.unit and type(error) is CodeError
            advice = ". If such a size never comes, set `multiple_of`" if is_ragged else ""
            if self.adapter.is_told_size or (size == self.own and size % self.adapter.unit):
                error.args = (f"with {sizes} = {size:,}, {error}{advice}",)
            raise

    def _doubt(self, size: int) -> None:
        """Results must not change from one call to the next, nor with what memory held before."""
        inputs = self._cycled(size)
        if self._unlike(self.body.once(inputs, size), self.body.once(inputs, size)).any():
            raise CodeError(
                "it gave two results for one input; it must be repeatable (for dropout, call "
                ".eval() on the module)"
            )
        self.body.calls(inputs, size, is_doubted=True)

    def _find_body(self, gpu: SimulatedGpu) -> None:
        """Code that is not told its size may fail at any but the case's own."""
        adapter, failures = self.adapter, list[CodeError]()
        passed_over = (RefusalError, LaunchError) if adapter.is_told_size else CodeError
        for size in usual_sizes(adapter, self.interface, self.multiple, self.own):
            self.body = Batches(adapter, gpu, (size,))
            try:
                with self._at(size):
                    self._doubt(size)
                    self.usual = self.body.run(self.probes)
                break
            except passed_over as failure:
                failures.append(failure)
        else:
            raise failures[0]
        chosen = self._shuffled(size, calls=2)
        results = self.body.calls(taken(self.probes, chosen), size)
        for at in np.flatnonzero(self._unlike(results, self.usual[chosen]))[:1]:
            raise self._dependence(int(chosen[at]))
        # A sweep puts like beside like, and a witness is run again among copies of itself.
        for probe in {*range(self.count)[:32], *self.random.permutation(self.count)[:8].tolist()}:
            if self._unlike(self._copies(probe, size), self.usual[[probe] * size]).any():
                raise self._dependence(int(probe))
        if (most := adapter.most // size * size) > size:
            with suppress(CodeError):
                chosen = self._shuffled(most, calls=1)
                results = self.body.calls(taken(self.probes, chosen), most)
                if not self._unlike(results, self.usual[chosen]).any():
                    self.body = replace(self.body, sizes=(size, most))

    def _shuffled(self, size: int, calls: int) -> Array:
        """Whole calls that hold each probe; each hard one in 16 places, where calls are long."""
        hard = np.arange(min(self.count, _HARD)).repeat(1 if self.case.lengths else 16)
        count = max(size * calls, len(hard) + self.count)
        others = self.random.integers(self.count, size=count + -count % size - len(hard))
        return np.concatenate([hard, others])

    def _copies(self, probe: int, size: int) -> Array:
        return self.body.calls(taken(self.probes, np.full(size, probe)), size)

    def ragged_sizes(self) -> list[int]:
        unit = max(self.body.sizes[0] // self.multiple, 1)
        large = min(8 * MOST_VALUES // self.interface.length, 4099) | 1
        counts = [*_ROW_COUNTS] if self.case.lengths else [*_THOROUGH_SIZES, *_OTHER_SIZES]
        counts += [unit - 1, unit + 1]
        counts += [(large if self.case.lengths else MOST_VALUES + 77) // self.multiple]
        sizes = [count * self.multiple for count in counts] + [self.adapter.most]
        limit = max(8 * MOST_VALUES // self.interface.length, 3 * self.multiple) + 1
        return [size for size in sizes if 0 < size <= limit and not size % self.multiple]

    def takes(self, size: int) -> bool:
        """Whether it does not refuse that size. Any tails of it are noted."""
        if size in self.body.sizes:
            return True
        try:
            with self._at(size):
                self._find_tails(size)
        except LaunchError:
            if size <= self.own:
                raise
            return False
        except RefusalError:
            return False
        return True

    def _find_tails(self, size: int) -> None:
        values = size * self.interface.length
        affordable = max(1, 8 * MOST_VALUES // values)
        if size // self.multiple in _THOROUGH_SIZES or self.case.lengths:
            calls = min(
                self.count, affordable, self.count if self.adapter.calls_are_cheap else _HARD
            )
            chosen = (
                (np.arange(calls)[:, None] + np.arange(size)).ravel() % max(calls, 2) % self.count
            )
        else:
            chosen = self.random.integers(self.count, size=size * min(32, affordable // 4 + 1))
        self.body.calls(self._cycled(size), size, is_doubted=True)
        results = self.body.calls(taken(self.probes, chosen), size)
        places = np.flatnonzero(self._unlike(results, self.usual[chosen]))
        for _, tail in self.tails if len(places) else ():
            probes, order = np.unique(chosen[places], return_inverse=True)
            known = self.body.in_tail(taken(self.probes, probes), tail)[order]
            if not len(places := places[self._unlike(results[places], known)]):
                break
        if len(places):
            self._classify(size, chosen[places], places % size, results[places])

    def _classify(self, size: int, probes: Array, positions: Array, results: Array) -> None:
        """Among copies of itself, an input can only get results that are its own."""
        distances = _distances(results, self.usual[probes])
        order = np.argsort(-distances, kind="stable")
        few = order[np.sort(np.unique(probes[order], return_index=True)[1])[:_CLASSIFIED]]
        own = np.stack([self._copies(probes[at], size) for at in few], axis=1)
        for slot, at in enumerate(few):
            if self._unlike(own[positions[at], slot : slot + 1], results[at : at + 1]).any():
                raise self._dependence(int(probes[at]))
        signatures = np.ascontiguousarray(self._canonical(own).reshape(size, -1))
        kinds = np.unique(signatures.view(f"V{signatures[0].nbytes}")[:, 0], return_inverse=True)[1]
        for kind in dict.fromkeys(kinds[positions[few]].tolist()):
            there = kinds[positions] == kind
            known = hashes(taken(self.probes, np.unique(probes[there])))
            tail = Tail(size, np.flatnonzero(kinds == kind), known)
            self.tails.append((float(distances[there].max()), tail))

    def budgeted(self, tail: Tail) -> Tail:
        most_calls, most_values = (
            _CHEAP_TAIL_BUDGET if self.adapter.calls_are_cheap else _TAIL_BUDGET
        )
        calls = self.inputs / len(tail.positions)
        values = calls * tail.size * self.interface.length
        return tail._replace(period=math.ceil(max(calls / most_calls, values / most_values)))

    @np.errstate(all="ignore")
    def _canonical(self, results: Array) -> Array:
        """One NaN, and one zero unless its sign is judged."""
        if results.dtype.kind in "iu":
            return results
        wide = results.astype(np.float64)
        return np.where(wide != wide, np.nan, wide if self.case.request.parity else wide + 0.0)

    def _unlike(self, first: Array, second: Array) -> Array:
        """For each input."""
        codes = [self._canonical(results) for results in (first, second)]
        bits = [values.view(f"u{values.itemsize}") for values in codes]
        return np.asarray((bits[0] != bits[1]).any(axis=1))

    def _dependence(self, probe: int) -> CodeError:
        case = self.case
        if not case.lengths:
            place = ", ".join(f"{name} = {values[probe]:g}" for name, values in self.probes.items())
            return CodeError(
                f"at {place}, an input's result depends on its place or on its neighbours; it must "
                "be elementwise unless `length` makes its inputs rows. `ulpgate compare` judges "
                "programs over whole tensors"
            )
        advice = "it must be independent of the other rows, and reduce only the last axis"
        if case.variables[1:]:
            weight = f'"{case.variables[0]}[0]" in `launch.args`'
            advice += f". Give shared weights a lone row of `points`, or a kernel {weight}"
        return CodeError(
            f"a row's results depend on the other rows: {advice}. `ulpgate compare` judges "
            "programs over whole tensors"
        )


def _probes(adapter: Adapter, case: Case, interface: Interface) -> Columns:
    """Zeros, ties, range ends and their like come first; for rows, two that are constant."""
    count = 14 if case.lengths else 1 << 16 if adapter.calls_are_cheap else 1 << 12
    probes = interface.sample(count)
    if case.points is None:
        space = Space(case, np.random.default_rng(0))
        hard = space.columns(space.combinations(2 if case.lengths else _HARD))
        hard |= {name: hard[name][:, None].repeat(size, 1) for name, size in case.lengths.items()}
        probes = {name: np.concatenate([hard[name], probes[name]]) for name in probes}
    for name in adapter.shared:
        probes[name] = interface.sample(1, everyday_share=1)[name][[0] * len(probes[name])]
    return probes


@np.errstate(all="ignore")
def _distances(results: Array, usual: Array) -> Array:
    """Each input's largest difference, relative to its largest result."""
    results, usual = results.astype(np.float64), usual.astype(np.float64)
    is_same = (results == usual) | ((results != results) & (usual != usual))
    gaps = np.where(is_same, 0, np.nan_to_num(np.abs(results - usual), nan=np.inf, posinf=np.inf))
    sizes = np.abs(usual).max(axis=1, where=np.isfinite(usual), initial=0)
    return np.asarray(np.nan_to_num(gaps.max(axis=1) / sizes, posinf=np.inf))
