"""Other libraries' quantized layers, as safetensors checkpoints hold them."""
