"""Supervised fine-tuning of a model as a classifier or a CTC recognizer, and inference with it."""
