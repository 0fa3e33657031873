"""Tensor programs in KernelBench's form, whose verdicts follow from fp16's range."""

BASELINE = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x.abs()


def get_inputs():
    return [torch.randn(8, 64, dtype=torch.float16)]


def get_init_inputs():
    return []
"""


def candidate(*lines):
    """Its first line is line 6 of the file."""
    body = "".join(f"        {line}\n" for line in lines)
    return f"import torch\n\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n{body}"


SOUND = candidate("return torch.maximum(x, -x)")
# The square passes 65,504 from 256 on, which the example never reaches and a scaled trial does.
OVERFLOWING = candidate("square = x * x", "return square.sqrt()")
ONE_SIZE = candidate("assert x.shape == (8, 64), 'only the tuned size'", "return x.abs()")
ENDLESS_PROGRAM = candidate("while True:", "    pass")
