"""The `tilequant` command."""

import argparse
from collections.abc import Sequence

from rich.console import Console

from . import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tilequant", description="Block-quantized tensors.")
    parser.add_argument("--version", action="version", version=f"tilequant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the devices, and how each decodes the small floats")
    bench = commands.add_parser("bench", help="compare a few formats with NumPy, on the CPU")
    bench.add_argument(
        "--formats", nargs="+", default=["q4_0", "mxfp4", "q8_0"], metavar="NAME", help="to measure"
    )
    bench.add_argument("--shape", nargs=2, type=int, default=[4096, 4096], metavar=("N", "K"))
    bench.add_argument("--threads", type=int, help="for our kernels; NumPy keeps its own")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Without markup, text from the user or the system is printed as it is.
    console = Console(markup=False, highlight=False, emoji=False)
    errors = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)
    try:
        if options.command == "info":
            from .info import show_info

            show_info(console)
        else:
            from .bench import show_bench

            show_bench(console, errors, options.formats, tuple(options.shape), options.threads)
    except (ValueError, MemoryError) as error:
        errors.print(f"tilequant: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
