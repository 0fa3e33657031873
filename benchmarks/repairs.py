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


def markdown(dtype: str, samples: int | None) -> str:
    cases = make_plan(read_request({"approximation": "*", "dtype": dtype})).cases
    names = [case.entry.id for case in cases if len(case.variables) == 1 and not case.lengths]
    results = _unsafe({f"`{x}`": {"approximation": x} for x in names} | _ROWS, dtype, samples)
    best = {name: result.repairs[0] for name, result in results.items() if result.repairs}
    rows = [[name, repair.description, f"{repair.cost:g}"] for name, repair in best.items()]
    scope = f", on {samples:,} searched inputs" if samples else ""
    rest = ", ".join(name for name in results if name not in best)
    return (
        f"In {dtype}{scope}, {len(best)} of {len(results)} get a repair that leaves no regression."
        + (f" These get none: {rest}." if rest else "")
        + f"\n\n{table(['Rewrite', 'Best repair', 'Cost'], rows)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, help="fp32 inputs to search; by default all")
    tables = [markdown("fp16", None), markdown("fp32", parser.parse_args().samples)]
    introduction = (
        "What [`repair`](repairs.md) finds for the unsafe entries of one variable, and for three "
        "reductions (`python -m benchmarks.repairs`)."
    )
    write_section("Repairs", "\n\n".join([introduction, *tables]))


if __name__ == "__main__":
    main()
