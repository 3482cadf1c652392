"""Encoders: what they share on every device. The loops are in `cpu` and `cuda`."""
