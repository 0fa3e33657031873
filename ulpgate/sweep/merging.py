"""On a GPU, sweeps each cell as one block, so that its statistics are merged on the device.

Only the cells in which the report must point at inputs are swept again, block by block.
"""

import re

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.schema.request import ROLES
from ulpgate.sweep.blocks import bin_numbers
from ulpgate.sweep.grid import Grid
from ulpgate.sweep.runner import CaseRunner
from ulpgate.sweep.statistics import Statistics

_TO_LOCATE = re.compile(
    r"candidate\.(finite\.0|infinite)|undecided|hides_nan|nan_unjudged|near_\w+|deciding_tie.*"
)
_TO_LOCATE_IF_SOME = ("undefined", "excluded")


def swept_by_cell(
    runner: CaseRunner, blocks: Grid, runs: Grid, run_of: Array
) -> list[tuple[Grid, Statistics]]:
    """`runs` are the blocks joined within cells, and `run_of` is each block's run."""
    statistics, spans = runner.run(runs, counted=True)[0], list(runner.case.spans.values())
    is_split = bin_numbers(runs.lows, spans) != bin_numbers(runs.highs, spans)
    for name in statistics.columns:
        if _TO_LOCATE.fullmatch(name) or (name == "differences" and runner.case.request.parity):
            is_split |= statistics[name] > 0
        elif name in _TO_LOCATE_IF_SOME:
            is_split |= statistics[name] % runs.counts > 0
    for role in ROLES:
        is_split[statistics[f"{role}.max_ulp"].argmax()] = True
    whole, finer = np.flatnonzero(~is_split), blocks.take(np.flatnonzero(is_split[run_of]))
    return [(runs.take(whole), statistics.take(whole)), (finer, runner.run(finer)[0])]
