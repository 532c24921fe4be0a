"""Evaluation of frozen features: probes, verification, discrete units and retrieval recall."""
