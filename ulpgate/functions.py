"""A Python function as candidate or baseline."""

from approximations.formats import Array
from ulpgate.case import Case
from ulpgate.inputs.blocks import Blocks, Columns


def call(case: Case, role: str, inputs: Columns) -> Array:
    """The function's results in the output format's carrier, one row per input."""
    raise NotImplementedError


def given_results(case: Case, shard: Blocks) -> dict[str, Array]:
    """The buffers that stand in for the sides that have no graph."""
    return {}
