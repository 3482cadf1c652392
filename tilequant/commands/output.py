"""How commands print. Tables spell out whatever a terminal might obey."""

import importlib.util
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilequant.progress import printable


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


def require_plottable(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, which the plot extra installs.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot needs a .png, .svg or .pdf in a folder that exists: {path}")
