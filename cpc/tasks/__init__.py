"""Downstream uses of a trained model."""
