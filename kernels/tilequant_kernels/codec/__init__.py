"""What stored bits mean, on any device: schemes, decoders, and the rules that encode."""
