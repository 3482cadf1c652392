"""Small checkpoints in other libraries' layouts."""

import json

import numpy as np
from safetensors.numpy import save_file

from support import CHECKPOINTS
from tilequant.files import containers, safetensors_file

VECTORS = CHECKPOINTS / "vectors"


def folder_with(path, tensors, settings=None, file="config.json", header=None):
    arrays = {name: np.array(array, order="C") for name, array in tensors.items()}
    save_file(arrays, path / "model.safetensors", header)
    if settings:
        config = {"quantization_config": settings} if file == "config.json" else settings
        (path / file).write_text(json.dumps(config))
    return path


def stored_in(name):
    """The arrays and the settings of a vector, to be damaged."""
    config = VECTORS / name / "config.json"
    settings = next(iter(json.loads(config.read_text()).values())) if config.exists() else None
    data = containers.mapped(VECTORS / name / "model.safetensors")
    return safetensors_file.read(data).entries, settings


def gptq_layer(code, zero_word, scales, group_of):
    k = len(group_of)
    return {
        "layer.qweight": np.full((k // 8, 8), code * 0x11111111, np.uint32).view(np.int32),
        "layer.qzeros": np.full((len(scales), 1), zero_word, np.uint32).view(np.int32),
        "layer.scales": np.float16(scales)[:, None].repeat(8, 1),
        "layer.g_idx": np.int32(group_of),
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
