"""`cpc.verify`: deciding by cosine similarity whether two items belong to the same group.

Speaker verification is the case in which the groups are speakers.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import StandardScaler, normalize

from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.inference.pooling import Frames, Pooling, iter_feature_chunks
from cpc.modality.items import Item, SkippedItem
from cpc.model.model import Layer
from cpc.tasks.evaluation import examples
from cpc.tasks.evaluation.results import EvaluationResult
from cpc.tasks.evaluation.scores import save_scores
from cpc.tasks.evaluation.source import FeatureSource, RunOrFeatures
from cpc.tasks.evaluation.splits import split_train_eval
from cpc.tasks.evaluation.stored_features import ItemLookup
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.logging import logger
from cpc.utils.strings import format_count
from cpc.utils.text_files import read_text

type Trial = tuple[str, str, bool]
"""The ids of two items, and whether it is a target trial: one whose items share a group."""
type _Embeddings = dict[str, Frames]
type _ScoreBatches = Iterator[tuple[Frames, NDArray[np.bool_]]]
"""Batches of cosine similarities, each with the mask of its target trials."""

TARGET_PRIOR = 0.01
"""The prior probability of a target trial in the detection cost, as on VoxCeleb."""
_HISTOGRAM_BINS = 1 << 18
"""Scores are accumulated in a histogram, so memory does not grow with the number of trials."""
_MAX_REFERENCE_ITEMS = 2000
_PAIRS_PER_BATCH, _TRIALS_PER_BATCH = 1 << 22, 4096


@dataclass(frozen=True)
class VerificationResult(EvaluationResult):
    """The result of `cpc.verify`."""

    equal_error_rate: dict[str, float]
    """From 0 to 1, for each baseline, `untrained` and `trained`, or else for stored `features`."""
    detection_cost: dict[str, float]
    """The minimum cost over all thresholds (minDCF). Rejecting every trial costs 1."""
    trials: int
    targets: int
    items: int
    layer: str | None
    pool: str
    model: str | None

    def format_heading(self) -> str:
        return (
            f"Verification by cosine, on {format_count(self.trials, 'trial')} "
            f"({format_count(self.targets, 'target')}) among {format_count(self.items, 'item')}."
        )

    def format_rows(self) -> list[tuple[str, str, str]]:
        return [("Features", "EER", "minDCF")] + [
            (name, f"{100 * rate:.2f}%", f"{self.detection_cost[name]:6.3f}")
            for name, rate in self.equal_error_rate.items()
        ]


@with_data_options
@rank_zero_only
def verify(
    run: RunOrFeatures,
    data: str | Path | None = None,
    labels: str | Path = "speaker",
    *,
    trials: str | Path | None = None,
    layer: Layer = None,
    pool: str = "default",
    frame_rate: float | None = None,
    **data_options: Unpack[DataOptions],
) -> VerificationResult:
    """Score verification trials by the cosine similarity of standardized, pooled features.

    Args:
        run: A model, a run directory, or a directory of stored features.
        data: The corpus. With stored features, a manifest or None.
        labels: The column that names each item's group. It is ignored with `trials`.
        trials: A trial list in VoxCeleb or Kaldi format. Defaults to all pairs in the test split.
        layer: The layer to pool. Defaults to the modality's default layer.
        pool: The pooling that gives one vector per item.
        frame_rate: Frames per second of stored features that `cpc.extract` did not write.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The equal error rate and the minimum detection cost of the model and of each baseline.

    Raises:
        CPCError: If the trial list is malformed, or there are no target or no non-target trials.
    """
    source = FeatureSource.open(run, data, layer, frame_rate)
    items, modality = source.items, source.pipeline.modality
    skipped: dict[str, SkippedItem] = {}
    if trials is not None:
        trial_list = read_trials(Path(trials), items)
        test_ids = {item_id for trial in trial_list for item_id in trial[:2]}
        test = [item for item in items if item.id in test_ids]
        references = [i for i in split_train_eval(items)[0] if i.id not in test_ids] or test
    else:
        items, groups, skipped = examples.select_labeled_items(items, modality, labels, None)
        if examples.has_interval_labels(groups):
            raise CPCError(f"`labels={str(labels)!r}` must hold one label per item, not intervals")
        references, test = split_train_eval(items)
    references = references[:: len(references) // _MAX_REFERENCE_ITEMS + 1]
    pool = examples.resolve_pooling_name(source.pipeline, pool, per_frame=False)

    error_rates, costs = {}, {}
    for name, engine in source.build_baseline_pipelines().items():
        logger.info("Scoring %s.", name)
        embeddings = _embed_items(Pooling.from_options(engine, pool), test, references, skipped)
        if trials is None:
            histogram = build_score_histogram(_score_all_pairs(embeddings, groups))
        else:
            histogram = build_score_histogram(_score_trials(embeddings, trial_list))
        error_rates[name], costs[name] = compute_eer_and_min_dcf(histogram)
    save_scores(
        source.model,
        "verify",
        {"EER": error_rates, "minDCF": costs},
        data=data,
        labels=None if trials else labels,
        trials=trials,
        layer=source.layer,
        pool=pool,
    )
    return VerificationResult(
        equal_error_rate=error_rates,
        detection_cost=costs,
        trials=int(histogram.sum()),
        targets=int(histogram[1].sum()),
        items=len(embeddings),
        skipped=list(map(str, skipped.values())),
        layer=source.layer,
        pool=pool,
        model=source.get_model_digest(),
    )


def read_trials(path: Path, items: Sequence[Item]) -> list[Trial]:
    """Read lines of the form `1|0 A B` (VoxCeleb) or `A B target|nontarget` (Kaldi).

    Raises:
        CPCError: If a line is malformed, or a name does not identify exactly one of `items`.
    """
    lookup = ItemLookup(items)

    @cache
    def find_id(name: str) -> str:
        if len(matches := lookup[name]) != 1:
            problem = "has several segments: use their ids" if matches else "is not in the data"
            raise CPCError(f"{path} names {name}, which {problem}")
        return matches[0].id

    trials = []
    for index, line in enumerate(read_text(path).splitlines(), 1):
        match line.split():
            case [first, second, kind] if kind.casefold() in ("target", "nontarget"):
                trials.append((find_id(first), find_id(second), kind.casefold() == "target"))
            case ["0" | "1" as kind, first, second]:
                trials.append((find_id(first), find_id(second), kind == "1"))
            case [_, *_]:
                raise CPCError(
                    f"{path}, line {index}: expected '1|0 A B' or 'A B target|nontarget'"
                )
    return trials


def build_score_histogram(batches: _ScoreBatches) -> NDArray[np.int64]:
    """Return counts of shape `(2, bins)`: non-target trials in row 0, target trials in row 1."""
    counts = np.zeros(2 * _HISTOGRAM_BINS, np.int64)
    for cosines, is_target in batches:
        bins = ((cosines + 1) * (_HISTOGRAM_BINS / 2)).astype(np.int64).clip(0, _HISTOGRAM_BINS - 1)
        counts += np.bincount(bins + _HISTOGRAM_BINS * is_target, minlength=len(counts))
    return counts.reshape(2, _HISTOGRAM_BINS)


def compute_eer_and_min_dcf(counts: NDArray[np.int64]) -> tuple[float, float]:
    """Return the interpolated equal error rate and the minimum detection cost of a histogram."""
    if not counts.any(1).all():
        raise CPCError("verification needs both target trials and non-target trials")
    rejected = np.cumulative_sum(counts, axis=1, include_initial=True) / counts.sum(1)[:, None]
    false_alarms, misses = 1 - rejected[0], rejected[1]
    costs = misses + false_alarms * (1 - TARGET_PRIOR) / TARGET_PRIOR
    return float(np.interp(0, misses - false_alarms, misses)), float(costs.min())


def _embed_items(
    pooling: Pooling, test: list[Item], references: list[Item], skipped: dict[str, SkippedItem]
) -> _Embeddings:
    """Return a unit vector for each `test` item, by id.

    Features are first standardized with the statistics of `references`, so that none dominates.
    """
    items = [*{item.id: item for item in test + references}.values()]
    pooled = {i.id: chunk.values[0] for i, chunk in iter_feature_chunks(pooling, items, skipped)}
    test_ids = [item.id for item in test if item.id in pooled]
    reference_vectors = [pooled[item.id] for item in references if item.id in pooled]
    if not (test_ids and reference_vectors):
        raise make_no_usable_input_error("training items" if test_ids else "items to verify")
    scaler = StandardScaler().fit(np.stack(reference_vectors))
    vectors = normalize(scaler.transform(np.stack([pooled[item_id] for item_id in test_ids])))
    return dict(zip(test_ids, vectors, strict=True))


def _score_all_pairs(embeddings: _Embeddings, groups: Mapping[str, object]) -> _ScoreBatches:
    """Score each unordered pair of distinct items once."""
    matrix = np.stack([*embeddings.values()])
    _, group_ids = np.unique([str(groups[name]) for name in embeddings], return_inverse=True)
    batch_size = max(1, _PAIRS_PER_BATCH // len(matrix))
    for start in range(0, len(matrix), batch_size):
        cosines = matrix[start : start + batch_size] @ matrix[start:].T
        is_target = group_ids[start : start + batch_size, None] == group_ids[start:]
        upper_triangle = ~np.tri(len(cosines), cosines.shape[1], dtype=np.bool_)
        yield cosines[upper_triangle], is_target[upper_triangle]


def _score_trials(embeddings: _Embeddings, trials: Iterable[Trial]) -> _ScoreBatches:
    """Score the `trials` in which neither item was skipped."""
    usable = (trial for trial in trials if trial[0] in embeddings and trial[1] in embeddings)
    for batch in batched(usable, _TRIALS_PER_BATCH, strict=False):
        rows = [(embeddings[a], embeddings[b], is_target) for a, b, is_target in batch]
        first, second, is_target = map(np.array, zip(*rows, strict=True))
        yield np.vecdot(first, second), is_target
