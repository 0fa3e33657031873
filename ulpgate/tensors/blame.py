"""The operator or the kernel line at which a result goes infinite, or its error enters."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ulpgate.gpu.ptx.blame import Tracker
from ulpgate.gpu.ptx.kernel import KernelError, Location
from ulpgate.programs.blame import blame_for, predicate
from ulpgate.programs.device import FILLERS, SimulatedGpu
from ulpgate.programs.torch.operators import eager_mode, user_source
from ulpgate.tensors.arguments import Values
from ulpgate.tensors.comparison import Comparison, Trial
from ulpgate.tensors.formats import Tensor, are_identical, format_name, is_float
from ulpgate.tensors.reference import Exact
from ulpgate.tensors.sides import RefusedError
from ulpgate.tensors.yardstick import Regression

_MOST_WORK = 1 << 25
_MOST_OPERATORS = 1500  # that are followed; a loop has shown its kind by then
_MAGNIFIES = 4
_FILLING = ("empty", "full", "fill", "masked_fill", "where", "scalar_tensor", "new_", "lift_fresh")
_OTHER_MATHEMATICS = "it computes something else, even in fp64"
_APPROXIMATION = "it is as far off even in fp64"


class Culprit(NamedTuple):
    text: str = ""
    location: Location | None = None
    reason: str = ""
    operands: tuple[Tensor, Tensor] | None = None  # of a dot product that overflows
    gist: str = ""  # the reason with no lines and figures, where it has them


class _Site(NamedTuple):
    text: str
    line: int | None
    format: str

    def blamed(self, clause: str, operands: tuple[Tensor, Tensor] | None = None) -> Culprit:
        location = Location("", self.line) if self.line else None
        return Culprit(self.text, location, f"`{self.text}` {clause}", operands)


def blame(comparison: Comparison, trial: Trial, values: Values, found: Regression) -> Culprit:
    """`values` are the trial's, with any cotangents."""
    if fault := found.fault:
        return Culprit(fault.source, fault.location, found.detail, gist=fault.cause)
    if found.detail:
        return Culprit(reason=found.detail)
    if trial.work > _MOST_WORK:
        return Culprit()
    recipe, (given, _, exact) = trial.recipe, found.values
    assert given is not None
    assert exact is not None

    def result(mode: Any = None, filler: int = recipe.filler, **conditions: Any) -> Tensor:
        gpu = SimulatedGpu(comparison.arch, recipe.outcome, filler, **conditions)
        output = comparison.run("candidate", values, recipe, gpu, mode).outputs[found.output]
        records.append(gpu.record)
        return output

    records: list[Any] = []
    is_small = found.cause in ("rounding", "bias")
    with suppress(RefusedError, KernelError, KeyError):
        other = next(filler for filler in FILLERS if filler != recipe.filler)
        if not are_identical(result()[found.place], result(filler=other)[found.place]):
            return Culprit(reason="it is left unwritten, or comes from memory that nothing wrote")
        if trial.launches:
            address = (output := result(tracker=(tracker := Tracker())))[found.place].data_ptr()
            if culprit := tracker.culprit(address, exact):
                blamed = blame_for(culprit, records[-1].lines)
                location = culprit.evaluated.instruction.location
                gist = f"`{blamed.culprit}` {predicate(culprit)}"
                return Culprit(blamed.culprit, location, blamed.reason, gist=gist)
            if math.isfinite(given):  # a shadow cannot follow what kernels write
                return Culprit()
        with eager_mode():
            output = result(shadow := _Shadow())
        if not is_float(output.dtype) or found.cause == "lost_nan":
            return Culprit()
        unrounded = shadow.of(output)[found.place].item()
        is_mended = unrounded == exact or (
            math.isfinite(unrounded) and not abs(unrounded - given) <= abs(unrounded - exact)
        )
        if not math.isfinite(given):
            is_nan = math.isnan(given)
            own = [shadow.nan, shadow.infinity] if is_nan else [shadow.infinity, shadow.nan]
            firsts = [shadow.overflow, *own] if is_mended else [*own, shadow.overflow]
            return next(filter(None, firsts), Culprit())
        if is_mended or shadow.operators > _MOST_OPERATORS:
            return shadow.overflow or (shadow.rounding() if is_mended or is_small else Culprit())
        return Culprit(reason=_APPROXIMATION if is_small else _OTHER_MATHEMATICS)
    return Culprit()


