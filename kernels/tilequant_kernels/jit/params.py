"""Jobs: the named tuples of integers, perhaps nested, that tell a kernel where its arrays are."""

Address = int

MAX_GRIDS = 4
WHOLE_ROW = 1 << 62  # the length of a block that spans any row


def flatten(job: tuple) -> list[int]:
    numbers: list[int] = []
    for part in job:
        if isinstance(part, tuple):
            numbers += flatten(part)
        else:
            numbers.append(part)
    return numbers


def per_grid(numbers: list[int]) -> tuple[int, ...]:
    """One number for each grid, padded so that every scheme's job has the same type."""
    return (*numbers, *[0] * (MAX_GRIDS - len(numbers)))
