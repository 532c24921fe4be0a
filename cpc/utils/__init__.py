"""Helpers that depend on nothing else in `cpc`: files, tables, logging, strings and settings."""
