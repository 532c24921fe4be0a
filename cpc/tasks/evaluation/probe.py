"""`cpc.probe`: a linear model on a model's frozen features, compared with baseline features."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.model.model import Layer, Model
from cpc.tasks.evaluation import examples, pretrained_baseline, probe_context
from cpc.tasks.evaluation.examples import MAX_FEATURE_VALUES, LabeledExamples, has_interval_labels
from cpc.tasks.evaluation.folds import plan_splits
from cpc.tasks.evaluation.probe_fitter import ProbeFitter
from cpc.tasks.evaluation.probe_result import ProbeResult
from cpc.tasks.evaluation.scores import save_scores
from cpc.tasks.evaluation.source import FeatureSource, RunOrFeatures
from cpc.tasks.evaluation.targets import resolve_targets
from cpc.utils.data_options import DataOptions, get_data_options, with_data_options
from cpc.utils.logging import logger

PROBE_RESULT_FILENAME = "probe.json"
_MAX_KNN_ROWS = 30_000
"""Maximum frames per split for k-nearest neighbors, whose time is quadratic in that number."""


@with_data_options
@rank_zero_only
def probe(
    run: RunOrFeatures,
    data: str | Path | None,
    labels: str | Path,
    *,
    task: str | None = None,
    folds: int | str | None = None,
    tier: str | None = None,
    layer: Layer = None,
    pool: str = "default",
    frame_rate: float | None = None,
    neighbours: bool = False,
    rivals: bool = True,
    **data_options: Unpack[DataOptions],
) -> ProbeResult:
    """Fit a linear model on frozen features, and score it on a test split or by cross-validation.

    A constant prediction, the modality's baseline features, the untrained network and the
    modality's pretrained model are scored on the same examples. The result is also saved in the
    run directory, for `cpc.report` and `cpc.compare`.

    Args:
        run: A model, a run directory, or a directory of stored features.
        data: The corpus. With stored features, a manifest or None.
        labels: A manifest column, `"folders"`, or a file or directory of interval labels.
        task: `"classification"`, `"regression"` or `"multilabel"`. By default it is inferred from
            the labels.
        folds: A column that assigns items to folds, a number of grouped folds, or `"none"` for a
            single split. Without a declared test or validation split, the default is the column
            `fold`, or else 5 folds for a small data set.
        tier: The tier or column of the interval labels.
        layer: The layer to probe. Defaults to the modality's default layer.
        pool: The pooling for item labels. With `"none"`, each frame gets its item's label.
        frame_rate: Frames per second of stored features that `cpc.extract` did not write.
        neighbours: Whether to use k-nearest neighbors instead of a linear model.
        rivals: Whether to score the baselines, the untrained network and the pretrained model.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The scores with 95% confidence intervals. By task, the main one is
        `result.accuracy["trained"].value`, `result.r2["trained"].value` or
        `result.average_precision["trained"].value`.

    Raises:
        CPCError: If the labels do not match the data or the task, the task is ambiguous, `folds`
            is invalid, or a split has no usable item.
    """
    source = FeatureSource.open(run, data, layer, frame_rate)
    model, engine = source.model, source.pipeline
    items, targets, skipped = examples.select_labeled_items(
        source.items, engine.modality, labels, tier
    )
    space, items, targets = resolve_targets(items, targets, skipped, labels, task)
    is_label_file = has_interval_labels(targets) and os.path.exists(labels)
    if frame_rate:
        examples.check_frame_rate(source, examples.get_label_end_times(targets))
    row_labels = targets
    if pool == "none" and not has_interval_labels(targets):
        source.check_time_axis("`pool='none'`")
        row_labels = examples.expand_labels_to_intervals(source, items, targets, skipped)
    pool = examples.resolve_pooling_name(engine, pool, per_frame=has_interval_labels(row_labels))
    max_rows = MAX_FEATURE_VALUES // source.feature_dim
    if neighbours:
        max_rows = min(max_rows, _MAX_KNN_ROWS)
    encode = partial(
        examples.encode_examples, labels=row_labels, pool=pool, max_rows=max_rows, skipped=skipped
    )
    window = model.config.training.window if model else probe_context.SEGMENT_FRAMES

    def make_fitter() -> ProbeFitter:
        usable = [item for item in items if item.id not in skipped]
        plan = plan_splits(
            items,
            targets,
            skipped,
            source=labels,
            folds=folds,
            margin=window * engine.period,
            stratify=space.task == "classification",
            frame_count=examples.count_labeled_frames(usable, row_labels, engine.period),
        )
        return ProbeFitter(plan, space, engine.device_config.device, neighbours)

    engines = source.build_baseline_pipelines() if rivals else {source.name: engine}
    fitter = make_fitter()
    while name := next((name for name in engines if name not in fitter.predictions), None):
        logger.info("Probing %s.", name)
        skipped_count = len(skipped)
        encoded = [*filter(None, (encode(engines[name], subset) for subset in fitter.item_lists))]
        if len(skipped) > skipped_count:
            # Start again without the items that failed, so that they do not affect the split.
            fitter = make_fitter()
        elif len(encoded) < len(fitter.item_lists):
            raise CPCError("the labeled intervals of a split are too short to contain a frame")
        else:
            fitter.fit_features(name, encoded)
    if rivals and model:
        _fit_pretrained_baseline(fitter, model, encoded, pool)
    plan, test = fitter.plan, encoded[-1]
    if column := plan.ignored_column:
        logger.warning("The column %r is not used: to use it, pass `folds=%r`.", column, column)

    test_items = [*map(plan.test_items.__getitem__, np.unique(test.item_indices))]
    groups = probe_context.list_unseen_groups(test_items, plan)
    clusters = probe_context.assign_clusters(
        test.item_indices, test.times, plan.test_items, len(groups), engine.period
    )
    result = ProbeResult(
        **fitter.compute_scores(source.name, encoded, clusters),
        task=space.task,
        classifier="neighbours" if neighbours else "linear",
        unit="frame" if pool == "none" else "item",
        split=plan.method,
        folds=plan.folds,
        test_items=len(test_items),
        test_items_pretrained=probe_context.count_pretrained_items(model, test_items)
        if model
        else None,
        skipped=list(map(str, skipped.values())),
        data=os.path.abspath(data or str(run)),
        data_options=_resolve_data_options(),
        labels=os.path.abspath(labels) if is_label_file else str(labels),
        tier=tier,
        layer=source.layer,
        pool=pool,
        model=source.get_model_digest(),
        test_groups=groups,
        group_column=probe_context.find_group_column(test_items[0]),
    )
    save_scores(
        model,
        "probe",
        {metric.replace("_", " "): scores for metric, scores in result.get_metrics().items()},
        data=data,
        labels=labels,
        tier=tier,
        layer=source.layer,
        pool=pool,
        neighbours=neighbours,
        folds=plan.folds,
        task=None if space.task == "classification" else space.task,
    )
    if model and model.folder:
        with suppress(OSError):  # A read-only run can still be probed.
            result.save(model.folder / PROBE_RESULT_FILENAME)
    return result


def _resolve_data_options() -> dict[str, str]:
    """Return the data options in effect, in a form that is valid in any working directory."""
    options = {name: str(value) for name, value in get_data_options().items()}
    if os.path.exists(root := options.get("root", "")):
        options["root"] = os.path.abspath(root)
    return options


def _fit_pretrained_baseline(
    fitter: ProbeFitter, model: Model, encoded: Sequence[LabeledExamples], pool: str
) -> None:
    """Add the modality's pretrained model on the `encoded` examples. A failure only omits it."""
    if not (name := pretrained_baseline.get_pretrained_name(model)):
        return
    try:
        if engine := pretrained_baseline.build_pretrained_engine(name, model):
            logger.info("Probing %s.", name)
            encode = partial(pretrained_baseline.encode_aligned_examples, engine, pool=pool)
            fitter.fit_features(name, [*map(encode, fitter.item_lists, encoded, strict=True)])
    except CPCError as error:
        logger.warning("The baseline %s is omitted: %s", name, error)
