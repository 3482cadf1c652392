"""Grouped GEMM: each row of `x` picks one matrix of a stack, by batch, route or group."""
