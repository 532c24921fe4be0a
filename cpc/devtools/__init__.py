"""Tools for plugin authors: conformance checks, the package template and the demo."""
