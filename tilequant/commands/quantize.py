"""`tilequant quantize`: writes a checkpoint again in another format, a tensor at a time."""

import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.core.mixtures import RECIPES, Mixture
from tilequant.create.quantize import recipe_for
from tilequant.files import Checkpoint, gguf_file, load, save
from tilequant.files.compressed_folder import save_folder
from tilequant.files.entries import Entry, Maker, Packed
from tilequant.files.gguf_companions import TRANSPOSED, UnappliedCompanions
from tilequant.files.gguf_tensors import as_stored, require_type
from tilequant.files.llama_cpp import FILE_TYPES
from tilequant.files.recognition import UnreadLayers
from tilequant.files.saving import writer_for
from tilequant.progress import printable, progress
from tilequant_kernels.storage.base import Band

from .contents import described, print_formats, summary
from .guiding import Encoder, Guides
from .layout_planning import for_layout, require_request, require_source
from .output import print_json, size_text
from .planning import Plan, Step, plan_for
from .weights import Choice, Weight

_NO_ARCHITECTURE = (
    "llama.cpp will not run {}, since it has no general.architecture, nor llama.cpp's tensor names "
    "and tokenizer. Convert the model with llama.cpp's convert_hf_to_gguf.py, and quantize that."
)


def _requantized(weight: Weight, step: Step, encode: Callable[[Weight], Packed]) -> Packed:
    """It is encoded when its first band is asked for, and freed with the entry."""
    encoded = functools.cache(functools.partial(encode, weight))

    def band_of(rows: slice) -> Band:
        return encoded().band_of(rows)

    axes = weight.entry.axes if isinstance(weight.entry, Packed) else None
    packed = Packed(BlockQuantFact(step.format, weight.shape), band_of, axes)
    return packed.transposed() if weight.is_transposed else packed


def _times(nvfp4: Packed, factors: np.ndarray) -> Packed:
    """With each matrix's tensor scale multiplied by its factor."""

    def band_of(rows: slice) -> Band:
        codes, (scales, tensor_scales) = nvfp4.band_of(rows)
        matrices = np.arange(rows.start, rows.stop) // nvfp4.fact.shape[-2]
        products = tensor_scales.view(np.float32) * factors.reshape(-1, 1)[matrices]
        return Band(codes, (scales, products.view(np.uint32)))

    return nvfp4._replace(band_of=band_of)


def _opened(source: str, choice: Choice, is_gguf: bool) -> Checkpoint:
    """Rounding the scales of a layer that was not recognised would ruin it."""
    with warnings.catch_warnings():
        warnings.simplefilter("default" if choice.include else "error", UnreadLayers)
        if is_gguf:  # where they go along, and mean what they did
            warnings.simplefilter("ignore", UnappliedCompanions)
        try:
            return load(source)
        except UnreadLayers as doubt:
            advice = "To quantize it all the same, name the weights with --include."
            raise ValueError(f"{source}: {str(doubt).removeprefix('load: ')} {advice}") from None


def _metadata(model: Checkpoint, mixture: Mixture, plan: Plan, is_gguf: bool) -> dict[str, Any]:
    metadata = dict(model.metadata)
    if plan.steps:
        metadata.pop("general.file_type", None)
    if is_gguf and plan.steps:
        metadata["general.quantization_version"] = 2
        main = as_stored(mixture.formats[-1]).name
        if file_type := RECIPES.get(mixture.recipe or "") or FILE_TYPES.get(main):
            metadata["general.file_type"] = file_type
    if is_gguf:
        metadata[TRANSPOSED] = list(model)  # `save` keeps the names of those that are views
    return metadata


def _mixture_in(text: str) -> Mixture:
    """NAME, or PATTERN=NAME,PATTERN=NAME. A name alone is for all that is left."""
    rules = (rule.strip().rpartition("=") for rule in text.split(","))
    ordered = sorted(rules, key=lambda rule: not rule[0])
    return Mixture("quantize", {pattern or "*": name for pattern, _, name in ordered})


