"""Matrix instructions, rewritten as loads, stores and operations of a whole warp or warpgroup."""

from ulpgate.gpu.ptx.flow import Block


def lower(blocks: list[Block], arch: int) -> None:
    """Rewrites the blocks' instructions in place."""
