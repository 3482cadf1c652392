"""Activations of real models: the inputs of their linear layers on a passage of prose.

The first use downloads the models (1.1 GB), and needs torch and transformers. The rows for the
races are then kept in build/, or in the file that `$RECORDED_ROWS` names.
"""

import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "T5": "google/flan-t5-small",
}
LONGEST_ROW, LAYERS_PER_MODEL = 16384, 48


class Layer(NamedTuple):
    """`x @ weights.T` is what the layer computed."""

    x: np.ndarray
    weights: np.ndarray


class Model:
    """A float32 model and the passage. T5 encodes the first half, and decodes the second."""

    def __init__(self, name: str) -> None:
        self._torch, hub = pytest.importorskip("torch"), pytest.importorskip("transformers")
        kind = hub.AutoModelForSeq2SeqLM if name == "T5" else hub.AutoModelForCausalLM
        self.module = kind.from_pretrained(MODELS[name], dtype=self._torch.float32)
        text = (ROOT / "examples" / "passage.txt").read_text(encoding="utf-8")
        tokens = hub.AutoTokenizer.from_pretrained(MODELS[name])(text, return_tensors="pt")
        given, wanted = tokens.input_ids.chunk(2, 1) if name == "T5" else [tokens.input_ids] * 2
        self.tokens = given[0].tolist()
        self._inputs = {"input_ids": given, "labels": wanted}
        # GPT-2's `Conv1D` is a linear layer with its matrix transposed.
        self.weights = {
            layer: layer.weight.detach().numpy().transpose((1, 0) if is_conv else (0, 1))
            for layer in self.module.modules()
            if (is_conv := type(layer).__name__ == "Conv1D") or type(layer).__name__ == "Linear"
            if layer is not self.module.get_output_embeddings()
        }

    def run(self):
        """The logarithm of each next token's probability, and the perplexity."""
        with self._torch.no_grad():
            result = self.module(**self._inputs)
        return result.logits[0].log_softmax(-1), result.loss.exp().item()

    def layers(self) -> list[Layer]:
        """Of those that share an input, as queries, keys and values do, only the first."""
        found = {}

        def keep(layer, inputs):
            found.setdefault(inputs[0], Layer(inputs[0][0].numpy(), self.weights[layer]))

        hooks = [layer.register_forward_pre_hook(keep) for layer in self.weights]
        self.run()
        for hook in hooks:
            hook.remove()
        return list(found.values())


def _rows_of(name: str) -> list[np.ndarray]:
    random, layers = np.random.default_rng(0), Model(name).layers()
    chosen = random.permutation(len(layers))[:LAYERS_PER_MODEL]
    return [random.permutation(layers[at].x).ravel()[:LONGEST_ROW].copy() for at in chosen]


@functools.cache
def _rows() -> np.ndarray:
    path = Path(os.environ.get("RECORDED_ROWS", ROOT / "build" / "recorded-rows.npy"))
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        np.save(path, [*itertools.chain(*zip(*map(_rows_of, MODELS), strict=True))])
    return np.load(path)


def activations(m: int, k: int) -> np.ndarray:
    """Each row is one layer's input for some tokens, end to end. The models take turns."""
    return np.ascontiguousarray(_rows()[np.arange(m) % len(_rows()), :k])
