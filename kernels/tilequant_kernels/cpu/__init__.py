"""The CPU back end: explicit SIMD in `@njit`, run on a pool of native threads."""
