"""Turns packed weights into the tensor cores' A operand, in registers."""
