"""The search over rows: hard rows, every family at every level, closer levels where a family
starts to fail, and then variations on the worst rows. A family at one level is a cell.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.inputs.families import (
    FAMILIES,
    MINUS_INFINITY,
    MOSTLY_ZEROS,
    SEEDED,
    ZEROS,
    Cell,
    Draw,
)
from ulpgate.inputs.hard_cases import Space, first_of_each
from ulpgate.inputs.onset import family_reports
from ulpgate.inputs.source import InputSource
from ulpgate.schema import report
from ulpgate.sweep.blocks import Blocks, Columns, Listed
from ulpgate.sweep.refinement import Budget, sweep_batch
from ulpgate.sweep.runner import CaseRunner, Sweep

_CHUNK_VALUES = 1 << 20
_BLOCKS_PER_CHUNK = 8
_NORMALS = 1 << 18
_CLIMBS = 2
_LEADERS = 3
_KEPT_VALUES = 1 << 24  # past it, rows are drawn again whenever they are needed
# Given a variable, and the rows' numbers in their cell.
_Values = Callable[[str, Draw, Array], Array]


@dataclass(frozen=True)
class _Chunk:
    cell: int
    rows: int
    make: Callable[[], Columns]


class RowSearch(InputSource):
    is_exhaustive = False

    def __init__(self, runner: CaseRunner) -> None:
        super().__init__(runner)
        case = self.case
        self._budget = Budget.for_inputs(case.work)
        self._cells: list[Cell] = []
        self._chunks: list[_Chunk] = []
        self._ends = {name: case.dtype.values(span).tolist() for name, span in case.spans.items()}
        self._longest = max(case.lengths.values())
        self._normals = np.random.default_rng(case.request.seed).normal(
            size=_NORMALS + self._longest
        )
        space = Space(case, np.random.default_rng(0))
        self._seeds = {
            name: space.row_seeds(axis, case.lengths.get(name, 1))
            for axis, name in enumerate(case.variables)
        }
        # Which variables are drawn from the family, the rest being ordinary, as weights are.
        self._picks = [case.variables, *((name,) for name in case.variables if case.variables[1:])]
        is_small = case.work * len(case.variables) <= _KEPT_VALUES
        self._fetch = lru_cache(None if is_small else 2)(lambda at: self._chunks[at].make())

    def sweeps(self) -> Iterator[Sweep]:
        count = self.case.sample_count
        reach = max(abs(end) for name in self.case.lengths for end in self._ends[name])
        chunks: list[_Chunk] = []
        for cell, turns in self._hard_cells(reach):
            if (rows := min(turns * len(self._picks), (count + 1) // 2 - _rows(chunks))) > 0:
                chunks += self._drawn([cell], rows)
        cells = [
            Cell(family, level)
            for family in FAMILIES
            for level in family.levels(self.case.dtype, reach, self._longest)
        ]
        left = count - _rows(chunks)
        per_cell = max(1, left * 3 // 4 // len(cells))
        if left < len(cells):
            cells = [cells[at] for at in np.linspace(0, len(cells) - 1, left).astype(int)]
        sweep = self._swept(chunks + self._drawn(cells, per_cell))
        closer = self._closer_levels(sweep)[: (count - _rows(self._chunks)) * 2 // 3 // per_cell]
        if closer:
            sweep = sweep.joined(self._swept(self._drawn(closer, per_cell)))
        # Masked rows that could not be judged are made up for.
        count += int(sweep.statistics["excluded"] @ sweep.blocks.masked) // self.case.width
        for climb in range(_CLIMBS):
            if varied := self._variations(
                sweep, (count - _rows(self._chunks)) // (_CLIMBS - climb)
            ):
                sweep = sweep.joined(self._swept(varied))
        yield sweep

    def extremity(self, blocks: Blocks) -> Array:
        return np.array([cell.extremity for cell in self._cells])[blocks.cells]

    def origin(self, cell: int) -> str:
        rows = self._cells[cell].family.rows_beyond(self.case.least_row_magnitude)
        return f"a {rows.replace('rows', 'row')}"

    def families(self, sweep: Sweep) -> list[report.Family]:
        return family_reports(sweep, self._cells)

    def _hard_cells(self, reach: float) -> Iterator[tuple[Cell, int]]:
        """Each with how many rows it needs for each pick of variables."""
        yield Cell(ZEROS, 0), 1
        if any(map(self._takes_minus_infinity, self.case.variables)):
            yield from ((Cell(MINUS_INFINITY, share), 3) for share in (0.1, 0.5, 0.999))
            yield Cell(MINUS_INFINITY, 1), 1
        yield Cell(MOSTLY_ZEROS, min(1, reach)), 4
        levels = dict.fromkeys(level for seeds in self._seeds.values() for level in seeds)
        for level in levels:
            yield (
                Cell(SEEDED, level),
                max(len(seeds.get(level, ())) for seeds in self._seeds.values()),
            )
        sizes = (
            size for size in (1e-6, 1e-3, 1e3) if self.case.dtype.least_positive < size < reach
        )
        yield from ((Cell(MOSTLY_ZEROS, size), 2) for size in sizes)

    def _takes_minus_infinity(self, name: str) -> bool:
        low = (self.case.request.ranges or {}).get(name, (None, None))[0]
        dtype, is_row = self.case.dtype, name in self.case.lengths
        return low in (None, -math.inf) and is_row and dtype.has_infinity and not dtype.is_integer

    def _in_chunks(self, cell: int, rows: int, values: _Values, salt: int) -> list[_Chunk]:
        step = max(1, _CHUNK_VALUES // self._longest)

        def seeded(numbers: Array) -> Columns:
            random = np.random.default_rng([self.case.request.seed, cell, salt, numbers[0]])
            return {
                name: self._column(name, random, numbers, values) for name in self.case.variables
            }

        parts = (np.arange(start, min(start + step, rows)) for start in range(0, rows, step))
        return [_Chunk(cell, len(numbers), partial(seeded, numbers)) for numbers in parts]

    def _column(
        self, name: str, random: np.random.Generator, numbers: Array, values: _Values
    ) -> Array:
        dtype, shape = self.case.dtype, (len(numbers), self.case.lengths.get(name, 1))
        turns, (low, high) = numbers // len(self._picks), self._ends[name]
        draw = Draw(random, shape, dtype, low, high, turns, self._seeds[name], self._normals)
        drawn = values(name, draw, numbers)
        if is_masked := (masked := drawn == -np.inf).any():
            drawn = np.where(masked, draw.normal(), drawn)
        if dtype.is_integer:
            rows = dtype.round(np.rint(draw.placed(drawn)), True).clip(low, high)
        else:
            rows = draw.placed(drawn).astype(np.float32).astype(dtype.storage, copy=False)
            rows = rows.astype(np.float32, copy=False)
        if is_masked and self._takes_minus_infinity(name):
            rows[masked] = -np.inf
        return np.asarray(rows if name in self.case.lengths else rows[:, 0])

    def _drawn(self, cells: list[Cell], rows: int) -> list[_Chunk]:
        def values(cell: Cell, name: str, draw: Draw, numbers: Array) -> Array:
            is_picked = np.array([name in pick for pick in self._picks])
            if cell.family in FAMILIES:
                # Half of the rows pick every variable, and the cells take turns with the others.
                numbers = (
                    numbers
                    % 2
                    * (1 + (numbers // 2 + cells.index(cell)) % len(self.case.variables))
                )
            chosen = is_picked[numbers % len(is_picked), None]
            drawn = cell.family.draw(draw, cell.level)
            return drawn if chosen.all() else np.where(chosen, drawn, draw.normal())

        chunks = []
        for cell in cells:
            chunks += self._in_chunks(len(self._cells), rows, partial(values, cell), 0)
            self._cells.append(cell)
        return chunks

    def _swept(self, chunks: list[_Chunk]) -> Sweep:
        stretches = [
            (chunk.cell, number, start, min(step, chunk.rows - start))
            for number, chunk in enumerate(chunks, len(self._chunks))
            for step in [math.ceil(chunk.rows / _BLOCKS_PER_CHUNK)]
            for start in range(0, chunk.rows, step)
        ]
        self._chunks += chunks
        cells, *places = np.array(stretches).T
        none = np.zeros((len(cells), 0), np.int64)
        masked = np.array([cell.family == MINUS_INFINITY for cell in self._cells], np.int64)[cells]
        variables, dtype = self.case.variables, self.case.dtype
        blocks = Listed(variables, dtype, cells, none, none, self._fetch, *places, masked=masked)
        return sweep_batch(self.runner, blocks, self._budget)

    def _closer_levels(self, sweep: Sweep) -> list[Cell]:
        """Levels between each passing one and a failing neighbour."""
        failing = (
            np.bincount(sweep.blocks.cells, sweep.comparison().regressions(), len(self._cells)) > 0
        )
        closer: list[list[Cell]] = []
        for at, (cell, after) in enumerate(zip(self._cells, self._cells[1:], strict=False)):
            if (
                cell.family == after.family
                and cell.family in FAMILIES
                and failing[at] != failing[at + 1]
                and cell.family.parameter != "share masked"
            ):
                between = np.geomspace(cell.level, after.level, 5)[[2, 1, 3]]
                closer.append([Cell(cell.family, float(f"{level:.2g}")) for level in between])
        known = set(self._cells)
        in_turns = dict.fromkeys(cell for turn in zip(*closer, strict=True) for cell in turn)
        return [cell for cell in in_turns if cell not in known]

    def _variations(self, sweep: Sweep, rows: int) -> list[_Chunk]:
        """Rows near those that come closest to failing, or fail worst, in their parents' cells."""
        statistics, chunks = sweep.statistics, list[_Chunk]()
        badness = statistics["candidate.max_ulp"] / np.maximum(statistics["baseline.max_ulp"], 1)
        order = np.lexsort((-badness, sweep.comparison().regressions() == 0))
        # A variation of a hard row would be a row of another kind.
        order = order[[self._cells[cell].family in FAMILIES for cell in sweep.blocks.cells[order]]]
        firsts = first_of_each(sweep.blocks.cells[order])
        if not len(leaders := order[firsts[:_LEADERS]]):
            return chunks
        for block, share in zip(
            leaders, np.array_split(np.arange(rows), len(leaders)), strict=True
        ):
            ulps = sweep.inspect(np.array([block]), ["candidate.ulp"])["candidate.ulp"]
            parent = sweep.input_at(block, int(ulps.argmax()) // self.case.width)

            def vary(name: str, draw: Draw, _: Array, parent: Columns = parent) -> Array:
                return _varied(parent[name], draw)

            chunks += self._in_chunks(
                int(sweep.blocks.cells[block]), len(share), vary, len(self._chunks)
            )
        return chunks


def _rows(chunks: list[_Chunk]) -> int:
    return sum(chunk.rows for chunk in chunks)


def _varied(parent: Array, draw: Draw) -> Array:
    """Rescaled a little, nudged by an ULP here and there unless constant, or in another order."""
    random, count = draw.random, draw.shape[0]
    rows = np.broadcast_to(parent.astype(np.float64), draw.shape) * (
        1 + random.uniform(-0.1, 0.1, (count, 1)) * random.integers(2, size=(count, 1))
    )
    rows += (
        draw.dtype.ulp(rows)
        * random.integers(-1, 2, draw.shape)
        * (random.random(draw.shape) < 0.1 * (parent.min() < parent.max() or not parent.ndim))
    )
    rows[::3] = np.roll(rows[::3], random.integers(draw.shape[1]), axis=1)
    return np.asarray(rows.clip(draw.low, draw.high))
