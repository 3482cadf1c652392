"""The products that the GPU's benchmark times: shapes drawn afresh for each run, and real layers.

`TILEQUANT_BENCHMARK_SEED` repeats a run's draw.
"""

import os
import random
import secrets

# It is set in the environment, so that the processes which this one starts draw the same.
SEED = int(os.environ.setdefault("TILEQUANT_BENCHMARK_SEED", str(secrets.randbelow(10**6))))
BANDS = (1, 1), (2, 16), (64, 64), (128, 512), (513, 8192)  # of M
REAL_LAYERS = {
    (8192, 2048): "Llama 3.2 1B up",
    (3072, 8192): "Llama 3.2 3B down",
    (18944, 3584): "Qwen2.5 7B up",
    (4096, 4096): "Llama 3.1 8B attention output",
    (5120, 13824): "Qwen2.5 14B down",
    (10240, 8192): "Llama 3.1 70B QKV",
}


def random_shapes(count: int, seed: int = SEED) -> list[tuple[int, int]]:
    """Multiples of 128. Every other K is one of 256, which GGML's K-quants need."""
    draw = random.Random(seed).randrange
    return [(draw(1024, 16385, 128), draw(1024, 16385, 128 << at % 2)) for at in range(count)]


def rows_for(shape: tuple[int, int], seed: int = SEED) -> list[int]:
    """One M from each band, even on a logarithmic scale."""
    draw = random.Random(f"{seed} {shape}").random
    return [round(low * (high / low) ** draw()) for low, high in BANDS]
