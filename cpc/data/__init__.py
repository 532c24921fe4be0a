"""From a directory or a manifest to items, splits, labels, the decode cache and batches."""
