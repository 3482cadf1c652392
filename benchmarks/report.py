"""Runs the matmul benchmarks on every shape, and writes a page of tables and plots.

    python benchmarks/report.py cpu|cuda [--times FILE] [--name NAME]

The page goes to docs/results/, named for the instruction set unless `--name` is given. `--times`
reads the `--benchmark-json` of an earlier run instead.
"""

import argparse
import collections
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from matplotlib.figure import Figure

import cuda_shapes

HERE = Path(__file__).parent
LARGE = 1 << 24  # weights; smaller products are over before memory is up to speed
ERRORS_NOTE = "The largest relative error in any cell, from float64 on the dequantized weights."
PEERS = {
    "cpu": ("llama_cpp", "onnx", "onnxruntime", "threadpoolctl", "torch", "transformers"),
    "cuda": ("torch", "humming"),
}


Band = tuple[int, int]  # the least and the greatest M of a column


class Cell(NamedTuple):
    """Our time for one shape and M, and the time of each peer's fastest path."""

    engine: str
    activations: str
    shape: tuple[int, int]
    band: Band
    seconds: float
    peers: dict[str, float]
    ceiling_share: float
    declined: bool  # whether `x` could have been rounded, and was not
    errors: dict[str, float]  # ours, and that of each peer's fastest path


def cells_of(times: list[dict]) -> Iterator[Cell]:
    groups = collections.defaultdict(list)
    for entry in times:
        groups[entry["activations"], tuple(entry["shape"]), entry["m"]].append(entry)
    for (activations, (n, k), m), entries in groups.items():
        for entry in entries:
            library, name, *variant = entry["engine"].split()
            if library != "tilequant":
                continue
            peers, errors = {}, {"ours": entry.get("error")}
            for other in sorted(entries, key=lambda one: -one["seconds"]):
                peer, their_format = other["engine"].split()[:2]
                # A quantized peer is matched only with the engine that treats `x` as it does.
                is_like = their_format == name and variant == ["fp8"] * (peer == "_scaled_mm")
                if peer != library and (is_like or their_format == "dense"):
                    peers[peer], errors[peer] = other["seconds"], other.get("error")
            reading = n * k * entry["bits"] / 8 / entry["bandwidth"]
            floor = reading if m == 1 else max(reading, m * n * k / entry["peak"])
            engine, seconds = " ".join([name, *variant]), entry["seconds"]
            yield Cell(
                engine,
                activations,
                (n, k),
                tuple(entry.get("band", (m, m))),
                seconds,
                peers,
                floor / seconds,
                entry.get("declined", False),
                {name: error for name, error in errors.items() if error},
            )


Curves = dict[str, dict[Band, list[float]]]  # by engine, then by M, a number for each shape


def curves_of(cells: list[Cell], measure: Callable[[Cell], float]) -> Curves:
    curves: Curves = collections.defaultdict(lambda: collections.defaultdict(list))
    for cell in cells:
        curves[cell.engine][cell.band].append(measure(cell))
    return curves


def band_text(band: Band) -> str:
    return " to ".join(map(str, dict.fromkeys(band)))


