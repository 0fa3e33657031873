"""Which variable each of a user's function's parameters takes."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.language.parser import parse
from ulpgate.schema.request import Request

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        # A PyTorch module takes anything, and passes it to `forward`.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def written_order(graph: Graph) -> list[str]:
    """A formula's variables, as its text first names them."""
    variables = [node for node in graph.nodes if node.op == "variable"]
    return [node.name for node in sorted(variables, key=lambda node: node.position or (0, 0))]


def default_variables(request: Request) -> list[str]:
    """The variables of a request that has a function in the place of a reference."""
    sides = list(filter(None, (request.candidate, request.baseline)))
    if sides[0].formula is not None:
        names = written_order(parse(sides[0].formula))
        return [name for name in names if name != "n" or not (request.length or request.points)]
    given = [*(request.points or request.ranges or ())]
    given += (
        [name for name in request.length if name not in given]
        if isinstance(request.length, dict)
        else []
    )
    # PyTorch's own names, such as `input`, give way to the user's.
    functions = sorted((side.function for side in sides if side.function), key=_is_pytorchs)
    for function in functions:
        plain = [one for one in parameters_of(function) if one.kind not in _VARIADIC]
        names = [
            one.name
            for one in plain
            if one.default is Parameter.empty or one.name in given or one is plain[0]
        ]
        if names and len(names) == len(given):
            others = (name for name in given if name not in names)
            return [name if name in given else next(others) for name in names]
        if names:
            return ["x"] if _is_pytorchs(function) and len(names) == 1 else names
    return given or ["x"]


def _is_pytorchs(function: Any) -> bool:
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__module__", "")).partition(".")[0] == "torch"


def match_arguments(
    parameters: Sequence[Parameter], intended: Sequence[str], known: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The variables to pass by position, and those by keyword. Raises `ValueError`.

    A parameter named as any `known` variable takes it. The rest of the `intended` variables, those
    of the reference, fill the other parameters in order.
    """
    plain = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    named = {parameter.name for parameter in plain} & set(known)
    waiting = [name for name in intended if name not in named]
    positional: list[str] = []
    keywords: dict[str, str] = {}
    has_gap = False
    for parameter in plain:
        # An optional parameter is a setting, such as `out`, unless it is the first.
        is_wanted = parameter.default is Parameter.empty or parameter is plain[0]
        if parameter.name in named:
            variable = parameter.name
        elif is_wanted and waiting and parameter.kind in _POSITIONAL:
            variable = waiting.pop(0)
        elif parameter.default is Parameter.empty:
            raise ValueError(
                f"no variable is left for its parameter '{parameter.name}'; "
                f"the variables are {', '.join(known)}"
            )
        else:
            has_gap = True
            continue
        if parameter.kind in _POSITIONAL and not has_gap:
            positional.append(variable)
        else:
            keywords[parameter.name] = variable
    kinds = {parameter.kind for parameter in parameters}
    if Parameter.VAR_POSITIONAL in kinds and not has_gap:
        return (*positional, *waiting), keywords
    if waiting and Parameter.VAR_KEYWORD not in kinds:
        raise ValueError(f"it has no parameter for the variable '{waiting[0]}'")
    return tuple(positional), keywords | {name: name for name in waiting}
