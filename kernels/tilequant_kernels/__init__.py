"""Descriptors, decoders and kernels behind tilequant. Private: nothing here is stable."""

import sys

from .codec import packing

# Pickles of the public `Packing` from earlier releases name this module.
sys.modules[f"{__name__}.layout.packing"] = packing
