"""`ulpgate run`: a script, a module or pytest on the simulated device."""

import os
import re
import runpy
import shutil
import sys
from importlib.metadata import entry_points
from typing import Annotated

import typer

from ulpgate.schema.errors import RequestError

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str], typer.Argument(help="SCRIPT.py, -m MODULE or pytest, and its arguments.")
    ],
    arch: Annotated[str, typer.Option(help="sm_80, sm_89 or sm_90.")] = "sm_90",
) -> int | None:
    """Run Python code with a simulated GPU in the place of a real one."""
