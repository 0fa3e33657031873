"""`list`, `kernel` and `doctor`."""

from typing import Annotated

from typer import Argument

from service.cli.exits import FAILED
from service.cli.flags import AsJson, Catalogue
from service.cli.request_flags import RequestFlags, with_request_flags


def list_entries(
    pattern: Annotated[str, Argument(metavar="GLOB", show_default=False)] = "*",
    catalogue: Catalogue = None,
    as_json: AsJson = False,
) -> None:
    """List the catalogue."""
    from service.catalogue import described
    from service.cli import terminal
    from ulpgate.entries import load_catalogue, matching

    entries = matching(load_catalogue(catalogue), [pattern.strip().lower()])
    if as_json:
        terminal.print_json([described(entry, catalogue) for entry in entries])
    else:
        terminal.print_entries(entries)


@with_request_flags
def kernel(flags: RequestFlags) -> None:
    """Print the candidate as a stand-alone CUDA kernel. It needs no GPU."""
    from service.cli import fields
    from service.tensor_files import with_arrays
    from ulpgate.devices import kernel_source
    from ulpgate.plan import make_plan
    from ulpgate.request import read_request

    given = fields.request_fields(flags)
    with fields.pointing_into(given):
        print(kernel_source(make_plan(read_request(with_arrays(given)), flags.catalogue)).rstrip())


def doctor() -> int:
    """Check this machine's CPU and GPUs against known answers. Exits 4 if a check fails."""
    from service.cli import terminal
    from ulpgate import devices

    findings = devices.doctor()
    for finding in findings:
        terminal.print_finding(finding.ok, finding.name, finding.detail)
    return FAILED if any(finding.ok is False for finding in findings) else 0
