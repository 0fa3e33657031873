"""Modules' parameters: which a function has, and which are the same weight on two sides."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ulpgate.programs.torch.operators import eager_mode
from ulpgate.programs.torch.places import tensors_in

Weights = dict[str, Any]  # tensors, by their names in a module
_SEEDED_STEPS = 32  # on each side of the value; bf16 holds 1 + k/64


def modules_of(function: Callable[..., Any], example: Callable[[], Any]) -> list[Any]:
    """The outermost ones. `example` calls the function, which may only wrap a module."""
    inner = function.func if isinstance(function, partial) else function
    found = [getattr(inner, "__self__", inner)]
    hook = torch.nn.modules.module.register_module_forward_pre_hook
    if not isinstance(found[0], torch.nn.Module):
        with hook(lambda module, args: found.append(module)), eager_mode():
            example()
    modules = dict.fromkeys(one for one in found if isinstance(one, torch.nn.Module))
    inside = {part for module in modules for part in module.modules() if part is not module}
    return [module for module in modules if module not in inside]


def weights_of(modules: list[Any]) -> Weights:
    weights = {}
    for number, module in enumerate(modules):
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            prefix = f"{number}." if len(modules) > 1 else ""
            weights[prefix + name.replace("_orig_mod.", "")] = tensor
    return weights


def is_learned(name: str, tensor: Any) -> bool:
    """Training changes a norm's statistics too. Other buffers may be constants of the code."""
    return isinstance(tensor, torch.nn.Parameter) or name.endswith(("running_mean", "running_var"))


def paired(first: Weights, second: Weights) -> dict[str, str]:
    """Names in `first` to names in `second`, of one shape: by name, by its last part, by order."""
    pairs: dict[str, str] = {}
    keys: list[Callable[[str], str]] = [str, lambda name: name.rpartition(".")[2], lambda name: ""]
    for key in keys:
        for name in (name for name in first if name not in pairs):
            alike = (
                other
                for other, tensor in second.items()
                if (key(other), tensor.shape) == (key(name), first[name].shape)
                and other not in pairs.values()
            )
            if other := next(alike, None):
                pairs[name] = other
    return pairs


class Borrowing(TorchFunctionMode):  # type: ignore[misc]
    """Notes which of another side's weights are taken, as by `lambda x: f(x, norm.weight)`."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in weights.items()}
        self.taken: Weights = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*args, **keywords or {})
        is_about_form = isinstance(result, torch.Size | torch.dtype | torch.device | int)
        if not is_about_form or function is torch.Tensor.data_ptr:
            given = tensors_in((*args, *(keywords or {}).values()))
            self.taken |= {self._names[id(one)]: one for one in given if id(one) in self._names}
        return result


def holds_one_value(tensor: Any) -> bool:
    is_plain = tensor.is_floating_point() and tensor.numel() and not tensor.is_sparse
    return bool(is_plain and (tensor == tensor.flatten()[0]).all())


def seeded(tensor: Any, seed: int) -> Any:
    """The same steps from any value, so a weight of 0 that is used as 1 + w still matches a 1."""
    generator = torch.Generator().manual_seed(seed % 2**63)
    steps = torch.randint(1, _SEEDED_STEPS, tensor.shape, generator=generator)
    signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
    value = tensor.detach().flatten()[0].item()
    moved = value + (abs(value) or 1) * signs * steps.double() / (2 * _SEEDED_STEPS)
    return moved.to(tensor.device, tensor.dtype)


def with_values(function: Callable[..., Any], values: Mapping[Any, Any]) -> Callable[..., Any]:
    """The function, with other values in some parameters during each call."""

    @wraps(getattr(function, "forward", function), updated=())
    def swapped(*args: Any, **keywords: Any) -> Any:
        own = {parameter: parameter.data for parameter in values}
        try:
            for parameter, value in values.items():
                parameter.data = value
            return function(*args, **keywords)
        finally:
            for parameter, value in own.items():
                parameter.data = value

    if not inspect.isroutine(function):
        swapped.__name__ = type(function).__name__
    return swapped
