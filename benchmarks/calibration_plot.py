"""Draws docs/results/calibration.png from what calibration.py and calibration_gguf.py have kept.

python benchmarks/calibration_plot.py BLOCKS_FOLDER GGUF_FOLDER
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

ENGINES = {  # label, colour, marker
    "owner": ("the owner's recipe", "C7", "x"),
    "llm-compressor": ("llm-compressor's GPTQ", "C1", "^"),
    "auto-round": ("auto-round", "C3", "v"),
    "llama-quantize": ("llama-quantize, imatrix", "C1", "s"),
    "imatrix": ("tilequant --imatrix", "C9", "+"),
    "calibrate": ("tilequant, calibrated", "C0", "o"),
    "bits": ("the same, with --bits", "C2", "D"),
}


def main(blocks: str, files: str) -> None:
    panels = {
        "Blocks in one format": Path(blocks).glob("SmolLM2*.json"),
        "Whole GGUFs, by llama-perplexity": Path(files).glob("*.json"),
    }
    figure = Figure((11, 4.5), layout="constrained")
    figure.suptitle("SmolLM2-135M-Instruct, on text of another kind")
    for axes, (title, paths) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        results = [json.loads(path.read_text()) for path in paths]
        axes.set(title=title, xlabel="bits per weight", ylabel="KL divergence", yscale="log")
        for engine, (label, colour, marker) in ENGINES.items():
            if points := [(one["bits"], one["kl"]) for one in results if one["engine"] == engine]:
                axes.scatter(*zip(*points, strict=True), color=colour, marker=marker, label=label)
        for one in results:
            if one["engine"] not in ("imatrix", "bits"):
                point = one["bits"], one["kl"]
                axes.annotate(one["format"], point, (6, -3), textcoords="offset points", size=8)
        axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=ScalarFormatter())
        axes.margins(0.15)
        axes.legend(fontsize=8)
    figure.savefig(Path(__file__).parents[1] / "docs" / "results" / "calibration.png", dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
