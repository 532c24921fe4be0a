"""`cpc.units`: k-means quantization of frames into discrete units, with purity and bit rate."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray
from scipy.stats import entropy

from cpc.data.corpus.labels import label_items
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.inference.pooling import iter_feature_chunks
from cpc.modality.items import Item, SkippedItem
from cpc.modality.recording import Intervals
from cpc.model.model import Layer
from cpc.tasks.evaluation.codebook import Codebook, FeatureSpace, GroupedFrames
from cpc.tasks.evaluation.examples import check_frame_rate, get_label_end_times
from cpc.tasks.evaluation.results import TRAINED, EvaluationResult, format_skipped_note
from cpc.tasks.evaluation.scores import save_scores
from cpc.tasks.evaluation.source import FeatureSource, RunOrFeatures
from cpc.tasks.evaluation.splits import split_train_eval
from cpc.tasks.evaluation.stored_features import read_extraction_metadata
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import atomic_directory, atomic_write, validate_output_directory
from cpc.utils.strings import format_count

type UnitSequence = NDArray[np.uint16]
"""The centroid index of each frame of one item."""

UNITS_FORMAT = "cpc-units"
UNITS_FILENAME, RESULT_FILENAME = "units.txt", "units.json"
DEFAULT_UNITS = 50
MAX_UNITS = 10_000


@dataclass(frozen=True)
class Purity:
    """Agreement between units and labels over the labeled frames. Each value is from 0 to 1."""

    label: float
    """The fraction of frames that have their unit's most common label. It rises with `k`."""
    unit: float
    """The fraction of frames that have their label's most common unit. It falls with `k`."""
    information: float
    """Mutual information divided by the entropy of the labels, known for phones as PNMI."""


@dataclass(frozen=True)
class UnitsResult(EvaluationResult):
    """The result of `cpc.units`."""

    text: str
    """The path of `units.txt`."""
    units: int
    bit_rate: float
    """The entropy of the units in bits, times their number per second."""
    merged_bit_rate: float
    """The bit rate after consecutive repeats of a unit are merged."""
    purity: Purity | None
    """None if no labels were given."""
    fitted_items: int
    scored_items: int
    held_out: bool
    """Whether the scored items are known to be disjoint from the fitted items."""
    speakers: int
    """The number of groups that were standardized separately."""
    period: float
    layer: str | None
    model: str | None
    codebook: str | None = None
    """The directory whose codebook was applied, or None if the codebook was fitted."""
    format: str = UNITS_FORMAT

    def format_heading(self) -> str:
        groups = f" Standardized for each of {format_count(self.speakers, 'speaker')}."
        origin = f" from {self.codebook}" if self.codebook else ""
        return (
            f"{self.units} units{origin}, fitted on {format_count(self.fitted_items, 'item')} and "
            f"scored on {self.scored_items:,}{' held out' if self.held_out else ''}."
        ) + (groups if self.speakers else "")

    def format_rows(self) -> list[tuple[str, str, str]]:
        rows = [
            ("Measure", "Value", "Meaning"),
            ("Bit rate", f"{self.bit_rate:.1f}", "bit/s, with a unit for each frame"),
            ("Merged", f"{self.merged_bit_rate:.1f}", "bit/s, with repeats merged"),
        ]
        if purity := self.purity:
            rows += [
                ("Label purity", f"{purity.label:.1%}", "have their unit's most common label"),
                ("Unit purity", f"{purity.unit:.1%}", "have their label's most common unit"),
                ("Information", f"{purity.information:.1%}", "of the labels' entropy is explained"),
            ]
        return rows

    def format_findings(self) -> list[str]:
        return [*format_skipped_note(self.skipped), f"The units are in {self.text}."]


