"""Normalization, parsing and formatting of short strings."""

import re
from unicodedata import normalize


def normalize_nfc(text: str) -> str:
    """Compose accents with their letters. macOS stores file names in decomposed form."""
    return normalize("NFC", text)


def split_comma_list(text: str) -> list[str]:
    """Split `text` at Latin or Chinese commas, and drop empty entries."""
    return [name for name in map(str.strip, re.split("[,\uff0c\u3001]", text)) if name]


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as `"1,200 items"`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_truncated_list(texts: list[str], limit: int) -> str:
    """Join the first `limit` texts with commas, and append the count of the rest."""
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_duration(seconds: float) -> str:
    """Format `seconds` in hours, minutes or seconds, whichever suits its magnitude."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.2f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.3g} s"