def _require_writable(target: Path, model: Checkpoint, plan: Plan, is_folder: bool) -> None:
    """Saving would refuse the same, but only after the whole calibration."""
    with tempfile.TemporaryFile(dir=target if is_folder and target.is_dir() else target.parent):
        pass
    if not is_folder and writer_for(target, model) is gguf_file.write:
        for step in plan.steps.values():
            require_type(step.format)


def quantize_file(
    source: str,
    target: str,
    name: str,
    method: str | None,
    choice: Choice,
    as_json: bool,
    layout: str | None,
    guides: Guides,
) -> None:
    method = guides.checked_method(method)
    mixture, is_gguf = _mixture_in(name), Path(target).suffix.lower() == ".gguf" and not layout
    if layout:
        require_request(Path(target), mixture)
    for format in mixture.formats:
        recipe_for(format, method)
    if is_gguf and any(format.name == "q8_1" for format in mixture.formats):
        raise ValueError("q8_1 is ggml's type for activations, and crashes llama.cpp. Use q8_0.")
    model = _opened(source, choice, is_gguf)
    if layout:
        require_source(model)
    choice.require_matches(list(model))
    plan = plan_for(model, mixture, choice, is_gguf, guides.are_given and not layout)
    if layout:
        plan = for_layout(plan, model, mixture, choice)
    if guides.text:
        _require_writable(Path(target), model, plan, bool(layout))
    encoder = Encoder(model, plan, method, guides)
    if guides.bits is not None:
        encoder.spend(mixture, is_gguf, bool(layout))
    encoder.calibrate()
    plan, before = encoder.plan, {name: described(model, name) for name in model}

    with progress(sum(before[name]["values"] for name in plan.steps)) as begin:

        def encode(name: str, weight: Weight) -> Packed:
            begin(name, before[name]["values"])
            return encoder.encoded(name, weight)

        def make(name: str) -> Entry:
            step, absorbs = plan.steps[name], plan.steps[name].absorbs
            packed = _requantized(plan.weight(model, name), step, functools.partial(encode, name))
            return _times(packed, np.asarray(model[absorbs], np.float32)) if absorbs else packed

        absorbed = {step.absorbs for step in plan.steps.values()}
        makers: dict[str, Maker] = {
            name: functools.partial(make, name) if name in plan.steps else model._makers[name]
            for name in model
            if name not in absorbed
        }
        converted = Checkpoint(Path(target), model._shards, makers, {}, {})
        if layout:
            save_folder(Path(target), makers, model)
        else:
            save(target, converted, metadata=_metadata(model, mixture, plan, is_gguf))
    if is_gguf and "general.architecture" not in model.metadata:
        warnings.warn(_NO_ARCHITECTURE.format(target), stacklevel=1)

    found = summary([described(converted, name) for name in converted])
    old_nbytes = sum(tensor["nbytes"] for tensor in before.values())
    transposed = [name for name, step in plan.steps.items() if step.is_transposed]
    if as_json:
        names = {"notes": plan.notes, "left": plan.left, "transposed": transposed}
        print_json({"path": target, "source_nbytes": old_nbytes, **found, **names})
        return
    _print_notes(plan, transposed)
    print_formats(found)
    print(printable(f"Wrote {target}. Its tensors took {size_text(old_nbytes)} before."))


def _print_notes(plan: Plan, transposed: list[str]) -> None:
    """Each note once, with every matrix that it is about."""
    notes = [
        *((name, "blocks along K, which is stored before N") for name in transposed),
        *plan.notes.items(),
        *((name, "left, as asked") for name in plan.left if name not in plan.notes),
    ]
    for note in dict.fromkeys(note for _, note in notes):
        print(printable(f"{', '.join(name for name, own in notes if own == note)}: {note}"))
