"""transformers' models with packed weights. Importing this registers them with it, and with peft.

`from_pretrained` opens a checkpoint in one line. `Config` does the same for transformers' own.
"""

from . import adapters, quantizer  # noqa: F401
from .config import Config
from .pretrained import from_pretrained

__all__ = ["Config", "from_pretrained"]
