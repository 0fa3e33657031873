"""`ulpgate run`: a command whose Python processes all have the simulated device."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ulpgate.schema.errors import RequestError

# Options after the command's name are its own.
SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str], typer.Argument(help="SCRIPT.py, -m MODULE, pytest or any other command.")
    ],
    arch: Annotated[str, typer.Option(help="The device: sm_80, sm_89 or sm_90.")] = "sm_90",
) -> None:
    """Run a script or a project's tests with a simulated GPU in the place of a real one."""
    from ulpgate.programs import startup
    from ulpgate.programs.simulation import arch_number

    if command[0].endswith(".py") or command[0] in ("-m", "-c"):
        command = [sys.executable, *command]
    environment = os.environ | {"ULPGATE_RUN_ARCH": str(arch_number(arch))}
    for variable, file in {"PYTHONPATH": startup.__file__, "PATH": sys.executable}.items():
        folders = filter(None, [str(Path(file).parent), environment.get(variable)])
        environment[variable] = os.pathsep.join(folders)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise RequestError("command", f"cannot run '{command[0]}': {error.strerror}") from None
