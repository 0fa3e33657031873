"""Finds accumulators that are used before a `wgmma.wait_group` has waited for them.

A pass over the flow graph finds the uses that may come too early. Only those are checked as the
kernel runs, so a path that no thread takes raises no alarm.
"""

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx.flow import Block
from ulpgate.gpu.ptx.kernel import Immediate, Instruction, Operand, Register, registers_in
from ulpgate.gpu.ptx.table import Step, instruction

# For each register, the products that may still be writing it, with the fewest commits since.
_Pending = dict[Register, dict[Instruction, int]]
_Early = dict[Instruction, list[Instruction]]  # for each use, the products that it may not wait for
_COMMITTED, _AWAITED = Register("wgmma committed", 32), Register("wgmma awaited", 32)


def _action(issued: Instruction) -> str:
    return issued.modifiers[0] if issued.opcode == "wgmma" else ""


def _merged(*ages: dict[Instruction, int]) -> dict[Instruction, int]:
    return dict(
        sorted((item for known in ages for item in known.items()), key=lambda item: -item[1])
    )


def _through(block: Block, pending: _Pending, early: _Early) -> _Pending:
    """Gives what is pending at a block's end, and adds its doubtful uses to `early`."""
    pending = dict(pending)
    commits = [
        at for at, issued in enumerate(block.instructions) if _action(issued) == "commit_group"
    ]
    for at, issued in enumerate(block.instructions):
        action = _action(issued)
        if action == "commit_group" and not issued.guard:
            pending = {
                held: {by: age + 1 for by, age in ages.items()} for held, ages in pending.items()
            }
        elif action == "wait_group" and not issued.guard:
            most = min(
                [item.number for item in issued.operands if isinstance(item, Immediate)], default=0
            )
            pending = {
                held: {by: age for by, age in ages.items() if age <= most}
                for held, ages in pending.items()
            }
        elif issued.opcode in ("mov", "selp"):
            # Compilers copy an accumulator from one name to the next, and ptxas removes the copy.
            copied = _merged(*(pending.get(register, {}) for register in issued.reads))
            pending |= {held: copied for held in issued.targets if copied or held in pending}
        elif pending:
            used = registers_in(issued.operands[1:] if action else issued.operands)
            ages = _merged(*(pending.get(register, {}) for register in used))
            # Triton sums fp8 partial results before their commit, and relies on ptxas to wait.
            is_before_commit = at < max(commits, default=0)
            if products := [by for by, age in ages.items() if age or not is_before_commit]:
                early[issued] = products
        if action == "mma_async":
            pending |= {target: {issued: 0} for target in issued.targets}
    return {held: ages for held, ages in pending.items() if ages}


def add_checks(blocks: list[Block]) -> None:
    entering: dict[Block, _Pending] = {blocks[0]: {}}
    early: _Early = {}
    waiting = {blocks[0]}
    while waiting:
        waiting.remove(block := min(waiting, key=lambda block: block.number))
        pending = _through(block, entering[block], early)
        for successor in block.successors:
            known = entering.get(successor, {})
            joined = known | {
                held: _merged(known.get(held, {}), ages) for held, ages in pending.items()
            }
            if joined != entering.get(successor):
                entering[successor] = joined
                waiting.add(successor)
    if early:
        _count_groups(blocks, early)


def _count_groups(blocks: list[Block], early: _Early) -> None:
    """Groups are numbered from 1. Each product notes the group that it was last issued in."""
    products = dict.fromkeys(product for found in early.values() for product in found)
    groups = {product: Register(f"wgmma group {at}", 32) for at, product in enumerate(products)}
    for block in blocks:
        instructions, block.instructions = block.instructions, []
        for issued in instructions:
            action = _action(issued)
            added: list[tuple[str, tuple[Operand, ...]]] = [
                ("wgmma_check", ((), groups[product], _AWAITED))
                for product in early.get(issued, [])
            ]
            if issued in groups or action == "commit_group":
                added.append(("add", (groups.get(issued, _COMMITTED), _COMMITTED, Immediate(1))))
            elif action == "wait_group":
                done = Register("wgmma done", 32)
                added += [
                    ("sub", (done, _COMMITTED, *issued.operands)),
                    ("max", (_AWAITED, _AWAITED, done)),
                ]
            block.instructions += [
                *(
                    Instruction(opcode, ("s32",), operands, issued.guard, issued.location)
                    for opcode, operands in added
                ),
                issued,
            ]
    blocks[0].instructions[:0] = [
        Instruction("mov", ("s32",), (counter, Immediate(0)))
        for counter in (_COMMITTED, _AWAITED, *groups.values())
    ]


@instruction("wgmma_check", "s32")
def _check(step: Step, group: Operand, awaited: Operand) -> list[Value]:
    cause = (
        "uses an accumulator that a `wgmma` is still writing; a `wgmma.wait_group` must come first"
    )
    step.fail(step.integer(group) > step.integer(awaited), cause)
    return []
