"""The decompositions that `torch.compile` applies, against the operators that they replace.

Writes its section of docs/findings.md. It needs PyTorch and a C++ compiler.
"""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._inductor.decomposition import select_decomp_table

import ulpgate
from benchmarks.findings_sections import write_section

TITLE = "PyTorch's decompositions"
LENGTH = 256
SAMPLES = {"rows": 512, "scalars": 1 << 17}
# Activations that PyTorch does not tag as pointwise, and operators along a row.
_UNTAGGED = re.compile(
    r"hard(swish|sigmoid|tanh)|log_sigmoid_forward|(elu|mish|softplus|leaky_relu)_backward"
)
_ON_ROWS = re.compile(
    r"_(safe_|log_)?softmax(_backward_data)?|native_(layer|group)_norm|_fused_rms_norm|logsumexp"
    r"|std|linalg_vector_norm"
)
# A setting that has no default, by its name or else by its type, as code in a model has it.
_SETTINGS = {
    "eps": 1e-5, "dim": -1, "normalized_shape": [LENGTH], "C": LENGTH, "HxW": 1, "group": 1,
    "min_val": -1, "max_val": 1, "negative_slope": 0.01, "threshold": 20, "beta": 1, "alpha": 1,
    "scale": 1, "input_scale": 1, "decimals": 2,
}  # fmt: skip
_VARIANTS = {"approximate": ("none", "tanh")}
_SEVERITIES = ("critical", "major", "edge", "minor", None)


class _Name(str):
    __repr__ = str.__str__


