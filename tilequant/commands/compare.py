"""`tilequant compare`: the error, size and speed of each format on a checkpoint's own weights."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilequant.core.format import Format
from tilequant.core.hardware import host
from tilequant.core.presets import as_format, fitting
from tilequant.core.spellings import format_called
from tilequant.create.quantize import quantize, recipe_for
from tilequant.files.entries import blaming, quoted
from tilequant.files.llama_cpp import rules_for
from tilequant.interop import host_arrays
from tilequant.ops.matmul import matmul
from tilequant.progress import printable, progress

from .array_files import holds_arrays, load_any
from .output import print_json, print_table, require_plottable, size_text
from .timing import copies, rest_after_blas, seconds
from .weights import Choice, Weight, matrices_of

SAMPLES, SAMPLE_VALUES = 12, 1 << 22  # tensors, and the most values taken from each
BAND_ROWS = 128  # taken together, so that a tile's rows still share its scale
ROWS = 1, 64


def _samples(weights: dict[str, Weight]) -> dict[str, np.ndarray]:
    """Evenly spaced bands of evenly spaced tensors, in float32."""
    names, samples = list(weights), {}
    for at in np.linspace(0, len(names) - 1, min(SAMPLES, len(names))).astype(int):
        source = weights[names[at]].source()
        rows, wanted = prod(source.shape[:-1]), max(1, SAMPLE_VALUES // source.shape[-1])
        height = rows if rows <= wanted else min(BAND_ROWS, wanted)
        starts = height * np.linspace(0, rows // height - 1, min(rows, wanted) // height).round()
        bands = [source.values(slice(start, start + height)) for start in map(int, starts)]
        samples[names[at]] = np.concatenate([*map(host_arrays.as_float32, bands)])
    return samples


def _error(samples: dict[str, np.ndarray], format: Format, method: str | None) -> float:
    misses = energy = 0.0
    rng = np.random.default_rng(0) if method == "stochastic" else None
    for name, values in samples.items():
        energy += np.square(values, dtype=float).sum()
        if chosen := fitting(format, values.shape[1]):
            with blaming(f"tensor {quoted(name)}"):
                decoded = quantize(values, chosen, method=method, rng=rng).dequantize()
            misses += np.square(decoded - values, dtype=float).sum()
    return float(np.sqrt(misses / energy)) if energy else 0.0


def _nbytes(weight: Weight, format: Format) -> int:
    chosen = fitting(format, weight.shape[-1])
    return chosen._nbytes(weight.shape) if chosen else weight.entry.nbytes


def _times(multiply: Callable[..., Any], ring: list[Any]) -> list[float]:
    random, weights = np.random.default_rng(0), itertools.cycle(ring)
    inputs = (random.standard_normal((m, len(ring[0])), np.float32) for m in ROWS)
    return [seconds(partial(multiply, x), weights) for x in inputs]


def _measure(
    weights: dict[str, Weight], formats: list[Format], method: str | None, activations: str | None
) -> dict[str, Any]:
    samples, values = _samples(weights), sum(prod(w.shape) for w in weights.values())
    timed, results = max(samples.values(), key=np.size), []
    with progress(1 + len(formats)) as begin:
        begin("timing NumPy")
        baselines = _times(np.matmul, [timed.copy().T for _ in copies(timed.nbytes)])
        rest_after_blas()
        for format in formats:
            begin(f"measuring {format}")
            error, speeds = _error(samples, format, method), {}
            if chosen := fitting(format, timed.shape[1]):
                w = quantize(timed, chosen)
                ring = [w[:].T for _ in copies(w.nbytes)]
                times = _times(partial(matmul, activations=activations), ring)
                speeds = dict(
                    zip(map(str, ROWS), np.divide(baselines, times).tolist(), strict=True)
                )
            nbytes = sum(_nbytes(w, format) for w in weights.values())
            misfits = sum(fitting(format, w.shape[-1]) != format for w in weights.values())
            facts = {"error": error, "nbytes": nbytes, "bits_per_weight": 8 * nbytes / values}
            results.append({"format": format.name, **facts, "misfits": misfits, "speed": speeds})
    return {
        "tensors": len(weights),
        "sampled": list(samples),
        "timed_shape": timed.shape,
        "formats": results,
    }


def _plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 4.5), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    errors, speeds = figure.subplots(1, 2)
    errors.set(xlabel="bits per weight", ylabel="relative error, %")
    for result in results:
        point = result["bits_per_weight"], 100 * result["error"]
        errors.plot(*point, "o", color="C0")
        errors.annotate(result["format"], point, (4, 4), textcoords="offset points")
    errors.margins(x=0.15)  # for the last label
    errors.set_ylim(0, max(110 * result["error"] for result in results) or 1)
    bars = np.arange(len(results))
    for at, m in enumerate(ROWS):
        lengths = [result["speed"].get(str(m), 0) for result in results]
        speeds.barh(bars + 0.4 * at, lengths, 0.4, label=f"M = {m}")
    speeds.set_yticks(bars + 0.2, [result["format"] for result in results])
    speeds.set_xlabel("speed, as a multiple of NumPy's in float32")
    speeds.invert_yaxis()
    speeds.legend()
    figure.savefig(path)


def show_comparison(
    path: str,
    names: Sequence[str],
    method: str | None,
    activations: str | None,
    choice: Choice,
    plot: Path | None,
    as_json: bool,
) -> None:
    formats = [as_format("compare", format_called(name) or name) for name in names]
    for format in formats:
        recipe_for(format, method)
    if plot:
        require_plottable(plot)
    model = load_any(path)
    choice.require_matches(list(model))
    if holds_arrays(model.path):  # which need not be a model's, so their names mean nothing
        choice = choice._replace(include=choice.include or ["*"])
    rules = rules_for(model, model.metadata)
    readable = matrices_of(model, skips_damaged=True)  # `inspect` says what is wrong with the rest
    weights = {name: weight for name, weight in readable if choice.takes(name, weight, rules)}
    if not weights:
        raise ValueError(
            f"{model.path}: no matrix of weights is chosen. It takes floats with two axes or more, "
            "and `tilequant inspect` lists what is there."
        )

    found = _measure(weights, formats, method, activations)
    if as_json:
        print_json({"path": str(model.path), **found})
    else:
        _print(found, activations)
    if plot:
        _plot(found["formats"], model.path.name, plot)


def _print(found: dict[str, Any], activations: str | None) -> None:
    rows = [
        (
            result["format"],
            f"{result['bits_per_weight']:.2f}",
            size_text(result["nbytes"]),
            f"{result['error']:.2%}" if result["speed"] or result["error"] else "",
            *(f"{result['speed'][str(m)]:.1f}x" if result["speed"] else "" for m in ROWS),
            result["misfits"] or "",
        )
        for result in found["formats"]
    ]
    print_table(("format", "bits", "size", "error", *(f"M = {m}" for m in ROWS), "misfits"), rows)
    print(
        f"\nSizes are of all {found['tensors']} matrices, and errors of rows sampled from "
        f"{len(found['sampled'])}, against their present values.\n"
        f"Speeds are multiples of NumPy's, for shape {found['timed_shape']} and "
        f"{activations or 'float32'} x, on {host().processors} threads.\n"
        "Misfits have rows that are not whole blocks. They take a 32-wide format, or are left."
    )
