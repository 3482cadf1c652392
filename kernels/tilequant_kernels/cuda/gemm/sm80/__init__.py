"""The `mma.sync` kernels, for every card from sm_80."""
