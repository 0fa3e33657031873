"""One compiled CUDA kernel, with what its compiler said of it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from ulpgate.approximations.errors import FormulaError, suggestion
from ulpgate.gpu.compiler import Compiled
from ulpgate.gpu.ptx.fusing import without_fusing
from ulpgate.gpu.ptx.kernel import Kernel, Location
from ulpgate.gpu.ptx.linker import link, outline
from ulpgate.gpu.ptx.parser import Module, parse
from ulpgate.programs.cuda.source import CudaSource, is_users


@lru_cache(maxsize=32)
def _parsed(ptx: str, is_compiled: bool) -> Module:
    return parse(ptx, is_users if is_compiled else None)


@lru_cache(maxsize=32)
def _linked(module: Module, entry: str, may_fuse: bool) -> Kernel:
    return link(module, entry) if may_fuse else without_fusing(link(module, entry))


@dataclass(frozen=True, eq=False)
class CudaProgram:
    code: Compiled
    module: Module
    texts: Mapping[str, str]  # the source by the name of its file; "" is the main one
    names: tuple[str, ...] = ()  # of the kernel's parameters, where the PTX has lost them
    compiler: str = ""
    may_fuse: bool = True

    @classmethod
    def of_source(cls, source: CudaSource, target: str) -> Self:
        """`target` is such as `compute_90`, or a device's own, such as `sm_80`."""
        code, options = source.compiled(target), source.options
        headers = {os.path.normpath(path): text for path, text in source.files.headers}
        return cls(
            code,
            _parsed(code.ptx, True),
            {"": source.text, **headers},
            source.parameters,
            " ".join([f"{code.compiler} for {target}", *options]),
            not any(option.endswith("fmad=false") for option in options),
        )

    @classmethod
    def of_generated(cls, code: Compiled, target: str) -> Self:
        compiler = f"{code.compiler} for {target}"
        return cls(code, _parsed(code.ptx, True), {"": ""}, compiler=compiler)

    @classmethod
    def of_ptx(cls, text: str, wanted: str) -> Self:
        """A C++ kernel may go by the identifier in its mangled name."""
        module = _parsed(text, False)
        entries = [name for name in module.entries if wanted in (name, "")]
        entries = entries or [name for name in module.entries if f"{len(wanted)}{wanted}" in name]
        if len(entries) != 1:
            listed = ", ".join((entries or module.entries)[:8]) or "none"
            raise FormulaError(
                f"`launch.kernel` must name one `.entry` of the PTX, which has {listed}"
                f"{suggestion(wanted, module.entries) if wanted else ''}"
            )
        return cls(Compiled(b"", text, entries[0]), module, {"": text})

    @property
    def kernel(self) -> Kernel:
        """Raises `UnsupportedError` where the simulator cannot run it."""
        return _linked(self.module, self.code.entry, self.may_fuse)

    @property
    def outline(self) -> Kernel:
        """Its parameters and launch bounds, with no instructions."""
        return outline(self.module, self.code.entry)

    def line(self, location: Location) -> str:
        text = self.texts.get(location.file, self.texts[""])
        return "".join(text.split("\n")[location.line - 1 : location.line])
