"""Cuts a text into windows of a language model's tokens."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from tilequant.files import folders


def tokenizer_of(path: str) -> Any:
    """From a hub name, a folder, or a file in one. A GGUF has its own."""
    file = Path(path)
    file = folders.model_in(file) if file.is_dir() and not any(file.glob("*.json")) else file
    try:
        if file.suffix.lower() != ".gguf":
            return AutoTokenizer.from_pretrained(file.parent if file.is_file() else path)
        with tempfile.TemporaryDirectory() as alone:  # or one that lies beside it would be taken
            Path(alone, file.name).symlink_to(file.absolute())
            return AutoTokenizer.from_pretrained(alone, gguf_file=file.name)
    except (ValueError, KeyError, TypeError) as fault:
        raise ValueError(f"{path}: transformers reads no tokenizer from it: {fault!r}") from None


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
    # For a folder without one, transformers makes up a tokenizer that knows no words.
    if (unknown := tokenizer.unk_token_id) is not None and ids.count(unknown) > len(ids) / 4:
        raise ValueError("Much of the text is unknown to the tokenizer. Has the model its own?")
    if max(ids) >= (size := getattr(config.get_text_config(), "vocab_size", max(ids) + 1)):
        raise ValueError(f"The tokenizer gives token {max(ids)}, but the model has only {size}.")
    start = [one for one in tokenizer("").input_ids[:1] if one == tokenizer.bos_token_id]
    step = context - len(start)
    windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
    return [window for window in windows if len(window) > 1]
