"""`quantize`: checks the request, settles the scales that span rows, and encodes in bands."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from tilequant.core import hardware
from tilequant.core.facts import BlockQuantFact, fact_for
from tilequant.core.format import Format
from tilequant.core.presets import as_format
from tilequant.interop import host_arrays
from tilequant.tensor import QuantizedTensor
from tilequant_kernels.codec.encode import recipes
from tilequant_kernels.codec.encode.recipes import MX_RULES, THOROUGH, Reach, Recipe, Rule
from tilequant_kernels.codec.encode.request import Encoding, Report
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.float_mode import in_default_mode

from .host_source import HostSource
from .objectives import checked_hessian, checked_importance, searching

_NEAR_OVERFLOW = 2.0**126  # only values above this can round to infinity
# How far a search narrows the range of a block that spans rows. The first is the rule's own.
_NARROWINGS = np.geomspace(1, 0.25, 16, dtype=np.float32)


def quantize(
    x: Any,
    format: str | Format,
    *,
    method: str | None = None,
    importance: ArrayLike | None = None,
    hessian: ArrayLike | None = None,
    rng: Any = None,
) -> QuantizedTensor:
    """Encode floats of shape (..., K) in blocks along the last axis, on the device that has them.

    format      a name from `FORMATS`, in any letter case, or a `Format`
    method      None is the format owner's recipe. "up" never clips. "floor", "even" and "ceil"
                are the other MX scale modes. "search" minimises the squared error.
                "stochastic" rounds up or down at random, so that each value is right on average.
    importance  shape (K,): the weight of each column's squared error in a search
    hessian     shape (K, K): `inputs.T @ inputs`. It searches, and then chooses codes for the least
                error in `inputs @ x.T`.
    rng         for "stochastic": a seed or a generator, as `np.random.default_rng` takes

    >>> tq.quantize(np.linspace(-1, 1, 256).reshape(2, 128), "int4")
    QuantizedTensor(int4, shape=(2, 128), 4.12 bits per weight, device='cpu')
    """
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"quantize: x is already in {x.format}. To round again, dequantize it.")
    format = as_format("quantize", format)
    if hessian is not None:
        if importance is not None:
            raise ValueError(
                "quantize: give importance or hessian. The one is the other's diagonal."
            )
        method = searching("quantize", "hessian", method)
    recipe = recipe_for(format, method, importance is not None)
    if rng is not None and not recipe.is_stochastic:
        raise ValueError(
            f"quantize: rng is for random rounding, but method is {method!r}. "
            "Use method='stochastic', or leave rng out."
        )
    source = _source_of(x, recipes.needs_host(format.scheme, recipe))
    return _encoded(source, format, recipe, importance, hessian, rng=rng)


def quantize_source(
    source: HostSource,
    format: Format,
    method: str | None,
    *,
    importance: Any = None,
    hessian: Any = None,
    tensor_scale: float | None = None,
) -> QuantizedTensor:
    """A `tensor_scale` replaces the source's own, for matrices that must share one."""
    recipe = recipe_for(format, method, importance is not None)
    return _encoded(source, format, recipe, importance, hessian, tensor_scale=tensor_scale)


@in_default_mode
def _encoded(
    source: HostSource,
    format: Format,
    recipe: Recipe,
    importance: Any,
    hessian: Any = None,
    *,
    tensor_scale: float | None = None,
    rng: Any = None,
) -> QuantizedTensor:
    fact = fact_for("quantize", format, source.shape)
    weights, feedback = None if importance is None else checked_importance(importance, fact.k), None
    if hessian is not None and (couplings := checked_hessian(hessian, fact.k)):
        with_feedback = imported("tilequant_kernels.cpu.quantize.feedback").with_feedback
        weights, feedback = couplings.importance, partial(with_feedback, format.scheme, couplings)
    sums_halves = bool(format.scheme.with_role("spare")) and source.dtype.name == "float16"
    encoding = Encoding(format.scheme, recipe, np.float32(1), weights, sums_halves, feedback)
    if recipe.is_stochastic:
        encoding = encoding._replace(random=_generator(rng))
    encoding, shared = _settle_shared_scales(source, fact, encoding, tensor_scale)

    storage, peak = hardware.allocate(source.device, fact), 0.0
    is_searched = bool(encoding.recipe.budgets or feedback)
    for rows in source.searched_bands(bool(feedback)) if is_searched else source.bands():
        ranges = None if shared is None else shared[_cells(fact, rows)]
        report = source.encode(rows, encoding, ranges, storage)
        _require_held(source, rows, format, report)
        peak = max(peak, report.peak)
    storage.finish()
    tensor = QuantizedTensor(fact, storage, tuple(range(len(fact.shape))))
    if peak > _NEAR_OVERFLOW and not np.isfinite(np.asarray(tensor)).all():
        raise _too_large(format, peak)
    return tensor


