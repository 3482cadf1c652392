"""Cuts a text into windows of a language model's tokens."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig


def tokenizer_of(path: str) -> Any:
    """From a hub name, a folder, or a file in one. A GGUF has its own."""
    file = Path(path)
    gguf = {"gguf_file": file.name} if file.suffix.lower() == ".gguf" else {}
    return AutoTokenizer.from_pretrained(file.parent if file.is_file() else path, **gguf)


def windows_of(
    text: str, tokenizer: Any, config: PreTrainedConfig, context: int, most: int
) -> list[list[int]]:
    """Each starts with the tokenizer's first token, if it adds one, as in training."""
    longest = getattr(config.get_text_config(), "max_position_embeddings", context)
    if context > longest:
        raise ValueError(f"The model has {longest} positions, but --context is {context}.")
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:most]
    if len(ids) < 2:
        raise ValueError("The text has fewer than two tokens. Has the model a tokenizer?")
    start = [one for one in tokenizer("").input_ids[:1] if one == tokenizer.bos_token_id]
    step = context - len(start)
    windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
    return [window for window in windows if len(window) > 1]
