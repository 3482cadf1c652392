"""`tilequant evaluate`: what each quantized language model loses, beside its size."""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from tilequant.files import load
from tilequant.progress import progress
from tilequant_kernels.jit.compiler_thread import imported

from .contents import described, size_cells, summary
from .output import print_json, print_table, require_plottable


class Text(NamedTuple):
    """The first `tokens` of a file, in windows of `context`."""

    path: Path
    context: int
    tokens: int

    def read(self) -> str:
        if min(self.context, self.tokens) < 2:
            raise ValueError("--context and --tokens must be 2 or more.")
        try:
            return self.path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{self.path}: it is not text in UTF-8.") from None


def _size_of(path: str) -> dict[str, Any]:
    model = load(path)
    total = summary([described(model, name) for name in model])["total"]
    return {key: total[key] for key in ("nbytes", "bits_per_weight")}


def show_quality(
    paths: list[str],
    base: str,
    text: Text,
    settings: dict[str, Any],
    plot: Path | None,
    as_json: bool,
) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("evaluate needs transformers, which the transformers extra installs.")
    if plot:
        require_plottable(plot)
    contents, sizes = text.read(), [_size_of(path) for path in paths]
    judge = imported("tilequant.transformers.evaluation").Judge(base, paths, **settings)
    windows = judge.windows(contents, text.context, text.tokens)
    with progress(len(windows)) as begin:
        for at, window in enumerate(windows):
            begin(f"Window {at + 1} of {len(windows)}")
            judge.score(window)

    own, *others = judge.results()
    models = [{"path": p, **size, **one} for p, size, one in zip(paths, sizes, others, strict=True)]
    reference = {"path": base, "perplexity": own["perplexity"]}
    if as_json:
        print_json({"tokens": judge.scored, "base": reference, "models": models})
    else:
        rows = [
            (
                one["path"],
                *size_cells(one),
                f"{one['perplexity']:.3f}",
                f"{one['kl']:.4f}",
                f"{one['agreement']:.1%}",
            )
            for one in models
        ]
        first = base, "", "", f"{own['perplexity']:.3f}", "", ""
        print_table(("model", "bits", "size", "perplexity", "KL", "same top token"), [first, *rows])
        print(f"Over {judge.scored:,} tokens.")
    if plot:
        _plot(models, plot)


def _plot(models: list[dict[str, Any]], path: Path) -> None:
    figure = imported("matplotlib.figure").Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="bits per weight", ylabel="KL divergence from the base")
    axes.set_yscale("symlog", linthresh=1e-4)  # a model may equal its base
    for one in models:
        point, name = (one["bits_per_weight"], one["kl"]), Path(one["path"]).name
        axes.plot(*point, "o", color="C0")
        axes.annotate(name, point, (4, 4), textcoords="offset points", parse_math=False)
    axes.margins(0.2)  # for the labels
    figure.savefig(path)
