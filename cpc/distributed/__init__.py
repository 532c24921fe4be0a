"""Data-parallel execution under torchrun: ranks, collectives and batch sharding."""
