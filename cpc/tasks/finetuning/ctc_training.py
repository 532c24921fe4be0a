"""CTC training of a recognizer, and its error rates on the test split."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self, get_args

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor
from torch.nn import functional as F

from cpc.data.corpus.discovery import find_corpus
from cpc.device import fork_seeded_rng
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.tasks.evaluation.splits import split_labeled_items
from cpc.tasks.finetuning import ctc_data
from cpc.tasks.finetuning.checkpoint import RESULTS_FILENAME
from cpc.tasks.finetuning.ctc_data import BatchEncoder, SymbolUnit, join_symbols, split_symbols
from cpc.tasks.finetuning.label_fractions import Annotation, sample_annotations
from cpc.tasks.finetuning.loop import Finetuner, cache_readable_items, compute_mean_and_scale
from cpc.tasks.finetuning.recognizer import BLANK_INDEX, CTCHead, Recognizer, transcribe_items
from cpc.utils.files import write_json
from cpc.utils.logging import logger
from cpc.utils.strings import format_count
from cpc.utils.tables import write_table

TRANSCRIPTS_FILENAME = "transcripts.csv"
_TRANSCRIPT_COLUMNS = "id", "source", "reference", "recognised", "error_rate"
_MAX_TOKENS = 1000
_STATISTICS_ITEMS = 32
"""The number of utterances on which the head's standardization is measured."""
_EPOCHS, _STEP_BOUNDS = 10, (300, 20_000)
_HEAD_LR, _HEAD_FINETUNING_LR = 2e-3, 5e-4
_TOWER_LR_MULTIPLIER = 0.5
"""Scales `Finetuner.base_learning_rate`."""