@with_data_options
@rank_zero_only
def units(
    run: RunOrFeatures,
    data: str | Path | None = None,
    *,
    out: str | Path,
    k: int | None = None,
    codebook: str | Path | None = None,
    labels: str | Path | None = None,
    tier: str | None = None,
    layer: Layer = None,
    frame_rate: float | None = None,
    per_speaker: bool = True,
    seed: int = 0,
    **data_options: Unpack[DataOptions],
) -> UnitsResult:
    """Write the units of every item, from a saved codebook or one fitted to the training split.

    Args:
        run: A model, a run directory, or a directory of stored features.
        data: The corpus. With stored features, a manifest or None.
        out: The output directory, which receives `units.txt`, `units.json` and the codebook.
        k: The number of units, from 2 to 10,000. The default is 50, or that of `codebook`.
        codebook: An earlier output directory, whose codebook is applied without fitting.
        labels: Labels to measure the purity against, as for `probe`.
        tier: The tier or column of the interval labels.
        layer: The layer to quantize. Defaults to the modality's default layer.
        frame_rate: Frames per second of stored features that `cpc.extract` did not write.
        per_speaker: Whether to standardize the features of each group separately.
        seed: Seed of the frame sample and of k-means.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The bit rates and the purity on the test split, or else on the validation split, or else on
        all items.

    Raises:
        CPCError: If an argument is out of range, `out` holds other files, the features have no
            time axis, or `codebook` was fitted on another model or layer.
    """
    if k is not None and not 2 <= k <= MAX_UNITS:
        raise CPCError(f"`k={k}` must be from 2 to {MAX_UNITS:,}")
    if not 0 <= seed < 2**32:
        raise CPCError(f"`seed={seed}` must be from 0 to {2**32 - 1}")
    validate_output_directory(directory := Path(out), RESULT_FILENAME, UNITS_FORMAT)
    if codebook is not None and Path(codebook).resolve() == directory.resolve():
        raise CPCError(f"`out` must differ from `codebook`, or the units in {out} would be lost")
    source = FeatureSource.open(run, data, layer, frame_rate)
    engine, items = source.pipeline, source.items
    if not engine.has_time_axis:
        raise CPCError("cpc units needs features with a time axis")
    feature_space = _get_feature_space(source, run)
    targets = {} if labels is None else label_items(items, engine.modality, labels, tier)
    if frame_rate:
        check_frame_rate(source, get_label_end_times(targets))
    train, scored = split_train_eval(items)
    if targets and not any(item.id in targets for item in scored):
        raise CPCError(f"{labels} labels none of the items to be scored, such as {scored[0].id}")
    skipped: dict[str, SkippedItem] = {}

    def iter_frames(subset: Sequence[Item]) -> GroupedFrames:
        for item, chunk in iter_feature_chunks(engine, subset, skipped):
            yield item.group if per_speaker else None, chunk.values

    if codebook is None:
        quantizer = Codebook.fit(iter_frames(train), k or DEFAULT_UNITS, seed)
        fitted_item_count = sum(item.id not in skipped for item in train)
    else:
        quantizer, fitted_item_count = Codebook.load(Path(codebook), feature_space)
        unit_count, feature_dim = quantizer.centroids.shape
        if k not in (None, unit_count):
            raise CPCError(f"omit `{k=}`: `codebook={codebook}` has {unit_count} units")
        if not source.model and feature_dim != source.feature_dim:
            widths = f"{feature_dim} features per frame, not {source.feature_dim}"
            raise CPCError(f"`codebook={codebook}` was fitted on {widths}")
        # Centroids of globally standardized frames do not fit frames standardized per speaker.
        per_speaker = per_speaker and len(quantizer.statistics_by_group) > 1
    known_groups = quantizer.statistics_by_group
    unseen = [item for item in items if per_speaker and item.group not in known_groups]
    quantizer = quantizer.add_groups(iter_frames(unseen))
    blocks = defaultdict(list)
    for item, chunk in iter_feature_chunks(engine, items, skipped):
        group = item.group if per_speaker else None
        blocks[item.id].append(quantizer.quantize_frames(group, chunk.values))
    sequences = {i.id: np.concatenate(blocks.pop(i.id)) for i in items if i.id not in skipped}

    train, scored = ([i for i in subset if i.id in sequences] for subset in (train, scored))
    if not scored:
        raise make_no_usable_input_error("items to score the units on")
    bit_rate, merged_bit_rate = compute_bit_rates([sequences[i.id] for i in scored], engine.period)
    labeled = (
        (sequences[i.id], i.start + engine.get_times(len(sequences[i.id])), targets[i.id])
        for i in scored
        if i.id in targets
    )
    result = UnitsResult(
        text=str(directory / UNITS_FILENAME),
        units=len(quantizer.centroids),
        bit_rate=bit_rate,
        merged_bit_rate=merged_bit_rate,
        purity=compute_purity(labeled, len(quantizer.centroids)) if targets else None,
        fitted_items=fitted_item_count,
        scored_items=len(scored),
        held_out=codebook is None and {*train}.isdisjoint(scored),
        speakers=len({i.group for i in items if i.id in sequences} - {None}) if per_speaker else 0,
        period=engine.period,
        skipped=list(map(str, skipped.values())),
        layer=source.layer,
        model=feature_space.model if source.model else None,
        codebook=None if codebook is None else str(codebook),
    )
    with atomic_directory(directory, RESULT_FILENAME, UNITS_FORMAT) as staging:
        result.save(staging / RESULT_FILENAME)
        quantizer.save(staging, feature_space, fitted_item_count)
        with atomic_write(staging / UNITS_FILENAME) as file:
            file.writelines(_format_line(*entry) for entry in sequences.items())
    metrics = {"bit rate": bit_rate, "merged bit rate": merged_bit_rate}
    if purity := result.purity:
        metrics["label purity"] = purity.label
        metrics["unit purity"] = purity.unit
        metrics["information"] = purity.information
    save_scores(
        source.model,
        "units",
        {name: {TRAINED: value} for name, value in metrics.items()},
        data=data,
        k=result.units,
        codebook=codebook,
        labels=labels,
        tier=tier,
        layer=source.layer,
        per_speaker=per_speaker,
        seed=seed,
    )
    return result


