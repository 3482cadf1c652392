"""Chats with a Llama, Mistral or Qwen GGUF. Each layer is five calls of tilequant's public API.

    python examples/llama.py model.gguf [--device cuda]

On the CPU the model needs only NumPy. On a GPU its arrays are torch's, in float16, and each token
replays a graph. The chat reads the file's tokenizer with transformers.
"""

import argparse
import contextlib
import importlib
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
    bias: Any

    @staticmethod
    def of(xp: Any, tensors: dict[str, Any], *names: str) -> "Linear":
        """Takes these matrices out of `tensors`, and joins them side by side."""
        parts = [tensors.pop(f"{name}.weight") for name in names]
        weights = tq.concatenate(parts) if len(parts) > 1 else parts[0]
        biases = [tensors.pop(f"{name}.bias") for name in names if f"{name}.bias" in tensors]
        return Linear(weights.T, xp.concatenate(biases) if biases else None)

    def __call__(self, x: Any, **fused: Any) -> Any:
        return tq.matmul(x, self.weights, bias=self.bias, activations="int8", **fused)


class Layer:
    def __init__(
        self, xp: Any, tensors: dict[str, Any], eps: float, cache: tuple, device: str
    ) -> None:
        # One product gives the queries, keys and values, unless their formats differ.
        names = ["attn_qkv"] if "attn_qkv.weight" in tensors else ["attn_q", "attn_k", "attn_v"]
        formats = {name: tensors[f"{name}.weight"].format for name in names}
        runs = itertools.groupby(names, formats.get)
        self.xp, self.qkv = xp, [Linear.of(xp, tensors, *run) for _, run in runs]
        self.output, self.up, self.down = (
            Linear.of(xp, tensors, name) for name in ("attn_output", "ffn_up", "ffn_down")
        )
        self.gate, self.eps = tensors.pop("ffn_gate.weight").T, eps
        self.attn_norm = tensors.pop("attn_norm.weight"), eps
        self.ffn_norm = tensors.pop("ffn_norm.weight"), eps
        self.head_norms = [tensors.pop(f"attn_{part}_norm.weight", None) for part in "qk"]
        self.keys, self.values = (tq.Buffer("q8_0", cache, device=device) for _ in range(2))
        self.groups, _, self.head_size = cache

    def attend(self, x: Any, **rotary: Any) -> Any:
        parts = [linear(x, norm=self.attn_norm) for linear in self.qkv]
        qkv = self.xp.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        heads, groups = qkv.reshape(len(x), -1, self.head_size).swapaxes(0, 1), self.groups
        q, k, v = heads[: -2 * groups], heads[-2 * groups : -groups], heads[-groups:]
        for part, weight in zip((q, k), self.head_norms, strict=True):
            if weight is not None:  # Qwen3 normalises each head
                wide = self.xp.asarray(part, dtype=self.xp.float32)
                part[:] = wide * weight * ((wide * wide).mean(-1)[..., None] + self.eps) ** -0.5
        y = tq.attention(q, self.keys, self.values, append=(k, v), causal=True, **rotary)
        return y.swapaxes(0, 1).reshape(len(x), -1)

    def feed_forward(self, x: Any, attended: Any) -> Any:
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
        unread, self.device, self.length, self.graph = dict.fromkeys(file), device, 0, None
        xp = self.xp = np if device == "cpu" else importlib.import_module("torch")
        self.dtype, self.room = (np.float32, np.inf) if xp is np else (xp.float16, context)

        def take(prefix: str) -> dict[str, Any]:
            """The tensors under `prefix`. Matrices of floats become q8_0."""
            found = {}
            for name in [name for name in unread if name.startswith(prefix)]:
                del unread[name]
                tensor = file[name]
                if isinstance(tensor, np.ndarray) and tensor.ndim == 2:
                    tensor = tq.quantize(tensor, "q8_0").to(device)
                elif isinstance(tensor, np.ndarray) and name != "rope_freqs.weight":
                    tensor = xp.asarray(
                        np.array(tensor, np.float32), dtype=self.dtype, device=device
                    )
                found[name.removeprefix(prefix)] = tensor
            return found

        self.layers = []
        for number in range(config["block_count"]):
            self.layers.append(Layer(xp, tensors := take(f"blk.{number}."), eps, cache, device))
            if tensors:
                raise ValueError(f"{path} has tensors that this example cannot use: {[*tensors]}.")
        tensors = take("")
        self.embedding = tensors.pop("token_embd.weight")
        self.head = Linear.of(xp, {"output.weight": self.embedding, **tensors}, "output")
        self.norm = tensors["output_norm.weight"], eps
        frequencies = config.get("rope.freq_base", 1e4) ** -(np.arange(0, size, 2) / size)
        frequencies = xp.asarray(frequencies / tensors.get("rope_freqs.weight", 1), device=device)
        self.rotary = {"rotary": frequencies, "interleaved": INTERLEAVED[architecture]}
        if xp is not np:
            self._capture()

    def __call__(self, tokens: Sequence[int]) -> np.ndarray:
        if not len(tokens) or not 0 <= min(tokens) <= max(tokens) < len(self.embedding):
            raise ValueError(f"Needs one token id or more, from 0 to {len(self.embedding) - 1}.")
        if self.length + len(tokens) > self.room:
            raise ValueError(f"On a GPU the text cannot outgrow its context, {self.room} tokens.")
        try:
            logits = (
                self._step(tokens[0]) if self.graph and len(tokens) == 1 else self._logits(tokens)
            )
        except BaseException:  # such as Ctrl-C, which would leave some layers ahead of others
            self.reset(keep=self.length)
            raise
        self.length += len(tokens)
        if self.graph:  # pinned memory, which torch keeps for such copies, is the quickest way back
            logits = logits.to("cpu", non_blocking=True).numpy()
            self.xp.cuda.synchronize(self.device)
        return logits

    def _logits(self, tokens: Any) -> Any:
        xp, ids = self.xp, self.xp.asarray(tokens, dtype=self.xp.int64, device=self.device)
        for first in range(0, len(ids), BATCH):
            rows = self.embedding[ids[first : first + BATCH]].dequantize(self.dtype)
            x = xp.asarray(rows, device=self.device)
            for layer in self.layers[:-1]:
                x = layer.feed_forward(x, layer.attend(x, **self.rotary))
            attended = self.layers[-1].attend(x, **self.rotary)
        # Only the last token's logits are wanted, so the others can skip the rest.
        logits = self.head(self.layers[-1].feed_forward(x[-1], attended[-1]), norm=self.norm)
        return xp.asarray(logits, dtype=xp.float32)

    def _capture(self) -> None:
        """The buffers keep their lengths on the GPU, so one graph serves every position."""
        self.token, self.graph = self.xp.asarray([0], device=self.device), self.xp.cuda.CUDAGraph()
        with self.xp.cuda.graph(self.graph, stream=self.xp.cuda.Stream(self.device)):
            self.logits = self._logits(self.token)

    def _step(self, token: int) -> Any:
        self.token.fill_(token)
        self.graph.replay()
        return self.logits

    def reset(self, keep: int = 0) -> None:
        self.length = keep
        for layer in self.layers:
            layer.keys.truncate(keep)
            layer.values.truncate(keep)


def chat(path: Path, device: str, context: int, longest_answer: int) -> None:
    """Greedily. The model keeps the conversation, and reads only what is new in each turn."""
    from transformers import AutoTokenizer, TextStreamer

    model = Llama(path, device, context)
    tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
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
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--context", type=int, default=4096, help="a GPU's limit, in tokens")
    options = parser.parse_args()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        chat(options.model, options.device, options.context, options.longest_answer)
