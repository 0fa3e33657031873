"""Follows, in the kernel IR, where a candidate's NaN comes from."""

import operator
from functools import reduce
from typing import NamedTuple

from ulpgate.approximations.codegen.implementation import Computed, Rounded
from ulpgate.approximations.codegen.ir import Builder, Value
from ulpgate.approximations.language.graph import Node

# From operands that are numbers, these give NaN only through 0/0, 0*inf, inf - inf or inf/inf.
_ARITHMETIC = ("add", "sub", "mul", "div", "fma")
_POLES_AT_ZERO = ("log", "log2", "log10", "rsqrt")


class Followed(NamedTuple):
    computed: Computed
    is_indeterminate: Value  # it is a NaN that one of those forms gave
    has_finite_inputs: Value


class NanOrigins:
    """An `Algebra` that rounds as `rounded` does."""

    rounds = True

    def __init__(self, builder: Builder, rounded: Rounded, may_be_special: bool) -> None:
        self.graph, self._rounded, self._may_be_special = rounded.graph, rounded, may_be_special
        self._yes, self._no = (builder.const(truth, "bool") for truth in (True, False))

    def variable(self, node: Node, value: Value) -> Followed:
        may_be_special = self._may_be_special and not node.format.is_integer
        is_finite = value.is_finite() if may_be_special else self._yes
        return Followed(self._rounded.variable(node, value), self._no, is_finite)

    def element(self, node: Node, position: Value) -> Followed:
        return Followed(self._rounded.element(node, position), self._no, self._yes)

    def apply(self, node: Node, operands: list[Followed]) -> Followed:
        computed = self._rounded.apply(node, [operand.computed for operand in operands])
        return self._followed(node, node.op, operands, computed)

    def operation(self, node: Node, op: str, operands: list[Followed]) -> Followed:
        computed = self._rounded.operation(node, op, [operand.computed for operand in operands])
        return self._followed(node, op, operands, computed)

    def _followed(
        self, node: Node, op: str, operands: list[Followed], result: Computed
    ) -> Followed:
        is_finite = reduce(operator.and_, [one.has_finite_inputs for one in operands], self._yes)
        if node.format.is_integer or not operands:
            return Followed(result, self._no, is_finite)
        values = [operand.computed.value for operand in operands]
        flags = [operand.is_indeterminate for operand in operands]
        if op == "where":
            is_first = values[0].ne(0)
            flags = [is_first & flags[1], ~is_first & flags[2]]
        elif op in _ARITHMETIC and node.format.has_infinity:
            flags.append(~reduce(operator.or_, [value.is_nan() for value in values]))
        elif op == "div":  # in such a format an overflow is NaN too
            flags.append(values[0].eq(0) & values[1].eq(0))
        elif op in _POLES_AT_ZERO and not node.format.has_infinity:  # NaN for an infinity
            flags.append(values[0].eq(0))
        return Followed(result, reduce(operator.or_, flags) & result.value.is_nan(), is_finite)

    def pack(self, node: Node, item: Followed) -> list[Value]:
        flags = item[1:] if self._may_be_special else item[1:2]
        return [*self._rounded.pack(node, item.computed), *flags]

    def unpack(self, node: Node, values: list[Value]) -> Followed:
        is_finite = values[3] if self._may_be_special else self._yes
        return Followed(self._rounded.unpack(node, values[:2]), values[2], is_finite)
