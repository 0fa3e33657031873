"""The simulator in a device's place, so that the GPU back end's own kernels can run without one."""

from typing import Any

import numpy as np

from ulpgate.approximations.codegen.backend import Backend
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.compiler import SIMULATED_ARCHITECTURE, compile_source
from ulpgate.gpu.device import Device
from ulpgate.gpu.ptx.kernel import Call, Kernel, Pointer
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome, Simulator


class SimulatedDevice(Device):
    def __init__(self, cpu: Backend, architecture: int = SIMULATED_ARCHITECTURE) -> None:
        super().__init__(0, "simulator", architecture, "")
        self._cpu = cpu

    def load_source(self, source: str, entry: str) -> Any:
        return self.load(compile_source(source, f"compute_{self.architecture}").ptx.encode(), entry)

    def load(self, code: bytes, entry: str) -> Any:
        """A simulator is made at the first call, which shows the parameters that are pointers."""
        return link(parse(code.decode()), entry), {}

    def call(self, kernel: Any, call: Call, outline: Kernel | None = None) -> None:
        linked, simulators = kernel
        pointers = call.pointers
        if pointers not in simulators:
            simulators[pointers] = Simulator(linked, pointers, self._cpu, self.architecture)
        simulators[pointers].run(call, Outcome())

    def run(
        self, kernel: Any, shape: tuple[int, int], given: Array, result_bytes: int,
        scratch_bytes: int, *scalars: np.generic,
    ) -> Array:  # fmt: skip
        results = np.zeros(result_bytes, np.uint8)
        scratch = np.full(scratch_bytes, 0x7F, np.uint8)
        pointers = map(Pointer, ("given", "results", "scratch"), (given, results, scratch))
        numbers = [int(scalar.item()) for scalar in scalars]
        self.call(kernel, Call([*pointers, *numbers], shape[:1], shape[1:]))
        return results
