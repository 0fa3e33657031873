"""A request again, with seeded values in the parameters that still hold one value."""

from functools import partial
from typing import Any

from ulpgate.candidates.python import PythonFunction
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.torch.operators import eager_mode
from ulpgate.programs.torch.weights import (
    Borrowing,
    Weights,
    holds_one_value,
    is_learned,
    modules_of,
    paired,
    seeded,
    weights_of,
    with_values,
)
from ulpgate.schema.request import Request
from ulpgate.sweep.case import Case


def with_seeded_weights(case: Case) -> tuple[Request, list[str]] | None:
    """Also the parameters' names. Only those that each side has can be seeded alike."""
    sides = [side for side in case.sides if isinstance(side, PythonFunction)]
    if len(sides) < len(case.sides) or (case.request.reference and len(sides) == 1):
        return None
    weights = list(map(_constant_weights, sides))
    if len(sides) > 1 and weights[1]:
        with eager_mode(), Borrowing(weights[1]) as borrowing:
            sides[0].caller.invoke(sides[0].example, SimulatedGpu())
        weights[0] = borrowing.taken | weights[0]
    pairs = paired(weights[0], weights[-1])
    if not pairs:
        return None
    changes: dict[str, Any] = {"reference": None}  # a formula cannot know the new values
    for side, own, names in zip(sides, weights, (pairs, pairs.values()), strict=False):
        seeds = enumerate(names, case.request.seed)
        values = {own[name]: seeded(own[name], seed) for seed, name in seeds}
        function = with_values(side.caller.program.function, values)
        changes[side.role] = side.given.model_copy(update={"function": function})
    return case.request.model_copy(update=changes), list(pairs)


def _constant_weights(side: PythonFunction) -> Weights:
    caller = side.caller
    example = partial(caller.invoke, side.example, SimulatedGpu())
    weights = weights_of(modules_of(caller.program.function, example)).items()
    return {name: one for name, one in weights if is_learned(name, one) and holds_one_value(one)}
