"""Lets accelerate offload packed parameters, if it is installed.

It empties a parameter between calls, and fills it again from a state dict's entry of the same
shape. Ours are several entries there. So they wait in host memory instead.
"""

import functools
import importlib.util
from typing import Any

from tilequant_kernels.jit.private_names import find

from .packed import PackedTensor

if importlib.util.find_spec("accelerate"):
    _hooks = find("accelerate", "accelerate.hooks")
    _theirs = find("accelerate", "accelerate.hooks.set_module_tensor_to_device")

    @functools.wraps(_theirs)
    def _set_tensor(module: Any, name: str, device: Any, *others: Any, **options: Any) -> None:
        path, _, attribute = name.rpartition(".")
        if isinstance(w := getattr(module.get_submodule(path), attribute, None), PackedTensor):
            w.data = w.to("cpu" if str(device) == "meta" else device)
        else:
            _theirs(module, name, device, *others, **options)

    _hooks.set_module_tensor_to_device = _set_tensor
