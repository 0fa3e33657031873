"""Tensor descriptors, as the host makes them and as a kernel does.

NVIDIA does not publish their 128 bytes, and no kernel may rely on them, so the layout is our own.
"""

import struct
from collections.abc import Sequence

from ulpgate.gpu.ptx.kernel import KernelError, Pointer, Struct

MAP_BYTES, MAX_RANK, MAX_BOX = 128, 5, 256
# Each field's first byte, by its name in `tensormap.replace`. Axes run from the innermost.
FIELDS = {
    "global_address": 0, "global_stride": 8, "global_dim": 40, "box_dim": 60, "element_stride": 80,
    "rank": 100, "elemtype": 104, "swizzle_mode": 108, "fill_mode": 112, "interleave_layout": 116,
}  # fmt: skip
# By `elemtype`. The last two round to tf32 as they copy, which the simulator lacks.
ELEMENT_TYPES = (
    "u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32",
)  # fmt: skip
_FROM_HOST_TYPE = {8: 9, 9: 10, 10: 8}


def tensor_map(
    pointer: Pointer, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], dtype: int,
    swizzle: int, nan_fill: bool = False,
) -> Struct:  # fmt: skip
    """As `cuTensorMapEncodeTiled`, but with the outermost axis first and strides in elements.

    `dtype` is a `CUtensorMapDataType`, and `swizzle` a `CUtensorMapSwizzle`.
    """
    if not 0 <= (kind := _FROM_HOST_TYPE.get(dtype, dtype)) < len(ELEMENT_TYPES):
        raise KernelError(f"a tensor descriptor has no type {dtype} on sm_90")
    size = int(ELEMENT_TYPES[kind].lstrip("usftb")) // 8
    steps = [stride * size for stride in strides[-2::-1]]
    rules = {
        f"from 1 to {MAX_RANK} axes": 1 <= len(shape) == len(strides) == len(box) <= MAX_RANK,
        "a last stride of 1": list(strides[-1:]) == [1],
        "an address and strides that are multiples of 16 bytes": all(
            step % 16 == 0 and 0 <= step < 2**40 for step in (pointer.offset, *steps)
        ),
        "sizes from 1 to 2^32": all(1 <= length < 2**32 for length in shape),
        f"a box of at most {MAX_BOX} on each axis": all(1 <= length <= MAX_BOX for length in box),
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelError(f"a tensor descriptor of {pointer.name} must have {rule}")
    data = bytearray(MAP_BYTES)
    values = {
        "global_dim": shape[::-1], "box_dim": box[::-1], "rank": [len(shape) - 1],
        "elemtype": [kind], "swizzle_mode": [swizzle], "fill_mode": [nan_fill],
    }  # fmt: skip
    struct.pack_into(f"<{len(steps)}Q", data, FIELDS["global_stride"], *steps)
    for name, words in values.items():
        struct.pack_into(f"<{len(words)}I", data, FIELDS[name], *words)
    return Struct(bytes(data), {FIELDS["global_address"]: pointer})
