"""How commands print. Text from a file or a user is never markup, and never a terminal escape."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


def printable(text: object) -> str:
    """One line, with each character that a terminal might obey spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]], words: int = 1) -> None:
    """The first `words` columns are text, and the rest numbers.

    Lines are never cut or folded, so names can be copied. rich would also take a minute over the
    tensors of the largest models.
    """
    cells = [[printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if at < words else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())


def size_text(nbytes: float) -> str:
    power = min(int(math.log2(max(nbytes, 1))) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes:.0f} B"


@contextlib.contextmanager
def progress(total: float, is_logged: bool = False) -> Iterator[Callable[..., None]]:
    """Gives `begin(step, size=1)`. It draws on a terminal; elsewhere it may log the steps."""
    console, last_size = Console(stderr=True), 0.0
    console.quiet = not console.is_terminal  # older rich ends even a disabled bar with a newline
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=console.quiet) as bar:
        task = bar.add_task("", total=total)

        def begin(step: str, size: float = 1) -> None:
            nonlocal last_size
            bar.update(task, description=printable(step), advance=last_size)
            last_size = size
            if is_logged and not console.is_terminal:
                print(printable(step), file=sys.stderr, flush=True)

        yield begin
