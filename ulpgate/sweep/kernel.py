"""Assembles the kernel that makes a case's inputs, runs both sides and scores them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ulpgate.approximations.codegen import elementary
from ulpgate.approximations.codegen.arithmetic import Arithmetic
from ulpgate.approximations.codegen.implementation import Computed, Rounded
from ulpgate.approximations.codegen.ir import Builder, Program, Type, Value
from ulpgate.approximations.codegen.rounding import carrier, decoded
from ulpgate.approximations.codegen.walker import Loader, Walker
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Format
from ulpgate.reference import balls
from ulpgate.reference.balls import Ball
from ulpgate.reference.bounded import Bounded
from ulpgate.reference.taylor import PIECE_WIDTH
from ulpgate.schema.request import ROLES
from ulpgate.sweep.expected import Expected, is_far, is_tight
from ulpgate.sweep.integer_scoring import IntegerScorer
from ulpgate.sweep.nan_origins import Followed, NanOrigins
from ulpgate.sweep.scoring import Scorer, ScoringOptions
from ulpgate.sweep.statistics import NAN_FLAGS

# Of a precondition only the sign is read, and an exponential scale does not change that.
_FOR_SCORING: dict[str, Callable[[Ball], Ball]] = {
    "reference": balls.unscaled,
    "scale": balls.plain,
    "precondition": lambda ball: balls.without_tail(ball.mantissa),
}
EXACT_FORMULAS = tuple(_FOR_SCORING)
Layout = Literal["grid", "listed", "rows"]
Part = Literal["whole", "statistics", "values"]


@dataclass(frozen=True)
class NanRule:
    """How to judge the candidate's NaN where the reference has no value."""

    graph: Graph  # the candidate's, or one that stands for its code
    # When it is a regression: never, from finite inputs through 0/0 or its like, from finite
    # inputs through anything, or always.
    regresses: Literal["never", "indeterminate", "finite", "always"]


@dataclass(frozen=True)
class KernelSpec:
    """Everything that decides a kernel. A graph that is None is read from a buffer instead.

    The `blocks` buffer has a row for each block, which starts with its first output's place.
    A `grid` row goes on with each variable's first ordinal and count, the vectorised one last.
    Any other goes on with its count of inputs, which are in `input{k}`, and whether it is masked.

    A `whole` kernel gives statistics and any outputs that are asked for. A `statistics` one has no
    outputs, and so runs faster. A `values` one writes the `given.*` buffers that `scorer()` reads:
    it compiles quickly, and one scorer serves every formula.
    """

    layout: Layout
    dtype: Format
    variables: tuple[str, ...]
    lengths: tuple[int, ...]
    width: int  # output elements per input
    implementations: tuple[Graph | None, ...]
    exact: tuple[tuple[str, Graph | None], ...]  # named as in EXACT_FORMULAS
    scoring: ScoringOptions
    long_running: bool = False
    is_brief: bool = False
    part: Part = "whole"
    inputs_in_fp64: bool = False
    nan_rule: NanRule | None = None

    def scorer(self) -> "KernelSpec":
        """The kernel that scores given results against given exact values."""
        results = (None,) * len(self.implementations)
        exact = tuple((name, None) for name, _ in self.exact)
        return KernelSpec("listed", self.scoring.output, (), (), 1, results, exact, self.scoring)

    def given_buffers(self) -> dict[str, Type]:
        """What `scorer()` reads."""
        buffers: dict[str, Type] = {f"given.{name}": "bool" for name in NAN_FLAGS}
        for role in ROLES[: len(self.implementations)]:
            buffers[f"given.{role}"] = carrier(self.scoring.output)
            buffers[f"given.{role}.overflowed"] = "bool"
        return buffers | {f"given.{name}.{at}": "f64" for name, _ in self.exact for at in range(3)}


def build(spec: KernelSpec, arithmetic: Arithmetic) -> Program:
    assembler = _Assembler(spec, arithmetic)
    {"grid": assembler.grid, "listed": assembler.listed, "rows": assembler.rows}[spec.layout]()
    return replace(assembler.builder.finish(), is_brief=spec.is_brief)