class _Shadow(TorchDispatchMode):  # type: ignore[misc]
    """Runs each operator as it is, and beside it on values that nothing has rounded."""

    def __init__(self) -> None:
        super().__init__()
        self._exact, self._memory = Exact(), dict[tuple[int, Any], tuple[Any, Tensor]]()
        self.operators = 0
        # The first of each: past a format's range, past fp64's or at a pole, and NaN.
        self.overflow: Culprit | None = None
        self.infinity: Culprit | None = None
        self.nan: Culprit | None = None
        # The relative error that each site made, and by which its results' exceeds its operands'.
        self._rounded: dict[_Site, float] = defaultdict(float)
        self._gained: dict[_Site, float] = defaultdict(float)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def of(self, tensor: Tensor) -> Tensor:
        """By its storage, so that views and writes in place carry over."""
        if not is_float(tensor.dtype) or tensor.layout != torch.strided:
            return tensor.clone()
        storage = tensor.untyped_storage()
        if (key := (id(storage), tensor.dtype)) not in self._memory:
            whole = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            self._memory[key] = storage, whole.detach().to(torch.float64, copy=True)
        return self._memory[key][1].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if (
            operator.is_view
            or "empty" in operator._opname
            or torch.Tag.inplace_view in operator.tags
        ):
            return operator(*args, **keywords)
        self.operators += 1
        if self.operators > _MOST_OPERATORS:
            return operator(*args, **keywords)
        with torch._C.DisableTorchFunction():
            given = (args, keywords)
            wide = tree_map_only(torch.Tensor, lambda one: one.to(_wide(one), copy=True), given)
            operands = [
                one for one in tree_leaves(wide) if torch.is_tensor(one) and one.is_floating_point()
            ]
            shadows = tree_map_only(torch.Tensor, self.of, given)
            pairs = zip(tree_leaves(wide), tree_leaves(shadows), strict=True)
            inherited = max(
                (
                    _error(*pair)
                    for pair in pairs
                    if torch.is_tensor(pair[0]) and pair[0].is_floating_point()
                ),
                default=0.0,
            )
            is_finite = all(one.isfinite().all() for one in operands)
            has_nan = any(one.isnan().any() for one in operands)
            results = operator(*args, **keywords)
            with suppress(RuntimeError):  # an operator that fp64 lacks starts its shadow anew
                local, unrounded = (
                    tree_leaves(self._exact.applied(operator, *one)) for one in (wide, shadows)
                )
                for result, own, shadow in zip(tree_leaves(results), local, unrounded, strict=True):
                    if torch.is_tensor(result) and is_float(result.dtype):
                        self.of(result).copy_(shadow)
                        self._note(operator, args, result, own, inherited, is_finite, has_nan)
        return results

    def _note(
        self, operator: Any, args: Any, result: Tensor, local: Tensor, inherited: float,
        is_finite: bool, has_nan: bool,
    ) -> None:  # fmt: skip
        name, wide = operator._opname, result.double()
        text, position = user_source()
        site = _Site(text or f"aten.{name}", position and position[0], format_name(result.dtype))
        if not self.overflow and (overflowed := ~wide.isfinite() & local.isfinite()).any():
            operands = None
            if name in ("mm", "bmm"):
                *batch, row, column = overflowed.nonzero()[0].tolist()
                operands = args[0][(*batch, row)].clone(), args[1][(*batch, ..., column)].clone()
            self.overflow = site.blamed(f"overflows in {site.format}", operands)
        if not name.startswith(_FILLING):
            if not self.infinity and is_finite and wide.isinf().any():
                self.infinity = site.blamed("becomes infinite")
            if not self.nan and not has_nan and wide.isnan().any():
                self.nan = site.blamed("has no value" if is_finite else "makes NaN of an infinity")
        self._rounded[site] += _error(wide, local)
        self._gained[site] += _error(wide, self.of(result)) - inherited

    def rounding(self) -> Culprit:
        if not self._gained:
            return Culprit()
        site = max(self._gained, key=self._gained.__getitem__)
        if self._gained[site] <= _MAGNIFIES * self._rounded[site]:
            return site.blamed(f"loses accuracy in {site.format}")
        earlier = list(self._rounded)[: list(self._rounded).index(site) + 1]
        source = max(earlier, key=self._rounded.__getitem__)
        return site.blamed(f"magnifies the rounding of `{source.text}` to {source.format}")


def _wide(tensor: Tensor) -> Any:
    return torch.float64 if is_float(tensor.dtype) else tensor.dtype


def _error(given: Tensor, wanted: Tensor) -> float:
    """Relative, in the norm, over the elements that are finite in both."""
    is_finite = given.isfinite() & wanted.isfinite()
    error, size = (
        one.where(is_finite, 0).double().norm().item() for one in (given - wanted, wanted)
    )
    return float(min(error / size, 1e6)) if size else float(error > 0)