@dataclass(frozen=True)
class EditErrors:
    """The minimal edit operations that turn the references into the hypotheses."""

    rate: float
    """Edit operations per reference symbol. It can exceed 1."""
    substitutions: int
    deletions: int
    insertions: int
    length: int
    """The number of reference symbols."""

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]], unit: SymbolUnit) -> Self:
        """Sum the edit operations over `(reference, hypothesis)` pairs of texts."""
        edits, length = Counter[str](), 0
        for pair in pairs:
            reference, hypothesis = (split_symbols(text, unit) for text in pair)
            edits.update(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
            length += len(reference)
        rate = edits.total() / length
        return cls(rate, edits["replace"], edits["delete"], edits["insert"], length)

    def __str__(self) -> str:
        return (
            f"{self.rate:.1%} of {self.length:,} ({self.substitutions:,} substituted, "
            f"{self.deletions:,} deleted, {self.insertions:,} inserted)"
        )


@dataclass(frozen=True)
class RecognitionResult:
    """The result of `cpc.finetune` with `ctc`."""

    errors: dict[str, EditErrors]
    """The errors under the key `token`, or under the keys `character` and `word`."""
    frozen: bool
    tested: int
    split: str
    skipped: list[str]

    def __str__(self) -> str:
        mode = "Frozen" if self.frozen else "Fine-tuned"
        heading = f"{mode}, on {format_count(self.tested, 'test item')}. Split: {self.split}."
        rates = [f"{name.title()} error rate: {errors}" for name, errors in self.errors.items()]
        return "\n".join([heading, "", *rates])


def finetune_ctc(
    finetuner: Finetuner,
    data: str | Path,
    source: str | Path,
    directory: Path,
    unit: SymbolUnit,
    fraction: float,
) -> RecognitionResult:
    """Train a recognizer, score it on the test split, and save it with its results.

    Args:
        finetuner: Holds the model, which is modified in place.
        data: The corpus.
        source: The column or file that holds the transcripts.
        directory: The output directory.
        unit: The kind of symbol to recognize.
        fraction: The fraction of the training items to use.
    """
    modality, options = finetuner.model.config.input, finetuner.options
    if unit not in get_args(SymbolUnit.__value__):
        raise CPCError(f"`ctc={unit!r}` must be 'characters' or 'tokens'")
    if finetuner.model.build_engine(options.layer).modality.axes == 2:
        raise CPCError(f"`ctc` needs a time axis, but the modality {modality.name} has none")
    items = find_corpus(data, modality).items
    texts = ctc_data.read_transcripts(items, source)
    targets = {i: symbols for i in items if (symbols := split_symbols(texts.get(i.id, ""), unit))}
    if not targets:
        raise CPCError(f"every transcript in {source} is empty")
    skipped = {item.id: skip_item(item, "no transcript") for item in items if item not in targets}
    cache_readable_items(finetuner.model, list(targets), skipped)
    # All items get the same class, because the splits must not be stratified by transcript.
    split = split_labeled_items(list(targets), {item.id: "" for item in targets}, 0, skipped)
    train_ids = {item.id for item in split.train + split.valid}
    available = [Annotation(item, "") for item in targets if item.id in train_ids]
    sample, _ = sample_annotations(available, fraction, options.seed)
    train = {annotation.item: targets[annotation.item] for annotation in sample}
    recognizer = train_recognizer(finetuner, train, unit, skipped)

    if not (decoded := transcribe_items(recognizer, split.test, skipped)):
        raise make_no_usable_input_error("items in the test split")
    pairs = {item: (join_symbols(targets[item], unit), decoded[item].text) for item in decoded}
    errors = {unit.removesuffix("s"): EditErrors.from_pairs(pairs.values(), unit)}
    if unit == "characters":
        errors["word"] = EditErrors.from_pairs(pairs.values(), "tokens")
    skipped_lines = list(map(str, skipped.values()))
    result = RecognitionResult(errors, options.frozen, len(pairs), split.method, skipped_lines)
    rows = (
        [item.id, item.path, *pair, round(EditErrors.from_pairs([pair], unit).rate, 4)]
        for item, pair in pairs.items()
    )
    recognizer.save(directory)
    write_json(directory / RESULTS_FILENAME, asdict(result))
    write_table(directory / TRANSCRIPTS_FILENAME, _TRANSCRIPT_COLUMNS, rows)
    return result


def train_recognizer(
    finetuner: Finetuner,
    transcripts: Mapping[Item, list[str]],
    unit: SymbolUnit,
    skipped: dict[str, SkippedItem],
) -> Recognizer:
    """Train a CTC head on frozen features, and then, unless frozen, the tower together with it.

    The tower is modified in place. Items that cannot be used are added to `skipped`.
    """
    model, options = finetuner.model, finetuner.options
    tower, layer = model.network.tower, options.layer
    utterances, stride = ctc_data.select_utterances(model, transcripts, skipped)
    symbols = sorted({symbol for utterance in utterances for symbol in utterance.symbols})
    if unit == "tokens" and len(symbols) > _MAX_TOKENS:
        raise CPCError(
            f"the transcripts have {len(symbols):,} distinct tokens, but at most {_MAX_TOKENS:,} "
            "are supported: for words, pass `ctc='characters'`"
        )
    vocabulary = format_count(len(symbols), unit.removesuffix("s"))
    logger.info("Learning %s from %s.", vocabulary, format_count(len(utterances), "transcript"))
    index_by_symbol = {symbol: index for index, symbol in enumerate(symbols, 1)}
    with fork_seeded_rng(options.seed, model.device):
        head = CTCHead(tower.get_feature_dim(layer), len(symbols), stride).to(model.device)
    steps_per_epoch = math.ceil(sum(u.frame_count for u in utterances) / ctc_data.BATCH_FRAMES)
    steps = options.resolve_steps(_EPOCHS * steps_per_epoch, _STEP_BOUNDS)
    batches = ctc_data.iter_batches(utterances, options.seed)

    def compute_loss(encode: BatchEncoder, step: int) -> Tensor:
        batch = next(batches)
        logits = head(torch.cat([head.get_left_padding(len(batch)), encode(batch)], dim=1))
        targets = [index_by_symbol[symbol] for utterance in batch for symbol in utterance.symbols]
        return F.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1),
            torch.tensor(targets, device=model.device),
            torch.tensor([utterance.frame_count // stride for utterance in batch]),
            torch.tensor([len(utterance.symbols) for utterance in batch]),
            BLANK_INDEX,
            reduction="sum",
        ) / len(targets)

    with ctc_data.cache_features(model, layer, utterances) as encode:
        subset = utterances[:: math.ceil(len(utterances) / _STATISTICS_ITEMS)]
        head.mean, head.scale = compute_mean_and_scale(torch.cat([encode([u])[0] for u in subset]))
        finetuner.run_loop("Fitting", partial(compute_loss, encode), {head: _HEAD_LR}, steps)
    if not options.frozen:
        encode = partial(ctc_data.encode_online, finetuner)
        tower_lr = _TOWER_LR_MULTIPLIER * finetuner.base_learning_rate
        rates = {head: _HEAD_FINETUNING_LR, tower: tower_lr}
        finetuner.run_loop("Fine-tuning", partial(compute_loss, encode), rates, steps)
    return Recognizer(model, head.eval(), symbols, unit, layer)
