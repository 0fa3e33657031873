"""Every input in the ranges."""

from collections.abc import Iterator

from ulpgate.inputs.source import InputSource
from ulpgate.sweep.grid import grid_batches
from ulpgate.sweep.refinement import Budget, sweep_batch
from ulpgate.sweep.runner import Sweep


class AllInputs(InputSource):
    is_exhaustive = True

    def sweeps(self) -> Iterator[Sweep]:
        case, budget = self.case, Budget.for_inputs(self.case.work)
        spans = {name: case.spans[name] for name in self.runner.spec.variables}
        cuts = {name: case.everyday_cuts(name) for name in spans if not case.dtype.is_integer}
        for grid in grid_batches(spans, case.dtype, cuts):
            yield sweep_batch(self.runner, grid, budget)