def _get_feature_space(source: FeatureSource, run: RunOrFeatures) -> FeatureSpace:
    """Return the same value for a model and for the features that `extract` wrote with it."""
    period = source.pipeline.period
    if source.model:
        return FeatureSpace(source.get_model_digest(), source.layer, "none", period)
    metadata = read_extraction_metadata(Path(str(run)))
    window = metadata.get("window")
    pooling = f"{metadata['pool']} of {window} frames" if window else "none"
    return FeatureSpace(
        metadata.get("model"), source.layer or metadata.get("layer"), pooling, period
    )


def compute_bit_rates(sequences: Sequence[UnitSequence], period: float) -> tuple[float, float]:
    """Return bits per second with one unit every `period` seconds, and with repeats merged."""
    seconds = sum(map(len, sequences)) * period
    merged = [sequence[np.append(True, sequence[1:] != sequence[:-1])] for sequence in sequences]
    histograms = (np.bincount(np.concatenate(variant)) for variant in (sequences, merged))
    rate, merged_rate = (counts.sum() * entropy(counts, base=2) / seconds for counts in histograms)
    return float(rate), float(merged_rate)


def compute_purity(
    labeled: Iterable[tuple[UnitSequence, NDArray[np.float64], str | Intervals]], k: int
) -> Purity:
    """Compute the purity of `k` units from each item's units, frame times and labels.

    Raises:
        CPCError: If the frames have fewer than two distinct labels.
    """
    counts: dict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(k, np.int64))
    for sequence, times, target in labeled:
        if isinstance(target, str):
            labels = np.full(len(sequence), target)
        else:  # An unlabeled frame has the index -1, which selects the empty label.
            labels = np.append(target.labels, "")[target.find_indices(times)]
        for label in filter(None, np.unique(labels).tolist()):
            counts[label] += np.bincount(sequence[labels == label], minlength=k)
    if len(counts) < 2:
        raise CPCError(f"purity needs at least 2 labels, but the scored frames have {len(counts)}")
    joint = np.array([*counts.values()]) / np.sum([*counts.values()])
    label_entropy = entropy(joint.sum(1))
    information = (label_entropy + entropy(joint.sum(0)) - entropy(joint.ravel())) / label_entropy
    return Purity(float(joint.max(0).sum()), float(joint.max(1).sum()), float(information))


def _format_line(item_id: str, sequence: UnitSequence) -> bytes:
    """Format one line of `units.txt`. Tabs and line breaks in `item_id` become spaces."""
    name = " ".join(item_id.replace("\t", " ").splitlines())
    return f"{name}\t{' '.join(map(str, sequence.tolist()))}\n".encode(errors="backslashreplace")
