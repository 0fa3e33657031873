"""An implementation's graph as lane code."""

import operator
from functools import reduce
from typing import NamedTuple

from approximations.graph import Graph, Node
from approximations.lanes.arithmetic import Arithmetic, ideal, overflowed
from approximations.lanes.program import Builder, Program, Value
from approximations.lanes.rounding import carrier, converted, flushed, rounded
from approximations.lanes.walker import Loader, Walker
from approximations.lowering import constant_overflows
from approximations.operations import OPERATIONS, REDUCTION_STEP


class Computed(NamedTuple):
    """A value, and whether any operation behind it overflowed."""

    value: Value
    overflow: Value


class Rounded:
    """The algebra in which every operation rounds."""

    def __init__(self, builder: Builder, graph: Graph, arithmetic: Arithmetic) -> None:
        self.graph, self._builder, self._arithmetic = graph, builder, arithmetic

    def variable(self, node: Node, value: Value) -> Computed:
        return Computed(value, self._builder.const(False, "bool"))

    def apply(self, node: Node, operands: list[Computed]) -> Computed:
        target, options = node.format, self.graph.options
        if node.op == "constant":
            value = self._builder.const(node.value, carrier(target))  # type: ignore[arg-type]
            return Computed(value, self._builder.const(constant_overflows(node), "bool"))
        values = [operand.value for operand in operands]
        op, can_overflow = REDUCTION_STEP.get(node.op, node.op), False
        if op in ("cast", "store"):
            source = self.graph.nodes[node.args[0]].format
            can_overflow = not target.holds(source)
            unchanged = source.is_integer == target.is_integer and not can_overflow
            saturate = options.saturate and (can_overflow or source == target)
            value = (
                values[0] if unchanged and not saturate else converted(values[0], target, saturate)
            )
        elif op == "divide_by_length" and not target.is_integer:
            value = rounded(values[0].to("f64") / float(values[1].attr), target)
        else:
            op = op.replace("divide_by_length", "div")
            can_overflow = op in OPERATIONS and OPERATIONS[op].can_overflow
            value = self._arithmetic(op, target, values, options)
        flags = [operand.overflow for operand in operands]
        if can_overflow and not target.is_integer:
            flags.append(overflowed(op, target, values, value))
        value = flushed(value, target) if self.graph.flushes(node) else value
        return Computed(value, reduce(operator.or_, flags))

    def pack(self, node: Node, item: Computed) -> list[Value]:
        return list(item)

    def unpack(self, node: Node, values: list[Value]) -> Computed:
        return Computed(*values)


def row_loader(builder: Builder, graphs: list[Graph], names: tuple[str, ...]) -> Loader:
    """Reads variable k of this block's input from the buffer `input{k}`."""
    nodes = {node.name: node for graph in graphs for node in graph.nodes if node.op == "variable"}

    def load(name: str, position: Value | None) -> Value:
        node = nodes[name]
        buffer = builder.buffer(f"input{names.index(name)}", carrier(node.format))
        start = builder.block * (node.length or 1)
        return builder.load(buffer, start if position is None else position + start)

    return load


def trace_program(graph: Graph, arithmetic: Arithmetic = ideal) -> Program:
    """One block per input. Reads `input{k}` in the graph's variable order; writes `node{k}`."""
    builder = Builder()
    load = row_loader(builder, [graph], graph.variables)
    walker = Walker(builder, Rounded(builder, graph, arithmetic), load)
    for index, node in enumerate(graph.nodes):
        with builder.each(node.length or 1) as position:
            at = position + builder.block * (node.length or 1)
            builder.output(f"node{index}", at, walker.element(index, position).value)
    return builder.finish()
