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
_COMMITTED, _AWAITED = Register("wgmma committed", 32), Register("wgmma awaited", 32)


def _action(issued: Instruction) -> str:
    return issued.modifiers[0] if issued.opcode == "wgmma" else ""


def _merged(*ages: dict[Instruction, int]) -> dict[Instruction, int]:
    return dict(
        sorted((item for known in ages for item in known.items()), key=lambda item: -item[1])
    )


def _after(
    issued: Instruction, pending: _Pending, early: dict[Instruction, list[Instruction]]
) -> _Pending:
    action = _action(issued)
    if action in ("commit_group", "wait_group"):
        (most,) = issued.operands if action == "wait_group" else (None,)
        if isinstance(most, Immediate):
            left = (
                {}
                if issued.guard
                else {
                    held: {by: age for by, age in ages.items() if age <= most.number}
                    for held, ages in pending.items()
                }
            )
            return pending if issued.guard else {held: ages for held, ages in left.items() if ages}
        step = 0 if issued.guard else 1
        return {
            held: {by: age + step for by, age in ages.items()} for held, ages in pending.items()
        }
    if not pending and not action:
        return pending
    used = list(registers_in(issued.operands[1:] if action else issued.operands))
    # Compilers copy an accumulator from one name to the next, and ptxas removes the copy.
    if issued.opcode in ("mov", "selp"):
        copied = _merged(*(pending.get(register, {}) for register in issued.reads))
        left = {held: ages for held, ages in pending.items() if held not in issued.targets}
        return left | dict.fromkeys(issued.targets if copied else [], copied)
    if products := _merged(*(pending.get(register, {}) for register in used)):
        early[issued] = list(products)
    return (
        pending | {target: {issued: 0} for target in issued.targets}
        if action == "mma_async"
        else pending
    )


def add_checks(blocks: list[Block]) -> None:
    entering: dict[Block, _Pending] = {blocks[0]: {}}
    early: dict[Instruction, list[Instruction]] = {}
    waiting = {blocks[0]}
    while waiting:
        waiting.remove(block := min(waiting, key=lambda block: block.number))
        pending = entering[block]
        for issued in block.instructions:
            pending = _after(issued, pending, early)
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


def _count_groups(blocks: list[Block], early: dict[Instruction, list[Instruction]]) -> None:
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
