"""Matrix instructions, rewritten as loads, stores and operations of a whole warp or warpgroup."""

from itertools import count

from ulpgate.gpu.ptx.flow import Block
from ulpgate.gpu.ptx.tensor_cores.in_flight import add_checks
from ulpgate.gpu.ptx.tensor_cores.lowering import LOWERINGS, Lowering


def lower(blocks: list[Block], arch: int) -> None:
    """Rewrites the blocks' instructions in place."""
    add_checks(blocks)
    serials = count()
    for block in blocks:
        block.instructions = [
            part
            for whole in block.instructions
            for part in (
                Lowering(whole, arch, serials).run() if whole.opcode in LOWERINGS else [whole]
            )
        ]
