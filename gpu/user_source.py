"""A user's `__device__` function as a graph."""

from approximations.errors import FormulaError
from approximations.formats import Format
from approximations.graph import Graph, Options


def source_graph(
    source: str, variables: tuple[str, ...], dtype: Format, output: Format, options: Options
) -> Graph:
    raise FormulaError("CUDA source is not supported yet")
