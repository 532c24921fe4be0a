"""Rewriting the Python argument names in library messages as command-line flags."""

import re
from argparse import ArgumentParser
from collections.abc import Sequence

_ARGUMENT_PATTERN = re.compile(r"`(?P<name>[\w.-]+)(?:=(?P<value>[^`]*))?`")
_SECTIONS = "input|frontend|encoder|context|frames|objective|augment|training"
_SETTING_PATTERN = re.compile(rf"([\w-]+\.)?({_SECTIONS})\..+|[\w-]+\.(from|frozen)")
"""A dotted setting. In a model of pairs, it may start with the name of a column."""


def rewrite_as_flags(message: str, parsers: Sequence[ArgumentParser]) -> str:
    """Replace each backticked argument or dotted setting in `message` with its flag.

    For example, `out` becomes --out, `shards=True` becomes --shards, and `training.batch_size=2`
    becomes --training.batch-size 2. Any other text in backticks is left unchanged.

    Args:
        message: An error or log message from the library.
        parsers: The parsers that define the flags, in order of priority.
    """
    actions = {action.dest: action for parser in parsers[::-1] for action in parser._actions}

    def format_flag(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        if _SETTING_PATTERN.fullmatch(name):
            flag = "--" + name.replace("_", "-")
        elif action := actions.get(name):
            flag = action.option_strings[-1] if action.option_strings else name.upper()
            if action.nargs == 0:
                return flag if value in (None, str(action.const)) else f"no {flag}"
        else:
            return match[0]
        return flag if value is None else f"{flag} {value}"

    return _ARGUMENT_PATTERN.sub(format_flag, message)