def table(curves: Curves, spell: Callable[[list[float]], str]) -> str:
    rows = sorted({m for curve in curves.values() for m in curve})
    lines = [["Format", *(f"M = {band_text(m)}" for m in rows)], ["---", *["--:"] * len(rows)]]
    for engine, curve in curves.items():
        lines.append([f"`{engine}`", *(spell(curve[m]) if m in curve else "" for m in rows)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def error_table(cells: list[Cell]) -> str:
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    for cell in cells:
        for library, error in cell.errors.items():
            found[f"`{cell.engine}`, {cell.activations} x"][library].append(error)
    libraries = list(dict.fromkeys(library for errors in found.values() for library in errors))
    lines = [["Format", *libraries], ["---", *["--:"] * len(libraries)]]
    for label, errors in found.items():
        worst = (f"{max(errors[name]):.2g}" if name in errors else "" for name in libraries)
        lines.append([label, *worst])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio_text(ratios: list[float]) -> str:
    worst = f"{min(ratios):.2f}"
    return f"{geometric_mean(ratios):.2f} ({f'**{worst}**' if min(ratios) < 1 else worst})"


def plot(panels: dict[str, Curves], label: str, path: Path, is_share: bool = False) -> str:
    across = min(3, len(panels))
    down = -(-len(panels) // across)
    figure = Figure((5 * across, 4.6 * down), layout="constrained")
    for number, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, number + 1, title=title, xlabel="M", ylabel=label)
        for at, (engine, curve) in enumerate(curves.items()):
            rows = sorted(curve)
            means = [geometric_mean(curve[m]) for m in rows]
            axes.plot(
                [m[1] for m in rows], means, marker="o^"[at // 10 % 2], markersize=4, label=engine
            )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log")
        rows = sorted({m for curve in curves.values() for m in curve})
        axes.set_xticks([m[1] for m in rows], map(band_text, rows), fontsize=8)
        axes.set_ylim(0, 1.15 if is_share else min(8, axes.get_ylim()[1]))
        axes.minorticks_off()
        axes.legend(fontsize=7, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.16))
    figure.savefig(path, dpi=80)
    return f"![{label} against M]({path.name})"


def page(results: dict, folder: Path, name: str | None) -> Path:
    device, tests = results["machine_info"]["tilequant"], results["benchmarks"]
    times = [entry for test in tests for entry in test["extra_info"].get("times", [])]
    cells = list(cells_of([entry for entry in times if "shape" in entry]))
    ratios, shares = {}, {}
    for kind in dict.fromkeys(cell.activations for cell in cells):
        ours = [cell for cell in cells if cell.activations == kind]
        for peer in dict.fromkeys(peer for cell in ours for peer in cell.peers):
            raced = [cell for cell in ours if peer in cell.peers]
            ratios[f"{kind} x, against {peer}"] = curves_of(
                raced, lambda c, p=peer: c.peers[p] / c.seconds
            )
        large = [cell for cell in ours if cell.shape[0] * cell.shape[1] >= LARGE]
        shares[f"{kind} x"] = curves_of(large, lambda cell: cell.ceiling_share)

    name = name or device["isa"]
    shapes = dict.fromkeys("{} x {}".format(*cell.shape) for cell in cells)
    parts = [
        f"# Results: {device['description']}",
        f"Written by `benchmarks/report.py`, by the [method](../performance.md). "
        f"N x K is {', '.join(shapes)}. GGML types with blocks of 256 skip any K that they do "
        "not divide."
        + "".join({f" The seed was {entry['seed']}." for entry in times if "seed" in entry}),
        "## Speed",
        "A cell is the peer's time over ours: the geometric mean over the shapes, then the worst "
        "shape in brackets. Losses are bold.",
        plot(ratios, "speed ratio", folder / f"{name}-speed.png"),
        *(f"### {title}\n\n{table(curves, ratio_text)}" for title, curves in ratios.items()),
        "## Share of the ceilings",
        "The time that only reading the weights, or only multiplying, would take, whichever is "
        "longer, over ours. Shapes of 4096 x 4096 and up.",
        plot(shares, "share of the ceiling", folder / f"{name}-ceilings.png", is_share=True),
        *(
            f"### {title}\n\n{table(curves, lambda values: f'{geometric_mean(values):.0%}')}"
            for title, curves in shares.items()
        ),
    ]
    parts += ["## Errors", ERRORS_NOTE, error_table(cells)]
    if offered := {cell.engine for cell in cells if cell.declined}:
        cases = [cell for cell in cells if cell.engine in offered]
        taken = curves_of(cases, lambda cell: not cell.declined)
        parts += [
            "## Where `x` was rounded",
            "`activations=` is a permission. In the other cases, the 16-bit kernel was planned.",
            table(taken, lambda cases: f"{sum(cases)} of {len(cases)}"),
        ]
    strategies: Curves = collections.defaultdict(dict)
    for entry in times:
        if "strategy" in entry:
            strategies[entry["strategy"]][entry["m"], entry["m"]] = [1e6 * entry["seconds"]]
    if strategies:
        parts += [
            "## Decoding strategies",
            "Microseconds for 14336 x 4096, with each strategy forced by `decode=`.",
            table(strategies, lambda microseconds: f"{microseconds[0]:.1f}"),
        ]
    path = folder / f"{name}.md"
    path.write_text("\n\n".join(parts) + "\n")
    return path


def measured(backend: str) -> dict:
    needed = set(PEERS[backend]) - ({"llama_cpp"} if os.environ.get("GGML_LIB_DIR") else set())
    if missing := sorted(name for name in needed if not importlib.util.find_spec(name)):
        raise SystemExit(f"Install {', '.join(missing)} first, or the page would lack a peer.")
    if backend == "cuda":
        print(f"Seed {cuda_shapes.SEED}")
        subprocess.run([sys.executable, HERE / "precompile.py"], check=True)
    # NumPy asks for huge pages, so our weights have them. This gives them to the peers' too.
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    with tempfile.TemporaryDirectory() as scratch:
        times = Path(scratch, "times.json")
        options = HERE / f"test_{backend}_matmul.py", "--all-shapes", f"--benchmark-json={times}"
        if subprocess.call([sys.executable, "-m", "pytest", *options], env=environment):
            raise SystemExit("The benchmarks failed, so nothing was written.")
        return json.loads(times.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["cpu", "cuda"])
    parser.add_argument("--times", type=Path)
    parser.add_argument("--name")
    arguments = parser.parse_args()
    times = arguments.times
    results = json.loads(times.read_text()) if times else measured(arguments.backend)
    folder = HERE.parent / "docs" / "results"
    folder.mkdir(exist_ok=True)
    print(page(results, folder, arguments.name))


if __name__ == "__main__":
    main()
