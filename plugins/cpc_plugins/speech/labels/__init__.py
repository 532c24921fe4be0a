"""Readers of interval labels: Praat TextGrids, and line-based text formats."""
