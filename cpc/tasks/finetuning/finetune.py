"""`cpc.finetune`: training a classifier or a CTC recognizer on a fraction of the labels."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from cpc.data.corpus.labels import Labels
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.modality.items import Item, SkippedItem
from cpc.model.checkpoint import CONFIG_FILENAME
from cpc.model.model import Model, as_model
from cpc.tasks.evaluation import examples
from cpc.tasks.evaluation.folds import find_fold_column
from cpc.tasks.evaluation.metrics import PRIMARY_METRICS
from cpc.tasks.evaluation.results import TRAINED
from cpc.tasks.evaluation.scores import save_scores
from cpc.tasks.evaluation.splits import split_labeled_items
from cpc.tasks.evaluation.targets import TargetSpace, Task, resolve_targets
from cpc.tasks.finetuning import label_fractions
from cpc.tasks.finetuning.classifier import Classifier
from cpc.tasks.finetuning.classifier_fitting import HeadFitter
from cpc.tasks.finetuning.classifier_training import finetune_tower
from cpc.tasks.finetuning.ctc_data import SymbolUnit, check_not_transcripts
from cpc.tasks.finetuning.ctc_training import RecognitionResult, finetune_ctc
from cpc.tasks.finetuning.label_fractions import Annotation, SweepPoint, SweepResult
from cpc.tasks.finetuning.loop import Finetuner, FinetuningOptions, cache_readable_items
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import atomic_directory
from cpc.utils.logging import logger
from cpc.utils.strings import format_count

_PRETRAINED_LR_MULTIPLIER = 0.1
"""Scales the base learning rate. A network that is trained from scratch uses 1."""


@with_data_options
@rank_zero_only
def finetune(
    run: Model | str | os.PathLike[str],
    data: str | Path,
    labels: str | Path,
    out: str | Path,
    *,
    task: Task | None = None,
    ctc: SymbolUnit | None = None,
    share: float | Sequence[float] = 1.0,
    frozen: bool = False,
    steps: int | None = None,
    seed: int = 0,
    tier: str | None = None,
    layer: str | None = None,
    pool: str = "default",
    **data_options: Unpack[DataOptions],
) -> SweepResult | RecognitionResult:
    """Train a classifier or a CTC recognizer, score it on the test split, and save it.

    Args:
        run: A model or its run directory. It is not modified.
        data: The corpus.
        labels: Labels, as for `probe`. With `ctc`, a column or a file of transcripts.
        out: The output directory, which must be new or empty. It is locked until the call ends.
        task: `"classification"`, `"regression"` or `"multilabel"`. By default it is inferred from
            the labels, as for `probe`.
        ctc: `"characters"` or `"tokens"`, to train a recognizer of those symbols.
        share: The fraction of the training labels to use. With several fractions, the network is
            also trained from scratch on each, and the classifier of the largest is saved.
        frozen: Whether to train only the head.
        steps: The number of optimizer steps per stage. By default it depends on the data.
        seed: Seed of the label sample and of the batches.
        tier: The tier or column of the interval labels.
        layer: The head's input, `"context"` or `"latent"`. The default depends on the modality.
        pool: The pooling for item labels.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        For a classifier, the scores at each fraction in `points`. For a recognizer, the error
        rates in `errors`.

    Raises:
        CPCError: If an argument is out of range, `out` cannot be used, or the labels do not match
            the data.
        TrainingError: If fine-tuning diverges.
    """
    values = np.atleast_1d(share)
    fractions = sorted(set(values.astype(float).tolist())) if values.dtype.kind in "iuf" else []
    if not fractions or not all(0 < fraction <= 1 for fraction in fractions):
        raise CPCError(f"each `share` must be above 0 and at most 1, but got {share!r}")
    for name, value in {"seed": seed, "steps": steps or 0}.items():
        if value < 0:
            raise CPCError(f"`{name}={value}` must be at least 0")
    if ctc and (len(fractions) > 1 or task or tier or pool != "default"):
        raise CPCError("`ctc` takes a single `share`, and no `task`, `tier` or `pool`")
    model = as_model(run)
    model.check_causal("finetune")
    if (layer := model.resolve_layer(layer)) not in ("context", "latent"):
        raise CPCError(f"`{layer=}` must be context or latent for fine-tuning")
    options = FinetuningOptions(layer, frozen, steps, seed)
    with atomic_directory(Path(out), CONFIG_FILENAME) as directory:

        def save_test_scores(tuned: Model, values: Mapping[str, float], **extra: object) -> None:
            metrics = {name.replace("_", " "): {TRAINED: value} for name, value in values.items()}
            extra |= {"data": data, "labels": labels, "share": fractions[-1], "frozen": frozen}
            save_scores(tuned, "finetune", metrics, directory, **extra)

        if ctc:
            finetuner = Finetuner(copy.deepcopy(model), options)
            recognition = finetune_ctc(finetuner, data, labels, directory, ctc, fractions[0])
            rates = {f"{name} error rate": e.rate for name, e in recognition.errors.items()}
            save_test_scores(finetuner.model, rates, ctc=ctc)
            return recognition
        items, targets, skipped = examples.load_labeled_items(model, data, labels, tier)
        space, items, targets = _resolve_task(items, targets, skipped, labels, task)
        if column := find_fold_column(items, labels):
            logger.warning(
                "Fine-tuning uses one split, and not the column %r. To cross-validate, use "
                "cpc probe. To select the test items, add a column named split.",
                column,
            )
        # Unreadable items must not affect the split, so they are normally found first. A frozen fit
        # on all labels reads every item anyway: it saves that pass, and is repeated if one fails.
        is_repeatable = frozen and fractions == [1]
        if not is_repeatable:
            cache_readable_items(model, items, skipped)
        sweep = partial(_run_sweep, model, options, items, targets, space, skipped, fractions, pool)
        skipped_count = len(skipped)
        classifier, result = sweep()
        if is_repeatable and len(skipped) > skipped_count:
            cache_readable_items(model, items, skipped)
            classifier, result = sweep()
        classifier.save(directory)
        result.save(directory)
        save_test_scores(classifier.model, result.points[-1].metrics, tier=tier)
        return result


def _resolve_task(
    items: Sequence[Item],
    targets: Labels,
    skipped: dict[str, SkippedItem],
    source: str | Path,
    task: Task | None,
) -> tuple[TargetSpace, list[Item], Labels]:
    """Apply `resolve_targets`. Unless `task` is given, reject labels that look like transcripts."""
    if task is not None:
        return resolve_targets(items, targets, skipped, source, task)
    try:
        resolved = resolve_targets(items, targets, skipped, source, None)
    except CPCError as error:
        raise CPCError(f"{error}. For transcripts, pass `ctc='characters'`") from error
    if resolved[0].task == "classification":
        check_not_transcripts(targets, source)
    return resolved


def _run_sweep(
    model: Model,
    options: FinetuningOptions,
    items: Sequence[Item],
    targets: Labels,
    space: TargetSpace,
    skipped: dict[str, SkippedItem],
    fractions: Sequence[float],
    pool: str,
) -> tuple[Classifier, SweepResult]:
    """Train and test at each of `fractions`. Return the last classifier and all scores."""
    engine, per_frame = model.build_engine(options.layer), examples.has_interval_labels(targets)
    pool = examples.resolve_pooling_name(engine, pool, per_frame=per_frame)
    margin = model.config.training.window * engine.period
    stratify = space.task == "classification"
    split = split_labeled_items(items, targets, margin, skipped, stratify=stratify)
    available = label_fractions.list_annotations(split.train + split.valid, targets)
    test = label_fractions.list_annotations(split.test, targets)
    unit = "interval" if per_frame else "item"

    def train_and_test(
        model: Model, train: list[Annotation], lr_multiplier: float
    ) -> tuple[Classifier, dict[str, float]]:
        if lr_multiplier:
            finetune_tower(Finetuner(model, options), train, space, lr_multiplier)
        fitter = HeadFitter(model, options.layer, pool, space, skipped)
        classifier = fitter.fit_classifier(train)
        return classifier, fitter.score_classifier(classifier, test)

    points = []
    metric = PRIMARY_METRICS[space.task]
    lr_multiplier = 0 if options.frozen else _PRETRAINED_LR_MULTIPLIER
    for fraction in fractions:
        train, _ = label_fractions.sample_annotations(available, fraction, options.seed, stratify)
        logger.info("Training on %s.", format_count(len(train), f"labeled {unit}"))
        classifier, metrics = train_and_test(copy.deepcopy(model), train, lr_multiplier)
        scratch = None
        if len(fractions) > 1:
            scratch = train_and_test(model.untrained(), train, 1)[1][metric]
        points.append(SweepPoint(fraction, len(train), metrics[metric], scratch, metrics))
    skipped_lines = list(map(str, skipped.values()))
    return classifier, SweepResult(
        points, options.frozen, unit, len(test), split.method, skipped_lines, space.task
    )
