"""Chats with a Llama, Mistral or Qwen GGUF. Each layer is five calls of tilequant's public API.

    python examples/llama.py model.gguf

The model needs only NumPy. The chat reads the file's tokenizer with transformers.
"""

import argparse
import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilequant as tq

# Whether an architecture's rotary positions pair neighbouring columns. Mistral's is "llama".
INTERLEAVED = {"llama": True, "qwen2": False, "qwen3": False}
BATCH = 1024  # tokens at once, which bounds the memory of a long prompt


class Linear(NamedTuple):
    weights: tq.QuantizedTensor  # (inputs, outputs)
    bias: np.ndarray | None

    @staticmethod
    def of(tensors: dict[str, Any], *names: str) -> "Linear":
        """Takes these matrices out of `tensors`, and joins them side by side."""
        parts = [tensors.pop(f"{name}.weight") for name in names]
        weights = tq.concatenate(parts) if len(parts) > 1 else parts[0]
        biases = [tensors.pop(f"{name}.bias") for name in names if f"{name}.bias" in tensors]
        return Linear(weights.T, np.concatenate(biases) if biases else None)

    def __call__(self, x: np.ndarray, **fused: Any) -> np.ndarray:
        return tq.matmul(x, self.weights, bias=self.bias, activations="int8", **fused)


class Layer:
    def __init__(self, tensors: dict[str, Any], eps: float, cache: tuple, device: str) -> None:
        # One product gives the queries, keys and values, unless their formats differ.
        names = ["attn_qkv"] if "attn_qkv.weight" in tensors else ["attn_q", "attn_k", "attn_v"]
        formats = {name: tensors[f"{name}.weight"].format for name in names}
        self.qkv = [Linear.of(tensors, *run) for _, run in itertools.groupby(names, formats.get)]
        self.output, self.up, self.down = (
            Linear.of(tensors, name) for name in ("attn_output", "ffn_up", "ffn_down")
        )
        self.gate, self.eps = tensors.pop("ffn_gate.weight").T, eps
        self.attn_norm = tensors.pop("attn_norm.weight"), eps
        self.ffn_norm = tensors.pop("ffn_norm.weight"), eps
        self.head_norms = [tensors.pop(f"attn_{part}_norm.weight", None) for part in "qk"]
        self.keys, self.values = (tq.Buffer("q8_0", cache, device=device) for _ in range(2))
        self.groups, _, self.head_size = cache

    def attend(self, x: np.ndarray, **rotary: Any) -> np.ndarray:
        parts = [linear(x, norm=self.attn_norm) for linear in self.qkv]
        qkv = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        heads, groups = qkv.reshape(len(x), -1, self.head_size).swapaxes(0, 1), self.groups
        q, k, v = heads[: -2 * groups], heads[-2 * groups : -groups], heads[-groups:]
        for part, weight in zip((q, k), self.head_norms, strict=True):
            if weight is not None:  # Qwen3 normalises each head
                part *= weight / np.sqrt(np.vecdot(part, part) / len(weight) + self.eps)[..., None]
        y = tq.attention(q, self.keys, self.values, append=(k, v), causal=True, **rotary)
        return y.swapaxes(0, 1).reshape(len(x), -1)

    def feed_forward(self, x: np.ndarray, attended: np.ndarray) -> np.ndarray:
        x = self.output(attended, residual=x)
        hidden = self.up(x, norm=self.ffn_norm, gate=self.gate, function="silu")
        return self.down(hidden, residual=x)


