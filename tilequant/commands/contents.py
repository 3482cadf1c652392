"""A checkpoint's tensors and their sizes, as `inspect` and `quantize` report them."""

from collections.abc import Iterable
from math import prod
from typing import Any

from tilequant.files import Checkpoint
from tilequant.files.entries import Opaque, type_name

from .output import print_table, size_text


def sizes(values: int, nbytes: int) -> dict[str, Any]:
    bits = round(8 * nbytes / values, 4) if values and nbytes else None
    return {"values": values, "nbytes": nbytes, "bits_per_weight": bits}


def _total(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    values, nbytes = (sum(tensor[key] for tensor in tensors) for key in ("values", "nbytes"))
    return {"tensors": len(tensors), **sizes(values, nbytes)}


def described(model: Checkpoint, name: str) -> dict[str, Any]:
    try:
        entry = model._makers[name]()
    except ValueError as error:
        return {
            "name": name,
            "format": "unreadable",
            "shape": None,
            **sizes(0, 0),
            "error": str(error),
        }
    facts = {"name": name, "format": type_name(entry), "shape": list(entry.shape)}
    refusal = {"error": str(entry.refusal())} if isinstance(entry, Opaque) else {}
    return facts | sizes(prod(entry.shape), entry.nbytes) | refusal


def summary(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(tensor["format"] for tensor in tensors)
    formats = {name: _total([t for t in tensors if t["format"] == name]) for name in names}
    return {"tensors": tensors, "formats": formats, "total": _total(tensors)}


def size_cells(facts: dict[str, Any]) -> Iterable[str]:
    bits = facts["bits_per_weight"]
    return f"{bits:.2f}" if bits else "", size_text(facts["nbytes"])


def print_formats(found: dict[str, Any]) -> None:
    totals = [*found["formats"].items(), ("all", found["total"])]
    rows = [(name, t["tensors"], f"{t['values']:,}", *size_cells(t)) for name, t in totals]
    print_table(("format", "tensors", "values", "bits", "size"), rows)
