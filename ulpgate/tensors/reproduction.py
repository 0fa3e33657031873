"""A request for the exhaustive engine, where one row or one dot product explains a regression."""

from contextlib import suppress
from typing import Any

import torch

from ulpgate.api import evaluate
from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.printer import formula_text
from ulpgate.programs.torch.trace import trace
from ulpgate.schema.errors import RequestError
from ulpgate.schema.numbers import write_number
from ulpgate.tensors.arguments import Values, tensors_in
from ulpgate.tensors.blame import Culprit
from ulpgate.tensors.comparison import Comparison, Trial
from ulpgate.tensors.formats import Tensor, format_name, is_float
from ulpgate.tensors.yardstick import Regression

_TRACED_ROWS = 13  # a prime, so that no reshaping of them passes for another
_LONGEST_ROW = 1 << 14


def request_for(
    comparison: Comparison, trial: Trial, values: Values, found: Regression, culprit: Culprit
) -> dict[str, Any] | None:
    """Only one that `evaluate` has found unsafe."""
    with suppress(FormulaError, RequestError):
        request = _of_product(*culprit.operands) if culprit.operands else None
        if not request and not trial.launches and not found.detail:
            request = _of_row(comparison, trial, values, found)
        if request and evaluate(**request, backend="cpu").verdict == "unsafe":
            return request
    return None


def _listed(row: Tensor) -> list[list[float | str]]:
    return [list(map(write_number, row.double().tolist()))]


def _of_product(a: Tensor, b: Tensor) -> dict[str, Any] | None:
    dtype = format_name(a.dtype)
    return {
        "candidate": {"formula": f"{dtype}(sum(a*b))", "compute": "fp32"},
        "reference": "sum(a*b)",
        "dtype": dtype,
        "output_dtype": "fp32",
        "points": {"a": _listed(a), "b": _listed(b)},
    } if len(a) <= _LONGEST_ROW else None  # fmt: skip


def _of_row(
    comparison: Comparison, trial: Trial, values: Values, found: Regression
) -> dict[str, Any] | None:
    """Every argument must be rows of one length and format, or one such row for all."""
    tensors = {name: values[name] for name in tensors_in(comparison.example.values)}
    main = max(tensors.values(), key=lambda tensor: tensor.ndim, default=torch.empty(()))
    shared = [name for name, one in tensors.items() if one.ndim == 1 < main.ndim]
    leading, (shape, dtype) = main.shape[:-1], trial.forms.get(found.output, ([], None))
    forms = {
        (one.shape if name not in shared else leading + one.shape, one.dtype)
        for name, one in tensors.items()
    }
    is_by_row = len(forms) == 1 and main.ndim and tuple(shape[: len(leading)]) == leading
    if not is_by_row or not is_float(main.dtype) or not dtype or main.shape[-1] > _LONGEST_ROW:
        return None
    place = found.place[: len(leading)]
    rows = {name: one if name in shared else one[place] for name, one in tensors.items()}
    variables = {
        name: name if name.isidentifier() and name != "n" else f"x{at}"
        for at, name in enumerate(rows)
    }
    lengths = dict.fromkeys(variables.values(), main.shape[-1])
    batch = (_TRACED_ROWS, *[1] * (main.ndim - 2), 1)

    def formula(role: str) -> dict[str, str]:
        def call(inputs: Any) -> Tensor:
            given = values | {name: inputs[variables[name]] for name in rows}
            return comparison.run(role, given, trial.recipe).outputs[found.output]

        inputs = {
            variables[name]: row.clone() if name in shared else row.repeat(batch)
            for name, row in rows.items()
        }
        graph = trace(call, inputs, lengths, [variables[name] for name in shared])
        return {"formula": formula_text(graph), "arithmetic": "torch"}

    return {
        "candidate": formula("candidate"),
        "baseline": formula("baseline"),
        "dtype": format_name(main.dtype),
        "output_dtype": format_name(dtype),
        "points": {variables[name]: _listed(row) for name, row in rows.items()},
    }
