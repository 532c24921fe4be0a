"""Anomaly detection: causal per-frame scores, their calibration and their output files."""
