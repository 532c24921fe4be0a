"""Resumable feature extraction from a corpus to a directory of `.npy` files."""
