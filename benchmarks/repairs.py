"""Which rewrites get a repair, written to docs/findings.md: `python -m benchmarks.repairs`."""

import argparse
import time
from typing import Any

import ulpgate
from benchmarks.findings_page import rank, table
from benchmarks.findings_sections import write_section
from ulpgate.plan.planner import make_plan
from ulpgate.schema.report import Result
from ulpgate.schema.request import read_request

_ROWS: dict[str, dict[str, Any]] = {
    "`migraphx.variance`": {"approximation": "migraphx.variance"},
    "One-pass variance": {"candidate": "mean(x*x) - mean(x)**2", "length": 1024},
    "Unshifted softmax": {"candidate": "exp(x)/sum(exp(x))", "length": 1024},
}


def _unsafe(
    requests: dict[str, dict[str, Any]], dtype: str, samples: int | None
) -> dict[str, Result]:
    results = {}
    for name, fields in requests.items():
        start, size = time.perf_counter(), None if name in _ROWS else samples
        (result,) = ulpgate.evaluate(
            **fields, dtype=dtype, samples=size, backend="cpu", repair=True
        ).results
        print(f"{name:32} {dtype} {time.perf_counter() - start:5.1f} s", flush=True)
        results |= {name: result} if result.verdict == "unsafe" else {}
    return dict(sorted(results.items(), key=lambda item: rank(item[1])))


def _row(name: str, result: Result) -> list[str]:
    if not result.repairs:
        outcome = " ".join(one.text for one in result.statements if one.kind == "repair")
        return [name, result.severity, outcome.partition(" The baseline itself")[0], "", ""]
    best = result.repairs[0]
    return [name, result.severity, best.description, best.verdict, f"{best.cost:g}"]


def markdown(dtype: str, samples: int | None) -> str:
    cases = make_plan(read_request({"approximation": "*", "dtype": dtype})).cases
    names = [case.entry.id for case in cases if len(case.variables) == 1 and not case.lengths]
    scalars = _unsafe({f"`{name}`": {"approximation": name} for name in names}, dtype, samples)
    repaired = sum(bool(result.repairs) for result in scalars.values())
    rows = [_row(*found) for found in (scalars | _unsafe(_ROWS, dtype, samples)).items()]
    scope = f", on {samples:,} searched inputs" if samples else ""
    return (
        f"In {dtype}, {repaired} of the {len(scalars)} unsafe one-variable entries get a repair"
        f"{scope}. The last rows are reductions.\n\n"
        + table(["Rewrite", "Severity", "Best repair", "Verdict", "Cost"], rows)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, help="fp32 inputs to search; by default all")
    tables = [markdown("fp16", None), markdown("fp32", parser.parse_args().samples)]
    introduction = "What [`repair`](repairs.md) finds (`python -m benchmarks.repairs`)."
    write_section("Repairs", "\n\n".join([introduction, *tables]))


if __name__ == "__main__":
    main()
