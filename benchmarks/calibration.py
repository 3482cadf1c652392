"""A model's KL divergence from float32, in each format by its owner's recipe and calibrated.

    python benchmarks/calibration.py CALIBRATION.txt FOLDER q4_0 int4

It is judged on text of another kind, Python's reference manual. The embedding stays floats. Weights
that `calibration_peers.py` has left in FOLDER are judged too, and each result is kept there.
"""

import argparse
import copy
import json
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilequant as tq
from tilequant.torch import quantize_

LENGTH, BATCH, TOKENS, JUDGED = 256, 4, 16384, 8192
FORMATS = {**tq.FORMATS, "int4g64": tq.Format(tq.FORMATS["int4"].value, 64, "f16")}


def judged_text() -> str:
    return "".join(topics[name] for name in ("execmodel", "objects", "specialnames"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("formats", nargs="+", choices=FORMATS, metavar="FORMAT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    original = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    blocks = next(n for n, one in original.named_modules() if isinstance(one, torch.nn.ModuleList))

    def batches_of(text: str, count: int) -> tuple[torch.Tensor, ...]:
        ids = tokenizer(text[: 10 * count], verbose=False).input_ids[:count]
        return torch.tensor(ids).view(-1, LENGTH).split(BATCH)

    samples = batches_of(given.text.read_text(encoding="utf-8"), TOKENS)
    judged = batches_of(judged_text(), JUDGED)
    exact = [original(batch).logits.log_softmax(-1) for batch in judged]

    def measured(engine: str, name: str) -> dict | None:
        stem = f"{given.model.rpartition('/')[2]}.{engine}.{name}"
        result, weights = given.folder / f"{stem}.json", given.folder / f"{stem}.safetensors"
        if not result.exists():
            model, start = copy.deepcopy(original), time.perf_counter()
            if engine in ("owner", "calibrate"):
                calibration = samples if engine == "calibrate" else None
                quantize_(model, {blocks: FORMATS[name]}, calibration=calibration)
            elif weights.exists():
                assert not model.load_state_dict(load_file(weights), strict=False).unexpected_keys
            else:
                return None
            facts = {"seconds": time.perf_counter() - start, "bits": FORMATS[name].bits_per_weight}
            pairs = zip(exact, (model(one).logits.log_softmax(-1) for one in judged), strict=True)
            facts["kl"] = sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / JUDGED
            result.write_text(json.dumps({"engine": engine, "format": name, **facts}))
        return json.loads(result.read_text())

    for name in given.formats:
        ours = measured("calibrate", name)
        print(f"{name}: KL {ours['kl']:.4f}, in {ours['seconds']:.0f} s", flush=True)
        for engine in "owner", "auto-round", "llm-compressor":
            if theirs := measured(engine, name):
                print(f"  {ours['kl'] / theirs['kl']:.2f} times {engine}'s {theirs['kl']:.4f}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
