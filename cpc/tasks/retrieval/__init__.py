"""Similarity search and zero-shot classification with one embedding per item."""
