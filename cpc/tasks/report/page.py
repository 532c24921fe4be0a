"""`cpc.report`: one self-contained HTML page with the scores, curves and features of a run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Unpack

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cpc.config.experiment import EXPERIMENT_FILENAME, read_experiment
from cpc.config.schema import flatten_settings
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.labels import Labels
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError, ReadError, make_no_usable_input_error
from cpc.inference.engine import Features, ItemFailure
from cpc.modality.base import SampleBlock, read_first_samples, read_validated_blocks
from cpc.modality.grid import Grid
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.model.model import Model, as_model
from cpc.tasks.evaluation.examples import encode_examples, has_interval_labels, load_labeled_items
from cpc.tasks.evaluation.probe import PROBE_RESULT_FILENAME, probe
from cpc.tasks.evaluation.probe_result import ProbeResult
from cpc.tasks.evaluation.recall import recall
from cpc.tasks.evaluation.targets import TargetSpace, resolve_targets
from cpc.tasks.report import grid_plots, plots
from cpc.training.metrics import diagnose_training, read_metric_history
from cpc.training.run_directory import CORPUS_FILENAME, TENSORBOARD_DIRECTORY
from cpc.utils.data_options import (
    DataOptions,
    get_data_options,
    use_data_options,
    with_data_options,
)
from cpc.utils.files import atomic_write, read_json, validate_output_file

_SIGNATURE = b'<meta name="generator" content="cpc report">'
"""Identifies an earlier report, which may be overwritten."""
_MAX_MAP_POINTS = 1500
_MAX_MAP_RECORDINGS = 40
_MAX_MATRIX_CLASSES = 60
_EXCERPT_FRAMES = 400
_SPECTRUM_CAPTION = (
    "Singular values on held-out data, as fractions of the largest. Where they fall sharply, "
    "the remaining dimensions have collapsed."
)
type _Section = tuple[str, str, Figure]
"""A title, a caption and a figure."""
type _Skipped = dict[str, SkippedItem]
"""The unusable items by id. Each section adds to it, so that an item is logged once."""


@with_data_options
def report(
    run: Model | str | os.PathLike[str],
    data: str | Path | None = None,
    labels: str | Path | None = None,
    *,
    out: str | Path | None = None,
    tier: str | None = None,
    task: str | None = None,
    folds: int | str | None = None,
    **data_options: Unpack[DataOptions],
) -> Path:
    """Write an HTML report of a run, and return its path.

    Args:
        run: A model, or its directory. For a model of pairs, the page shows recall and the first
            column's features.
        data: The corpus to show. The default is that of the last probe, or else the training data.
        labels: A label source to run a probe on. Without it, the page shows the last probe of
            these weights, if there is one.
        out: The file to write. The default is `report.html` in the run directory.
        tier: The annotation tier to read from `labels`.
        task: The task of the probe of `labels`, as for `probe`.
        folds: Its folds, as for `probe`.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Raises:
        CPCError: `data` cannot be found, or `out` exists and is not a report.
    """
    return write_report(run, data, labels, out, tier=tier, task=task, folds=folds)[0]


@rank_zero_only
def write_report(
    run: Model | str | os.PathLike[str],
    data: str | Path | None,
    labels: str | Path | None,
    out: str | Path | None,
    **probe_options: Any,
) -> tuple[Path, bool]:
    """Implement `report`. Return the page's path, and whether any item was skipped."""
    for name in ("task", "folds"):
        if labels is None and probe_options.get(name) is not None:
            raise CPCError(f"`{name}` needs `labels`, without which the last probe is shown")
    model = as_model(run)
    model.check_causal("report")
    path = Path(out) if out else model.folder / "report.html"
    validate_output_file(path, _SIGNATURE)
    tower = model.towers()[0]
    result = _load_last_probe(tower, data)
    saved_options: dict[str, Any] = {}
    if result and (not data or os.path.abspath(data) == result.data):
        data, saved_options = data or result.data, result.data_options
    elif not data:
        data, saved_options = _read_training_data(tower.folder)
    saved_options = {**saved_options, **get_data_options()}
    with use_data_options(**saved_options):
        new_result = None if labels is None else probe(tower, data, labels, **probe_options)
        page, has_skipped = _render_page(model, data, new_result or result)
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))
    return path, has_skipped or bool(new_result and new_result.skipped)


