"""Generates text with SmolLM2-135M-Instruct in each format, and gives its perplexity and speed.

    python examples/smollm2_chat.py
    python examples/smollm2_chat.py --device cuda --formats int4 nvfp4

It downloads the model (270 MB) once, unless --model names a folder.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import tilequant as tq
from tilequant.torch import quantize_

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ["q8_0", "q6_k", "q4_k", "q4_0", "nvfp4", "mxfp4", "nf4", "int4", "fp8_e4m3"]
PASSAGE = Path(__file__).with_name("passage.txt")
NEW_TOKENS, ROUNDS = 64, 5


def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    return model(tokens, labels=tokens).loss.exp().item()


def generator(model: torch.nn.Module, prompt: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Make a call that generates greedily."""
    if prompt.is_cuda:
        return GraphGenerator(model, prompt)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    mask = torch.ones_like(prompt)
    return lambda: model.generate(prompt, attention_mask=mask, **lengths)[0, -NEW_TOKENS:]


class GraphGenerator:
    """On a GPU the host would take longer than the kernels, so each step replays a graph.

    A graph holds only addresses, so this keeps alive the model and all else that it reads.
    """

    def __init__(self, model: torch.nn.Module, prompt: torch.Tensor) -> None:
        self.model, self.prompt, length = model, prompt, prompt.shape[1] + NEW_TOKENS
        self.cache = StaticCache(model.config, max_cache_len=length)
        self.token, self.position = prompt[:, :1].clone(), torch.zeros_like(prompt[:, :1])
        self.columns, self.graph = torch.arange(length).to(prompt), torch.cuda.CUDAGraph()
        self.step()  # which compiles the kernels
        with torch.cuda.graph(self.graph):
            self.step()

    def step(self) -> None:
        mask = (self.columns <= self.position)[None, None]
        logits = self.model(self.token, mask, self.position, self.cache).logits
        self.token.copy_(logits.argmax(-1))
        self.position.add_(1)

    def __call__(self) -> torch.Tensor:
        self.cache.reset()
        self.position.zero_()
        for given in self.prompt[0]:
            self.token.copy_(given)
            self.graph.replay()
        tokens = [self.token.clone()]
        for _ in range(NEW_TOKENS - 1):
            self.graph.replay()
            tokens.append(self.token.clone())
        return torch.cat(tokens).ravel().cpu()


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=REPOSITORY)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=tq.FORMATS, metavar="NAME")
    parser.add_argument("--activations", choices=["int8"])
    parser.add_argument("--prompt", default="Why is the sky blue?")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chat = [{"role": "user", "content": options.prompt}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt, passage = (
        tokenizer(words, return_tensors="pt").input_ids.to(options.device)
        for words in (text, PASSAGE.read_text(encoding="utf-8"))
    )

    dtype, results = torch.float32 if options.device == "cpu" else torch.float16, {}
    for name in [str(dtype).removeprefix("torch."), *options.formats]:
        model = copy.deepcopy(original)
        if name in tq.FORMATS:
            quantize_(model, name, activations=options.activations)
        generate = generator(model.to(options.device, dtype), prompt)
        print(f"{name}: {tokenizer.decode(generate())!r}", flush=True)
        results[name] = generate, perplexity(model, passage), []
    for _ in range(ROUNDS):  # in turns, so that the machine's moods reach all alike
        for generate, _, times in results.values():
            times.append(seconds_of(generate))

    exact = perplexity(original.to(options.device), passage)
    print(f"\nPerplexity on {passage.shape[1]} tokens is {exact:.2f} in float32.")
    print(f"{'format':10}{'perplexity':>11}{'change':>9}{'tokens/s':>10}")
    for name, (_, found, times) in results.items():
        print(f"{name:10}{found:11.2f}{found / exact - 1:+9.1%}{NEW_TOKENS / min(times):10.0f}")


if __name__ == "__main__":
    main()
