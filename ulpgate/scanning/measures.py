"""How far a run's outputs are from those of fp32."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.render.document import code
from ulpgate.scanning.model import Model
from ulpgate.scanning.ruin import Ruin, find_ruin
from ulpgate.scanning.runtime import flattened, relative_error
from ulpgate.scanning.sessions import OnnxValue
from ulpgate.schema.report import Severity

CRITICAL_ERROR = 0.1
MAJOR_ERROR = {"fp16": 0.01, "bf16": 0.05}
_LEAST_FILL, _MOST_FILLS = 100, 4
_FILL_SPREAD = 1 / 16  # a mask that is added leaves each value a little different
_FILL_GAP = 4  # a ratio to the largest of the other values
_INDEXING = ("ArgMax", "ArgMin", "TopK", "NonZero", "NonMaxSuppression")


@dataclass(frozen=True)
class OutputError:
    """`norm` is the relative error in the 2-norm, and `failure` what made it infinite.

    That norm is blind beside a mask's fill, and means little for indices. For such outputs
    `element` is the error without the fill, or the share that differ, and `detail` says which.
    `ruin` is the worst ruined row or column, whose `index` starts with its output's name.
    """

    norm: float
    failure: str = ""
    element: float | None = None
    detail: str = ""
    ruin: Ruin | None = None

    @property
    def overall(self) -> float:
        return max(self.norm, self.element or 0)

    @property
    def worst(self) -> float:
        """A ruined slice counts as the most that is `major`, whatever its own error."""
        return max(self.overall, CRITICAL_ERROR if self.ruin else 0)

    @property
    def details(self) -> str:
        is_hidden = self.ruin and self.norm <= CRITICAL_ERROR
        return "; ".join(filter(None, [self.detail, str(self.ruin) if is_hidden else ""]))

    @property
    def effect(self) -> str:
        said = self.failure or f"leaves the outputs off by {self.norm:.2g}"
        return f"{said} ({self.details})" if self.details else said


NOT_FINITE = OutputError(np.inf, "makes an output NaN or infinite")


class Reference:
    """A model's outputs in fp32."""

    def __init__(self, model: Model, outputs: Sequence[OnnxValue], dtype: str) -> None:
        self._model, self.outputs, self._dtype = model, outputs, dtype
        self._fills = [_fill_bounds(flattened(value)) for value in outputs]

    def error_of(self, outputs: Sequence[OnnxValue]) -> OutputError:
        """Each measure is the worst over the outputs."""
        each = list(map(self._error_of, self._model.outputs, outputs, self.outputs, self._fills))
        by_norm = max(each, key=lambda one: one.norm, default=OutputError(0))
        by_element = max(
            each, key=lambda x: -1 if x.element is None else x.element, default=by_norm
        )
        detail = "; ".join(dict.fromkeys(filter(None, [by_norm.detail, by_element.detail])))
        error = OutputError(by_norm.norm, by_norm.failure, by_element.element, detail)
        if error.norm == np.inf:
            return error
        ruins = map(self._ruin_of, self._model.outputs, outputs, self.outputs, self._fills)
        return replace(error, ruin=_worst(ruins))

    def _ruin_of(
        self, name: str, low: OnnxValue, exact: OnnxValue, fills: list[float]
    ) -> Ruin | None:
        if isinstance(exact, list) and exact and isinstance(exact[0], np.ndarray):
            parts = enumerate(zip(low, exact, strict=False))
            return _worst(self._ruin_of(f"{name}[{k}]", *pair, fills) for k, pair in parts)
        if fills and isinstance(exact, np.ndarray) and low.shape == exact.shape:
            low, exact = (np.where(np.abs(exact) < min(fills), x, 0) for x in (low, exact))
        ruin = find_ruin(low, exact, self._dtype)
        return ruin and replace(ruin, index=name + ruin.index)

    def _error_of(
        self, name: str, low: OnnxValue, exact: OnnxValue, fills: list[float]
    ) -> OutputError:
        got, wanted = flattened(low), flattened(exact)
        if got.size != wanted.size or getattr(low, "shape", ()) != getattr(exact, "shape", ()):
            return OutputError(np.inf, f"changes the shape of {code(name)}")
        norm, failure = relative_error(got, wanted), ""
        if norm == np.inf:
            failure = f"changes values of {code(name)} that are all zero, or infinite, in fp32"
            if got.dtype.kind in "OU":
                failure = f"changes the strings of {code(name)}"
            elif (~np.isfinite(got) & ~np.isnan(wanted) & (got != wanted)).any():
                failure = NOT_FINITE.failure
        if wanted.dtype.kind in "iub":
            count = int(np.count_nonzero(got != wanted))
            detail = f"{count:,} of the {got.size:,} {self._noun(name, got)} in {code(name)} differ"
            return OutputError(norm, failure, count / max(got.size, 1), detail if count else "")
        if fills:
            rests = (np.abs(wanted) < bound for bound in fills)
            element = max(relative_error(got[rest], wanted[rest]) for rest in rests)
            detail = f"apart from what looks like a mask, {code(name)} is off by {element:.2g}"
            return OutputError(norm, failure, element, detail)
        return OutputError(norm, failure)

    def _noun(self, name: str, values: Array) -> str:
        if values.dtype == bool:
            return "booleans"
        steps = self._model.ending_at([name]).steps
        return "indices" if any(step.op in _INDEXING for step in steps) else "integers"


def _worst(ruins: Iterable[Ruin | None]) -> Ruin | None:
    return max(filter(None, ruins), key=lambda ruin: ruin.error, default=None)


def severity_meanings(dtype: str) -> dict[Severity, str]:
    return {
        "critical": f"The outputs are off by more than {CRITICAL_ERROR:.0%}.",
        "major": f"The outputs are off by more than {MAJOR_ERROR[dtype]:.0%}, "
        "or a row or column of one is ruined.",
        "minor": "Something overflows or is lost, but the output error is within its limit.",
    }


def _fill_bounds(values: Array) -> list[float]:
    """Magnitudes that part a mask's fills from the other values.

    A fill is a large value, negative or repeated, far beyond the rest. It is told by the values and
    not by the graph, since a mask may be an input, or be added, scaled or normalized.
    """
    if values.dtype.kind != "f":
        return []
    rest, bounds = values[np.isfinite(values)], []
    for _ in range(_MOST_FILLS):
        peak = float(max(rest.min(initial=0), rest.max(initial=0), key=abs))
        if abs(peak) < _LEAST_FILL:
            break
        size, rest = rest.size, rest[rest / peak < 1 - _FILL_SPREAD]
        if peak > 0 and size - rest.size == 1:
            break
        if 0 < np.abs(rest).max(initial=0) < abs(peak) / _FILL_GAP:
            bounds.append(abs(peak) / _FILL_GAP)
    return bounds
