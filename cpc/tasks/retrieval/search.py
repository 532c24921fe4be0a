"""`cpc.search` and `cpc.SearchIndex`: nearest-neighbor search within or across modalities."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import PATH_COLUMN, Data
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.inference.pooling import Pooling
from cpc.modality.items import SkippedItem
from cpc.model.model import Layer, Model, as_model
from cpc.tasks.retrieval.cosine_index import CosineIndex
from cpc.tasks.retrieval.embeddings import ItemEmbeddings
from cpc.tasks.retrieval.towers import find_query_tower, parse_query, select_tower_and_corpus
from cpc.utils.data_options import (
    DataOptions,
    get_data_options,
    use_data_options,
    with_data_options,
)
from cpc.utils.files import validate_output_file
from cpc.utils.logging import logger
from cpc.utils.strings import format_count
from cpc.utils.tables import MATCH_COLUMNS, has_column, write_table

_MIN_RECOMMENDED_ITEMS = 10


@dataclass(frozen=True)
class Match:
    """One neighbor of one query item. The fields are the columns of the output table."""

    query: str
    rank: int
    similarity: float
    """The cosine similarity, which is at most 1."""
    id: str
    source: str
    text: str
    """The item's content, if the item is a table cell."""


@dataclass(frozen=True)
class Matches:
    """The result of a search."""

    matches: list[Match]
    """The neighbors of each query item in turn, nearest first."""
    skipped: list[SkippedItem]
    """The items of the data and of the query that could not be encoded."""

    def iter_rows(self) -> Iterator[list[object]]:
        """Yield the rows of the output table."""
        return ([*vars(match).values()] for match in self.matches)


class SearchIndex:
    """An in-memory index with one embedding per item. The embeddings of files are cached on disk.

    Args:
        run: A model, or anything that `cpc.load` accepts.
        data: The items to search.
        tower: For a two-tower model, the manifest column whose tower encodes `data`. The default
            is the tower that finds the most items.
        layer: One of the model's `layers`, or `"all"`. The default depends on the model.
        pool: A pooling that gives one vector per item.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Raises:
        CPCError: If an option is invalid, or no item of `data` is usable.
    """

    @with_data_options
    def __init__(
        self,
        run: Model | str | os.PathLike[str],
        data: Data,
        *,
        tower: str | None = None,
        layer: Layer = None,
        pool: str = "default",
        **data_options: Unpack[DataOptions],
    ) -> None:
        self._data_options = get_data_options()
        self.model = as_model(run)
        self._layer, self._pool = layer, pool
        self.tower, corpus = select_tower_and_corpus(self.model, data, tower)
        model_key = f"{self.tower.digest()} {self.tower.resolve_layer(layer)}"
        embeddings = ItemEmbeddings(self._build_pooling(self.tower), corpus.items, model_key)
        self.items, self.skipped = embeddings.items, embeddings.skipped
        if len(self.items) < _MIN_RECOMMENDED_ITEMS and not self.tower.config.joint:
            logger.warning(
                "Similarities are relative to the data, and are unreliable among %s. To search "
                "within a recording, list its segments in a manifest.",
                format_count(len(self.items), "item"),
            )
        self.cosine_index = CosineIndex(embeddings.matrix, raw=self.tower.config.joint is not None)

    def search(self, query: Data, top: int = 10, *, sample_rate: float | None = None) -> Matches:
        """Return the `top` nearest items for each item of `query`.

        Args:
            query: A file, a directory, an array, or a string for a tower that accepts `cpc.Text`.
            top: The maximum number of matches per query item.
            sample_rate: The rate of an array, in samples per second.
        """
        validate_top(top)
        query = parse_query(self.model, query)
        tower = find_query_tower(self.model, query) or self.tower
        if tower is not self.tower and (self._layer, self._pool) != (None, "default"):
            raise CPCError("a search across two towers needs the default `layer` and `pool`")
        with use_data_options(**self._select_query_options(query)):
            query_items = find_corpus(query, tower.config.input, sample_rate).items
            queries = ItemEmbeddings(self._build_pooling(tower), query_items)
        cosines, rows = (x.tolist() for x in self.cosine_index.find_nearest(queries.matrix, top))
        matches = []
        for index, query_item in enumerate(queries.items):
            name = query_item.text or query_item.id
            for rank, (cosine, row) in enumerate(zip(cosines[index], rows[index], strict=True), 1):
                item = self.items[row]
                matches += [Match(name, rank, round(cosine, 4), item.id, str(item.path), item.text)]
        return Matches(matches, self.skipped + queries.skipped)

    def _select_query_options(self, query: Data) -> DataOptions:
        """Return the data's options that apply to `query`, which may be laid out differently."""
        options = self._data_options | DataOptions(name_pattern="")
        column = options.get("path_column") or PATH_COLUMN
        is_manifest = isinstance(query, str | os.PathLike) and has_column(Path(query), column)
        return options if is_manifest else options | DataOptions(path_column="", root="")

    def _build_pooling(self, tower: Model) -> Pooling:
        pooling = Pooling.from_options(tower.build_engine(self._layer), self._pool)
        if not pooling.per_item:
            raise CPCError(f"`pool={self._pool!r}` must give one vector per item, as mean does")
        return pooling


@with_data_options
@rank_zero_only
def search(
    run: Model | str | os.PathLike[str],
    data: Data,
    query: Data,
    out: str | Path | None = None,
    *,
    top: int = 10,
    tower: str | None = None,
    layer: Layer = None,
    pool: str = "default",
    **data_options: Unpack[DataOptions],
) -> Matches:
    """Return the `top` items of `data` that are nearest to each item of `query`.

    If `out` is set, the matches are also written to that CSV file. The other arguments are those
    of `SearchIndex` and its `search` method. For many queries, create one `SearchIndex` instead.
    """
    validate_top(top)
    model = as_model(run)
    query = parse_query(model, query)
    if out is not None:
        validate_output_file(Path(out), ",".join(MATCH_COLUMNS).encode())
    query_tower = None if tower else find_query_tower(model, query)
    if query_tower and query_tower.config.joint:
        data_tower, data = select_tower_and_corpus(model, data, None, query_tower)
        (tower,) = data_tower.columns
    result = SearchIndex(model, data, tower=tower, layer=layer, pool=pool).search(query, top)
    if out is not None:
        write_table(Path(out), MATCH_COLUMNS, result.iter_rows())
    return result


def validate_top(top: int) -> None:
    """Raise `CPCError` unless `top`, a number of results, is at least 1."""
    if top < 1:
        raise CPCError(f"`{top=}` must be at least 1")
