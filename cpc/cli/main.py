"""The entry point: dispatches to a registered command, and maps errors to an exit status."""

import gc
import os
import re
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from cpc.cli.flags import rewrite_as_flags
from cpc.cli.options import (
    Parser,
    VersionAction,
    add_plugin_files,
    parse_settings,
    select_data_options,
)
from cpc.errors import CPCError
from cpc.registry import add_plugin, format_exception, get_registry
from cpc.utils.threads import set_thread_environment
lazy from cpc.scripts import suppress_stdout_on_nonzero_ranks
lazy from cpc.utils.data_options import use_data_options
lazy from cpc.utils.logging import log_to_console

_TORCH_OOM_PATTERN = re.compile(r"DefaultCPUAllocator|(CUDA|MPS backend) out of memory")


def script() -> NoReturn:
    """Run the installed `cpc` command. Even an unexpected error is reported in one line."""
    gc.set_threshold(200_000)  # Garbage collection during torch's imports would slow the start.
    set_thread_environment()
    warnings.filterwarnings("ignore", "Image size")  # Pillow warns of a file that is then skipped.
    try:
        sys.exit(main())
    except Exception as error:
        if os.environ.get("CPC_DEBUG"):
            raise
        sys.exit(_print_error(f"{format_exception(error)} (set CPC_DEBUG=1 for the traceback)"))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or else `sys.argv`, and return the exit status."""
    parser = Parser(prog="cpc", description="Contrastive Predictive Coding with modality plugins.")
    parser.add_argument("--version", action=VersionAction, nargs=0, help="show the version")
    arguments, settings = parse_settings(parser, sys.argv[1:] if argv is None else argv)
    try:
        _load_plugin_files(arguments)
        commands, errors_by_name = _add_commands(parser)
        if arguments and arguments[0] in errors_by_name:
            raise CPCError(errors_by_name[arguments[0]])
    except CPCError as error:
        return _print_error(str(error))
    args = parser.parse_args(arguments or ["--help"])
    if settings and "settings" not in args:
        parser.error(f"--{next(iter(settings))} is a setting, which only train and inspect accept")
    args.settings = settings
    args.rewrite = partial(rewrite_as_flags, parsers=[args.parser, *commands])
    try:
        data_options = use_data_options(**select_data_options(args))
        with data_options, log_to_console(args.rewrite), suppress_stdout_on_nonzero_ranks():
            return args.run_command(args) or 0
    except CPCError as error:
        return _print_error(args.rewrite(str(error)))
    except OSError as error:
        return _print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _TORCH_OOM_PATTERN.search(str(error)):
            raise
        return _print_error("out of memory: use smaller files, a smaller batch or a smaller model")
    except KeyboardInterrupt:
        return 130


def _load_plugin_files(arguments: Sequence[str]) -> None:
    """Load each `--plugin FILE` before the full parse, because it may register a command."""
    parser = Parser(prog="cpc", add_help=False)
    add_plugin_files(parser)
    for file in parser.parse_known_args(arguments)[0].plugin:
        add_plugin(file)


def _add_commands(parser: Parser) -> tuple[list[Parser], dict[str, str]]:
    """Add the registered commands. Return their parsers, and the error of each broken one."""
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    errors_by_name = {}
    entries = sorted(get_registry().entries["command"], key=lambda e: e.plugin.name != "core")
    for name in dict.fromkeys(entry.name for entry in entries):
        try:
            module = get_registry().load_target("command", name)
            subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
            subparser.set_defaults(run_command=module.run_command, parser=subparser)
            module.add_arguments(subparser)
            add_plugin_files(subparser)
        except Exception as error:  # A broken command must not stop the others.
            errors_by_name[name] = f"the command {name} is broken: {format_exception(error)}"
    parser.epilog = " ".join(f"Note: {message}." for message in errors_by_name.values())
    return list(subparsers.choices.values()), errors_by_name


def _print_error(message: str) -> int:
    print("cpc: error:", *message.splitlines(), file=sys.stderr)
    return 1
