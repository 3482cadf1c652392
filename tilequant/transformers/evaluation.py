"""Scores language models against their base, a window of text at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from .pretrained import from_pretrained


class Judge:
    """All the models are open at once, so that no more than a window's logits is ever kept."""

    def __init__(self, base: str, paths: list[str], activations: str | None, device: str) -> None:
        self._models = [from_pretrained(base, device=device)]
        self._models += [from_pretrained(p, device=device, activations=activations) for p in paths]
        sizes = [getattr(one.config.get_text_config(), "vocab_size", 0) for one in self._models]
        for path, model, size in zip([base, *paths], self._models, sizes, strict=True):
            if not model.can_generate() or model.config.is_encoder_decoder:
                raise ValueError(f"{path}: {type(model).__name__} is not a causal language model.")
            if size != sizes[0]:
                raise ValueError(f"{path}: it has {size} tokens, but {base} has {sizes[0]}.")
        file = Path(base)
        gguf = {"gguf_file": file.name} if file.suffix.lower() == ".gguf" else {}
        self._tokenizer = AutoTokenizer.from_pretrained(
            file.parent if file.is_file() else base, **gguf
        )
        self.scored, self._sums = 0, torch.zeros(len(self._models), 3, dtype=torch.float64)

    def windows(self, text: str, context: int, most: int) -> list[list[int]]:
        """Each starts with the tokenizer's first token, if it adds one, as in training."""
        longest = getattr(
            self._models[0].config.get_text_config(), "max_position_embeddings", context
        )
        if context > longest:
            raise ValueError(f"The model has {longest} positions, but --context is {context}.")
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:most]
        if len(ids) < 2:
            raise ValueError("The text has fewer than two tokens of the base's tokenizer.")
        start = [
            one for one in self._tokenizer("").input_ids[:1] if one == self._tokenizer.bos_token_id
        ]
        step = context - len(start)
        windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
        return [window for window in windows if len(window) > 1]

    @torch.no_grad()
    def score(self, window: list[int]) -> None:
        ids = torch.tensor(window, device=self._models[0].device)

        def predicted(model: Any) -> Tensor:
            return model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)

        exact = predicted(self._models[0])
        for at, model in enumerate(self._models):
            own = predicted(model) if at else exact
            surprise = -own.gather(1, ids[1:, None])
            divergence = (exact.exp() * (exact - own)).where(exact != -torch.inf, 0)
            terms = surprise, divergence.sum(1), own.argmax(1) == exact.argmax(1)
            self._sums[at] += torch.stack([one.double().sum() for one in terms]).cpu()
        self.scored += len(window) - 1

    def results(self) -> list[dict[str, float]]:
        """The base's, and then each model's."""
        return [
            {"perplexity": surprise.exp().item(), "kl": kl.item(), "agreement": agreement.item()}
            for surprise, kl, agreement in self._sums / self.scored
        ]
