"""The CPU's encoders, with the searches that only the CPU has."""
