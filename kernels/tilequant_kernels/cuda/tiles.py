"""Chooses the GPU's kernel and tiles."""
