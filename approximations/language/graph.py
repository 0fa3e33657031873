"""The graph that a formula becomes: nodes in evaluation order, the last one its result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

from ulpgate.approximations.numbers.compounds import COMPOUNDS
from ulpgate.approximations.numbers.formats import FP32, Format

Order = Literal["pairwise", "sequential", "block"]
BLOCK_WIDTH = 256

REDUCTIONS = frozenset({"sum", "amax", "amin"})
ROW_OPERATIONS = REDUCTIONS | {"mean", "concat", "length", "row"}
ROW_OPERATIONS |= {name for name, row in COMPOUNDS.items() if row.reduces}
# `store` is the implicit last conversion, and `broadcast` repeats a scalar along a row.
CONVERSIONS = frozenset({"cast", "store", "broadcast"})


@dataclass(frozen=True)
class Node:
    """One operation. `op` names a row of the operation table or one of the following.

    `variable`, `literal` and `pi` are leaves as parsed; lowering folds the last two into `constant`
    leaves, whose `value` is rounded and whose `source` is the exact expression. A `row` is a leaf
    of constant `elements`. `cast` converts to the format in `name`, or to the request's. `bitcast`
    reads the same bits as that format, or as an unsigned integer. `table` takes an index and then
    the entries.

    Lowering leaves none of these: a compound function, `mean`, `type_as(a, b)`, `length(row)`,
    `triton_cast`, which is `type_as` that clamps, and `info`, which is the fact in `name` about its
    operand's format. `text` is only a label.
    """

    op: str
    args: tuple[int, ...] = ()
    text: str = ""
    position: tuple[int, int] | None = field(default=None, compare=False)
    name: str = ""
    value: Fraction | float = 0
    has_point: bool = False  # a literal that was written as a float, as 255.0 is
    source: Graph | None = None
    elements: tuple[float, ...] = field(default=(), hash=False, repr=False)
    format: Format = FP32
    length: int = 0  # 0 for a scalar
    # In an exact comparison, a NaN that stems from an input compares as IEEE 754 says. Where it
    # could be a value that does not exist, such as 1/0, the comparison has no value either.
    nan_is_unordered: bool = False


@dataclass(frozen=True)
class Options:
    compute: Format | None = None
    ftz: bool = False
    contract: bool = False
    order: Order = "pairwise"
    saturate: bool = False
    fast_math: bool = False
    arithmetic: Literal["ieee", "torch"] = "ieee"


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    options: Options = Options()

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.nodes if node.op == "variable"))

    @property
    def uses_rows(self) -> bool:
        return any(node.op in ROW_OPERATIONS for node in self.nodes)

    def flushes(self, node: Node) -> bool:
        """Whether this node's subnormal results become zero."""
        arithmetic = node.op not in ("variable", "store") and not node.format.is_integer
        return self.options.ftz and arithmetic


class GraphBuilder:
    """Collects nodes; `finish` keeps those that the result needs."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)

    def add(self, node: Node, **changes: Any) -> int:
        self.nodes.append(replace(node, **changes) if changes else node)
        return len(self.nodes) - 1

    def within(self, root: int) -> list[int]:
        """The nodes that one needs, itself included, operands first."""
        found, waiting = {root}, [root]
        while waiting:
            fresh = set(self.nodes[waiting.pop()].args) - found
            found |= fresh
            waiting += fresh
        return sorted(found)

    def finish(self, result: int, options: Options | None = None) -> Graph:
        numbers = {old: new for new, old in enumerate(self.within(result))}
        kept = (self.nodes[old] for old in numbers)
        nodes = tuple(replace(node, args=tuple(numbers[arg] for arg in node.args)) for node in kept)
        return Graph(nodes, options or Options())
