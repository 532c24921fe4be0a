"""List the recipes, run one, or copy its script to edit it."""

import ast
import json
import runpy
import sys
from argparse import REMAINDER, Namespace
from collections import defaultdict
from pathlib import Path

from cpc.cli import options
from cpc.errors import CPCError
lazy from cpc.utils.files import atomic_write


def add_arguments(parser: options.Parser) -> None:
    actions = parser.add_subparsers(required=True)
    listing = actions.add_parser("list", help="show the recipes of each modality")
    listing.set_defaults(action=_list_recipes)
    run = actions.add_parser("run", help="run a recipe; NAME --help shows its arguments")
    run.add_argument("name", metavar="NAME", help="see cpc recipe list")
    run.add_argument("arguments", nargs=REMAINDER, metavar="...", help="the recipe's arguments")
    run.set_defaults(action=_run_recipe, settings={})
    copy = actions.add_parser("copy", help="write a recipe's script, to edit and run with python")
    copy.add_argument("name", metavar="NAME", help="see cpc recipe list")
    copy.add_argument("--out", type=Path, metavar="FILE", help="or a directory (default: NAME.py)")
    copy.set_defaults(action=_copy_recipe)


def run_command(args: Namespace) -> int:
    return args.action(args) or 0


def find_recipes() -> dict[str, Path]:
    """Return the scripts by name. They are inside the installed package, or beside a checkout's."""
    package = Path(__file__).parents[1]
    directory = (
        package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    )
    return {path.stem: path for path in sorted(directory.glob("*.py"))}


def _find_recipe(name: str) -> Path:
    paths = find_recipes()
    if not (path := paths.get(name.removesuffix(".py"))):
        raise CPCError(f"no recipe is named {name!r} (installed: {', '.join(paths)})")
    return path


def _list_recipes(args: Namespace) -> None:
    """Print the first line of each docstring, which has the form `Group: summary`."""
    lines_by_group = defaultdict(list)
    for name, path in find_recipes().items():
        docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        group, _, summary = docstring.partition("\n")[0].partition(": ")
        lines_by_group[group].append(f"  {name:<16}{summary[:1].upper()}{summary[1:]}")
    for group, lines in sorted(lines_by_group.items()):
        print(group, *lines, sep="\n")


def _run_recipe(args: Namespace) -> int:
    path = _find_recipe(args.name)
    settings = [f"--{key}={json.dumps(value)}" for key, value in args.settings.items()]
    original_argv = sys.argv
    sys.argv = [str(path), *settings, *args.arguments]
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as error:
        if isinstance(error.code, str):
            raise CPCError(error.code.removeprefix("error: ")) from error
        return error.code or 0
    finally:
        sys.argv = original_argv
    return 0


def _copy_recipe(args: Namespace) -> None:
    source = _find_recipe(args.name)
    path = args.out or Path()
    path = path / source.name if path.is_dir() else path
    if path.exists():
        raise CPCError(f"{path} exists: use another `out`")
    with atomic_write(path) as file:
        file.write(source.read_bytes())
    print(f"Wrote {path}. For its arguments, run: python {path} --help")
