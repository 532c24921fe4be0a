"""List the plugins, create a new one, or check one against the contract."""

from argparse import Namespace
from itertools import groupby

from cpc.cli import options
from cpc.errors import CPCError
from cpc.registry import get_registry
lazy from cpc.devtools.conformance.runner import run_checks
lazy from cpc.devtools.scaffold.package import write_package


def add_arguments(parser: options.Parser) -> None:
    actions = parser.add_subparsers(required=True)
    listing = actions.add_parser("list", help="show what each plugin provides, or why it failed")
    listing.set_defaults(action=_list_plugins)
    options.add_plugin_files(listing)
    new = actions.add_parser("new", help="write a package for a new modality, with sample data")
    new.add_argument("name", metavar="NAME", help="of the modality and of the new directory")
    new.set_defaults(action=_create_plugin)
    check = actions.add_parser("check", help="test a plugin against the contract")
    check.add_argument("name", metavar="NAME_OR_FILE", help="a plugin, a modality or a .py file")
    options.add_data(check, nargs="?", help="(default: its sample data)")
    check.add_argument("--preset", default="default", metavar="NAME", help="the model to test")
    check.add_argument(
        "--modality",
        metavar="NAME",
        help="read DATA with this modality, and test components in its model",
    )
    check.set_defaults(action=_check_plugin)
    options.add_plugin_files(check)


def run_command(args: Namespace) -> int:
    args.action(args)
    return 0


def _list_plugins(args: Namespace) -> None:
    for plugin, entries in get_registry().group_by_plugin().items():
        print(plugin)
        for kind, group in groupby(entries, key=lambda entry: entry.kind):
            print(f"  {kind}: {', '.join(entry.name for entry in group)}")
    for plugin, error_message in get_registry().failures.items():
        print(f"{plugin}\n  failed to load: {error_message}")


def _create_plugin(args: Namespace) -> None:
    directory = write_package(args.name)
    print(f"Wrote {directory}/. Its README.md lists the next steps, starting with:")
    print(f"  pip install -e ./{directory}\n  cpc plugins check {args.name}")


def _check_plugin(args: Namespace) -> None:
    failed = []
    for result in run_checks(args.name, args.data, args.preset, args.modality):
        print(args.rewrite(str(result)), flush=True)
        failed.append(bool(result.error_message))
    if any(failed):
        raise CPCError(f"{sum(failed)} of {len(failed)} checks failed")
    print(f"All {len(failed)} checks passed.")
