"""`cpc.abx`: the ABX error of a run and its baselines, or of a directory of features."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from cpc import kit
from cpc.kit import CPCError, EvaluationResult, Frames, InferenceEngine, Item, format_count

from .scoring import compute_abx_errors, count_x_tokens, iter_cell_groups, normalize_frames
from .tokens import SkippedItems, Token, find_tokens

MIN_X_TOKENS = 20
"""A condition with fewer distinct tokens as X is not scored, since its error would be noise."""
_PRECISE_X_TOKENS = 400
"""With fewer tokens as X, the 95% margin of an error rate can exceed five points."""
_EPSILON = 1e-7
"""Tolerance in seconds, so that a frame exactly on a token's boundary belongs to the token."""
_MAX_OVERRUN_SECONDS = 0.1
"""Tokens may end this long after the last frame, because models drop a few frames at the end."""


@dataclass(frozen=True)
class ABXErrorRates:
    """Error rates from 0 to 1, where chance is 0.5. None if the condition has too few tokens."""

    within: float | None
    across: float | None


@dataclass(frozen=True)
class ABXResult(EvaluationResult):
    """The result of `cpc.abx`."""

    error: dict[str, ABXErrorRates]
    """By name: the baselines, `untrained` and `trained`; or `features`, for a directory."""
    tokens: int
    """The number of tokens that were scored."""
    too_short: int
    """The number of tokens that were omitted because they contain no frame."""
    speakers: int
    subsampled: bool
    layer: str | None
    model: str | None
    """The digest of the model's settings and weights."""
    x_tokens: dict[str, int] = field(default_factory=dict)
    """For `within` and `across`, the number of distinct tokens that are X in a triple."""

    def format_heading(self) -> str:
        triples = "a sample of triples" if self.subsampled else "all triples"
        tokens = format_count(self.tokens, "token")
        speakers = format_count(self.speakers, "speaker")
        return f"ABX error within and across speakers, on {triples} of {tokens} by {speakers}."

    def format_rows(self) -> list[tuple[str, str, str]]:
        def format_rate(error: float | None) -> str:
            return "none" if error is None else f"{100 * error:5.2f}%"

        rows = [(k, format_rate(v.within), format_rate(v.across)) for k, v in self.error.items()]
        return [("Features", "Within", "Across"), *rows]

    def format_findings(self) -> list[str]:
        notes = []
        for condition, count in self.x_tokens.items():
            subject = f"{condition.title()} speakers, {format_count(count, 'token')} can be X"
            if count < MIN_X_TOKENS:
                notes.append(f"{subject}: too few to score, which requires {MIN_X_TOKENS}.")
            elif count < _PRECISE_X_TOKENS:
                margin = 100 / count**0.5  # Two standard errors of a proportion, at most.
                notes.append(f"{subject}: so few that an error can be {margin:.0f} points off.")
        if self.too_short:
            notes.append(f"Too short to contain a frame: {format_count(self.too_short, 'token')}.")
        return notes + kit.format_skipped_note(self.skipped)


