"""The catalogue's sections of docs/findings.md, worst first. Every figure comes from a run."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pydantic import BaseModel

from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.explain.wording import at_inputs, short
from ulpgate.schema.entry import Entry
from ulpgate.schema.numbers import few_digits
from ulpgate.schema.report import SEVERITIES_WORST_FIRST, VERDICTS_WORST_FIRST, Result

FLOATS = ("fp16", "bf16", "fp32")
LIBRARIES = {
    "ideal": {},
    "cuda": {"library": "cuda"},
    "fast_math": {"library": "cuda", "fast_math": True},
}
_WHAT_IF = "\N{DAGGER}"
_GRADES = (*SEVERITIES_WORST_FIRST, *VERDICTS_WORST_FIRST[1:])


class Job(NamedTuple):
    entry: str
    dtype: str
    library: str


class Run(BaseModel):
    """A job's results, one for each of its entry's lengths."""

    fingerprint: str
    engine: str
    is_cut_short: bool
    seconds: float
    peak_bytes: int
    results: list[Result]


Runs = dict[Job, Run]
Rows = dict[tuple[str, ...], list[Result | None]]  # labels, and the results beside them

# Why an entry fails in a format that its project uses, from reading its source.
# fmt: off
_MECHANISMS = {
    "megengine.erfinv": "`x + 1` rounds to 2 just below 1, where the tail formula divides infinity "
                        "by infinity, and the same sum drops small inputs.",
    "megengine.erf": "The result is one less a number near one, so its error is absolute: small "
                     "inputs keep no correct digit.",
    "megengine.erfc": "It is computed as `1 - (1 - r)`, which discards the accurate tail `r`.",
    "megengine.erfcinv": "At 0, at 2 and at the least subnormal, which halves to zero, the tail "
                         "formula takes the logarithm of zero and ends in NaN.",
    "megengine.acos": "Near 1 the result is the difference of two numbers near pi/2.",
    "megengine.atan2": "Two zeros are divided by each other, and a zero first operand is taken as "
                       "negative.",
    "megengine.round": "Adding a half rounds before `floor` sees the sum.",
    "megengine.pow": "`exp(y*log(x))` has no value for a negative base, even with an integer "
                     "exponent.",
    "megengine.log_sum_exp": "The native kernel subtracts the larger operand first, and the "
                             "lowering does not.",
    "megengine.expm1": "`exp(x) - 1` is the cancellation that `expm1` exists to avoid.",
    "megengine.log1p": "`x + 1` drops the digits that `log1p` keeps.",
    "caffe2.fast_gelu": "The tanh form is only an approximation. Its halving also comes last, so "
                        "the sum before it overflows on the largest inputs.",
    "caffe2.fast_gelu_grad": "The tanh form's derivative is only an approximation, and a large "
                             "`dy` magnifies the gap where the exact derivative is near zero.",
    "caffe2.gelu_grad": "Its two terms cancel near x = -0.75, where the derivative is zero.",
    "megengine.asin": "`1 - x*x` cancels near 1.",
    "migraphx.variance": "Two nearly equal means are subtracted once a row's mean is large beside "
                         "its spread, and the difference can be negative.",
    "migraphx.variance_as_compiled": "The two means cancel as in `migraphx.variance`.",
    "migraphx.layernorm": "A negative one-pass variance reaches the square root.",
    "migraphx.mean": "`x/n` comes before the sum, and makes small elements subnormal or zero.",
    "migraphx.mean_int": "The sum is not widened, and wraps.",
    "migraphx.pointwise_concat_pointwise": "Once the kernels are fused, the product before the "
                                           "`concat` contracts with the sum after it. That changes "
                                           "bits, which is what this entry counts.",
}
# fmt: on


def formats_of(entry: Entry) -> list[str]:
    """The formats that the page shows an entry in."""
    floats = [name for name in FLOATS if name in (entry.applies_to or FLOATS)]
    return entry.request.dtype or floats


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def rank(result: Result) -> int:
    """Worst first."""
    return _GRADES.index(result.severity or result.verdict)


def _verdict(result: Result) -> str:
    verdict = f"**{result.severity}**" if result.severity else result.verdict
    at_worst = f", {result.severity_at_worst} at worst" if result.severity_at_worst else ""
    undecided = f", {result.undecided:,} undecided" if result.undecided else ""
    return f"{verdict}{at_worst}{undecided}{_WHAT_IF if result.what_if else ''}"


def _worst(result: Result) -> str:
    """The worst finite error, then the kinds of result that it leaves out."""
    measures, ulps = result.candidate, result.candidate.max_ulp
    faults = {
        "NaN": measures.nan,
        "overflow": measures.overflow,
        "missed overflow": measures.missed_overflow,
    }
    size = f"{'' if result.exhaustive else '≥'}{ulps:{',.0f' if 100 <= ulps < 1e6 else '.3g'}}"
    return ", ".join([size, *(name for name, count in faults.items() if count)])


def _cell(result: Result | None, with_failure: bool = False) -> str:
    if not result:
        return "not run"
    is_shown = with_failure and result.severity and result.first_failure
    failure = at_inputs(result.first_failure, FORMATS[result.dtype]) if is_shown else ""
    return "<br>".join(filter(None, [_verdict(result), _worst(result), failure]))


def _length(result: Result) -> str:
    if isinstance(result.length, dict):
        return ", ".join(f"{length} ({name})" for name, length in result.length.items())
    return f"{result.length:,}"


def _grid(header: Iterable[str], rows: Rows, with_failures: bool = False) -> str:
    """Rows go by what upstream reaches, then by their what-ifs."""

    def order(labels: tuple[str, ...]) -> list[int]:
        results = [result for result in rows[labels] if result]
        groups = [result for result in results if not result.what_if], results
        return [min(map(rank, group), default=len(_GRADES)) for group in groups]

    cells = {labels: [_cell(one, with_failures) for one in row] for labels, row in rows.items()}
    return table(header, ([*labels, *cells[labels]] for labels in sorted(rows, key=order)))


def _is_clean(result: Result | None) -> bool:
    return bool(result and result.verdict in ("safe", "likely_safe"))


def _pointwise(rows: Rows) -> str:
    """Entries with no violation in any format are only named."""
    clean = {labels: row for labels, row in rows.items() if all(map(_is_clean, row))}
    text = _grid(["Entry", *FLOATS], {x: rows[x] for x in rows if x not in clean}, True)
    if not clean:
        return text
    worst = max(result.candidate.max_ulp for row in clean.values() for result in row)
    names = ", ".join(name for (name,) in clean)
    return (
        f"{text}\n\nNo violation was found in these, and no error above {worst:.3g} ULP: {names}."
    )


def _by_entry(results: list[Result], heading: str, label: Callable[[Result], str]) -> str:
    """A row for each entry and label, with its formats side by side."""
    rows: dict[tuple[str, str], list[str]] = {}
    for result in sorted(results, key=lambda result: (result.what_if, rank(result))):
        cell = f"{result.dtype} {_verdict(result)} ({_worst(result)})"
        rows.setdefault((f"`{result.approximation}`", label(result)), []).append(cell)
    return table(["Entry", heading, "Formats"], ([*x, "<br>".join(rows[x])] for x in rows))


def _defect(result: Result, entry: Entry) -> str:
    """The first witness is one of the worst severity."""
    witness, output = result.witnesses[0], FORMATS[result.output_dtype]
    place = (
        f"On {witness.description.partition(' (')[0]}"
        if result.length
        else f"At {at_inputs(witness.inputs, FORMATS[result.dtype])}"
    )
    beside = (
        "" if witness.baseline is None else f" (the baseline {short(witness.baseline, output)})"
    )
    exact = "" if witness.reference == "nan" else f" for an exact {few_digits(witness.reference)}"
    noun = f"outputs at length {_length(result)}" if result.length else "inputs"
    scope = f"{result.inputs:,} {'' if result.exhaustive else 'searched '}{noun}"
    sentences = [
        f"**`{entry.id}`, {result.dtype}.**",
        _MECHANISMS.get(entry.id, ""),
        f"{place} it gives {short(witness.candidate, output)}{beside}{exact}.",
        f"It regresses on {result.regressions:,} of {scope}.",
        entry.note,
    ]
    return f"- {' '.join(filter(None, sentences))}"


def _defects(entries: dict[str, Entry], results: list[Result]) -> str:
    by_entry: dict[str, list[Result]] = {}
    unsafe = [result for result in results if result.severity and not result.what_if]
    # At one severity, what has a baseline to break comes first, and NaN before a wrong number.
    unsafe.sort(key=lambda x: (rank(x), not x.baseline, math.isfinite(x.witnesses[0].candidate)))
    for result in unsafe:
        by_entry.setdefault(result.approximation, []).append(result)
    blocks: dict[str, list[str]] = {}
    for name, (worst, *_) in by_entry.items():
        blocks.setdefault(worst.severity, []).append(_defect(worst, entries[name]))
    return "\n\n".join(f"### {key.title()}\n\n" + "\n".join(x) for key, x in blocks.items())


def _counts(results: list[Result]) -> str:
    rows = []
    for name, what_if in {"Formats used upstream": False, "What-if formats": True}.items():
        counts = Counter(rank(result) for result in results if result.what_if == what_if)
        rows.append([name, *(str(counts[at]) for at in range(len(_GRADES)))])
    return table(["Results", *_GRADES], rows)


def sections(entries: dict[str, Entry], jobs: list[Job], runs: Runs) -> dict[str, str]:
    def first(job: Job) -> Result | None:
        return runs[job].results[0] if job in runs else None

    results = [x for job, run in runs.items() if job.library == "ideal" for x in run.results]
    pointwise: Rows = {
        (f"`{name}`",): [first(Job(name, dtype, "ideal")) for dtype in FLOATS]
        for name, entry in entries.items()
        if not entry.request.length and not entry.request.output_dtype
    }
    simulated: Rows = {
        (f"`{job.entry}`", job.dtype): [first(job._replace(library=x)) for x in LIBRARIES]
        for job in jobs
        if job.library != "ideal"
    }
    changed = {
        labels: row[1:]
        for labels, row in simulated.items()
        if not all(row) or len({_verdict(result) for result in row}) > 1
    }
    conversions = [x for x in results if entries[x.approximation].request.output_dtype]
    return {
        "What upstream should hear": _defects(entries, results) or "Nothing that was run.",
        "Counts": _counts(results),
        "Pointwise entries": (
            "A cell has the verdict, the worst finite error in ULP with any NaN or overflow, and\n"
            "the regression nearest zero. `≥` marks a search, whose worst error and severity are\n"
            f"lower bounds.\n\n{_pointwise(pointwise)}"
        ),
        "Conversions": _by_entry(conversions, "To", lambda result: result.output_dtype),
        "Rows": (
            "Rows are searched by family. A full report has the onset of each one that fails.\n\n"
            + _by_entry([x for x in results if x.length], "Length", _length)
        ),
        "With CUDA's library": (
            f"{len(simulated)} entries call a library function. Their two sides were compiled by\n"
            "NVRTC and their PTX simulated on the CPU; no GPU ran them. `fast_math` takes the\n"
            "intrinsics, such as `__expf`. `inconclusive` means that the last bits of approximate\n"
            "instructions, which PTX leaves open, decide. Entries not listed keep their grade.\n\n"
            + _grid(["Entry", "Format", "CUDA", "CUDA, `fast_math`"], changed)
        ),
    }
