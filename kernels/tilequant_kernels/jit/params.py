"""Kernel parameters: named tuples of integers, perhaps nested, that say where the arrays are."""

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


def per_scale_tensor(numbers: list[int]) -> tuple[int, ...]:
    """One number for each scale tensor, padded so that every scheme's parameters have one type."""
    return (*numbers, *[0] * (MAX_SCALE_TENSORS - len(numbers)))