@kit.with_data_options
@kit.rank_zero_only
def abx(
    run: kit.RunOrFeatures,
    data: str | Path | None = None,
    *,
    items: str | Path,
    tier: str | None = None,
    split: str | None = None,
    layer: str | None = None,
    frame_rate: float | None = None,
    only: Literal["within", "across"] | None = None,
    subsample: bool = False,
    rivals: bool = True,
    **data_options: Unpack[kit.DataOptions],
) -> ABXResult:
    """Compute ZeroSpeech's ABX phone discrimination error, within and across speakers.

    Args:
        run: A model, a run directory, or a directory of features.
        data: The recordings. With a directory of features, an optional manifest.
        items: An `.item` file, or phone alignments (such as TextGrids) to take triphones from.
        tier: The TextGrid tier or CSV column of the alignments.
        split: Score only this split. By default all items are scored.
        layer: The layer whose features are scored.
        frame_rate: Frames per second, for features that `cpc.extract` did not write.
        only: Score only this condition.
        subsample: Use at most 10 tokens per speaker, phone and context, and 5 speakers of X.
        rivals: Also score the baselines and the untrained network.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The error rates, as in `result.error["trained"].across`.

    Raises:
        CPCError: If the tokens do not match the recordings, or are too few.
    """
    source = kit.FeatureSource.open(run, data, layer, frame_rate)
    source.check_time_axis("ABX")
    selected = [i for i in source.items if not split or i.split == kit.parse_split_name(split)]
    if not selected:
        raise CPCError(f"no item is in `split={split!r}`")
    tokens, skipped = find_tokens(source.items, selected, source.pipeline.modality, items, tier)
    if frame_rate:
        kit.check_frame_rate(source, dict(sorted((t.item_id, t.offset) for t in tokens)))
    engines = source.build_baseline_pipelines() if rivals else {source.name: source.pipeline}
    error = {}
    for name, engine in engines.items():
        kit.logger.info("Scoring %s.", name)
        encoded = _encode_tokens(engine, selected, tokens, skipped)
        usable = [token for token, frames in encoded if len(frames)]
        features = [frames for _, frames in encoded if len(frames)]
        groups = list(iter_cell_groups(usable, subsample=subsample, only=only))
        conditions = [only] if only else ["within", "across"]
        counts = {key: count_x_tokens(groups, across=key == "across") for key in conditions}
        if max(counts.values()) < MIN_X_TOKENS:
            raise CPCError(
                f"too few tokens for ABX: {max(counts.values())} of {len(usable)} can be X, and "
                f"{MIN_X_TOKENS} are required. X needs another token of its phone in its context, "
                "by a speaker who also has a different phone there"
            )
        rates = zip(("within", "across"), compute_abx_errors(groups, features), strict=True)
        scored = [rate if counts.get(key, 0) >= MIN_X_TOKENS else None for key, rate in rates]
        error[name] = ABXErrorRates(*scored)
        too_short = len(encoded) - len(usable)
        del encoded, features  # Free the frames before the next engine computes its own.
    metrics = {
        condition: {name: getattr(rates, condition) for name, rates in error.items()}
        for condition in ("within", "across")
    }
    options = {"tier": tier, "split": split, "layer": source.layer, "only": only}
    kit.save_scores(
        source.model, "abx", metrics, data=data, items=items, subsample=subsample, **options
    )
    return ABXResult(
        error=error,
        tokens=len(usable),
        too_short=too_short,
        speakers=len({token.speaker for token in usable}),
        subsampled=subsample,
        skipped=list(map(str, skipped.values())),
        layer=source.layer,
        x_tokens=counts,
        model=source.get_model_digest(),
    )


def _encode_tokens(
    engine: InferenceEngine, items: list[Item], tokens: list[Token], skipped: SkippedItems
) -> list[tuple[Token, Frames]]:
    """Return each token of `items` with a view of the normalized frames in its time range."""
    by_item = defaultdict(list)
    for token in tokens:
        by_item[token.item_id].append(token)
    items = [item for item in items if item.id in by_item]
    chunks = defaultdict(list)
    encoded = {}
    for item, chunk in kit.iter_feature_chunks(engine, items, skipped):
        chunks[item.id].append(normalize_frames(chunk.values))
        if chunk.is_last:
            frames = np.concatenate(chunks.pop(item.id))
            times = item.start + engine.get_times(len(frames))
            encoded[item.id] = _slice_token_frames(frames, times, by_item[item.id], engine.period)
    return [pair for item in items for pair in encoded.get(item.id, [])]


def _slice_token_frames(
    frames: Frames, times: NDArray[np.float64], tokens: list[Token], period: float
) -> list[tuple[Token, Frames]]:
    onsets, offsets = np.array([(token.onset, token.offset) for token in tokens]).T
    if offsets.max() > times[-1] + 2 * period + _MAX_OVERRUN_SECONDS:
        raise CPCError(
            f"the frames of {tokens[0].item_id} end at {times[-1]:.2f} s, but its tokens end at "
            f"{offsets.max():g} s: check `frame_rate`, and that `items` belongs to this data"
        )
    bounds = times.searchsorted([onsets - _EPSILON, offsets + _EPSILON]).T.tolist()
    return [(token, frames[a:b]) for token, (a, b) in zip(tokens, bounds, strict=True)]
