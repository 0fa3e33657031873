"""A kernel's basic blocks, in an order that lets threads which parted meet again soonest."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace

from ulpgate.gpu.ptx.kernel import Instruction, KernelError, Location, Register, UnsupportedError

# Threads wait for others at these.
MEETINGS = frozenset({
    "bar", "bar.red", "bar.arrive", "bar.warp", "shfl", "vote", "redux", "match", "activemask",
    "gather",
})  # fmt: skip
_MAX_LOOP_DEPTH = 32


@dataclass(eq=False)
class Block:
    """It goes on to `taken` where `test` holds, and else to `following`. None is the exit."""

    number: int
    instructions: list[Instruction] = field(default_factory=list)
    test: Register | None = None
    taken: Block | None = None
    following: Block | None = None
    location: Location | None = None  # of its last instruction

    @property
    def successors(self) -> list[Block]:
        return [block for block in (self.following, self.taken) if block]

    @property
    def meeting(self) -> Instruction | None:
        return next((last for last in self.instructions[-1:] if last.opcode in MEETINGS), None)


@dataclass(frozen=True)
class Loop:
    """Within `body`, the only branches that go back, inner loops aside, go to `head`."""

    head: Block
    body: list[Block | Loop]

    @property
    def blocks(self) -> list[Block]:
        parts = (item.blocks if isinstance(item, Loop) else [item] for item in self.body)
        return [block for part in parts for block in part]


def basic_blocks(instructions: list[Instruction]) -> list[Block]:
    """Those that can be reached, numbered from 1, each before its successors where loops allow."""
    blocks, labels, branches = [Block(0)], {}, []
    for instruction in instructions:
        block, opcode = blocks[-1], instruction.opcode
        block.location = instruction.location or block.location
        if opcode not in ("label", "bra", "exit"):
            block.instructions.append(instruction)
        if opcode in ("label", "bra", "exit", "trap"):
            blocks.append(Block(len(blocks)))
            leaves = opcode in ("bra", "exit", "trap") and not instruction.guard
            block.following, block.test = None if leaves else blocks[-1], instruction.guard
        if opcode == "label":
            labels[instruction.operands[0]] = blocks[-1]
        elif opcode == "bra":
            branches.append((block, instruction))
    for block, branch in branches:
        if len(branch.operands) != 1 or branch.operands[0] not in labels:
            raise KernelError("this branch has no label to go to", branch.location)
        setattr(block, "taken" if block.test else "following", labels[branch.operands[0]])
    for block in blocks:
        block.taken, block.following = _past_empty(block.taken), _past_empty(block.following)
    return _numbered(blocks[0])


def cut_at_meetings(blocks: list[Block]) -> list[Block]:
    """Each meeting comes to end a basic block, and to have one that follows it."""
    for block in blocks:
        whole, block.instructions = block.instructions, []
        for issued in whole:
            block.instructions.append(issued)
            needs_rest = issued is not whole[-1] or block.test or not block.following
            if issued.opcode in MEETINGS and needs_rest:
                rest = replace(block, instructions=[])
                block.test, block.taken, block.following = None, None, rest
                block.location, block = issued.location, rest
    return _numbered(blocks[0])


def _numbered(entry: Block) -> list[Block]:
    ordered = _reverse_postorder(entry)
    for number, block in enumerate(ordered, 1):
        block.number = number
    return ordered


def _past_empty(block: Block | None) -> Block | None:
    seen = set()
    while block and not block.instructions and not block.test and block not in seen:
        seen.add(block)
        block = block.following
    return block


def _reverse_postorder(entry: Block) -> list[Block]:
    finished, seen, path = [], {entry}, [entry]
    while path:
        if fresh := [block for block in path[-1].successors if block not in seen]:
            seen.add(fresh[-1])
            path.append(fresh[-1])
        else:
            finished.append(path.pop())
    return finished[::-1]


def nested(blocks: list[Block], head: Block | None = None, depth: int = 0) -> list[Block | Loop]:
    """Each strongly connected component is a loop, at the place of its first block.

    In reverse postorder a component's first block comes before all that the component leads to,
    and after the first block of each component that leads to it.
    """
    if depth > _MAX_LOOP_DEPTH:
        raise UnsupportedError(f"loops nest more than {_MAX_LOOP_DEPTH} deep", blocks[0].location)
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            if successor in predecessors and successor is not head:
                predecessors[successor].append(block)
    components = []
    for first in blocks:  # Kosaraju's: a component is what leads to its first block, and is left
        members, waiting = [], [first]
        while waiting:
            if (block := waiting.pop()) in predecessors:
                members.append(block)
                waiting += predecessors.pop(block)
        components += [sorted(members, key=lambda block: block.number)] if members else []
    return [
        Loop(first, nested([first, *rest], first, depth + 1))
        if rest or (first in first.successors and first is not head)
        else first
        for first, *rest in components
    ]


def phases(blocks: list[Block], barriers: Container[Block]) -> list[set[Block]]:
    """Sets of basic blocks. Between two barriers of all threads, they all stay within one set."""
    phase_of = {block: {block} for block in blocks}
    for block in blocks:
        for successor in () if block in barriers else block.successors:
            if (other := phase_of[successor]) is not (own := phase_of[block]):
                own |= other
                phase_of |= dict.fromkeys(other, own)
    return list({id(phase): phase for phase in phase_of.values()}.values())


def read_unwritten(blocks: list[Block]) -> set[Register]:
    """The registers that some path reads before it writes them."""
    live: dict[Block, set[Register]] = {block: set() for block in blocks}
    written: dict[Block, set[Register]] = {block: set() for block in blocks}
    for block in blocks:
        for issued in block.instructions:
            live[block].update(set(issued.reads) - written[block])
            written[block].update(issued.targets)
    count = 0
    while count < (count := sum(map(len, live.values()))):
        for block in reversed(blocks):
            for successor in block.successors:
                live[block] |= live[successor] - written[block]
    return live[blocks[0]]


def reachable(start: Block) -> set[Block]:
    return set(_reverse_postorder(start))
