"""The CUDA back end: `@cuda.jit` kernels, compiled to cubins and launched by the driver."""