@dataclass(frozen=True)
class Rewrite:
    operator: Any
    decomposition: Callable[..., Any]
    variant: dict[str, Any]

    @property
    def call(self) -> str:
        arguments, keywords = self.arguments()
        listed = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
        return f"`{self.operator._opname}({', '.join(listed)})`"

    @property
    def takes_rows(self) -> bool:
        return bool(_ON_ROWS.fullmatch(self.operator._opname))

    @property
    def tensors(self) -> list[str]:
        return [one.name for one in self.operator._schema.arguments if str(one.type) == "Tensor"]

    def applying(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of the tensors alone, giving its first result."""
        arguments, keywords = self.arguments()
        # Plain values only, which `torch.compile` can follow.
        names = [str(one) if isinstance(one, _Name) else "" for one in arguments]
        fixed = [None if name else one for name, one in zip(names, arguments, strict=True)]

        def call(*tensors: torch.Tensor) -> Any:
            known = dict(zip("xyz", tensors, strict=False))
            known |= {"rows": tensors[0].shape[0], "dtype": tensors[0].dtype}
            result = function(*map(known.get, names, fixed), **keywords)
            return result[0] if isinstance(result, tuple) else result

        return call

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        names = dict(zip(self.tensors, "xyz", strict=False)) | {"N": "rows", "input_dtype": "dtype"}
        known = {name: _Name(stands_for) for name, stands_for in names.items()} | self.variant
        arguments, keywords = [], {}
        for one in self.operator._schema.arguments:
            kind = str(one.type)
            if one.name in known:
                value = known[one.name]
            elif one.name == "dim":
                value = [-1] if "List" in kind else -1
            elif one.name in ("min", "max") and "Tensor" not in kind:
                value = _SETTINGS[f"{one.name}_val"]
            elif one.has_default_value():
                value = one.default_value
            else:
                by_type = None if "Optional" in kind else False if kind == "bool" else 0.3
                value = _SETTINGS.get(one.name, by_type)
            if not one.kwarg_only:
                arguments.append(value)
            elif value != one.default_value or not one.has_default_value():
                keywords[one.name] = value
        return arguments, keywords


def rewrites() -> Iterator[Rewrite]:
    """Those in `torch._decomp` that Inductor's table has too, in Inductor's version."""
    for operator, decomposition in select_decomp_table().items():
        if operator not in decomposition_table or not hasattr(operator, "_schema"):
            continue
        schema, name = operator._schema, operator._opname
        is_wanted = (
            torch.Tag.pointwise in operator.tags
            or _UNTAGGED.match(name)
            or _ON_ROWS.fullmatch(name)
        )
        # Composite operators are taken apart in eager mode too.
        if is_wanted and not schema.is_mutable and not operator._can_decompose():
            names = [one.name for one in schema.arguments if one.name in _VARIANTS]
            variants = [{name: value} for name in names for value in _VARIANTS[name]]
            for variant in variants or [{}]:
                yield Rewrite(operator, decomposition, variant)


def judged(rewrite: Rewrite, dtype: str, candidate: Callable[..., Any]) -> ulpgate.Result:
    """Raises `RequestError` where it takes no floats, or has no formula."""
    return ulpgate.evaluate(
        baseline=rewrite.applying(rewrite.operator),
        candidate=candidate,
        dtype=dtype,
        ranges=dict.fromkeys("xyz"[: len(rewrite.tensors)]),
        length=LENGTH if rewrite.takes_rows else None,
        samples=SAMPLES["rows" if rewrite.takes_rows else "scalars"],
        backend="cpu",
    ).results[0]


def compiled(rewrite: Rewrite) -> Callable[..., Any]:
    """The operator as `torch.compile` makes it. With `fullgraph` it cannot fall back to eager."""
    torch.compiler.reset()
    return torch.compile(rewrite.applying(rewrite.operator), dynamic=True, fullgraph=True)


def _name(rewrite: Rewrite) -> str:
    return f"`{rewrite.operator._opname}`"


def _verdict(result: ulpgate.Result) -> str:
    return f"{result.verdict}, {result.severity}" if result.severity else result.verdict


def _is_alike(result: ulpgate.Result) -> bool:
    return not result.differences and not _unlike_specials(result)


def _unlike_specials(result: ulpgate.Result) -> list[Any]:
    """Where one side gives NaN or an infinity and the other does not."""
    return [
        point
        for point in result.specials
        if not all(map(math.isfinite, (point.candidate, point.baseline)))
        and repr(point.candidate) != repr(point.baseline)
    ]


def _example(result: ulpgate.Result) -> str:
    regressions = [witness for witness in result.witnesses if witness.regression]
    if not (point := next(iter(regressions + _unlike_specials(result)), None)):
        return ""
    if result.length:
        place = (getattr(point, "description", None) or "a row").partition(" (")[0]
    else:
        place = ", ".join(f"{name} = {value:.6g}" for name, value in point.inputs.items())
    return f"{place}: {point.candidate:.5g} for the operator's {point.baseline:.5g}"


def _when_compiled(result: ulpgate.Result, fused: ulpgate.Result) -> str:
    example = "the same example" if _example(fused) == _example(result) else _example(fused)
    return "; ".join(filter(None, [_verdict(fused), example]))


def _is_doubtful(result: ulpgate.Result) -> bool:
    return result.verdict == "unsafe" or bool(_unlike_specials(result))


def _table(heads: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [heads.split(" | "), ["---"] * (heads.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cells(rewrite: Rewrite, result: ulpgate.Result) -> list[str]:
    return [
        rewrite.call,
        result.dtype,
        _verdict(result),
        f"{result.candidate.max_ulp:,.4g}",
        f"{result.baseline.max_ulp:,.4g}",
    ]


def markdown_section(chosen: Iterable[Rewrite], compile: Callable[..., Any] = compiled) -> str:
    results, skipped = [], []
    for rewrite in chosen:
        try:
            steps = rewrite.applying(rewrite.decomposition)
            results += [(rewrite, judged(rewrite, dtype, steps)) for dtype in ("fp16", "bf16")]
        except ulpgate.RequestError as error:
            print(f"{rewrite.call}: {error}", file=sys.stderr)
            skipped.append(f"`{rewrite.operator}`".replace("aten.", "").replace(".default", ""))
    results.sort(key=lambda pair: (_SEVERITIES.index(pair[1].severity), pair[0].call))
    unlike = [pair for pair in results if not _is_alike(pair[1])]
    listed = {_name(rewrite) for rewrite, _ in unlike}
    alike = dict.fromkeys(_name(rewrite) for rewrite, _ in results if _name(rewrite) not in listed)
    doubtful = [
        (rewrite, result, judged(rewrite, result.dtype, compile(rewrite)))
        for rewrite, result in unlike
        if _is_doubtful(result)
    ]
    harmless = dict.fromkeys(_name(one) for one, result in unlike if not _is_doubtful(result))
    unsafe = sum(result.verdict == "unsafe" for _, result in results)
    remaining = [fused.severity for _, _, fused in doubtful if fused.severity]
    worst = f", at worst `{min(remaining, key=_SEVERITIES.index)}`" if remaining else ""
    heads = "Operator | Format | Verdict | Max ULP | Operator's max ULP"
    paragraphs = [
        f"Of {len(results)} results, {unsafe} are `unsafe` under `strict` when each 16-bit step "
        "rounds, as in eager mode. Inductor fuses the steps and can keep them in fp32: under "
        f"`torch.compile`, {len(remaining)} of those are still `unsafe`{worst}.",
        "The candidates are the decompositions in `torch._decomp` that Inductor applies to a "
        "pointwise operator, a softmax or a norm, in Inductor's version where it has its own. The "
        "eager operator is the baseline, and its trace is the reference, so no formula was "
        "written. Most operators are traced through their `torch._decomp` form, so one that is "
        "wrong in exact arithmetic would show as the operator's error. One variable takes every "
        f"finite value, several take {SAMPLES['scalars']:,} samples, and rows take "
        f"{SAMPLES['rows']} of length {LENGTH}. All ran on the CPU, with PyTorch "
        f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()}), by "
        "`python -m benchmarks.torch_decompositions`.",
        _table(
            f"{heads} | Example | Under `torch.compile`",
            (
                [*_cells(rewrite, result), _example(result), _when_compiled(result, fused)]
                for rewrite, result, fused in doubtful
            ),
        ),
        f"Other bits, but no regression: {', '.join(harmless) or 'none'}.",
        f"The same bits in both formats: {', '.join(alike) or 'none'}.",
        "Not judged, because they take or give no 16-bit floats, need arguments that the script "
        "does not make, or are decomposed only for other types: "
        f"{', '.join(skipped) or 'none'}.",
    ]
    return "\n\n".join(paragraphs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators, and print the section")
    names = parser.parse_args().names
    section = markdown_section(
        one for one in rewrites() if not names or one.operator._opname in names
    )
    print(section) if names else write_section(TITLE, section)


if __name__ == "__main__":
    main()
