"""Batched and streaming inference in bounded memory, and pooling of the resulting frames."""
