"""What peft needs beyond finding that our layers are torch's, if it is installed.

It trains each of `modules_to_save` as a copy. Packed weights never change, so the copy gets floats.
"""

import functools
import importlib.util
from typing import Any

from torch import nn

from tilequant.torch import placing
from tilequant_kernels.jit.private_names import find

if importlib.util.find_spec("peft"):
    _wrapper = find("peft", "peft.utils.other.ModulesToSaveWrapper")
    _theirs = _wrapper.update

    @functools.wraps(_theirs)
    def _update(self: nn.Module, adapter_name: str, *others: Any, **options: Any) -> None:
        _theirs(self, adapter_name, *others, **options)
        placing.unpack(self.modules_to_save, is_trained=adapter_name == self.active_adapter)

    _wrapper.update = _update