class Llama:
    """Call it with token ids to add them to the text. It gives the last one's logits."""

    def __init__(self, path: str | Path, device: str = "cpu", context: int = 4096) -> None:
        file = tq.load(path, device=device)
        self.metadata, architecture = file.metadata, file.metadata.get("general.architecture")
        config = {key.removeprefix(f"{architecture}."): one for key, one in file.metadata.items()}
        if architecture not in INTERLEAVED or config.get("expert_count"):
            raise ValueError(f"{path} is not a dense model of {', '.join(INTERLEAVED)}.")
        heads, eps = config["attention.head_count"], config["attention.layer_norm_rms_epsilon"]
        size = config.get("attention.key_length", config["embedding_length"] // heads)
        rope = config.get("rope.scaling.type", "none"), config.get("rope.dimension_count", size)
        if rope != ("none", size):
            raise ValueError(f"{path} scales its positions, or turns only part of each head.")
        cache = config.get("attention.head_count_kv", heads), context, size
        unread = dict.fromkeys(file)

        def take(prefix: str) -> dict[str, Any]:
            """The tensors under `prefix`. Matrices of floats become q8_0."""
            found = {}
            for name in [name for name in unread if name.startswith(prefix)]:
                del unread[name]
                tensor = file[name]
                if isinstance(tensor, np.ndarray) and tensor.ndim == 2:
                    tensor = tq.quantize(tensor, "q8_0").to(device)
                found[name.removeprefix(prefix)] = tensor
            return found

        self.layers = []
        for number in range(config["block_count"]):
            self.layers.append(Layer(tensors := take(f"blk.{number}."), eps, cache, device))
            if tensors:
                raise ValueError(f"{path} has tensors that this example cannot use: {[*tensors]}.")
        tensors = take("")
        self.embedding = tensors.pop("token_embd.weight")
        self.head = Linear.of({"output.weight": self.embedding, **tensors}, "output")
        self.norm = tensors["output_norm.weight"], eps
        frequencies = config.get("rope.freq_base", 1e4) ** -(np.arange(0, size, 2) / size)
        frequencies /= tensors.get("rope_freqs.weight", 1)
        self.rotary = {"rotary": frequencies, "interleaved": INTERLEAVED[architecture]}

    def __call__(self, tokens: Sequence[int]) -> np.ndarray:
        if not len(tokens) or not 0 <= min(tokens) <= max(tokens) < len(self.embedding):
            raise ValueError(f"Needs one token id or more, from 0 to {len(self.embedding) - 1}.")
        known = len(self.layers[0].keys)
        try:
            return self._logits(tokens)
        except BaseException:  # such as Ctrl-C, which would leave some layers ahead of others
            self.reset(keep=known)
            raise

    def _logits(self, tokens: Sequence[int]) -> np.ndarray:
        for first in range(0, len(tokens), BATCH):
            x = self.embedding[np.array(tokens[first : first + BATCH])].dequantize()
            for layer in self.layers[:-1]:
                x = layer.feed_forward(x, layer.attend(x, **self.rotary))
            attended = self.layers[-1].attend(x, **self.rotary)
        # Only the last token's logits are wanted, so the others can skip the rest.
        return self.head(self.layers[-1].feed_forward(x[-1], attended[-1]), norm=self.norm)

    def reset(self, keep: int = 0) -> None:
        for layer in self.layers:
            layer.keys.truncate(keep)
            layer.values.truncate(keep)


def chat(path: Path, longest_answer: int) -> None:
    """Greedily. The model keeps the conversation, and reads only what is new in each turn."""
    from transformers import AutoTokenizer, TextStreamer

    model, tokenizer = Llama(path), AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    ends = {model.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot")}
    messages, known = [], []
    while question := input("> "):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if prompt[: len(known)] != known:  # the template has rewritten an earlier turn
            model.reset()
            known = []
        logits, answer, streamer = model(prompt[len(known) :]), [], TextStreamer(tokenizer)
        while (token := int(logits.argmax())) not in ends and len(answer) < longest_answer:
            streamer.put(np.array([token]))
            answer.append(token)
            logits = model([token])
        streamer.end()
        known = prompt + answer
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--longest-answer", type=int, default=512, metavar="TOKENS")
    options = parser.parse_args()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        chat(options.model, options.longest_answer)
