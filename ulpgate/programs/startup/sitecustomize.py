"""Enters the simulated device as Python starts, and so in a command's child processes too."""

import atexit
import os
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _start() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (hidden := PathFinder.find_spec(__name__, others)) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
    stack = ExitStack()
    try:
        from ulpgate.programs.simulation import simulated_gpu

        stack.enter_context(simulated_gpu(os.environ.get("ULPGATE_RUN_ARCH", "sm_90")))
    except Exception as error:  # Python would go on, and tests that need a GPU would be skipped
        print(f"ulpgate run: {sys.executable} has no simulated device: {error}", file=sys.stderr)
        os._exit(2)
    atexit.register(stack.close)


if __name__ == "sitecustomize":
    _start()
