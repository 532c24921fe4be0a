"""The on-disk cache of decoded samples, from which training reads its windows."""
