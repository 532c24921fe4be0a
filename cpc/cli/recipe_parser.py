"""`cpc.Recipe`: the flags, the output directory and the result table that all recipes share."""

import io
import itertools
import os
import re
import shutil
import sys
from argparse import Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy import torch

from cpc.cli import options
from cpc.cli.flags import rewrite_as_flags
from cpc.errors import CPCError
from cpc.registry import add_plugin
lazy from cpc import Model, finetune, train
lazy from cpc.config.presets import merge_overrides, unflatten_keys
lazy from cpc.data.corpus.items import Data
lazy from cpc.data.corpus.locations import resolve_root
lazy from cpc.device import DeviceConfig
lazy from cpc.distributed.context import get_distributed_context
lazy from cpc.scripts import run_recipe
lazy from cpc.tasks.comparison import table as tables
lazy from cpc.tasks.finetuning.checkpoint import RESULTS_FILENAME
lazy from cpc.training import custom_loop
lazy from cpc.training.schedule import Budget
lazy from cpc.utils import files
lazy from cpc.utils.data_options import use_data_options
lazy from cpc.utils.logging import logger
lazy from cpc.utils.tables import detect_delimiter
lazy from cpc.utils.text_files import read_text

_HEAD_CHARACTERS = 1 << 16


class Recipe:
    """The command line of a script that trains models and saves a table of results.

    Every recipe has `--out`, `--seed`, `--steps` or `--minutes`, `--device` and `--plugin`.

    Args:
        description: The text of `--help`, usually the script's docstring.
        preset: The default of `--preset`. With None, there is no such flag.
        steps: The default budget of each run, in optimizer steps.
        minutes: The default budget of each run, in minutes. Without either, `cpc.train` chooses.
        settings: Whether `--section.key VALUE` settings and the data options are accepted. They do
            not apply to a custom training loop.
    """

    def __init__(
        self,
        description: str | None,
        *,
        preset: str | None = "default",
        steps: int | None = None,
        minutes: float | None = None,
        settings: bool = True,
    ) -> None:
        self._name = Path(sys.argv[0]).stem
        self._default_budget = steps, minutes
        self._accepts_settings = settings
        self._parser = parser = options.Parser(
            prog=self._name, description=description, formatter_class=RawDescriptionHelpFormatter
        )
        if settings:
            parser.epilog = "Settings such as --encoder.width 128 apply to every run."
            options.add_data_options(parser)
        default_out = Path("runs", self._name)
        text = "for the runs and the results (default: %(default)s)"
        parser.add_argument("--out", type=Path, default=default_out, metavar="DIR", help=text)
        parser.add_argument("--seed", type=int, metavar="S", help="(default: 0)")
        budget = parser.add_mutually_exclusive_group()
        default = f"--minutes {minutes:g}" if minutes else steps or "by the preset and the data"
        budget.add_argument("--steps", type=int, metavar="N", help=f"per run (default: {default})")
        budget.add_argument("--minutes", type=float, metavar="M", help="per run")
        if preset:
            parser.add_argument("--preset", default=preset, help="(default: %(default)s)")
        options.add_device(parser)
        options.add_plugin_files(parser)

    def add_argument(self, *names: str, **keywords: Any) -> None:
        """Add an argument of this recipe, as `argparse.ArgumentParser.add_argument` does."""
        self._parser.add_argument(*names, **keywords)

    def run(self, main: Callable[[Namespace], object]) -> None:
        """Parse the command line, validate `--out`, and call `main` with the arguments.

        `args.settings` holds the settings by dotted key. Under torchrun, only rank 0 prints.

        Raises:
            SystemExit: With a one-line message, for invalid arguments, `CPCError` or `OSError`.
        """
        arguments, settings = options.parse_settings(self._parser, sys.argv[1:])
        self._args = args = self._parser.parse_args(arguments)
        if settings and not self._accepts_settings:
            self._parser.error(f"--{next(iter(settings))} does not apply to this recipe's network")
        args.settings = {key.replace("-", "_"): value for key, value in settings.items()}
        if args.seed is None:
            args.seed = args.settings.get("training.seed", 0)
        else:
            args.settings["training.seed"] = args.seed
        if args.steps is None and args.minutes is None:
            args.steps, args.minutes = self._default_budget

        self._loop_indices = itertools.count()

        def call_main() -> None:
            for file in args.plugin:
                add_plugin(file)
            get_distributed_context().run_on_rank_zero(self._validate_output_directory)
            with use_data_options(**options.select_data_options(args)):
                main(args)
            get_distributed_context().run_on_rank_zero(
                lambda: custom_loop.remove_checkpoints(args.out)
            )

        run_recipe(call_main, partial(rewrite_as_flags, parsers=[self._parser]))

    def train(
        self,
        modality: str,
        data: Data,
        name: str | Path = "run",
        settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Model:
        """Train or resume one run, with the common flags.

        Args:
            modality: As for `cpc.train`.
            data: As for `cpc.train`.
            name: The run directory, relative to `--out`.
            settings: What distinguishes this run. They override those of the command line.
            **keywords: Further arguments of `cpc.train`, which override the flags.
        """
        args = self._args
        layers = [unflatten_keys(layer, modality) for layer in (args.settings, settings or {})]
        flags = options.select_arguments(args, "steps", "minutes", "device")
        flags["preset"] = getattr(args, "preset", "default")
        flags["settings"] = merge_overrides(layers[0], layers[1], modality)
        return train(modality, data, args.out / name, **flags | keywords)

    def finetune(self, model: Model, data: str | Path, labels: str | Path, **keywords: Any) -> Any:
        """Call `cpc.finetune` with `--seed`, and return its result.

        The output is `OUT/classifier`. That of an earlier call is replaced when the new one is
        complete, since the model or the labels may have changed.
        """
        directory = self._args.out / "classifier"

        def replace_classifier() -> Any:
            if not (
                files.is_output_directory(directory) and (directory / RESULTS_FILENAME).exists()
            ):
                files.validate_output_directory(directory)
            staging = files.make_temporary_path(directory)
            try:
                result = finetune(model, data, labels, staging, seed=self._args.seed, **keywords)
                shutil.rmtree(directory, ignore_errors=True)
                staging.rename(directory)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return result

        return get_distributed_context().run_on_rank_zero(replace_classifier)

    def get_device(self) -> torch.device:
        """Return the device that `--device` selects, for a custom training loop."""
        return DeviceConfig.resolve(self._args.device).device

    def iter_steps(self, **stateful: custom_loop.Stateful) -> Iterator[tuple[int, float]]:
        """Yield each step of a custom training loop, with the fraction of the budget before it.

        Args:
            **stateful: Modules and optimizers to checkpoint, with torch's generator. If the recipe
                is interrupted, the same command then resumes the loop.
        """
        args = self._args
        arguments = {k: str(v) for k, v in vars(args).items() if k not in ("out", "device")}
        path = custom_loop.get_checkpoint_path(args.out, next(self._loop_indices))
        return custom_loop.iter_steps(Budget(args.steps, args.minutes), stateful, path, arguments)

    def read_table(self, path: Path, *columns: str, text: bool = False) -> pd.DataFrame:
        """Read a table with any delimiter and decimal mark, in `--encoding`.

        Args:
            path: A delimited file, which may be compressed, or a workbook with one sheet.
            *columns: The columns that it must have.
            text: Whether every cell is a string, even one that is empty or looks like a number.

        Raises:
            CPCError: If the file is not a table, or lacks one of `columns`.
        """
        try:
            content = read_text(path)
            delimiter = detect_delimiter(head := content[:_HEAD_CHARACTERS])
            decimal = "," if delimiter != "," and re.search(r"\d,\d", head) else "."
            formats = {"dtype": str, "keep_default_na": False} if text else {"decimal": decimal}
            table = pd.read_csv(io.StringIO(content), sep=delimiter, **formats)
        except ValueError as error:
            raise CPCError(f"cannot read {path}: {' '.join(str(error).split())}") from error
        if missing := [column for column in columns if column not in table]:
            raise CPCError(f"{path} has no column {missing[0]!r}, only {', '.join(table.columns)}")
        return table

    def resolve_paths(self, manifest: Path, cells: Iterable[str]) -> list[Path]:
        """Return the absolute paths of a manifest's `cells`, under `--root` or else beside it."""
        directory = resolve_root(manifest.absolute()) or manifest.parent
        return [Path(os.path.abspath(directory / cell)) for cell in cells]

    def save_table(self, rows: pd.DataFrame | tables.Rows, index_name: str = "") -> None:
        """Print the results, and write them to `results.csv` and `results.md` in `--out`.

        Args:
            rows: A data frame, as from `cpc.compare`, or cells by row name and then by column
                name. A cell may be a score with an interval, such as `result.accuracy["trained"]`.
            index_name: The title of the column of row names, unless `rows` is a data frame.
        """
        table = rows if isinstance(rows, pd.DataFrame) else tables.build_table(rows, index_name)
        paths = [self._args.out / path for path in tables.RECIPE_TABLE_PATHS]

        def write_files() -> None:
            for path in paths:
                tables.save_table(table, path, f"cpc recipe {self._name}")

        print(tables.format_text(table))
        get_distributed_context().run_on_rank_zero(write_files)
        logger.info("The results are in %s and %s.", *paths)

    def _validate_output_directory(self) -> None:
        """Accept a new or empty directory, or one that has this recipe's results or some runs."""
        directory = self._args.out
        markdown, csv = (directory / path for path in tables.RECIPE_TABLE_PATHS)
        if markdown.exists():
            signature = tables.format_signature(".md", f"cpc recipe {self._name}")
            files.validate_output_file(markdown, signature.encode())
        elif csv.exists():
            raise CPCError(f"{csv} exists, and this command did not make it: use another `out`")
        elif not directory.is_dir():
            files.validate_output_directory(directory)
        else:
            candidates = itertools.chain([directory], directory.glob("*/"), directory.glob("*/*/"))
            checkpoints = custom_loop.list_checkpoints(directory)
            has_files = any(p.is_file() and p not in checkpoints for p in directory.rglob("[!.]*"))
            if has_files and not any(map(files.is_output_directory, candidates)):
                raise CPCError(f"{directory} is not empty, and has no run: use another `out`")
