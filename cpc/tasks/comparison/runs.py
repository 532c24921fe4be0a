"""`cpc.compare`: one table of the cost, the differing settings and the saved scores of runs."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from cpc.config.experiment import EXPERIMENT_FILENAME, read_experiment
from cpc.config.schema import flatten_settings
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.model.backbone import BackboneModel
from cpc.model.checkpoint import CONFIG_FILENAME
from cpc.model.external import ExternalModel
from cpc.model.hub import is_model_reference
from cpc.model.model import Model, load
from cpc.tasks.comparison import table as tables
from cpc.tasks.evaluation.results import TRAINED
from cpc.tasks.evaluation.scores import ScoreRecord, load_scores
from cpc.training.run_directory import read_data_path, read_train_state
from cpc.utils.files import validate_output_file
from cpc.utils.logging import logger
from cpc.utils.strings import format_count

type Run = Model | str | os.PathLike[str]

_GENERATOR = "cpc compare"
_COST_DTYPES = {"steps": "Int64", "training seconds": float, "parameters": "Int64"}
_CSV_SIGNATURE = ",".join(["run", *_COST_DTYPES])


@dataclass(frozen=True)
class _RunSummary:
    """What the table shows of one run. It does not retain the model."""

    cost: dict[str, object]
    arguments: dict[str, object]
    """Arguments of `cpc.train` that are not settings. A run may not record them."""
    settings: dict[str, object]
    records: list[ScoreRecord]
    is_external: bool


@rank_zero_only
def compare(
    *runs: Run | Iterable[Run], out: str | Path | None = None, baselines: bool = False
) -> pd.DataFrame:
    """Tabulate the cost of runs, the settings in which they differ, and their saved scores.

    `probe`, `verify`, `recall`, `units` and `abx` save their scores in the run that they evaluate.
    Scores of earlier weights, as from before a run was extended, are omitted.

    Args:
        *runs: Models, run directories, directories of runs, `"pretrained:NAME"` or `"hf://..."`,
            or lists of them.
        out: A `.csv`, `.md` or `.html` file to write the table to.
        baselines: Whether to add the scores of the baselines and of the untrained network.

    Returns:
        One row per run. A score's 95% interval is in the columns `SCORE low` and `SCORE high`.

    Raises:
        CPCError: If a run cannot be loaded, or `out` exists and is not such a table.
    """
    if path := Path(out) if out else None:
        if (suffix := path.suffix.lower()) not in tables.TABLE_SUFFIXES:
            raise CPCError(f"`out={str(out)!r}` must end in {', '.join(tables.TABLE_SUFFIXES)}")
        is_csv = suffix == ".csv"
        signature = _CSV_SIGNATURE if is_csv else tables.format_signature(suffix, _GENERATOR)
        validate_output_file(path, signature.encode())
    summaries = {}
    for run in _expand_runs(runs):
        name = str(run.folder if isinstance(run, Model) else run)
        summaries[name] = _summarize_run(name, run if isinstance(run, Model) else load(run, "cpu"))
    if not summaries:
        raise CPCError("`runs` must name at least one run")

    cost = tables.build_table({k: run.cost for k, run in summaries.items()}, "run")
    arguments = pd.DataFrame(
        [run.arguments for run in summaries.values()], cost.index, dtype=object
    )
    settings = pd.DataFrame([run.settings for run in summaries.values()], cost.index, dtype=object)
    native_settings = settings.loc[[not run.is_external for run in summaries.values()]]
    is_different = (settings.nunique() > 1) | (native_settings.nunique(dropna=False) > 1)
    sections = [
        cost.astype(_COST_DTYPES),
        arguments.loc[:, arguments.nunique() > 1],
        settings.loc[:, is_different],
        _build_score_table({k: run.records for k, run in summaries.items()}, baselines),
    ]
    table = pd.concat(sections, axis=1)
    if path:
        tables.save_table(table, path, _GENERATOR)
    return table


def _expand_runs(runs: Iterable[Run | Iterable[Run]]) -> Iterator[Run]:
    """Flatten lists, and replace a directory of runs with the runs in it."""
    for run in runs:
        if not isinstance(run, Model | str | os.PathLike):
            yield from _expand_runs(run)
        elif (
            isinstance(run, Model) or is_model_reference(run) or Path(run, CONFIG_FILENAME).exists()
        ):
            yield run
        elif configs := _find_configs(Path(run)):
            yield from (config.parent for config in configs)
        elif not (
            os.path.exists(run) and (Path(run).parent / tables.RECIPE_TABLE_PATHS[0]).exists()
        ):
            yield run  # Loading reports the error. A recipe's other outputs match `OUT/*` too.


def _find_configs(directory: Path) -> list[Path]:
    patterns = f"[!.]*/{CONFIG_FILENAME}", f"[!.]*/[!.]*/{CONFIG_FILENAME}"
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def _summarize_run(name: str, model: Model) -> _RunSummary:
    parameters = {id(p): p.numel() for tower in model.network.towers for p in tower.parameters()}
    state = read_train_state(model.folder)
    values = state and state.step, state and state.seconds, sum(parameters.values())
    if state and not state.finished:
        logger.warning("%s is unfinished: it is at step %d of %s.", name, state.step, state.budget)
    arguments: dict[str, object] = {"data": read_data_path(model.folder)}
    with suppress(CPCError):
        fields = read_experiment(model.folder / EXPERIMENT_FILENAME)
        for key in ("preset", "init", "teacher", "precision"):
            arguments[key] = fields.get(key, "")
    settings = {key: _format_setting(value) for key, value, _ in flatten_settings(model.config)}
    if is_external := isinstance(model, ExternalModel | BackboneModel):
        # Its other sections are placeholders.
        settings = {k: v for k, v in settings.items() if k.startswith(("input.", "encoder."))}

    records = load_scores(model.folder)
    digests = {each.digest() for each in {model, *model.towers()}} if records else set()
    # The default layers of two models share a column, although their names may differ.
    default_layer = "layer", model.config.layer
    current = [
        replace(record, options=dict(o for o in record.options.items() if o != default_layer))
        for record in records
        if record.model in digests
    ]
    if stale_count := len(records) - len(current):
        evaluations = format_count(stale_count, "evaluation")
        logger.info("%s: omitted %s of other weights than its current ones.", name, evaluations)
    cost = dict[str, object](zip(_COST_DTYPES, values, strict=True))
    return _RunSummary(cost, arguments, settings, current, is_external)


def _format_setting(value: object) -> object:
    """Spell a value as its flag does, unless it is a number or text."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _build_score_table(
    records_by_run: Mapping[str, Sequence[ScoreRecord]], baselines: bool
) -> pd.DataFrame:
    """Give each metric of each evaluation a column. Runs share it only if all options are equal."""
    records_by_task = defaultdict(list)
    for name, records in records_by_run.items():
        for record in records:
            records_by_task[record.task].append((name, record))
    rows: dict[str, dict[str, object]] = {name: {} for name in records_by_run}
    for task, entries in sorted(records_by_task.items()):
        suffixes = _describe_options([record.options for _, record in entries])
        for suffix, (name, record) in sorted(
            zip(suffixes, entries, strict=True), key=lambda e: e[0]
        ):
            for metric, values in record.metrics.items():
                for features, value in values.items():
                    if features == TRAINED:
                        rows[name][f"{task} {metric}{suffix}"] = value
                    elif baselines:
                        rows[name][f"{task} {metric} of {features}{suffix}"] = value
    return tables.build_table(rows, "run")


def _describe_options(all_options: Sequence[Mapping[str, str]]) -> list[str]:
    """Name the labels of each evaluation, and the options in which it differs from the others."""
    descriptions: list[list[str]] = [[] for _ in all_options]
    for key in sorted({key for options in all_options for key in options}):
        values = {options.get(key) for options in all_options}
        if len(values) == 1 and key != "labels":
            continue
        # A path is shortened to its last component, unless that is ambiguous.
        short = {v: os.path.basename(v) if os.path.isabs(v) else v for v in values if v is not None}
        is_unique = len({*short.values()}) == len(short)
        for words, options in zip(descriptions, all_options, strict=True):
            if key in options:
                words.append(f"{key}={short[options[key]] if is_unique else options[key]}")
    return [f" ({' '.join(words)})" if words else "" for words in descriptions]
