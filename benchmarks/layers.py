"""The problems that the CPU's and the GPU's layer benchmarks share."""

import numpy as np

EXPERTS, WIDTH, SLOTS = 32, 2880, 4  # as in gpt-oss-20b
TOKENS = (1, 16, 512)
BATCH = 8
# ResNet-50's 3 by 3 layers: (input side, channels, stride).
RESNET = [
    (56, 64, 1),
    (56, 128, 2),
    (28, 128, 1),
    (28, 256, 2),
    (14, 256, 1),
    (14, 512, 2),
    (7, 512, 1),
]


def routings(tokens: int, count: int) -> list[np.ndarray]:
    """Random routes. Each token's experts differ, and single tokens take turns over them all."""
    random = np.random.default_rng(0)
    shuffles = [random.random((tokens, EXPERTS)).argsort() for _ in range(count)]
    turns = EXPERTS // SLOTS
    return [
        shuffles[index // turns].reshape(tokens, turns, SLOTS)[:, index % turns].copy()
        for index in range(count)
    ]
