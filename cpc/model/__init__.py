"""The user-facing `Model`, the network that it wraps, and checkpoint input and output."""
