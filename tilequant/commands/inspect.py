"""`tilequant inspect`: a checkpoint's tensors, formats and sizes."""

from typing import Any

from tilequant.progress import printable

from .array_files import load_any
from .contents import described, print_formats, size_cells, summary
from .output import print_json, print_table

_LONGEST_LIST = 16  # of metadata; vocabularies are summarised
_LONGEST_TEXT = 70


def _brief(value: Any) -> Any:
    is_long = isinstance(value, list) and len(value) > _LONGEST_LIST
    return f"<{len(value)} items>" if is_long else value


def show_tensors(path: str, as_json: bool) -> None:
    model = load_any(path)
    found = summary([described(model, name) for name in model])
    metadata = model.metadata
    if as_json:
        print_json({"path": str(model.path), "metadata": metadata, **found})
        return
    for key, value in metadata.items():
        text = printable(_brief(value))
        print(f"{printable(key)}: {text[:_LONGEST_TEXT]}{'...' * (len(text) > _LONGEST_TEXT)}")
    rows = [
        (t["name"], t["format"], " x ".join(map(str, t["shape"] or ())), *size_cells(t))
        for t in found["tensors"]
    ]
    print(end="\n" * bool(metadata))
    print_table(("tensor", "format", "shape", "bits", "size"), rows, words=3)
    print()
    print_formats(found)
    for tensor in found["tensors"]:
        if "error" in tensor:
            print(printable(f"Cannot read {tensor['name']}: {tensor['error']}"))
