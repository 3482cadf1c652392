"""GGUFs of `tilequant quantize` beside `llama-quantize`'s with an imatrix, by `llama-perplexity`.

    python benchmarks/calibration_gguf.py CALIBRATION.txt MODEL.gguf FOLDER q4_k_m q3_k_m q4_0

MODEL.gguf holds floats, from llama.cpp's convert_hf_to_gguf.py. Both tools see the same tokens, and
are judged on Python's reference manual. What FOLDER has already is not made again.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from math import prod
from pathlib import Path

import gguf

import tilequant as tq
from calibration import TOKENS, judged_text

CONTEXT, JUDGED_WINDOWS = 512, 16


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def llama(tool: str, model: Path, text: Path, windows: int, *options: object) -> str:
    common = "-m", model, "-f", text, "-c", CONTEXT, "--chunks", windows, "-t", tq.get_num_threads()
    return run(f"llama-{tool}", *common, *options)


def bits_of(path: Path) -> float:
    tensors = gguf.GGUFReader(path).tensors
    return 8 * sum(t.n_bytes for t in tensors) / sum(prod(t.shape.tolist()) for t in tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "text", "model", "folder":
        parser.add_argument(name, type=Path)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--only", nargs="+", help="of llama-quantize, imatrix, calibrate and bits")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    imatrix, judged, logits = (given.folder / n for n in ("imatrix.gguf", "judged.txt", "logits"))
    judged.write_text(judged_text(), encoding="utf-8")
    if not imatrix.exists():
        llama("imatrix", given.model, given.text, TOKENS // CONTEXT, "--no-ppl", "-o", imatrix)
    if not logits.exists():
        llama("perplexity", given.model, judged, JUDGED_WINDOWS, "--kl-divergence-base", logits)

    def measured(label: str, recipe: str, *options: object) -> dict:
        path = given.folder / f"{recipe}.{label}.gguf"
        if not (result := path.with_suffix(".json")).exists():
            start = time.perf_counter()
            if label == "llama-quantize":
                run(label, *options, given.model, path, recipe)
            else:
                command = sys.executable, "-m", "tilequant", "quantize", given.model, path
                run(*command, "--format", recipe, *options)
            facts = {"seconds": time.perf_counter() - start, "bits": bits_of(path)}
            judging = "--kl-divergence-base", logits, "--kl-divergence"
            output = llama("perplexity", path, judged, JUDGED_WINDOWS, *judging)
            facts["kl"] = float(re.findall(r"Mean +KLD: +([\d.]+)", output)[0])
            result.write_text(json.dumps({"engine": label, "format": recipe, **facts}))
        return json.loads(result.read_text())

    for recipe in given.recipes:
        theirs = measured("llama-quantize", recipe, "--imatrix", imatrix)
        calibrating = "--calibrate", given.text, "--tokens", TOKENS
        cases = {
            "llama-quantize": (),
            "imatrix": ("--imatrix", imatrix),
            "calibrate": calibrating,
            "bits": (*calibrating, "--bits", theirs["bits"]),
        }
        for label in given.only or cases:
            own = measured(label, recipe, *cases[label])
            print(
                f"{recipe}, {label}: {own['bits']:.3f} bits, KL {own['kl']:.4f}, "
                f"{own['kl'] / theirs['kl']:.2f} times, in {own['seconds']:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
