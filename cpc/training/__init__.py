"""Pretraining: the train/validation split, the optimizer step, the loop and its checkpoints."""
