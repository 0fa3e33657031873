"""A regression as a witness: shrunk, blamed, worded, and exported."""

import math
import re
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from ulpgate.schema.comparison import TrialWitness
from ulpgate.schema.report import Severity
from ulpgate.tensors.arguments import tensors_in
from ulpgate.tensors.blame import Culprit, blame
from ulpgate.tensors.comparison import Comparison, Trial
from ulpgate.tensors.export import exported_test
from ulpgate.tensors.formats import copy_of
from ulpgate.tensors.preparation import Prepared
from ulpgate.tensors.search import Shrinker, shown
from ulpgate.tensors.trials import Recipe
from ulpgate.tensors.yardstick import Regression, error_map

_LONGEST_HEADLINE = 140


def witness_of(
    prepared: Prepared, trial: Trial, found: Regression, attempts: int, tick: Callable[[], None],
    origin: str | None,
) -> tuple[TrialWitness, str]:  # fmt: skip
    """Also a headline, which names only the changes that the regression needs."""
    comparison = prepared.comparison
    shrinker = Shrinker(comparison, prepared.planner.groups, trial, found, attempts, tick)
    mildest = shrinker.mildest()
    again = comparison.judge(shrinker.smallest())
    # On a real device a regression that hangs on timing may not show again.
    trial, found = (again, seen) if (seen := shown(again, found)) else (trial, found)
    values, recipe = comparison.values(trial.recipe), trial.recipe
    if comparison.differentiated:
        comparison.run("baseline", values, recipe)  # which draws the cotangents
    culprit, request = blame(comparison, trial, values, found), None
    if not comparison.options.stop_early:
        from ulpgate.tensors.reproduction import request_for  # which loads the whole engine

        request = request_for(comparison, trial, values, found, culprit)
    uncut = comparison.judge(mildest, is_kept=True)
    judgement = uncut.judgements.get(found.output)
    ratios = judgement.ratios if judgement and found.cause != "lost_infinity" else None
    witness = TrialWitness(
        recipe=mildest.words() + (", cut down" if recipe != mildest else ""),
        shapes=trial.shapes,
        severity=found.severity,
        output=found.output,
        index=list(found.place),
        candidate=found.values[0],
        baseline=found.values[1],
        reference=found.values[2],
        cause=found.cause,
        culprit=culprit.text,
        line=culprit.location.line if culprit.location else None,
        reason=culprit.reason,
        request=request,
        error_map=None if ratios is None else error_map(ratios),
        test=exported_test(comparison, trial, values, found, origin),
    )
    witness._rebuild = partial(_arguments, comparison, recipe)
    # The headline's figures must be those of the trial that it names.
    named = (uncut, seen) if (seen := shown(uncut, found)) else (trial, found)
    culprit = blame(comparison, uncut, values, seen) if seen and seen.detail else culprit
    return witness, _headline(found.severity, *named, culprit)


def _arguments(
    comparison: Comparison, recipe: Recipe
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    values = comparison.values(recipe)
    values |= {name: copy_of(tensor) for name, tensor in tensors_in(values).items()}
    return *comparison.example.arguments(values), {
        name: values[name] for name in comparison.weights
    }


def _harm(trial: Trial, found: Regression) -> str:
    given, _, exact = found.values
    if found.cause in ("fault", "shape") or given is None or exact is None:
        return found.fault.title if found.fault else "a wrong output"
    place = "" if len(trial.forms) == 1 else f" in `{found.output}`"
    if found.cause == "lost_nan":
        return f"a NaN is lost{place}"
    if found.cause == "bias":
        return f"a bias of {trial.figures[found.output][0].bias:.2g}{place}"
    if found.cause == "lost_infinity":
        return f"{given:.3g} for {exact:.3g}{place}".replace("nan for", "NaN for", 1)
    if not math.isfinite(given):
        return f"{'NaN' if math.isnan(given) else 'infinite'}{place}"
    digits = max(3, 2 + math.ceil(math.log10(max(abs(exact) / (abs(given - exact) or 1), 1))))
    return f"{given:.{digits}g} for {exact:.{digits}g}{place}"


def _headline(severity: Severity, trial: Trial, found: Regression, culprit: Culprit) -> str:
    words = trial.recipe.words()
    when = "on the example" if words == Recipe().words() else f"once {words}"
    start = f"{severity}: {_harm(trial, found)} {when}"
    line = f" ({culprit.location})" if culprit.location else ""
    reason = culprit.gist or culprit.reason
    because = f", because {reason}{line}" if reason else ""
    for longest in (_LONGEST_HEADLINE, 48, 32, 16):
        quoted = re.sub(rf"`([^`]{{{longest}}})[^`]{{4,}}`|`[^`]*`", _cut_short, because)
        if len(start + quoted) < _LONGEST_HEADLINE:
            return f"{start}{quoted}."
    room = _LONGEST_HEADLINE - len(line) - 1
    return f"{textwrap.shorten(start, room, placeholder=' ...')}{line}."


def _cut_short(code: re.Match[str]) -> str:
    return f"`{code[1]}...`" if code[1] else code[0]
