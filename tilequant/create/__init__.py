"""The public calls that make new tensors."""