class _Assembler:
    def __init__(self, spec: KernelSpec, arithmetic: Arithmetic) -> None:
        self.spec, self.arithmetic, self.builder = spec, arithmetic, Builder()
        columns = 1 + (2 * len(spec.variables) if spec.layout == "grid" else 2)
        self.first, *self.shape = self.block_row("blocks", "i64", columns)

    def block_row(self, name: str, type: Literal["i64", "f64"], columns: int) -> list[Value]:
        table, start = self.builder.buffer(name, type), self.builder.block * columns
        return [self.builder.load(table, start + column) for column in range(columns)]

    def grid(self) -> None:
        builder, spec = self.builder, self.spec
        starts, counts = self.shape[::2], self.shape[1::2]
        piece = self.block_row("pieces", "f64", PIECE_WIDTH) if len(starts) == 1 else []
        with builder.repeat(math.prod(counts[:-1], start=builder.const(1, "i64"))) as outer:
            values, rest = {}, outer
            for axis in reversed(range(len(starts) - 1)):
                values[spec.variables[axis]] = decoded(
                    starts[axis] + rest % counts[axis], spec.dtype
                )
                rest = rest / counts[axis]
            first = self.first + outer * counts[-1]
            self.hoist(values)
            with builder.each(counts[-1]) as index:
                values[spec.variables[-1]] = decoded(index + starts[-1], spec.dtype)
                self.score(lambda name, _: values[name], piece)(index + first, None)

    def hoist(self, known: dict[str, Value]) -> None:
        """Emits what needs only the outer variables, so that the inner loop finds it built."""
        for graph in filter(None, self.spec.implementations):
            domain, values = Rounded(self.builder, graph, self.arithmetic, True), {}
            for index, node in enumerate(graph.nodes):
                if node.op == "variable" and node.name in known:
                    values[index] = domain.variable(node, known[node.name])
                elif node.op != "variable" and all(arg in values for arg in node.args):
                    values[index] = domain.apply(node, [values[arg] for arg in node.args])

    def listed(self) -> None:
        with self.builder.each(self.shape[0]) as index:
            at = index + self.first
            self.score(lambda name, _: self.read(name, at), [])(at, None)

    def rows(self) -> None:
        spec = self.spec
        with self.builder.repeat(self.shape[0]) as index:
            row = self.first / spec.width + index

            def load(name: str, position: Value | None) -> Value:
                start = row * (spec.lengths[spec.variables.index(name)] or 1)
                return self.read(name, start if position is None else position + start)

            score = self.score(load, [])
            with self.builder.each(spec.width) as position:
                score(position + row * spec.width, position)

    def read(self, name: str, at: Value) -> Value:
        kind = "f64" if self.spec.inputs_in_fp64 else carrier(self.spec.dtype)
        buffer = self.builder.buffer(f"input{self.spec.variables.index(name)}", kind)
        return self.builder.load(buffer, at)

    def score(self, load: Loader, piece: list[Value]) -> Callable[[Value, Value | None], None]:
        """Emits what an input's elements share, and returns what emits the rest for one."""
        builder, spec = self.builder, self.spec
        rounded = partial(
            Rounded, builder, arithmetic=self.arithmetic, finite_inputs=spec.layout == "grid"
        )
        graphs, origins = list(spec.implementations), None
        if rule := spec.nan_rule:
            minds_inputs = rule.regresses in ("indeterminate", "finite") and spec.layout != "grid"
            domain = NanOrigins(builder, rounded(rule.graph), minds_inputs)
            origins, graphs[0] = Walker(builder, domain, load), None
        results = [Walker(builder, rounded(graph), load) if graph else None for graph in graphs]
        in_tiers = spec.layout == "grid" and not spec.scoring.output.is_integer
        exact = {
            name: self.in_balls(graph, load, True)
            for name, graph in spec.exact
            if graph and not (in_tiers and name == "reference")
        }

        def one_element(at: Value, position: Value | None) -> None:
            computed = {
                role: walker.result(position)
                for role, walker in zip(ROLES, results, strict=False)
                if walker
            }
            followed = origins.result(position) if origins else None
            if followed and spec.implementations[0]:
                computed["candidate"] = followed.computed
            expected, tight, flags = dict[str, Ball](), None, self.nan_flags(followed, at)
            for name, graph in spec.exact:
                if name in exact:
                    expected[name] = _FOR_SCORING[name](exact[name].result(position))
                elif graph:
                    expected[name], tight = self.tiered(graph, load, piece)
                else:
                    expected[name] = self.given_ball(name, at)
            if spec.part == "values":
                self.write_values(at, computed, expected, flags)
                return
            sides = [
                computed.get(role) or self.given_result(role, at) for role in ROLES[: len(results)]
            ]
            is_masked = self.shape[1].ne(0) if spec.scoring.has_rows else None
            kind = IntegerScorer if spec.scoring.output.is_integer else Scorer
            scorer = kind(builder, spec.scoring, at if spec.part == "whole" else None, sides)
            scorer.score(Expected(**expected, tight=tight, is_masked=is_masked, nan_flags=flags))

        return one_element

    def nan_flags(self, followed: Followed | None, at: Value) -> dict[str, Value]:
        builder, rule = self.builder, self.spec.nan_rule
        if not self.spec.variables:  # a scorer
            buffers = {name: builder.buffer(f"given.{name}", "bool") for name in NAN_FLAGS}
            return {name: builder.load(buffer, at) for name, buffer in buffers.items()}
        if not followed or not rule:
            return {}
        regresses = {
            "never": builder.const(False, "bool"),
            "indeterminate": followed.has_finite_inputs & followed.is_indeterminate,
            "finite": followed.has_finite_inputs,
            "always": builder.const(True, "bool"),
        }[rule.regresses]
        return {"is_indeterminate": followed.is_indeterminate, "nan_regresses": regresses}

    def write_values(
        self, at: Value, sides: dict[str, Computed], exact: dict[str, Ball], flags: dict[str, Value]
    ) -> None:
        """What is known to be zero is left out."""
        values = dict(flags)
        for role, result in sides.items():
            values |= {role: result.value, f"{role}.overflowed": result.overflow}
        for name, ball in exact.items():
            parts = enumerate((ball.value, ball.low_part, ball.error))
            values |= {f"{name}.{part}": value for part, value in parts}
        for name, value in values.items():
            if not value.holds(0) or math.copysign(1, value.attr) < 0:
                buffer = self.builder.buffer(f"given.{name}", value.type, "output")
                self.builder.store(buffer, at, value)

    def in_balls(self, graph: Graph, load: Loader, double_double: bool) -> Walker[Ball]:
        finite_inputs = self.spec.layout == "grid"
        return Walker(
            self.builder, Bounded(self.builder, graph, double_double, finite_inputs), load
        )

    def tiered(self, graph: Graph, load: Loader, piece: list[Value]) -> tuple[Ball, Value]:
        """The block's polynomial, or else doubles, and double-doubles where those fall short."""
        builder, output = self.builder, self.spec.scoring.output

        def tier(double_double: bool) -> list[Value]:
            ball = balls.unscaled(self.in_balls(graph, load, double_double).result())
            flat = balls.without_tail(ball)
            # A long sweep carries no second double, which costs time and rarely tells anything.
            ball = flat if self.spec.long_running else ball
            return [ball.value, ball.error, is_tight(flat, output), ball.low_part]

        def tiers() -> list[Value]:
            tolerance = self.spec.scoring.tolerances[0]
            # Under a tolerance below half an ULP ties matter, and double-doubles can show them.
            is_fine = (
                tolerance.ulp < 0.5
                and tolerance.rtol < 2.0**-output.precision
                and not tolerance.atol
            )
            if is_fine or not self.spec.long_running:
                return tier(True)
            first = tier(False)

            def refined() -> list[Value]:
                return builder.lazily(~is_far(Ball(first[0], first[1])), partial(tier, True), first)

            return builder.lazily(~first[2], refined, first)

        def polynomial() -> list[Value]:
            t = load(self.spec.variables[0], None).to("f64").fma(piece[1], piece[0])
            line, square = t.fma(piece[4], piece[3]), t * t
            return builder.lazily(
                piece[7].ne(0),
                lambda: [square.fma(elementary.polynomial(t, piece[5:]), line)],
                [square.fma(t.fma(piece[6], piece[5]), line)],
            )

        if not piece:
            value, error, tight, tail = tiers()
        else:
            has_piece, zero = piece[2] >= 0, builder.const(0)
            (value,) = builder.lazily(has_piece, polynomial, [zero])
            value, error, tight, tail = builder.lazily(
                ~has_piece, tiers, [value, piece[2], has_piece, zero]
            )
        return Ball(value, error, None if self.spec.long_running else tail), tight

    def given_result(self, role: str, at: Value) -> Computed:
        builder = self.builder
        value = builder.load(builder.buffer(f"given.{role}", carrier(self.spec.scoring.output)), at)
        return Computed(value, builder.load(builder.buffer(f"given.{role}.overflowed", "bool"), at))

    def given_ball(self, name: str, at: Value) -> Ball:
        value, tail, error = (
            self.builder.load(self.builder.buffer(f"given.{name}.{part}", "f64"), at)
            for part in range(3)
        )
        return Ball(value, error, tail, unbounded=name == "reference")
