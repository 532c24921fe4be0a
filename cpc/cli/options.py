"""The argument parser, and the arguments that several commands share. Plugins may use these."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn
lazy from importlib.metadata import version

from cpc.utils.strings import split_comma_list
lazy from cpc.utils.data_options import DataOptions

EXIT_SKIPPED_INPUT = 3
"""The exit status when some inputs were skipped and the rest were processed."""
_SETTING_PATTERN = re.compile(r"--(?P<key>[\w-]+(?:\.[\w-]+)+)(?:=(?P<value>.*))?")


class Parser(argparse.ArgumentParser):
    """A parser with one-line errors and no abbreviations. A command may redefine `--help`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, conflict_handler="resolve", **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def add_flag(self, name: str, description: str) -> None:
        """Add a boolean option that is off by default."""
        self.add_argument(name, action="store_true", help=description)


class VersionAction(argparse.Action):
    """Prints the version, which is looked up only on request."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("cpc", version("cpc-engine"))
        parser.exit()


def parse_settings(parser: Parser, argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Split `argv` into ordinary arguments and `--section.key VALUE` settings.

    The settings depend on the selected plugins, so argparse cannot know them.
    """
    arguments, settings = [], {}
    remaining = iter(argv)
    for argument in remaining:
        if match := _SETTING_PATTERN.fullmatch(argument):
            text = match["value"] or next(remaining, None)
            if text is None or text.startswith("--"):
                parser.error(f"{argument} needs a value")
            settings[match["key"]] = _parse_setting_value(text)
        else:
            arguments.append(argument)
    return arguments, settings


def _parse_setting_value(text: str) -> object:
    """Parse JSON. Any other text is split at commas, and converted by the setting's type."""
    try:
        return json.loads(text)
    except ValueError:
        return text.split(",") if "," in text else text


def select_arguments(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the named arguments, to pass to the library as keywords."""
    return {name: getattr(args, name) for name in names}


def add_run(parser: Parser) -> None:
    """Add the positional argument RUN."""
    text = "a directory from cpc train, pretrained:NAME or hf://OWNER/NAME"
    parser.add_argument("run", metavar="RUN", help=text)


def add_data(parser: Parser, **options: Any) -> None:
    """Add the positional argument DATA, with `options` for `add_argument`, and its flags."""
    options.setdefault("help", "a directory, a file, or a CSV manifest with a path column")
    parser.add_argument("data", metavar="DATA", **options)
    add_data_options(parser)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the `DataOptions`. The entry point applies them to the command."""
    group = parser.add_argument_group("data options")
    text = "the manifest column of the file paths (default: path)"
    group.add_argument("--path-column", metavar="NAME", help=text)
    text = "the directory of a manifest's files (default: the manifest's own)"
    group.add_argument("--root", metavar="DIRECTORY", help=text)
    text = "parse file names into columns, such as '{digit}_{speaker}_{take}'"
    group.add_argument("--name-pattern", metavar="PATTERN", help=text)
    text = "of text files that are not UTF-8 or UTF-16, such as cp1252"
    group.add_argument("--encoding", metavar="NAME", help=text)
    parser.set_defaults(has_data_options=True)


def select_data_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the flags of `add_data_options`, if the command has them."""
    names = DataOptions.__optional_keys__ if "has_data_options" in args else ()
    return select_arguments(args, *names)


def add_device(parser: Parser) -> None:
    """Add `--device`."""
    parser.add_argument("--device", default="auto", help="cpu, cuda, ... (default: a GPU if any)")


def add_tower(parser: Parser) -> None:
    """Add `--tower`."""
    parser.add_argument("--tower", metavar="COLUMN", help="the tower to use, in a model of pairs")


def add_plugin_files(parser: Parser) -> None:
    """Add `--plugin`, which may be repeated."""
    text = "also load the plugin in this Python file"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=text)


def add_preset(parser: Parser) -> None:
    """Add `--preset` and `--columns`, and accept `--section.key` settings."""
    parser.add_argument("--preset", default="default", metavar="NAME", help="see cpc plugins list")
    text = "for pairs: the two manifest columns (default: inferred)"
    parser.add_argument("--columns", type=split_comma_list, default=[], metavar="A,B", help=text)
    parser.set_defaults(settings={})


def add_layer(parser: Parser) -> None:
    """Add `--layer`."""
    parser.add_argument("--layer", help="context or latent (default: set by the modality)")


def add_pool(parser: Parser, pool: str | None) -> None:
    """Add `--pool`, with the default value `pool`."""
    text = "one vector per item: default, mean, mean-std, 3x3, ...; or none"
    default_text = pool or "set by the modality"
    parser.add_argument("--pool", default=pool, help=f"{text} (default: {default_text})")


def add_labels(parser: Parser, *, required: bool) -> None:
    """Add `--labels` and `--tier`."""
    text = "per item: a manifest column, or the word 'folders'; per frame: a column of the data, "
    text += "a CSV of intervals, or files in a format that a plugin reads, such as TextGrid"
    parser.add_argument("--labels", required=required, metavar="SOURCE", help=text)
    parser.add_argument("--tier", metavar="NAME", help="the annotation tier or CSV column to use")
