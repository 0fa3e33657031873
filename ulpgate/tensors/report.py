"""The parts of a comparison's report, from its trials."""

import math
from collections import Counter
from collections.abc import Iterator

from ulpgate.schema.comparison import (
    Output,
    TrialResult,
    TriedSize,
)
from ulpgate.schema.numbers import counted
from ulpgate.schema.report import SEVERITIES_WORST_FIRST, ResultWarning, Verdict
from ulpgate.tensors.changes import KINDS
from ulpgate.tensors.comparison import Trial
from ulpgate.tensors.formats import format_name
from ulpgate.tensors.preparation import Prepared
from ulpgate.tensors.search import Search
from ulpgate.tensors.sizes import shapes_of
from ulpgate.tensors.trials import Recipe
from ulpgate.tensors.yardstick import NOT_FINITE


def outputs_of_trials(trials: list[Trial]) -> list[Output]:
    """Figures are those of the example, at its own size if that was run."""
    examples = [
        one for one in trials if one.forms and one.recipe in (Recipe(), Recipe(source="own"))
    ]
    example, outputs = next((one for one in examples[::-1] if one.is_judged), trials[0]), []
    for name, (shape, dtype) in example.forms.items():
        severities = {
            one.severity
            for trial in trials
            for one in trial.regressions
            if one.output in (name, "")
        }
        judged = [trial.judgements[name] for trial in trials if name in trial.judgements]
        verdict: Verdict = "likely_safe" if any(one.is_judged for one in judged) else "inconclusive"
        candidate, baseline = example.figures.get(name, (None, None))
        outputs.append(
            Output(
                name=name,
                shape=shape,
                dtype=format_name(dtype),
                verdict="unsafe" if severities else verdict,
                severity=min(severities, key=SEVERITIES_WORST_FIRST.index, default=None),
                candidate=candidate,
                baseline=baseline,
                worst_ratio=max(
                    (one.error / one.yardstick for one in judged if one.yardstick), default=0
                ),
            )
        )
    return outputs


def tried_sizes(trials: list[Trial]) -> list[TriedSize]:
    sizes: dict[str, TriedSize] = {}
    for trial in trials:
        size = sizes.setdefault(
            repr(trial.shapes), TriedSize(shapes=trial.shapes, trials=0, refused=0)
        )
        size.trials += trial.is_judged
        size.refused += trial.outcome == "refused"
    return list(sizes.values())


def trial_result(trial: Trial) -> TrialResult:
    assert trial.outcome != "inapplicable"
    failing = trial.regressions[0].output if trial.regressions else None
    nearest = max(trial.judgements, key=lambda name: trial.judgements[name].nearness, default=None)
    name = failing or nearest
    judgement = trial.judgements.get(name or "") if trial.is_judged else None
    has_figures = judgement and judgement.yardstick
    is_spoiled = any(one.cause in NOT_FINITE and one.output == name for one in trial.regressions)
    words = trial.recipe.words()
    return TrialResult(
        recipe=f"{words}, at its own size" if trial.recipe.source == "own" else words,
        outcome=trial.outcome,
        severity=trial.severity,
        output=name,
        error=(math.inf if is_spoiled else judgement.error) if judgement and has_figures else None,
        yardstick=judgement.yardstick if judgement and has_figures else None,
        reason=trial.reason,
    )


def passing_headline(verdict: Verdict, trials: list[Trial], outputs: list[Output]) -> str:
    judged = sum(trial.is_judged for trial in trials)
    if verdict == "likely_safe":
        others = f"; {len(trials) - judged:,} more went unjudged" if judged < len(trials) else ""
        passed = counted(judged, "trial")
        return f"Likely safe: as accurate as rounding and the baseline allow in {passed}{others}."
    unjudged = [one.name for one in outputs if one.verdict == "inconclusive"]
    what = f"`{unjudged[0]}`" if unjudged and judged else "the example"
    return f"Inconclusive: {what} could not be judged in any size."


def summary(prepared: Prepared, search: Search) -> Iterator[str]:
    comparison, trials = prepared.comparison, search.trials
    outcomes = Counter(trial.outcome for trial in trials)
    yield (
        f"Of {counted(len(trials), 'trial')}, {outcomes['passed']:,} passed, "
        f"{outcomes['regression']:,} failed, {outcomes['refused']:,} were refused by a side and "
        f"{outcomes['doubtful']:,} were in doubt."
    )
    if not trials[0].is_judged:
        yield f"On the example, {trials[0].reason}."
    base, given = shapes_of(comparison.example.values), shapes_of(prepared.given)
    if base != given:
        shapes = ", ".join(
            f"`{name}` {shape}" for name, shape in base.items() if shape != given[name]
        )
        yield f"The example is costly, so trials used smaller sizes: {shapes}."
        if not any(trial.recipe.source == "own" and trial.is_judged for trial in trials):
            yield "It was not judged at its own size, and its figures are those of the smaller."
    if search.budget < comparison.options.trials:
        yield f"Each trial is costly, so the budget was cut to {search.budget:,}."
    yield "The exact value is the reference's in fp64, and is not proved."
    if bits := comparison.options.precision:
        yield f"Rounding to {bits} significant bits was accepted."
    yield from prepared.notes
    if any(trial.launches for trial in trials):
        yield f"Kernels were simulated as sm_{comparison.arch}; PyTorch's operators ran on the CPU."


def warnings_of(search: Search) -> Iterator[ResultWarning]:
    """A size may be refused with good reason. Code that raises on a value may be hiding a fault."""
    refused = [
        trial
        for trial in search.trials
        if trial.refused_by == "candidate"
        and not trial.recipe.sizes
        and all(KINDS[one.kind].rule and one.kind != "nan" for one in trial.recipe.changes)
    ]
    if refused:
        example = f"as when {refused[0].recipe.words()}: {refused[0].reason}"
        count = counted(len(refused), "trial")
        message = f"The candidate refused {count} of values that the baseline takes, {example}."
        yield ResultWarning(code="skipped", message=message)
    if left := search.unjudged_outcomes:
        message = f"{counted(left, 'more configuration')} of `autotune` went untried."
        yield ResultWarning(code="skipped", message=message)
