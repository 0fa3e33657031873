"""Finds the products and sums that ptxas is free to fuse: those without a rounding mode."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ulpgate.gpu.ptx.flow import Block
from ulpgate.gpu.ptx.kernel import Fusion, Instruction, Kernel, Register

# A run follows one of these, by number. The first is the nominal one.
POLICIES = (
    "a product fused with the one sum that uses it",
    "no product fused",
    "every product fused",
    "every product fused, and of two in one sum the second",
)
_FUSABLE_TYPES = frozenset({"f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64"})


class _Product(NamedTuple):
    instruction: Instruction
    negated: bool
    used_once: bool


def _may_fuse(instruction: Instruction, *opcodes: str) -> bool:
    others = set(instruction.modifiers) - {"ftz"} - ({"sat"} if "add" in opcodes else set())
    is_free = len(others) == 1 and others <= _FUSABLE_TYPES
    return instruction.opcode in opcodes and is_free and len(instruction.operands) == 3


def without_fusing(kernel: Kernel) -> Kernel:
    """As ptxas takes it under `--fmad=false`."""
    instructions = [
        replace(made, modifiers=("rn", *made.modifiers)) if _may_fuse(made, "mul") else made
        for made in kernel.instructions
    ]
    return replace(kernel, instructions=instructions)


def fuse(blocks: list[Block]) -> list[int]:
    """Gives each such sum its products' factors. Returns the other policies that differ here."""
    everything = [instruction for block in blocks for instruction in block.instructions]
    uses = Counter(register for instruction in everything for register in instruction.reads)
    writes = Counter(register for instruction in everything for register in instruction.targets)
    products: dict[object, _Product] = {}
    copies: dict[Instruction, list[Instruction]] = {}
    for block in blocks:
        # From another block, a register is known to hold a product only if nothing else writes it.
        products = {held: products[held] for held in products if writes[held] == 1}  # type: ignore[index]
        for place, instruction in enumerate(block.instructions):
            if _may_fuse(instruction, "add", "sub"):
                block.instructions[place] = _with_factors(instruction, products, copies)
            product = _product_of(instruction, products)
            for target in instruction.targets:
                products.pop(target, None)
                if product and isinstance(instruction.operands[0], Register):
                    once = product.used_once and uses[target] == writes[target]
                    products[target] = product._replace(used_once=once)
    choices: list[list[bool]] = [[] for _ in POLICIES]
    for block in blocks:
        block.instructions = [
            item for made in block.instructions for item in (*copies.get(made, ()), made)
        ]
        for fusion in (fusion for made in block.instructions for fusion in made.fusions):
            for policy, chosen in enumerate(choices):
                chosen.append(policy in fusion.policies)
    return [policy for policy, chosen in enumerate(choices) if choices.index(chosen) == policy][1:]


def _product_of(instruction: Instruction, products: dict[object, _Product]) -> _Product | None:
    if instruction.guard:
        return None
    if _may_fuse(instruction, "mul"):
        return _Product(instruction, False, True)
    source = products.get(instruction.operands[1]) if instruction.opcode in ("mov", "neg") else None
    if source and instruction.opcode == "neg":
        is_alike = instruction.types == source.instruction.types
        return source._replace(negated=not source.negated) if is_alike else None
    return source


def _with_factors(
    total: Instruction,
    products: dict[object, _Product],
    copies: dict[Instruction, list[Instruction]],
) -> Instruction:
    found = {
        slot: known
        for slot, operand in enumerate(total.sources)
        if (known := products.get(operand)) and known.instruction.types == total.types
    }
    slots = list(found)
    chosen = [[slot for slot in slots if found[slot].used_once][:1], [], slots[:1], slots[-1:]]
    for slot, (product, negated, _) in found.items():
        # The factors' own registers may be written again before the sum.
        if product not in copies:
            bits = product.targets[0].bits
            copies[product] = [
                replace(
                    product, opcode="mov", modifiers=tuple(product.types), operands=(kept, factor)
                )
                for side, factor in enumerate(product.sources)
                for kept in [Register(f"factor {len(copies)} {side}", bits)]
            ]
        policies = frozenset(policy for policy, picked in enumerate(chosen) if slot in picked)
        total = replace(
            total,
            operands=(*total.operands, *(copy.operands[0] for copy in copies[product])),
            fusions=(*total.fusions, Fusion(slot, negated, policies)),
        )
    return total
