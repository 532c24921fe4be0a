"""The torch modules of a tower: front ends, encoders, context networks and heads. None does I/O.

Sequences have the shape `(batch, time, channels)` throughout. No module of a tower computes a
statistic over time or over the batch, so a clip has the same features alone, batched and chunked.
"""
