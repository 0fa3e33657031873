"""A planned case as the cases that are swept. Compilers start here."""

import sys
from dataclasses import replace

from ulpgate.candidates.planned import Planned
from ulpgate.plan.resolution import blaming, make_case
from ulpgate.schema.errors import RequestError
from ulpgate.sweep.case import Case
from ulpgate.sweep.protocols import Candidate


def prepared(case: Case, backend: str) -> list[Case]:
    """The case as it runs on a back end, then its variants: tails, lanes and seeded weights.

    The worst of their results is the case's. Raises `RequestError`.
    """
    own = _with_parts(case, backend)
    if "torch" not in sys.modules or not all(side.given.function for side in case.sides):
        return own
    from ulpgate.candidates.weights import with_seeded_weights  # which needs PyTorch

    if not (found := with_seeded_weights(case)):
        return own
    request, names = found[0], ", ".join(f"`{name}`" for name in found[1][:4])
    try:
        seeded = make_case(request, case.dtype, case.lengths or None, case.entry)
    except RequestError as error:
        if not case.request.reference:
            raise
        told = f"Other values of {names} were not tried. {error.cause}."
        return [_warned(one, told) for one in own]
    note = f"These figures are with seeded values in {names}, alike on both sides."
    return own + _with_parts(replace(seeded, notes=(note,)), backend)


def _with_parts(case: Case, backend: str) -> list[Case]:
    candidates, *baselines = (_parts(side, case, backend) for side in case.sides)
    if not baselines or (len(candidates) == 1):
        return [
            replace(case, sides=[part, *(ready[0] for ready in baselines)]) for part in candidates
        ]
    from ulpgate.candidates.called import beside  # which loads the simulator

    return [replace(case, sides=[part, beside(baselines[0], part)]) for part in candidates]


def _parts(side: Candidate, case: Case, backend: str) -> list[Candidate]:
    assert isinstance(side, Planned)
    with blaming(side.role):
        return list(side.prepared(case, backend))


def _warned(case: Case, message: str) -> Case:
    candidate = replace(case.sides[0], warnings=(*case.sides[0].warnings, ("skipped", message)))
    return replace(case, sides=[candidate, *case.sides[1:]])
