"""The CPU's matrix product: planner, launcher, loop nests, micro-kernels and epilogue."""
