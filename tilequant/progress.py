"""A bar for long jobs. Text from a file or a user is never markup, and never a terminal escape."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


def printable(text: object) -> str:
    """One line, with each character that a terminal might obey spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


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
