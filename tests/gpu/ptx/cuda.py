"""Compiles CUDA with NVRTC, and runs it in the simulator."""

import numpy as np

from ulpgate.cpu.backend import CpuBackend
from ulpgate.gpu.compiler import compile_apart
from ulpgate.gpu.ptx.kernel import Call, Pointer
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome, Simulator

X = np.random.default_rng(0).integers(1, 100, 1024).astype(np.float32)  # sums of them are exact
PARAMETERS = "float* x, float* y, float* work, int* flags"


class Cuda:
    """A kernel's body, which starts on line 2 and has `t`, `b`, `i` and the macro BROKEN."""

    def __init__(self, body, broken=False, head="", parameters=PARAMETERS, arch=90):
        start = "int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t;"
        kernel = f'extern "C" __global__ void k({parameters}) {{ {start}\n{body}\n}}'
        self.source = f'{head}\n#line 1 "k.cu"\n{kernel}'
        self.lines = ["", "", *body.split("\n")]
        options = ("--std=c++17", "-lineinfo", f"-DBROKEN={int(broken)}")
        self.ptx = compile_apart(self.source, f"compute_{arch}", options, "").ptx
        self.kernel, self.arch = (
            link(parse(self.ptx, lambda file: file.endswith("/k.cu")), "k"),
            arch,
        )

    def launch(self, arguments, grid=1, block=64, outcome=None, **options):
        call = Call(arguments, (grid,), (block,))
        simulator = Simulator(self.kernel, call.pointers, CpuBackend(), self.arch)
        simulator.run(call, outcome or Outcome(), **options)

    def __call__(self, grid=1, block=64, **options):
        """Gives `y`."""
        arrays = X.copy(), np.zeros_like(X), np.zeros_like(X), np.zeros(64, np.int32)
        names = "`x`", "`y`", "`work`", "`flags`"
        self.launch(list(map(Pointer, names, arrays)), grid, block, **options)
        return arrays[1]

    def marks(self, error):
        """Whether a fault's lines are those that end in `// here`."""
        named = {at.line for at in (error.location, error.other_location) if at}
        return named == {at for at, line in enumerate(self.lines) if line.endswith("// here")}
