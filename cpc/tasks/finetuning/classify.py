"""`cpc.classify`: labels or transcripts for new data, from a fine-tuned model or zero-shot."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import Data
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.inference.engine import FloatArray
from cpc.inference.pooling import iter_feature_chunks
from cpc.modality.items import Item, SkippedItem, order_skipped_items
from cpc.model.model import Model, load
from cpc.tasks.finetuning.checkpoint import RECOGNIZER, find_head_name
from cpc.tasks.finetuning.classifier import TAG_THRESHOLD, Classifier
from cpc.tasks.finetuning.recognizer import Recognizer, transcribe_items
from cpc.tasks.finetuning.run_length import RowRun, RunLengthEncoder
from cpc.tasks.retrieval.search import validate_top
from cpc.tasks.retrieval.zero_shot import ZeroShotPredictions, classify_zero_shot
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import validate_output_file
from cpc.utils.strings import split_comma_list
from cpc.utils.tables import PREDICTION_COLUMNS, write_table


@dataclass(frozen=True)
class Prediction:
    """The label of an item, or of an interval of it."""

    id: str
    source: str
    label: str | float
    """A class, a tag, a regression's value, or a recognizer's transcript or symbol."""
    probability: float | None
    """The probability of `label`, averaged over an interval's frames or a transcript's symbols.

    It is None for regression, and for the empty label of an item that has no tag.
    """
    start: float | None = None
    end: float | None = None
    """The interval in seconds, of a symbol or of a run of frames."""


@dataclass(frozen=True)
class ClassificationResult:
    """The result of `cpc.classify`."""

    predictions: list[Prediction]
    skipped: list[SkippedItem]

    def iter_rows(self) -> Iterator[list[object]]:
        """Yield the cells of each prediction, in the order of `PREDICTION_COLUMNS`."""
        return ([*vars(prediction).values()] for prediction in self.predictions)


@with_data_options
@rank_zero_only
def classify(
    run: Classifier | Recognizer | Model | str | os.PathLike[str],
    data: Data,
    out: str | Path | None = None,
    *,
    classes: Sequence[str] = (),
    templates: Sequence[str] = (),
    top: int | None = None,
    times: bool = False,
    sample_rate: float | None = None,
    device: str = "auto",
    **data_options: Unpack[DataOptions],
) -> ClassificationResult:
    """Predict a label for each item, or for each run of consecutive frames with one label.

    Args:
        run: A classifier, a recognizer or their directory. With `classes`, a model of pairs.
        data: A corpus, or data in memory.
        out: A CSV file to write the predictions to.
        classes: Class names for zero-shot classification, as a list or separated by commas.
        templates: Prompt templates into which each of `classes` is inserted.
        top: The number of most probable classes or tags to return for each item or interval. The
            default is one class, or every tag with a probability of at least 0.5.
        times: For a recognizer, return each symbol with its interval instead of each transcript.
        sample_rate: The sample rate of arrays in `data`.
        device: The device to load the model on.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The `predictions` in the order of the items, and the `skipped` items.

    Raises:
        CPCError: If `run` holds no classifier or recognizer, an option does not apply to it, or
            `out` is an unrelated file.
    """
    classes = split_comma_list(classes) if isinstance(classes, str) else classes
    templates = [templates] if isinstance(templates, str) else templates
    if out is not None:
        validate_output_file(Path(out), ",".join(PREDICTION_COLUMNS).encode())
    if top is not None:
        validate_top(top)
    if templates and not classes:
        raise CPCError("`templates` applies only together with `classes`")
    if classes:
        if times or isinstance(run, Classifier | Recognizer):
            raise CPCError("`classes` needs a model of pairs, and `times` needs a recognizer")
        model = run if isinstance(run, Model) else load(run, device)
        scores = classify_zero_shot(model, data, classes, templates, sample_rate)
        result = _select_top_classes(scores, classes, top or 1)
    else:
        classifier = _open_classifier(run, device, top, times)
        items = find_corpus(data, classifier.model.config.input, sample_rate).items
        if isinstance(classifier, Recognizer):
            result = _transcribe_items(classifier, items, times)
        else:
            result = _classify_items(classifier, items, top)
    if out is not None:
        write_table(Path(out), PREDICTION_COLUMNS, result.iter_rows())
    return result


def load_finetuned(directory: Path, device: str) -> Classifier | Recognizer | None:
    """Load the classifier or recognizer in `directory`, or return None if it holds neither."""
    if (name := find_head_name(directory)) is None:
        return None
    return (Recognizer if name == RECOGNIZER else Classifier).load(directory, device)


def _open_classifier(
    run: Classifier | Recognizer | Model | str | os.PathLike[str],
    device: str,
    top: int | None,
    times: bool,
) -> Classifier | Recognizer:
    """Load `run` unless it is loaded, and check that `top` and `times` apply to it."""
    if not isinstance(run, Classifier | Recognizer):
        directory = run.folder if isinstance(run, Model) else Path(run)
        if (loaded := load_finetuned(directory, device)) is None:
            raise CPCError(
                f"{directory} holds no classifier: train one with cpc finetune, or pass `classes` "
                "with a model of pairs"
            )
        run = loaded
    if (top or 1) > 1 and (isinstance(run, Recognizer) or run.task == "regression"):
        raise CPCError(f"`{top=}` needs classes or tags, but `run` gives one transcript or value")
    if times and isinstance(run, Classifier):
        raise CPCError("`times=True` needs a recognizer, but `run` is a classifier")
    return run


def _select_top_classes(
    scores: ZeroShotPredictions, classes: Sequence[str], top: int
) -> ClassificationResult:
    best = scores.probabilities.topk(min(top, len(classes)))
    rows = zip(scores.vectors.items, best.indices.tolist(), best.values.tolist(), strict=True)
    predictions = [
        _make_prediction(item, classes[index], probability)
        for item, indices, probabilities in rows
        for index, probability in zip(indices, probabilities, strict=True)
    ]
    return ClassificationResult(predictions, scores.vectors.skipped)


def _transcribe_items(
    recognizer: Recognizer, items: Sequence[Item], times: bool
) -> ClassificationResult:
    skipped: dict[str, SkippedItem] = {}
    predictions = []
    for item, transcript in transcribe_items(recognizer, items, skipped).items():
        if times and transcript.symbols:
            predictions += [
                _make_prediction(item, symbol.text, symbol.probability, symbol.start, symbol.end)
                for symbol in transcript.symbols
            ]
        else:
            predictions.append(_make_prediction(item, transcript.text, transcript.probability))
    return ClassificationResult(predictions, order_skipped_items(skipped, items))


def _classify_items(
    classifier: Classifier, items: Sequence[Item], top: int | None
) -> ClassificationResult:
    """Classify each item, or each frame. Consecutive frames with one label are merged."""
    pooling = classifier.build_pooling()
    skipped: dict[str, SkippedItem] = {}
    encoders = defaultdict[int, RunLengthEncoder](lambda: RunLengthEncoder(np.add))
    rows = defaultdict[str, list[Prediction]](list)
    for item, chunk in iter_feature_chunks(pooling, items, skipped, "Classifying"):
        scores = classifier.compute_scores(chunk.values)
        keys = _compute_run_keys(classifier, scores)
        for run in encoders[chunk.index].push_rows(keys, scores, chunk.is_last):
            interval = (
                [] if pooling.per_item else [pooling.period * i for i in (run.start, run.stop)]
            )
            labels = _select_labels(classifier, run, top)
            rows[item.id] += [_make_prediction(item, *label, *interval) for label in labels]
    predictions = [row for item in items if item.id not in skipped for row in rows[item.id]]
    return ClassificationResult(predictions, order_skipped_items(skipped, items))


def _compute_run_keys(classifier: Classifier, scores: FloatArray) -> NDArray[Any]:
    """Return each row's class index, mask of tags or value, with shape `(rows, key_width)`."""
    if classifier.task == "classification":
        return np.asarray(scores.argmax(1, keepdims=True))
    return scores >= TAG_THRESHOLD if classifier.task == "multilabel" else scores


def _select_labels(
    classifier: Classifier, run: RowRun, top: int | None
) -> Sequence[tuple[str | float, float | None]]:
    """Return the labels of `run` with their mean probabilities, in descending order."""
    if classifier.task == "regression":
        return [(float(str(run.key[0])), None)]  # The shortest decimal that is this float32.
    probabilities = run.values / (run.stop - run.start)
    default_count = run.key.sum() if classifier.task == "multilabel" else 1
    indices = np.argsort(-probabilities, stable=True)[: top or default_count]
    if not len(indices):
        return [("", None)]
    return [(classifier.classes[i], probabilities.item(i)) for i in indices]


def _make_prediction(
    item: Item, label: str | float, probability: float | None, *interval: float
) -> Prediction:
    """Round the values, and shift `interval` from the start of `item` to that of its file."""
    times = (round(item.start + time, 9) for time in interval)
    return Prediction(item.id, str(item.path), label, probability and round(probability, 4), *times)
