"""Descriptors, decoders and kernels behind tilequant. Private: nothing here is stable."""

from . import pickling  # noqa: F401
