"""The operations. Each checks its arguments, gets a plan, and runs a prepared call."""
