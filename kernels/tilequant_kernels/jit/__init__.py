"""What compiled code needs on any device: the cache, loop unrolling, casts and parameters."""
