"""A PyTorch function's graph, checked against what the function really returns."""

import math
from dataclasses import replace

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.approximations.semantics.lowering import lower
from ulpgate.candidates.batches import Batches, RefusalError, taken
from ulpgate.candidates.calls import Caller
from ulpgate.inputs.samples import sample_inputs
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.simulation import arch_number
from ulpgate.programs.torch.trace import trace
from ulpgate.sweep.blocks import Columns, size_of

_TRACED_INPUTS = 13  # a prime, so that no reshaping of them passes for another
_CHECKED_VALUES = 1024
# PyTorch's library functions and sums round otherwise than the graph's ideal ones, and a function
# that is badly conditioned at some inputs magnifies that. So a few results may differ.
_SHARE_THAT_MAY_DIFFER = 1 / 32
_LEAST_TOLERANCE = 2.0**-10


def checked_trace(caller: Caller, example: Columns, multiple: int) -> Graph:
    """Raises `FormulaError` where there is no graph, or it is not the function's."""
    interface, size = caller.interface, size_of(example)
    dtype, lengths, output = interface.dtype, interface.lengths, interface.output
    gpu = SimulatedGpu(arch_number(interface.request.arch))
    count = max(2 * _TRACED_INPUTS, _CHECKED_VALUES // interface.length)
    everywhere = dict.fromkeys(interface.variables, dtype.span(-math.inf, math.inf))
    inputs = sample_inputs(count, dtype, lengths, everywhere, everyday_share=1)
    try:
        caller.invoke(taken(inputs, np.arange(size) % count), gpu)
    except RefusalError:  # it takes only the request's own inputs
        own = interface.sample(count)
        inputs = taken(own, np.arange(count) % size_of(own))
    few = caller.arrays(taken(inputs, np.arange(_TRACED_INPUTS * multiple) % count))
    with replace(caller.program, compiling=None).running(gpu):
        graph = trace(caller.apply, few, lengths, caller.shared)
    if graph.uses_rows and not lengths:
        raise FormulaError("it makes a row out of single values, which needs `length`")
    lowered = lower(graph, dtype, output, graph.options, lengths)
    caller = replace(caller, interface=replace(interface, reference=lowered))
    real = Batches(caller, gpu, (size,)).run(inputs).astype(np.float64)
    traced = interpret(lowered, inputs)[-1].astype(np.float64)
    precision = min(one.precision or 64 for one in (dtype, output))
    differs = _differ(real, traced, max(2.0 ** (2 - precision), _LEAST_TOLERANCE))
    if differs.mean() > _SHARE_THAT_MAY_DIFFER:
        at = np.unravel_index(differs.argmax(), differs.shape)
        place = ", ".join(f"{name} = {values[at[0]]}" for name, values in inputs.items())
        raise FormulaError(
            f"its trace disagrees with it, giving {traced[at]:.6g} where it gives {real[at]:.6g}"
            + ("" if lengths else f", at {place}")
        )
    return graph


def _differ(real: Array, traced: Array, tolerance: float) -> Array:
    sizes = np.abs(real[np.isfinite(real) & (real != 0)])
    allowed = tolerance * (np.abs(traced) + (np.median(sizes) if sizes.size else 0))
    is_near = np.isfinite(traced) & (np.abs(real - traced) <= allowed)
    return np.asarray(~(is_near | (real == traced) | (np.isnan(real) & np.isnan(traced))))