def _render_page(model: Model, data: str | Path, result: ProbeResult | None) -> tuple[str, bool]:
    """Return the HTML of the report, and whether any item was skipped."""
    tower = model.towers()[0]
    if not os.path.exists(data):
        raise CPCError(f"{data} does not exist: pass the current path of the corpus as `data`")
    items = find_corpus(data, tower.config.input).items
    item_labels = None
    space = None
    skipped: _Skipped = {}
    if result:
        with suppress(CPCError):  # If the labels have moved, the map is not colored by them.
            items, item_labels, skipped = load_labeled_items(
                tower, data, result.labels, result.tier
            )
            if result.task == "regression":
                space, items, item_labels = resolve_targets(
                    items, item_labels, skipped, result.labels, result.task
                )

    recall_result = recall(model, data) if model is not tower else None
    history = read_metric_history(tower.folder / TENSORBOARD_DIRECTORY)
    with mpl.rc_context(plots.STYLE):  # type: ignore[arg-type]
        sections = []
        if history.spectra:
            sections.append(("Spectrum", _SPECTRUM_CAPTION, plots.plot_spectra(history.spectra)))
        if isinstance(tower.config.input, Grid):
            sections += _build_grid_sections(
                tower, tower.config.input, items, item_labels, space, skipped
            )
        else:
            sections += _build_sequence_map(tower, items, item_labels, space, result, skipped)
            sections.append(_build_example_section(tower, items, skipped))
        to_url = plots.encode_as_data_url
        template = files("cpc.tasks.report").joinpath("report.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True).render(
            name=tower.folder.resolve().name,
            modality=" and ".join(config.input.name for config in model.config.towers),
            objective=model.config.objective.name,
            data=data,
            probe=result,
            confusion=to_url(_plot_confusions(result)) if result and result.confusion else None,
            max_matrix_classes=_MAX_MATRIX_CLASSES,
            recall=recall_result,
            warnings=diagnose_training(history.curves),
            curves=to_url(plots.plot_training_curves(history.curves)) if history.curves else None,
            sections=[(title, caption, to_url(figure)) for title, caption, figure in sections],
            settings=flatten_settings(model.config),
        )
    return page, bool(skipped or (recall_result and recall_result.skipped))


def _load_last_probe(model: Model, data: str | Path | None) -> ProbeResult | None:
    """Return the saved probe result, if it is for these weights and for `data`."""
    if not (model.folder / PROBE_RESULT_FILENAME).exists():
        return None
    result = ProbeResult.load(model.folder / PROBE_RESULT_FILENAME)
    has_moved = not os.path.exists(result.data)
    is_same_data = data is None or has_moved or os.path.abspath(data) == result.data
    return result if is_same_data and result.model == model.digest() else None


def _read_training_data(run_directory: Path) -> tuple[str, dict[str, Any]]:
    """Return the path of the training corpus, and the data options that it was read with."""
    manifest_path = run_directory / CORPUS_FILENAME
    if not manifest_path.exists() or not (data := read_json(manifest_path)["data"]):
        raise CPCError(f"{run_directory} does not record the path of its corpus: pass `data`")
    experiment_path = run_directory / EXPERIMENT_FILENAME
    experiment = read_experiment(experiment_path) if experiment_path.exists() else {}
    return str(data), {name: experiment.get(name) for name in DataOptions.__optional_keys__}


def _plot_confusions(result: ProbeResult) -> Figure:
    """Plot the confusion matrix of the most frequent classes."""
    scores = result.per_class
    classes = sorted(scores, key=lambda name: -scores[name].support)[:_MAX_MATRIX_CLASSES]
    classes.sort(key=lambda name: name.zfill(20) if name.isdecimal() else name)  # 2 precedes 10.
    counts = np.array([[result.confusion.get(a, {}).get(b, 0) for b in classes] for a in classes])
    return plots.plot_confusion_matrix(counts, {name: scores[name].support for name in classes})


