"""List or clear the on-disk cache of decoded training data."""

from argparse import Namespace
from contextlib import suppress
from datetime import datetime

lazy from rich.filesize import decimal

from cpc.cli import options
from cpc.errors import CPCError
from cpc.utils.strings import format_count
lazy from cpc.data.cache.directory import CacheDirectory, get_cache_root


def add_arguments(parser: options.Parser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    text = "only the directories whose names start with this, such as a modality's name"
    parser.add_argument("names", nargs="*", metavar="NAME", help=text)


def run_command(args: Namespace) -> int:
    prefixes = tuple(args.names) or ""
    caches = [cache for cache in CacheDirectory.list_all() if cache.path.name.startswith(prefixes)]
    for name in args.names:
        if not any(cache.path.name.startswith(name) for cache in caches):
            raise CPCError(f"nothing in {get_cache_root()} is named {name}: see cpc cache list")
    print(f"The cache is {get_cache_root()}. Set CPC_CACHE to choose another directory.")
    names_in_use = []
    for cache in caches:
        description = _describe_directory(cache)
        if args.action == "list":
            print(description + (", in use" if cache.is_in_use() else ""))
        elif cache.clear():
            print(f"Cleared {description}")
        else:
            names_in_use.append(cache.path.name)
    if not caches:
        print("It is empty.")
    if names_in_use:
        raise CPCError(f"kept {', '.join(names_in_use)}, which a running job is using")
    return 0


def _describe_directory(cache: CacheDirectory) -> str:
    sizes = []
    for path in cache.iter_files():
        with suppress(FileNotFoundError):  # A running job has renamed the file.
            sizes.append(path.stat().st_size)
    contents = f"{format_count(len(sizes), 'item')}, {decimal(sum(sizes))}"
    last_used = datetime.fromtimestamp(cache.path.stat().st_mtime)
    return f"{cache.path.name}: {contents}, last used {last_used:%Y-%m-%d %H:%M}"
