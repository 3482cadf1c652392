"""`tilequant quantize`: writes a checkpoint again in another format, a tensor at a time."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.presets import FORMATS, as_format, fitting, misfit
from tilequant.create.quantize import quantize_source, recipe_for
from tilequant.files import Checkpoint, load, save
from tilequant.files.entries import Entry, Maker, Opaque, Packed, blaming, quoted, type_name
from tilequant.files.gguf_tensors import as_stored
from tilequant.files.recognition import UnreadLayers
from tilequant_kernels.storage.base import Band

from .contents import described, print_formats, summary
from .output import print_json, printable, progress, size_text
from .weights import Choice, source_of, stored_shape

# llama.cpp's `general.file_type` for a file that is mostly of one format.
_FILE_TYPES = {
    "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10, "q3_k": 11, "q4_k": 14,
    "q5_k": 16, "q6_k": 18, "iq4_nl": 25, "iq4_xs": 30, "tq1_0": 36, "tq2_0": 37,
}  # fmt: skip


def _requantized(
    entry: Entry, format: Format, method: str | None, announce: Callable[[], None]
) -> Packed:
    """It is encoded when its first band is asked for, and freed with the entry."""

    @functools.cache
    def encoded() -> Packed:
        announce()
        return Packed.of(quantize_source(source_of(entry), format, method))

    def band_of(rows: slice) -> Band:
        return encoded().band_of(rows)

    axes = entry.axes if isinstance(entry, Packed) else None
    return Packed(BlockQuantFact(format, stored_shape(entry)), band_of, axes)


def _plan(
    model: Checkpoint, format: Format, choice: Choice, is_gguf: bool
) -> tuple[dict[str, Format], dict]:
    """The new format of each tensor that gets one, and a note for each that was not as asked."""
    formats, notes, is_any_chosen = {}, {}, False
    stored = as_stored(format) if is_gguf else format
    for name, make in model._makers.items():
        with blaming(f"{model.path}: tensor {quoted(name)}"):
            entry = make()
        if isinstance(entry, Opaque):
            notes[name] = f"left as {entry.type}, which tilequant does not read"
        if choice.passes_over(name, entry):
            notes[name] = "left, by its name or its short rows; --include takes it"
        if not choice.takes(name, entry):
            continue
        is_any_chosen, columns = True, stored_shape(entry)[-1]
        chosen = fitting(stored, columns)
        chosen = format if chosen == stored else chosen
        if chosen != format:
            outcome = f"{chosen} instead" if chosen else f"left as {type_name(entry)}"
            notes[name] = f"{outcome}: {misfit(stored, columns)}"
        elif is_gguf and stored.name == "ggml_nvfp4" and name == "token_embd.weight":
            chosen, notes[name] = FORMATS["q8_0"], "q8_0 instead: llama.cpp refuses an NVFP4 table"
        if chosen and type_name(entry) == chosen.name:  # rounding again could only lose
            notes[name] = f"left, since it is already {chosen}"
        elif chosen:
            formats[name] = chosen
    if not is_any_chosen:
        raise ValueError(f"{model.path}: no matrix of weights is chosen, so nothing was written.")
    return formats, notes


def _opened(source: str, choice: Choice) -> Checkpoint:
    """Rounding the scales of a layer that was not recognised would ruin it."""
    with warnings.catch_warnings():
        warnings.simplefilter("default" if choice.include else "error", UnreadLayers)
        try:
            return load(source)
        except UnreadLayers as doubt:
            raise ValueError(f"{source}: {doubt} Name the weights with --include.") from None


def _metadata(model: Checkpoint, format: Format, is_gguf: bool) -> dict[str, Any]:
    metadata = {key: value for key, value in model.metadata.items() if key != "general.file_type"}
    if is_gguf:
        metadata["general.quantization_version"] = 2
        if format.name in _FILE_TYPES:
            metadata["general.file_type"] = _FILE_TYPES[format.name]
    return metadata


def quantize_file(
    source: str, target: str, name: str, method: str | None, choice: Choice, as_json: bool
) -> None:
    format = as_format("quantize", name)
    recipe_for(format, method)
    model, is_gguf = _opened(source, choice), Path(target).suffix.lower() == ".gguf"
    if is_gguf and format.name == "q8_1":
        raise ValueError("q8_1 is ggml's type for activations, and crashes llama.cpp. Use q8_0.")
    choice.require_matches(list(model))
    formats, notes = _plan(model, format, choice, is_gguf)
    before = {name: described(model, name) for name in model}

    with progress(sum(before[name]["values"] for name in formats)) as begin:

        def make(name: str) -> Entry:
            announce = functools.partial(begin, name, before[name]["values"])
            return _requantized(model._makers[name](), formats[name], method, announce)

        makers: dict[str, Maker] = {name: functools.partial(make, name) for name in formats}
        converted = Checkpoint(Path(target), model._shards, model._makers | makers, {}, {})
        metadata = _metadata(model, format, is_gguf) if formats else model.metadata
        save(target, converted, metadata=metadata)

    found = summary([described(converted, name) for name in converted])
    old_nbytes = sum(tensor["nbytes"] for tensor in before.values())
    if as_json:
        print_json({"path": target, "source_nbytes": old_nbytes, **found, "notes": notes})
        return
    for note in dict.fromkeys(notes.values()):
        first, *others = (name for name in notes if notes[name] == note)
        print(printable(f"{first}{f' and {len(others)} more' * bool(others)}: {note}"))
    print_formats(found)
    print(printable(f"Wrote {target}. Its tensors took {size_text(old_nbytes)} before."))