def _build_sequence_map(
    model: Model,
    items: Sequence[Item],
    labels: Labels | None,
    space: TargetSpace | None,
    result: ProbeResult | None,
    skipped: _Skipped,
) -> list[_Section]:
    """Map a sample of the probe's examples, or else the first frames of a sample of items."""
    rng = np.random.default_rng(0)
    limit = _MAX_MAP_POINTS if labels and not has_interval_labels(labels) else _MAX_MAP_RECORDINGS
    subset = [items[index] for index in sorted(rng.permutation(len(items))[:limit])]
    if result and labels:
        engine = model.build_engine(result.layer)
        pool = "default" if result.pool == "none" else result.pool  # Used for item-level labels.
        max_rows = 10 * _MAX_MAP_POINTS
        examples = encode_examples(
            engine, subset, labels, pool=pool, max_rows=max_rows, skipped=skipped
        )
        if examples is None:
            return []
        values, names = examples.features, examples.labels
    elif excerpts := list(_encode_excerpts(model, subset, skipped)):
        values = np.concatenate([features.values for _, _, features in excerpts])
        names = np.array([i.group or i.id for i, _, features in excerpts for _ in features.times])
    else:
        return []
    rows = rng.permutation(len(names))[:_MAX_MAP_POINTS]
    return _build_map(values[rows], names[rows], space, labeled=bool(labels))


def _build_map(
    values: SampleBlock, names: NDArray[np.str_], space: TargetSpace | None, *, labeled: bool
) -> list[_Section]:
    """Return the t-SNE section, or nothing if there are too few points.

    With `space`, which must be that of a regression, `names` are drawn on a continuous scale.
    """
    if len(names) <= 4:
        return []
    colors = "labels" if labeled else "groups or recordings"
    caption = f"t-SNE of a sample. Nearby points have similar features; colors are {colors}."
    targets = space.encode_labels(names)[:, 0] if space else names
    return [("Map of the features", caption, plots.plot_feature_map(values, targets))]


def _build_grid_sections(
    model: Model,
    modality: Grid,
    items: Sequence[Item],
    labels: Labels | None,
    space: TargetSpace | None,
    skipped: _Skipped,
) -> list[_Section]:
    """Return the feature map, the patches of one grid, and the nearest neighbors of a few."""
    subset = [items[i] for i in np.random.default_rng(0).permutation(len(items))[:_MAX_MAP_POINTS]]
    names = labels or {item.id: item.group or "" for item in subset}
    examples = encode_examples(
        model.build_engine(),
        subset,
        names,
        pool="default",
        max_rows=_MAX_MAP_POINTS,
        skipped=skipped,
    )
    if examples is None:
        raise make_no_usable_input_error("items")
    encoded = [subset[index] for index in examples.item_indices]
    rows = [
        [np.concatenate([*read_validated_blocks(modality, encoded[index])]) for index in row]
        for row in grid_plots.find_nearest_neighbors(examples.features)
    ]
    caption = f"Each row shows a sample, then its nearest neighbors among {len(encoded):,}."
    return [
        *_build_map(examples.features, examples.labels, space, labeled=bool(labels)),
        ("Patches", encoded[0].id, grid_plots.plot_patches(model, rows[0][0])),
        ("Nearest neighbors", caption, grid_plots.plot_image_rows(modality, rows)),
    ]


def _build_example_section(model: Model, items: Sequence[Item], skipped: _Skipped) -> _Section:
    """Plot the start of the first readable item above its features."""
    for item, samples, features in _encode_excerpts(model, items, skipped):
        figure = plots.plot_input_and_features(model.config.input, samples, features, item.start)
        return "One input and its features", item.id, figure
    raise make_no_usable_input_error("items")


def _encode_excerpts(
    model: Model, items: Sequence[Item], skipped: _Skipped
) -> Iterator[tuple[Item, SampleBlock, Features]]:
    """Yield each readable item with its first samples and their features."""
    sample_count = _EXCERPT_FRAMES * model.network.tower.geometry.hop
    engine = model.build_engine()
    for item in (item for item in items if item.id not in skipped):
        try:
            samples = read_first_samples(model.config.input, item, sample_count)
            (event,) = engine.encode_streams([iter([samples])])
            if isinstance(event, ItemFailure):
                raise event.error
            yield item, samples, Features(event.values, engine.get_times(len(event.values)))
        except ReadError as error:
            skipped[item.id] = skip_item(item, error)
