"""Runs a launch under the race checker, and replays it to see whether a suspect read matters."""

from __future__ import annotations

import ctypes
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import numpy as np

from ulpgate.approximations.codegen import backend
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx import ordering, races
from ulpgate.gpu.ptx.async_copy import MBARRIER
from ulpgate.gpu.ptx.kernel import UnsupportedError
from ulpgate.gpu.ptx.launch import Ending, Fault, Launch
from ulpgate.gpu.ptx.state import FAULTS, cause_code

# Repeated, these bytes are NaN or -1, numbers that win a maximum and a minimum, and zero.
_JUNK = 0xFF, 0x7B, 0xFB, 0x00
_LARGEST_CELL = 16  # bytes
_FIRST_SLOTS, _MOST_SLOTS = 1 << 10, 1 << 23  # of the table of suspects, which stays half empty
_UNDEFINED_CAUSES = [cause_code("unwritten"), cause_code("inactive lane")]


class _Span(NamedTuple):
    """Regions that overlap in the host's memory share their cells."""

    start: int
    end: int
    regions: list[int]


def _spans(launch: Launch) -> list[_Span]:
    spans: list[_Span] = []
    for number, region in sorted(enumerate(launch.regions), key=lambda item: item[1].start):
        end = region.start + region.stride * (launch.threads - 1) + region.size
        if spans and region.start < spans[-1].end:
            spans[-1] = _Span(
                spans[-1].start, max(end, spans[-1].end), [*spans[-1].regions, number]
            )
        elif region.size:
            spans.append(_Span(region.start, end, [number]))
    return spans


def _records(count: int, columns: tuple[str, ...], make: Callable[..., Array] = np.zeros) -> Array:
    """The system gives memory only to the pages that come to be used."""
    return make(count, [(name, np.int64) for name in columns])


class _Pass:
    """One run of some blocks, with the checker's memory."""

    def __init__(self, launch: Launch, needs: dict[int, int], suspects: Array) -> None:
        self.launch, self.suspects, self.table = launch, suspects, launch.table()
        self._histories = histories = _records(2, ordering.HISTORY)  # shared, then global
        self._entries = [_records(races.MAX_ENTRIES, races.ENTRY, np.empty) for _ in histories]
        histories["entries"] = [entries.ctypes.data for entries in self._entries]
        self.table["history"] = histories[1:].ctypes.data
        self.cells: dict[tuple[int, int], Array] = {}  # of global memory, by its start and end
        self._held = []
        for start, end, regions in _spans(launch):
            is_global = launch.regions[regions[0]].space not in ("shared", "local")
            if is_global and needs.keys().isdisjoint(regions):
                continue
            sizes = reduce(or_, [needs.get(number, 0) for number in regions], _LARGEST_CELL)
            shift = (sizes & -sizes).bit_length() - 1
            self._held.append(cells := _records((end - start >> shift) + 1, races.CELL))
            own = {"cells": cells.ctypes.data, "base": start, "shift": shift}
            own |= {} if is_global else {"history": histories.ctypes.data}
            for name, value in own.items():
                self.table[name][regions] = value
            self.cells |= {(start, end): cells} if is_global else {}

    def run(
        self, compiled: backend.Kernel, words: dict[str, int], blocks: range | None = None,
        log: int = 0,
    ) -> Ending:  # fmt: skip
        has_copies = self.launch.translated.has_copies
        tables = {
            "events": _records(ordering.MAX_EVENTS, ordering.EVENT, np.empty),
            "copies": _records(races.MAX_COPIES if has_copies else 0, races.COPY, np.empty),
            "mbarriers": _records(
                self.launch.regions[0].size // 8 + 1 if has_copies else 0, MBARRIER
            ),
            "shared history": self._histories,
            "suspects": self.suspects,
        }
        tables["events"][0] = 0
        words = words | {name: table.ctypes.data for name, table in tables.items()}
        words |= {"is checked": 1, "suspect slots": len(self.suspects), "is logged": log}
        return self.launch.run(compiled, self.table, words, blocks, {"log": log} if log else None)


