"""A model's KL divergence from float32, in each format by its owner's recipe and calibrated.

    python benchmarks/calibration.py CALIBRATION.txt q4_0 int4

It is judged on text of another kind, Python's reference manual. The embedding stays floats.
"""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilequant.torch import quantize_

LENGTH, BATCH, JUDGED = 256, 4, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("formats", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    blocks = next(n for n, one in original.named_modules() if isinstance(one, torch.nn.ModuleList))

    def rows_of(text: str, count: int) -> torch.Tensor:
        ids = tokenizer(text[: 10 * count], verbose=False).input_ids[:count]
        return torch.tensor(ids).view(-1, LENGTH)

    samples = rows_of(options.text.read_text(encoding="utf-8"), options.tokens).split(BATCH)
    judged = rows_of(topics["execmodel"] + topics["objects"], JUDGED).split(1)
    exact = [original(row).logits.log_softmax(-1) for row in judged]

    def divergence(format: str, **how: object) -> tuple[float, float]:
        model, start = copy.deepcopy(original), time.perf_counter()
        quantize_(model, {blocks: format}, **how)
        seconds = time.perf_counter() - start
        pairs = zip(exact, (model(row).logits.log_softmax(-1) for row in judged), strict=True)
        return sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / JUDGED, seconds

    for format in options.formats:
        (plain, _), (ours, seconds) = divergence(format), divergence(format, calibration=samples)
        print(f"{format}: {plain:.4f} to {ours:.4f}, {ours / plain:.2f} times, in {seconds:.0f} s")


if __name__ == "__main__":
    with torch.no_grad():
        main()
