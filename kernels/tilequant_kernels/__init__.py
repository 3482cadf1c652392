"""Descriptors, decoders and kernels behind tilequant. Private: nothing here is stable."""
