"""`topk` on a GPU."""
