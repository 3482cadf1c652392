"""A kernel's params: a named tuple of integers, perhaps nested, that says where its arrays are."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator

Address = int

MAX_SCALE_TENSORS = 4
WHOLE_ROW = 1 << 62  # the length of a block that spans any row


def flatten(params: tuple) -> list[int]:
    numbers: list[int] = []
    for part in params:
        if isinstance(part, tuple):
            numbers += flatten(part)
        else:
            numbers.append(part)
    return numbers


def double_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def per_scale_tensor(numbers: list[int]) -> tuple[int, ...]:
    """One number for each scale tensor, padded so that every scheme's params have one type."""
    return (*numbers, *[0] * (MAX_SCALE_TENSORS - len(numbers)))


def unflatten(example: tuple, numbers: Iterator[int]) -> tuple:
    """The inverse of `flatten`."""
    parts = [
        unflatten(part, numbers) if isinstance(part, tuple) else next(numbers) for part in example
    ]
    return getattr(example, "_make", tuple)(parts)


def slots_of(params: tuple, fields: Iterable[str]) -> list[int]:
    """Where the numbers of some fields, such as "out" or "table.address", lie once flattened."""
    numbered = unflatten(params, itertools.count())
    return flatten(tuple(operator.attrgetter(field)(numbered) for field in fields))


def late_packer(params: tuple, late: tuple[str, ...]) -> Callable[..., bytes]:
    """Make `pack(*numbers)`: the params' bytes, with new numbers in their last fields, `late`."""
    numbers = flatten(params)
    fixed = len(numbers) - len(late)
    assert slots_of(params, late) == list(range(fixed, len(numbers)))
    head = struct.pack(f"{fixed}q", *numbers[:fixed])
    return functools.partial(struct.Struct(f"{len(head)}s{len(late)}q").pack, head)
