"""The GPU's matrix product: planner, launcher, three tiers of kernels and one epilogue."""
