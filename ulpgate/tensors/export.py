"""A witness as a test that needs only PyTorch and the candidate."""

import base64
import io
import os
import pickle
import sys
import textwrap
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ulpgate.programs.torch.weights import modules_of, weights_of
from ulpgate.tensors.arguments import Values, elements_in, tensors_in
from ulpgate.tensors.comparison import Comparison, Trial
from ulpgate.tensors.formats import copy_of
from ulpgate.tensors.sides import GRADIENT
from ulpgate.tensors.yardstick import NOT_FINITE, Regression

MAX_ELEMENTS = 1 << 19
_TEST = '''\
{title}

import base64
import io
import runpy
import zlib

import torch


def test_witness({fixture}):
    saved = io.BytesIO(zlib.decompress(base64.b64decode(SAVED)))
    trial = torch.load(saved, map_location={device!r}, weights_only=False)
{body}


SAVED = """
{saved}
"""
'''


def exported_test(
    comparison: Comparison, trial: Trial, values: Values, found: Regression, origin: str | None
) -> str:
    """`origin` is an expression for the candidate. Nothing, if the trial is too large to hold."""
    if elements_in(values) > MAX_ELEMENTS:
        return ""
    side, example = comparison.sides["candidate"], comparison.example
    function, is_on_device = side.program.function, trial.launches or side.program.place == "gpu"
    tensors = {name: copy_of(values[name]) for name in tensors_in(example.values)}
    for name in tensors.keys() & set(comparison.differentiated):
        tensors[name].requires_grad_()
    args, keywords = example.arguments(values | tensors)
    own = weights_of(modules_of(function, lambda: None))
    names = {side.weights[one]: name for name, one in own.items() if one in side.weights}
    trial_data: dict[str, Any] = {"args": args, "kwargs": keywords, "tensors": tensors}
    origin, device = origin or _origin(function, trial_data), "cuda" if is_on_device else "cpu"
    lines = [f"candidate = {origin}" if origin else "# A fixture named `candidate` must give it."]
    if names and isinstance(function, torch.nn.Module):
        trial_data["weights"] = {own: values[name] for name, own in names.items()}
        lines += [f'candidate.to({device!r}).load_state_dict(trial["weights"], strict=False)']
    lines += ['output = candidate(*trial["args"], **trial["kwargs"])']
    name = found.output.removeprefix(GRADIENT)
    result = f'trial["tensors"][{name!r}]' if name in tensors else name
    result = f"candidate.state_dict()[{names[name]!r}]" if name in names else result
    if found.output.startswith(GRADIENT):
        pairs = {
            key.removeprefix("cotangent of "): one
            for key, one in values.items()
            if key.startswith("cotangent of output")
        }
        trial_data["cotangents"] = list(pairs.values())
        lines += [f'torch.autograd.backward([{", ".join(pairs)}], trial["cotangents"])']
        result = (
            f"candidate.get_parameter({names[name]!r}).grad" if name in names else f"{result}.grad"
        )
    if found.cause == "bias":
        exact = comparison.run("reference", values, trial.recipe).outputs[found.output]
        trial_data["exact"] = exact.detach().clone()
    lines += _assertion(trial, found, result)
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        torch.save(trial_data, saved := io.BytesIO())
        text = base64.b64encode(zlib.compress(saved.getvalue())).decode()
        return _TEST.format(
            title=f"# {found.severity}: " + " ".join(trial.recipe.words().split()),
            fixture="" if origin else "candidate",
            device=device,
            body=textwrap.indent("\n".join(lines), "    "),
            saved="\n".join(text[at : at + 100] for at in range(0, len(text), 100)),
        )
    return ""


def file_origin(path: str, name: str) -> str:
    is_below = not (relative := os.path.relpath(path)).startswith("..")
    return f"runpy.run_path({relative if is_below else path!r})[{name!r}]"


def _origin(function: Callable[..., Any], trial_data: dict[str, Any]) -> str | None:
    """A function at the top of its file, or else whatever pickles by an importable name."""
    code, name = getattr(function, "__code__", None), getattr(function, "__name__", "")
    if (
        code
        and getattr(function, "__globals__", {}).get(name) is function
        and os.path.isfile(code.co_filename)
    ):
        spec = getattr(sys.modules.get(function.__module__), "__spec__", None)
        if not (spec and spec.parent):
            return file_origin(code.co_filename, name)
    with suppress(pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        if b"__main__" not in pickle.dumps(function):
            trial_data["candidate"] = function
            return 'trial["candidate"]'
    return None


def _assertion(trial: Trial, found: Regression, result: str) -> list[str]:
    given, wanted, exact = found.values
    if found.cause == "fault":
        return ["torch.cuda.synchronize()  # compute-sanitizer shows the fault on a device"]
    if found.cause == "shape":
        shape, dtype = trial.forms.get(found.output, ([], None))
        return [f"assert (list({result}.shape), {result}.dtype) == ({shape}, {dtype})"]
    assert given is not None
    assert exact is not None
    if found.cause == "bias":
        limit = sum(side.bias for side in trial.figures[found.output]) / 2
        return [
            f'result, exact = {result}.double(), trial["exact"]',
            "bias = ((result - exact) * exact).nansum().abs() / exact.square().nansum()",
            f"assert bias <= {limit:.3g}",
        ]
    value = f"{result}[{found.place}].double()"
    if found.cause == "lost_nan":
        return [f"assert {value}.isnan()"]
    if found.cause == "lost_infinity":
        return [f'assert {value} == float("{wanted}")']
    if found.cause in NOT_FINITE:
        return [f"assert {value}.isfinite()  # the exact value is {exact:.7g}"]
    return [
        f"assert abs({value} - {exact!r}) <= {abs(given - exact) / 2:.3g}  # it gave {given:.7g}"
    ]
