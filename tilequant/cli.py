"""The `tilequant` command: its options, and how it ends."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import __version__
from .commands import bench, compare, evaluate, info, inspect, quantize
from .commands.guiding import Guides
from .commands.weights import Choice
from .core.hardware import present, set_num_threads
from .files.compressed_schemes import LAYOUT
from .progress import printable

_SOURCE = "a GGUF or safetensors file, or a model's folder"
_ARRAYS = f"{_SOURCE}; or a .npy or .npz file"
_COMPARED = "q8_0", "q6_k", "q5_0", "q4_k", "q4_0", "nvfp4", "mxfp4"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.endswith(("required: file", "OUT")):  # a list of patterns swallows what follows
            message += ". Files go before the options"
        self.exit(2, f"{self.prog}: {printable(message)}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("tilequant", description="Block-quantized tensors.")
    parser.add_argument("--version", action="version", version=f"tilequant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, computes: bool = False) -> Any:
        made = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        made.add_argument("--json", action="store_true", help="print the result as JSON")
        if computes:
            made.add_argument("--threads", type=int, help="for our kernels; NumPy keeps its own")
        return made.add_argument

    def add_encoding_options(option: Any) -> None:
        option(
            "--method", help="how scales are chosen, such as search; by default, the owner's way"
        )
        patterns = {"action": "extend", "nargs": "+", "default": [], "metavar": "PATTERN"}
        option("--include", **patterns, help="only these matrices, such as '*.mlp.*'")
        option("--exclude", **patterns, help="not these")

    def add_text_options(option: Any) -> None:
        option("--context", type=int, default=512, help="tokens in each window: %(default)s")
        option("--tokens", type=int, default=16384, help="the most to read: %(default)s")
        option("--device", default="cpu", help="where the model reads the text: %(default)s")

    command("info", "show the devices, and how each decodes the small floats")
    option = command("bench", "time a few formats on random weights", computes=True)
    option("--formats", nargs="+", default=["q4_0", "mxfp4", "q8_0"], metavar="NAME")
    option("--shape", nargs=2, type=int, default=[4096, 4096], metavar=("N", "K"))

    option = command("inspect", "list a checkpoint's tensors, formats and bits per weight")
    option("file", help=_ARRAYS)

    option = command("compare", "measure each format on a checkpoint's weights", computes=True)
    option("file", help=_ARRAYS)
    names = f"names, or such as \"Format('e3m0', 32, 'f16')\": {' '.join(_COMPARED)}"
    option("--formats", nargs="+", default=_COMPARED, metavar="NAME", help=names)
    option("--activations", choices=["int8"], help="round x in the timed products")
    option("--plot", nargs="?", const="compare.png", type=Path, metavar="PICTURE", help="%(const)s")
    add_encoding_options(option)

    option = command("quantize", "write a checkpoint in another format", computes=True)
    option("source", metavar="IN", help=_SOURCE)
    option(
        "target",
        metavar="OUT",
        help="a .gguf or .safetensors file, or --layout's folder; may be IN",
    )
    kinds = "one that `tilequant info` lists; a recipe, such as q4_k_m; or '*.ffn_*=q4_0,q8_0'"
    option("--format", required=True, metavar="NAME", help=kinds)
    option("--layout", choices=[LAYOUT], help="write a folder that transformers and vLLM load")
    option("--calibrate", type=Path, metavar="TEXT", help="round for the least error on this text")
    option("--imatrix", type=Path, metavar="FILE", help="or weigh errors by llama-imatrix's file")
    option("--bits", type=float, metavar="B", help="a mean for the file, spent where it gains most")
    add_text_options(option)
    add_encoding_options(option)

    option = command("evaluate", "measure language models against their base", computes=True)
    option("models", nargs="+", metavar="MODEL", help=_SOURCE)
    option("--against", required=True, metavar="BASE", help="likewise, or a hub name")
    option("--text", required=True, type=Path, metavar="FILE", help="in UTF-8")
    add_text_options(option)
    option("--activations", choices=["int8"], help="round x in the models' products")
    option("--plot", nargs="?", const="quality.png", type=Path, metavar="PICTURE", help="%(const)s")
    return parser


def _run(given: argparse.Namespace) -> None:
    if getattr(given, "threads", None) is not None:
        set_num_threads(given.threads)
    if getattr(given, "device", "cpu") != "cpu":
        try:
            given.device = present("--device", given.device).name
        except RuntimeError as absence:
            raise ValueError(absence) from None
    match given.command:
        case "info":
            info.show_info(given.json)
        case "bench":
            bench.show_bench(given.formats, tuple(given.shape), given.json)
        case "inspect":
            inspect.show_tensors(given.file, given.json)
        case "compare":
            choice = Choice(given.include, given.exclude)
            options = given.method, given.activations, choice, given.plot, given.json
            compare.show_comparison(given.file, given.formats, *options)
        case "quantize":
            choice = Choice(given.include, given.exclude)
            sample = given.calibrate and evaluate.Text(given.calibrate, given.context, given.tokens)
            guides = Guides(sample, given.imatrix, given.bits, given.device)
            how = given.format, given.method, choice, given.json, given.layout
            quantize.quantize_file(given.source, given.target, *how, guides)
        case "evaluate":
            text = evaluate.Text(given.text, given.context, given.tokens)
            settings = {"activations": given.activations, "device": given.device}
            evaluate.show_quality(
                given.models, given.against, text, settings, given.plot, given.json
            )
    print(end="", flush=True)


def _complain(problem: object, *_: object) -> None:
    if isinstance(problem, OSError) and problem.filename:
        problem = f"{problem.filename}: {problem.strerror}."
    print(printable(f"tilequant: {problem}"), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _complain  # type: ignore[assignment]
            _run(given)
    except BrokenPipeError:  # as when piped to `head`. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError) as error:
        _complain(error if str(error) else "out of memory")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
