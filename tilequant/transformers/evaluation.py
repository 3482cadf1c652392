"""Scores language models against their base, a window of text at a time."""

from typing import Any

import torch
from torch import Tensor

from .pretrained import from_pretrained
from .texts import tokenizer_of, windows_of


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
        self._tokenizer = tokenizer_of(base)
        self.scored, self._sums = 0, torch.zeros(len(self._models), 3, dtype=torch.float64)

    def windows(self, text: str, context: int, most: int) -> list[list[int]]:
        return windows_of(text, self._tokenizer, self._models[0].config, context, most)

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
