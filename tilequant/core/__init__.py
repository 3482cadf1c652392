"""Formats, facts, devices, and the data that a quantized tensor holds."""
