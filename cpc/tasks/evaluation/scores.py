"""The scores that evaluations save in a run, which `cpc.compare` reads.

Each evaluation is one file in `RUN/scores/`, named by a hash of its task, options and model digest.
Concurrent evaluations therefore need no lock, and only an exact repeat replaces a file.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from cpc.errors import CPCError
from cpc.model.model import Model
from cpc.tasks.evaluation.confidence import Estimate
from cpc.utils.data_options import get_data_options
from cpc.utils.files import hash_json, read_json, write_json
from cpc.utils.logging import logger

SCORES_DIRECTORY = "scores"
_LAST_PROBE_FILENAME = "probe.json"
_NAME_OPTIONS = ("layer", "pool", "tier", "split", "tower", "folds", "task", "ctc")


@dataclass(frozen=True)
class ScoreRecord:
    """The scores of one evaluation of one model."""

    task: str
    options: dict[str, str]
    model: str
    """The digest of the model or tower that was evaluated."""
    metrics: dict[str, dict[str, Estimate | float]]
    """By metric, and then by features: `trained` or a baseline."""
    format: Literal["cpc-scores"] = "cpc-scores"
    format_version: Literal[1] = 1

    def save(self, run_directory: Path) -> None:
        """Write the record, replacing one with the same task, options and model."""
        filename = f"{self.task}-{hash_json(self.options, self.model)[:16]}.json"
        write_json(run_directory / SCORES_DIRECTORY / filename, asdict(self))


def save_scores(
    model: Model | None,
    task: str,
    metrics: Mapping[str, Mapping[str, Estimate | float | None]],
    directory: Path | None = None,
    /,
    **options: object,
) -> None:
    """Add an evaluation's scores to the run of `model`. A read-only run is left unchanged.

    Args:
        model: The evaluated model or tower. With None, as for stored features, nothing is saved.
        task: The name of the evaluation, such as `"probe"`.
        metrics: Values by metric and then by features, as in `{"accuracy": {"trained": 0.9}}`.
            A value of None is omitted.
        directory: The directory that `model` is being saved to, if that is not its run.
        **options: Every argument that the scores depend on, such as `data` and `labels`. None and
            False are omitted, and the path of an existing file or directory is made absolute.
            The data options in effect are added.
    """
    if model is None:
        return
    directory = directory or model.folder
    if directory is None:
        return
    options |= {key: value for key, value in get_data_options().items() if key != "encoding"}
    if len(model.columns) == 1:
        options["tower"] = model.columns[0]
    values = {
        metric: {
            k: v if isinstance(v, Estimate) else float(v) for k, v in row.items() if v is not None
        }
        for metric, row in metrics.items()
    }
    record = ScoreRecord(task, _format_options(options), model.digest(), values)
    with suppress(OSError):
        if not (directory / SCORES_DIRECTORY).exists():
            for earlier in load_scores(directory):  # The next probe replaces probe.json.
                earlier.save(directory)
        record.save(directory)


def load_scores(run_directory: Path) -> list[ScoreRecord]:
    """Return a run's records, for any of its past weights. A damaged file is logged and skipped.

    A run without `scores/` may have the result of its last probe, which is then its only record.
    """
    directory = run_directory / SCORES_DIRECTORY
    if directory.exists():
        paths = sorted(directory.glob("[!.]*.json"))
    else:
        paths = [*run_directory.glob(_LAST_PROBE_FILENAME)]
    adapter = TypeAdapter(ScoreRecord)
    records = []
    for path in paths:
        try:
            fields = read_json(path)
            if path.parent == run_directory:
                options = {key: fields[key] for key in ("data", "labels", "tier", "layer", "pool")}
                options["neighbours"] = fields["classifier"] == "neighbours"
                fields |= {"task": "probe", "options": _format_options(options)}
                fields["metrics"] = {"accuracy": fields["accuracy"]}
            records.append(adapter.validate_python(fields))
        except CPCError, KeyError, TypeError, ValueError:
            logger.warning("%s is not a valid score file, so it is skipped.", path)
    return records


def _format_options(options: Mapping[str, object]) -> dict[str, str]:
    def format_value(name: str, value: object) -> str:
        # A layer or a column may have the name of a file in the working directory.
        is_name = isinstance(value, str) and name in _NAME_OPTIONS
        is_path = isinstance(value, str | os.PathLike) and not is_name and os.path.exists(value)
        return os.path.abspath(str(value)) if is_path else str(value)

    return {k: format_value(k, v) for k, v in options.items() if v is not None and v is not False}