def recipe_for(format: Format, method: Any, has_importance: bool = False) -> Recipe:
    if format.recipe is None:
        raise ValueError(
            f"quantize: {format} can be loaded, multiplied and saved, but has no encoder here. "
            f"Use {'q3_k' if format.bits_per_weight > 3 else 'q2_k'} instead, or make the file "
            "with llama.cpp's llama-quantize."
        )
    methods = [
        None,
        "up",
        *MX_RULES * recipes.has_power_scales(format.scheme),
        "search",
        "stochastic",
    ]
    if not isinstance(method, str | None) or method not in methods:
        raise ValueError(
            f"quantize: {format} has no method {method!r}. "
            f"Use one of {', '.join(map(repr, methods))}."
        )
    if has_importance and method != "search":
        raise ValueError(
            f"quantize: importance weighs a search, but method is {method!r}. Add method='search'."
        )
    if method == "search":
        return replace(format.recipe, budgets=(*format.recipe.budgets, THOROUGH))
    if method == "stochastic":
        _require_both_signs(format)
    return format.recipe if method is None else Recipe(cast(Rule, method))


def _require_both_signs(format: Format) -> None:
    """A value outside the levels would be clipped, and so biased."""
    reach = Reach.of(format.scheme)
    is_one_sided = format.codebook is not None and not reach.bottom < 0 < reach.top
    if is_one_sided or (format.zero_point and reach.width < 2):
        raise ValueError(
            f"quantize: method='stochastic' needs levels on both sides of zero, which {format} "
            "cannot have. Use offset=True, or a codebook with both signs."
        )


def _generator(rng: Any) -> "np.random.Generator":
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"quantize: rng is a seed, such as 0, or a numpy.random.Generator, but got {rng!r}."
        ) from None


def _cells(fact: BlockQuantFact, rows: slice) -> np.ndarray:
    return fact.format._scale_rows(fact.shape, np.arange(rows.start, rows.stop))


def _settle_shared_scales(
    source: Any, fact: BlockQuantFact, encoding: Encoding, tensor_scale: float | None
) -> tuple[Encoding, np.ndarray | None]:
    """Find the tensor scale, and the range of each block that spans rows, in a first pass."""
    format = fact.format
    spans_rows = format._block_spans_rows
    if not (spans_rows or format.tensor_scale):
        return encoding, None
    shape = format._scales_shape(fact.shape) if spans_rows else (1, 1)
    ranges = np.zeros((int(np.prod(shape[:-1])), shape[-1], 2), np.float32)
    for rows in source.bands():
        found = source.ranges(rows, format.scheme.scale_tensors[0].block if spans_rows else None)
        _require_held(source, rows, format, Report(abs(found).max(initial=0), 0))
        cells = _cells(fact, rows) * spans_rows
        np.minimum.at(ranges[..., 0], cells, found[..., 0])
        np.maximum.at(ranges[..., 1], cells, found[..., 1])
    if format.tensor_scale:
        low, high = ranges.min(initial=0), ranges.max(initial=0)
        scale = recipes.tensor_scale(format.scheme, encoding.recipe, low, high)
        if np.isinf(scale):
            raise _too_large(format, max(-low, high))
        encoding = encoding._replace(tensor_scale=np.float32(tensor_scale or scale))
    if spans_rows and encoding.recipe.budgets:
        encoding = encoding._replace(recipe=replace(encoding.recipe, budgets=()))
        ranges = _search_ranges(source, fact, encoding, ranges)
        encoding = encoding._replace(importance=None)
    return encoding, ranges if spans_rows else None


def _search_ranges(
    source: Any, fact: BlockQuantFact, encoding: Encoding, ranges: np.ndarray
) -> np.ndarray:
    """No band holds such a block whole, so try each narrowing on all bands, and add up."""
    exponents = np.frexp(abs(ranges).max(axis=-1))[1]
    norms = np.ldexp(1.0, -exponents.clip(-126, 126))
    errors = np.zeros((len(_NARROWINGS), *norms.shape))
    for rows in source.bands():
        cells = _cells(fact, rows)
        for total, factor in zip(errors, _NARROWINGS, strict=True):
            np.add.at(
                total, cells, source.errors(rows, encoding, ranges[cells] * factor, norms[cells])
            )
    return ranges * _NARROWINGS[errors.argmin(axis=0), None]


def _require_held(source: Any, rows: slice, format: Format, report: Report) -> None:
    if not np.isfinite(report.peak):
        values = source.values(rows)
        row, column = np.argwhere(~np.isfinite(host_arrays.as_float32(values)))[0]
        index = (*np.unravel_index(rows.start + row, source.shape[:-1]), column)
        is_large = np.isfinite(values[row, column])
        advice = "Scale them down" if is_large else "Replace NaN and infinity first, with 0 perhaps"
        raise ValueError(
            f"quantize: x[{', '.join(map(str, index))}] is {values[row, column]}, but values "
            f"must be finite in float32. {advice}."
        )
    if report.refused:
        raise _too_large(format, report.refused)


def _too_large(format: Format, value: float) -> ValueError:
    roomy = "mxfp4" if format.scheme.field.bits <= 4 else "mxfp8"
    # This near float32's limit, only a scale that was rounded down is sure not to overflow.
    holder = f"{roomy} or int8" if value <= _NEAR_OVERFLOW else f"{roomy} with method='floor'"
    return ValueError(
        f"quantize: {format} cannot hold a block that reaches {value:g}: it would overflow. Use "
        f"{holder}, which can, or scale the values down."
    )


def _source_of(x: Any, needs_host: bool) -> HostSource:
    """A source for `x`. One that `needs_host` is encoded on the CPU, wherever it lives."""
    if not host_arrays.is_on_gpu(x):
        return HostSource(host_arrays.as_floats("quantize", "x", x))
    sources = imported("tilequant.create.gpu_source")
    return sources.RemoteSource(x) if needs_host else sources.GpuSource(x)
