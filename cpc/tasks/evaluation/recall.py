"""`cpc.recall`: retrieval recall at k between the two columns of held-out pairs."""

import math
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from cpc.data.pairs import get_content_key, open_pair_manifest, read_pair_items, select_pair_columns
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.inference.pooling import Pooling
from cpc.modality.items import Item
from cpc.model.model import Model, as_model
from cpc.tasks.evaluation.results import TRAINED, EvaluationResult, format_skipped_note
from cpc.tasks.evaluation.scores import save_scores
from cpc.tasks.evaluation.splits import split_train_eval
from cpc.tasks.retrieval.cosine_index import CosineIndex
from cpc.tasks.retrieval.embeddings import ItemEmbeddings
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import hash_file
from cpc.utils.strings import format_count

RECALL_RANKS = (1, 5, 10)


@dataclass(frozen=True)
class RecallResult(EvaluationResult):
    """The result of `cpc.recall`."""

    recall: dict[str, dict[int, float]]
    """Recall from 0 to 1, by query column and then by rank."""
    chance: dict[str, dict[int, float]]
    """The expected recall of a random ranking, with the same keys."""
    pairs: int
    split: str | None
    data: str
    model: str

    def format_heading(self) -> str:
        split = f"of the {self.split} split" if self.split else "with no split"
        return f"Recall among {format_count(self.pairs, 'pair')} {split}."

    def format_rows(self) -> list[tuple[str, str, str]]:
        rows = [("Query", "Recall", "Chance")]
        for query, target in zip(self.recall, reversed(self.recall), strict=True):
            for rank in RECALL_RANKS:
                score, chance = self.recall[query][rank], self.chance[query][rank]
                rows.append((f"{query} to {target}, at {rank}", f"{score:.1%}", f"{chance:.1%}"))
        return rows

    def format_findings(self) -> list[str]:
        warning = "No pairs are held out, so the model may have learned from these."
        return ([warning] if self.split in (None, "train") else []) + format_skipped_note(
            self.skipped
        )


@with_data_options
@rank_zero_only
def recall(
    run: Model | str | os.PathLike[str], data: str | Path, **data_options: Unpack[DataOptions]
) -> RecallResult:
    """Measure how often one member of a pair retrieves the other, in both directions.

    Cells with identical content count once, and any partner of a query is a hit.

    Args:
        run: A model of pairs, or its run directory.
        data: A manifest. Its test split is scored, or else its validation split, or else all rows.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        Recall at ranks 1, 5 and 10 for each query column, with the chance level.

    Raises:
        CPCError: If the model has one tower, or no pair can be encoded.
    """
    model = as_model(run)
    if len(towers := model.towers()) != 2:
        raise CPCError("recall needs a model of pairs: for this model, pass `labels` or `trials`")
    table = open_pair_manifest(data, model.columns)
    select_pair_columns(table, model.columns)
    columns = read_pair_items(table.path, [tower.config.input for tower in towers])
    test_ids = {item.id for item in split_train_eval(columns[0])[1]}
    pairs = [pair for pair in zip(*columns, strict=True) if pair[0].id in test_ids]
    first, first_rows = _embed_column(towers[0], [pair[0] for pair in pairs])
    second, second_rows = _embed_column(towers[1], [pair[1] for pair in pairs])
    links = torch.tensor(
        [rows for rows in zip(first_rows, second_rows, strict=True) if -1 not in rows]
    )
    if not len(links):
        raise make_no_usable_input_error(f"pairs in {data}")
    forward = _compute_recall(first.matrix, second.matrix, links)
    backward = _compute_recall(second.matrix, first.matrix, links.flip(1))
    metrics = {
        f"{column} at {rank}": {TRAINED: scores[rank], "chance": chance[rank]}
        for column, (scores, chance) in zip(model.columns, (forward, backward), strict=True)
        for rank in RECALL_RANKS
    }
    save_scores(model, "recall", metrics, data=data)
    return RecallResult(
        recall=dict(zip(model.columns, (forward[0], backward[0]), strict=True)),
        chance=dict(zip(model.columns, (forward[1], backward[1]), strict=True)),
        pairs=len(links),
        split=pairs[0][0].split,
        skipped=list(map(str, [*first.skipped, *second.skipped])),
        data=os.path.abspath(data),
        model=model.digest(),
    )


def _embed_column(tower: Model, items: Sequence[Item]) -> tuple[ItemEmbeddings, list[int]]:
    """Embed each distinct content once. Also return each item's row, or -1 if it was skipped."""
    cached_hash_file = cache(hash_file)

    def get_key(item: Item) -> Hashable:
        with suppress(OSError):
            return get_content_key(item, lambda: item.hash_contents(cached_hash_file))
        return item.id

    keys = [*map(get_key, items)]
    item_by_key = dict(zip(keys, items, strict=True))
    pooling = Pooling.from_options(tower.build_engine(), "default")
    embeddings = ItemEmbeddings(pooling, [*item_by_key.values()])
    row_by_id = {item.id: row for row, item in enumerate(embeddings.items)}
    return embeddings, [row_by_id.get(item_by_key[key].id, -1) for key in keys]


def _compute_recall(
    queries: Tensor, candidates: Tensor, links: Tensor
) -> tuple[dict[int, float], dict[int, float]]:
    """Return the recall and the chance level at each of `RECALL_RANKS`.

    `links` has shape `(pairs, 2)`. Each row holds the index of a query and that of its partner.
    """
    query_rows, partner_counts = links.unique(dim=0)[:, 0].unique(return_counts=True)
    index = CosineIndex(candidates.clone(), raw=True)
    nearest = index.find_nearest(queries[query_rows], max(RECALL_RANKS))[1]
    n = len(candidates)
    is_hit = torch.isin(query_rows[:, None] * n + nearest, links[:, 0] * n + links[:, 1])
    scores, chance = {}, {}
    for rank in RECALL_RANKS:
        scores[rank] = is_hit[:, :rank].any(1).double().mean().item()
        k = min(rank, n)
        misses = [math.comb(n - count, k) / math.comb(n, k) for count in partner_counts.tolist()]
        chance[rank] = 1 - sum(misses) / len(misses)
    return scores, chance