class CheckedRun:
    """`needs` is kept from launch to launch. It has each region that the kernel writes, with the
    offsets and sizes of its accesses combined by `or`, which tells how large a cell may be."""

    def __init__(
        self, compiled: backend.Kernel, launches: list[Launch], needs: dict[int, int]
    ) -> None:
        """With several launches of one call, each takes some of the blocks."""
        self._compiled, self._launches, self._needs = compiled, launches, needs
        self._originals: list[tuple[Array, Array]] = []  # the watched memory, and a copy

    def run(self) -> int:
        """Gives the steps that it took, and raises `KernelError`."""
        if len(self._launches) > 1 and (steps := self._in_parallel()):
            return steps
        launch, slots = self._launches[0], _FIRST_SLOTS
        while True:
            ((checked, ending),) = self._first_run([launch], slots)
            count, fault = ending.words["suspect count"], ending.fault
            # A wild address or a failed assertion may itself come from a suspect.
            if count and (not fault or fault.cause in ("bounds", "alignment", "stated")):
                fault = self._culprit(checked.suspects, ending) or fault
            del checked  # or an error that is kept would keep the checker's memory
            if fault:
                raise launch.error(fault)
            if 2 * count <= slots:
                return ending.words["steps"]
            if slots == _MOST_SLOTS:
                raise UnsupportedError(
                    f"over {slots // 2:,} reads race or get an undefined value, which is too many "
                    "to see whether any matters"
                )
            slots = min(1 << (2 * count).bit_length(), _MOST_SLOTS)

    def logged(self, size: int) -> Ending:
        return self._first_run(self._launches, _FIRST_SLOTS, size)[0][1]

    def _restore(self) -> None:
        for memory, original in self._originals:
            memory[:] = original

    def _first_run(
        self, launches: list[Launch], slots: int, log: int = 0
    ) -> list[tuple[_Pass, Ending]]:
        """It starts again whenever the checker asks for other cells."""
        ends = np.linspace(0, launches[0].blocks, len(launches) + 1, dtype=np.int64).tolist()
        shares = [range(*pair) for pair in pairwise(ends)]
        while True:
            self._restore()
            self._used = dict(self._needs)
            passes = [_Pass(item, self._used, _records(slots, races.SUSPECT)) for item in launches]
            views = [(ctypes.c_uint8 * (end - at)).from_address(at) for at, end in passes[0].cells]
            self._originals = [(view, view.copy()) for view in map(np.ctypeslib.as_array, views)]
            with ThreadPoolExecutor(len(passes)) as pool:
                others = pool.map(lambda a, b: a.run(self._compiled, {}, b), passes[1:], shares[1:])
                endings = [passes[0].run(self._compiled, {}, shares[0], log), *others]
            if not any(item.fault and item.fault.cause == "finer cells" for item in endings):
                return list(zip(passes, endings, strict=True))
            asked = reduce(or_, [item.table["needs"] for item in passes])
            for number in np.flatnonzero(asked).tolist():
                self._needs[number] = self._needs.get(number, 0) | int(asked[number])

    def _in_parallel(self) -> int:
        """Gives 0 steps unless all is well and no share touched what another one wrote."""
        passes, endings = zip(*self._first_run(self._launches, _FIRST_SLOTS), strict=True)
        if any(ending.fault or ending.words["suspect count"] for ending in endings):
            return 0
        for span in passes[0].cells:
            shares = [item.cells[span] for item in passes]
            touches = sum(
                ((cells["write"] | cells["link"]) != 0).view(np.uint8) for cells in shares
            )
            if (shared := np.flatnonzero(touches > 1)).size and any(
                cells["write"][shared].any() for cells in shares
            ):
                return 0
        return int(sum(ending.words["steps"] for ending in endings))

    def _culprit(self, table: Array, first: Ending) -> Fault | None:
        """The earliest suspect whose value changes the results. One that races comes first."""
        results = [memory.copy() for memory, _ in self._originals]
        found = np.flatnonzero(table["stamp"])
        found = found[np.argsort(table["number"][found])]
        is_undefined = np.isin(table["cause"][found], _UNDEFINED_CAUSES)
        sites = self._launches[0].translated.sites
        is_decisive = np.array([site.is_decisive for site in sites])[
            ordering.site_of(table["stamp"][found])
        ]
        if (certain := found[is_decisive & ~is_undefined]).size:
            return _as_fault(table[certain[0]])

        def matters(suspects: Array, junk: int, is_race: bool) -> bool:
            self._restore()
            table["gets junk"] = 0
            table["gets junk"][suspects] = 1
            words = {"is replay": 1, "junk": junk * 0x01010101}
            words["most steps"] = 2 * first.words["steps"] + (1 << 24)
            ending = _Pass(self._launches[0], self._used, table).run(self._compiled, words)
            pairs = zip(self._originals, results, strict=True)
            is_same = all(np.array_equal(memory, result) for (memory, _), result in pairs)
            branched = is_race and ending.words["steps"] != first.words["steps"]
            return branched or not is_same or ending.fault != first.fault

        for suspects, is_race in ((found[~is_undefined], True), (found[is_undefined], False)):
            for junk in _JUNK if suspects.size else ():
                if matters(suspects, junk, is_race):
                    test = lambda last: matters(suspects[: last + 1], junk, is_race)  # noqa: B023, E731
                    last = bisect_left(range(len(suspects) - 1), True, key=test)
                    return _as_fault(table[suspects[last]])
        for (memory, _), result in zip(self._originals, results, strict=True):
            memory[:] = result
        return None


def _as_fault(record: np.void) -> Fault:
    suspect = dict(zip(races.SUSPECT, record.tolist(), strict=True))
    cause, stamp, other = list(FAULTS)[suspect["cause"] - 1], suspect["stamp"], suspect["other"]
    if cause == "raced read":  # the write came second, so its block is the one that is known
        stamp, other = other, stamp
    site, thread = ordering.site_of(stamp), stamp & ordering.THREAD_MASK
    return Fault(
        cause, site, thread, suspect["block"], suspect["key"] >> 1, other, suspect["block start"]
    )
