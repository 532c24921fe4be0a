"""Parsers that turn tables, arrays and archive files into `Series`."""
