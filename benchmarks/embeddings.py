"""Real sentence embeddings for the search benchmark.

python benchmarks/embeddings.py OUT.npy TEXT...
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, BATCH = 10_000, 100


def shortest_sentences(paths):
    """The shortest that have six words or more, each once, since long ones take long to embed."""
    text = "\n".join(Path(path).read_text() for path in paths)
    pieces = {piece.strip() for piece in re.split(r"\s*[.!?]\s|\n", text.replace("<unk>", ""))}
    sentences = (one for one in pieces if len(one.split()) >= 6 and not one.startswith("="))
    return sorted(sentences, key=lambda one: (len(one), one))[:SENTENCES]


@torch.no_grad()
def embed(sentences):
    """The mean over tokens, scaled to unit length, as the model's card says."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    for first in range(0, len(sentences), BATCH):
        tokens = tokenizer(sentences[first : first + BATCH], padding=True, return_tensors="pt")
        sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        yield torch.nn.functional.normalize(sums).numpy()


if __name__ == "__main__":
    out, *texts = sys.argv[1:]
    vectors = np.concatenate(list(embed(shortest_sentences(texts))))
    np.save(out, np.random.default_rng(0).permutation(vectors))
