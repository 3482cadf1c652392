"""Checkpoint files: the GGUF and safetensors containers, and the layouts of tensors inside them."""

from .checkpoint import Checkpoint, load
from .saving import save

__all__ = ["Checkpoint", "load", "save"]
