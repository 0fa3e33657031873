"""Calls one side of a comparison: on its own copies, with given weights, and with gradients."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ulpgate.gpu.ptx.kernel import KernelError
from ulpgate.programs.calling import call, described
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.python import PythonProgram
from ulpgate.programs.torch.places import mark
from ulpgate.tensors.arguments import Example, Values, outputs_of, tensors_in
from ulpgate.tensors.deadlines import deadline
from ulpgate.tensors.formats import Tensor, copy_of, is_float
from ulpgate.tensors.reference import Exact, widened

GRADIENT = "gradient of "


class RefusedError(Exception):
    """A side raised. The message names it."""

    def __init__(self, role: str, error: BaseException) -> None:
        super().__init__(f"the {role} raised {described(error)}")
        self.role = role


class Run(NamedTuple):
    outputs: Values  # what it returned, then the arguments that count as outputs, then gradients
    arguments: Values  # and weights, as the call left them
    mutated: frozenset[str]  # those that PyTorch saw written, even with the values that they had
    work: int = 0
    has_undefined_integers: bool = False


@dataclass(frozen=True, eq=False)
class Side:
    role: str
    program: PythonProgram
    timeout: float
    weights: dict[Any, str] = field(default_factory=dict)  # each parameter's or buffer's name
    needs_autograd: bool = False  # it raises under `no_grad`

    def run(
        self, example: Example, values: Values, gpu: SimulatedGpu, written: Collection[str] = (),
        differentiated: Collection[str] = (),
        cotangent: Callable[[str, Tensor], Tensor | None] | None = None,
        is_exact: bool = False, mode: Any = None,
    ) -> Run:  # fmt: skip
        """Raises `RefusedError`, `KernelError`, or `RequestError` if it does not return."""
        exact = Exact() if is_exact else None
        device = "cuda" if self.program.place == "gpu" else None
        copies = {
            name: copy_of(tensor, widened(tensor.dtype) if exact else None, device)
            for name, tensor in tensors_in(values).items()
            if name in example.values
        }
        leaves = {name: copies[name].requires_grad_() for name in differentiated if name in copies}
        for name in example.needs_grad - leaves.keys() - set(written):
            copies[name].requires_grad_()
        with torch.enable_grad():  # autograd lets nothing write to a leaf
            copies |= {name: _writable(leaf) for name, leaf in leaves.items()}
        if exact:
            for name, tensor in copies.items():
                exact.declare(tensor, example.values[name].dtype)
        args, keywords = example.arguments(values | copies)
        versions = {name: tensor._version for name, tensor in copies.items()}
        with ExitStack() as stack:
            stack.enter_context(self._with_weights(values, exact, device))
            leaves |= {name: one for one, name in self.weights.items() if name in differentiated}
            wants_grad = differentiated or example.needs_grad or self.needs_autograd
            stack.enter_context(torch.set_grad_enabled(bool(wants_grad)))
            with self._calling(gpu, exact.running() if exact else mode):
                mark([*copies.values(), *self.weights])
                returned = call(self.program.function, *args, **keywords)
            state = {name: tensor.detach() for tensor, name in self.weights.items()} | copies
            outputs = dict(outputs_of(returned)) | {name: state[name] for name in written}
            pairs = [
                (one, cotangent(name, one)) for name, one in tensors_in(outputs).items()
                if cotangent and is_float(one.dtype)
            ]  # fmt: skip
            # Tracking a kernel needs the results' own addresses, and `backward` may overwrite them.
            if not gpu.tracker:
                outputs |= {
                    name: _kept(one, bool(leaves)) for name, one in tensors_in(outputs).items()
                }
            if pairs := [
                (one, given) for one, given in pairs if one.requires_grad and given is not None
            ]:
                given = [copy_of(given, one.dtype, one.device) for one, given in pairs]
                with self._calling(gpu, exact.running() if exact else mode):
                    mark(given)
                    call(torch.autograd.backward, [one for one, _ in pairs], given)
            outputs |= {
                GRADIENT + name: one.grad for name, one in leaves.items() if one.grad is not None
            }
        after = {name: tensor.detach() for name, tensor in state.items()}
        mutated = frozenset(name for name in copies if copies[name]._version != versions[name])
        return Run(
            outputs, after, mutated, *((exact.work, exact.has_undefined_integers) if exact else ())
        )

    @contextmanager
    def _with_weights(
        self, values: Values, exact: Exact | None, device: str | None
    ) -> Iterator[None]:
        """The user's modules get their own values and gradients back afterwards."""
        own = [(tensor, tensor.data, tensor.grad) for tensor in self.weights]
        try:
            for tensor, name in self.weights.items():
                dtype, tensor.grad = tensor.dtype, None
                value = values[name].to(device or "cpu", widened(dtype) if exact else dtype)
                tensor.data = torch.empty_like(
                    tensor, dtype=value.dtype, device=value.device
                ).copy_(value)
                if exact:
                    exact.declare(tensor, dtype)
            yield
        finally:
            for tensor, data, grad in own:
                tensor.grad = None
                tensor.data = data
                tensor.grad = grad

    @contextmanager
    def _calling(self, gpu: SimulatedGpu, mode: Any) -> Iterator[None]:
        with deadline(self.role, self.timeout):
            try:
                with self.program.running(gpu), mode or nullcontext():
                    yield
            except KernelError:
                raise
            except (Exception, SystemExit) as error:
                raise RefusedError(self.role, error) from error


def _writable(leaf: Tensor) -> Tensor:
    if 0 in leaf.stride():
        return leaf
    return copy_of(leaf.detach()).copy_(leaf)


def _kept(output: Tensor, is_copied: bool) -> Tensor:
    kept = output.detach().clone() if is_copied else output.detach()
    vars(kept).update(vars(output))  # what `Exact` knows of it
    return kept
