"""The commands. Their modules load the engine only inside them, so that help is quick."""

from typing import Annotated

import typer

from ulpgate.service.cli import (
    compare_commands,
    inspect_commands,
    judge_commands,
    run_commands,
    scan_commands,
    serve_commands,
)
from ulpgate.service.cli.exits import guarded

app = typer.Typer(
    help="Tells whether a floating-point rewrite or kernel is safe.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name, _command in {
    "compare": compare_commands.compare,
    "evaluate": judge_commands.evaluate,
    "check": judge_commands.check,
    "scan": scan_commands.scan,
    "list": inspect_commands.list_entries,
    "kernel": inspect_commands.kernel,
    "doctor": inspect_commands.doctor,
    "serve": serve_commands.serve,
    "prune": serve_commands.prune,
}.items():
    app.command(_name)(guarded(_command))
app.command("run", context_settings=run_commands.SETTINGS)(guarded(run_commands.run))


def _print_version(wanted: bool) -> None:
    if wanted:
        from ulpgate import __version__

        print(f"ulpgate {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    pass
