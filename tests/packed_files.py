"""Random layers in each library's packing, written bit by bit from its description.

Each maker writes a file into a folder, and gives its path and the weights that it holds.
"""

import json

import numpy as np
from safetensors.numpy import save_file


def words_of(codes, bits):
    """Each row as a stream of bits, lowest first, in int32 words."""
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.packbits(stream, axis=1, bitorder="little").view("<i4")


def _random_layer(shape, bits, group, is_symmetric, is_scattered=False):
    random, (rows, columns) = np.random.default_rng(bits), shape
    group_of = np.arange(columns, dtype=np.int32) // group
    group_of = random.permutation(group_of) if is_scattered else group_of
    codes = random.integers(0, 1 << bits, shape, np.uint8)
    scales = random.uniform(0.01, 0.1, (rows, -(-columns // group))).astype(np.float16)
    zeros = random.integers(0, 1 << bits, scales.shape, np.uint8)
    zeros = np.full_like(zeros, 1 << bits - 1) if is_symmetric else zeros

    def weights(rows=slice(None)):
        levels = codes[rows].astype(np.float32) - zeros[rows][:, group_of]
        return levels * scales[rows][:, group_of]

    return codes, scales, zeros, group_of, weights


def _write(folder, arrays, config):
    named = {f"layer.{name}": np.ascontiguousarray(array) for name, array in arrays.items()}
    save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder / "model.safetensors"


def gptq(folder, shape, bits=4, group=128, is_symmetric=False, is_scattered=False):
    codes, scales, zeros, group_of, weights = _random_layer(
        shape, bits, group, is_symmetric, is_scattered
    )
    arrays = {
        "qweight": words_of(codes, bits).T,
        "qzeros": words_of(zeros.T, bits),
        "scales": scales.T,
        "g_idx": group_of,
    }
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": is_symmetric}
    return _write(folder, arrays, {**config, "bits": bits, "group_size": group}), weights


def awq(folder, shape, group=128, is_symmetric=False):
    codes, scales, zeros, _, weights = _random_layer(shape, 4, group, is_symmetric)
    rows = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1)
    arrays = {
        "qweight": words_of(codes[rows].T, 4),
        "qzeros": words_of(zeros[rows].T, 4),
        "scales": scales.T,
    }
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group}
    return _write(folder, arrays, config), weights


def compressed_tensors(folder, shape, bits=4, group=128, is_scattered=False):
    codes, scales, _, group_of, weights = _random_layer(shape, bits, group, True, is_scattered)
    arrays = {
        "weight_packed": words_of(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.array(shape),
        **({"weight_g_idx": group_of} if is_scattered else {}),
    }
    scheme = {"num_bits": bits, "type": "int", "symmetric": True, "group_size": group}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return _write(
        folder, arrays, {**config, "config_groups": {"all": {"weights": scheme}}}
    ), weights
