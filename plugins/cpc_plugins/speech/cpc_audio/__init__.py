"""Import and export of CPC_audio checkpoints (github.com/facebookresearch/CPC_audio)."""
