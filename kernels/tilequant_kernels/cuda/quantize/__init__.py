"""The GPU's encoder."""
