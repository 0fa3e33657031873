"""PyTorch's CPU activations over all fp16 and bf16 inputs. Needs `pip install torch`."""

from functools import partial

import ulpgate

_TANH_FORM = "x*sigmoid(2*sqrt(2/pi)*(x + 0.044715*x**3))"  # 0.5*(1 + tanh(u)) is sigmoid(2*u)
# Each row: its label, the function in torch.nn.functional, its settings, and what it stands for.
ACTIVATIONS = (
    ("GELU", "gelu", {}, "x*normcdf(x)"),
    ("GELU, tanh form", "gelu", {"approximate": "tanh"}, _TANH_FORM),
    ("SiLU", "silu", {}, "x*sigmoid(x)"),
    ("Mish", "mish", {}, "x*tanh(logaddexp(x, 0))"),
    ("softplus", "softplus", {}, "logaddexp(x, 0)"),
    ("log-sigmoid", "logsigmoid", {}, "-logaddexp(-x, 0)"),
)


def markdown_table() -> str:
    import torch

    lines = [
        f"PyTorch {torch.__version__} on the CPU ({torch.backends.cpu.get_cpu_capability()}). "
        "The tanh form of GELU is judged against its own formula.",
        "",
        "| Function | Format | `strict` | `torch` | Max ULP | At x | Violations | Misrounded "
        "| NaN or infinite |",
        "|---|---|---|---|--:|--:|--:|--:|--:|",
    ]
    for label, name, settings, reference in ACTIVATIONS:
        function = partial(getattr(torch.nn.functional, name), **settings)
        report = ulpgate.evaluate(
            candidate=function, reference=reference, dtype=["fp16", "bf16"], backend="cpu"
        )
        for result in report.results:
            measures = result.candidate
            cells = (
                label,
                result.dtype,
                result.verdicts["strict"],
                result.verdicts["torch"],
                f"{measures.max_ulp:,.3f}",
                f"{measures.worst.inputs['x']:.5g}" if measures.worst else "",
                f"{measures.violations:,}",
                f"{measures.misrounded:,}",
                f"{measures.nan + measures.overflow:,}",
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown_table())
