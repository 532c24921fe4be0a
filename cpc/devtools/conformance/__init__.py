"""Conformance checks of a plugin against the contract, for `cpc plugins check`."""
