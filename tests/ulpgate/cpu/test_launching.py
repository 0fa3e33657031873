"""What only the CPU's programs have: launches of other programs, shuffles and host addresses."""

import numpy as np
import pytest

from ulpgate.approximations.codegen.ir import Builder, Permutation
from ulpgate.cpu.backend import CpuBackend


def results_of(builder, given, size):
    kernel = CpuBackend().compile(builder.finish(), False)
    return kernel.launch(1, {"x": given.view(np.int32)}, {"y": size})["y"]


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_a_launched_program_shuffles_once_for_each_block(bits):
    indices = np.random.default_rng(bits).integers(0, 256, 128)
    inner, outer, words = Builder(), Builder(), 128 * bits // 32
    target, source = inner.buffer("to", "i32", "output"), inner.buffer("from", "i32")
    order = Permutation(target, source, bits, tuple(indices.tolist()))
    inner.permute(order, inner.block * words, 0)
    buffers = {"to": outer.buffer("y", "i32", "output"), "from": outer.buffer("x", "i32")}
    outer.launch(inner.finish(), 2, buffers)
    given = np.arange(256, dtype=f"u{bits // 8}")
    assert results_of(outer, given, 2 * words).view(given.dtype).tolist() == [*indices] * 2


def test_nested_launches_take_arguments_and_reach_memory_by_address():
    inner, middle, outer = Builder(), Builder(), Builder()
    total = inner.variable("i32")
    total.set(0)
    with inner.repeat(inner.argument(2)) as index:
        total.set(total.get() + inner.read(inner.argument(0) + index * 2, 2))
    inner.write(inner.argument(1), total.get(), 4)
    middle.launch(inner.finish(), 1, {}, middle.argument(0), middle.argument(1), 10)
    with middle.each(32) as index:
        middle.store(middle.buffer_at(middle.argument(1) + 4, "i32"), index, index.to("i32"))
    x, y = outer.buffer("x", "i32"), outer.buffer("y", "i32", "output")
    outer.launch(middle.finish(), 1, {}, outer.address(x), outer.address(y))
    assert results_of(outer, np.arange(64, dtype=np.uint16), 33).tolist() == [45, *range(32)]
