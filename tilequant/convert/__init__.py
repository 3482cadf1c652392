"""A tensor's contents as plain arrays and bytes, in both directions."""
