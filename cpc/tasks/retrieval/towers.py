"""Selection of the tower that encodes a query, and of the tower that encodes the data."""

import os
import re
from contextlib import suppress
from pathlib import Path

from cpc.data.corpus.discovery import Corpus, find_corpus
from cpc.data.corpus.items import Data
from cpc.errors import CPCError
from cpc.modality.base import is_accepted_file
from cpc.modality.items import Text
from cpc.model.model import Model
from cpc.utils.logging import logger, suppress_info_logs

_PATH_PATTERN = re.compile(r"\.[a-z][a-z0-9]{1,5}$|^\S*/\S*$|^[./]|/$", re.IGNORECASE)


def find_text_tower(model: Model) -> Model | None:
    """Return the last tower that accepts `Text`, since captions and topics are second columns."""
    return next((t for t in reversed(model.towers()) if t.config.input.accepts_text), None)


def parse_query(model: Model, query: Data) -> Data:
    """Wrap a string in `Text` if a tower accepts that, and it neither is nor resembles a path.

    Raises:
        CPCError: If `query` is read as a path that does not exist.
    """
    if not isinstance(query, str | os.PathLike) or os.path.isfile(query):
        return query
    if isinstance(query, str) and find_text_tower(model) and not _PATH_PATTERN.search(query):
        return Text(query)
    if not os.path.exists(query):
        raise CPCError(f"`query` {query} does not exist")
    return query


def find_query_tower(model: Model, query: Data) -> Model | None:
    """Return the tower for the type or file of `query`, or None if neither identifies one."""
    if isinstance(query, Text):
        if tower := find_text_tower(model):
            return tower
        raise CPCError(f"`query` is a cpc.Text, but no tower of {model.folder} accepts one")
    towers = reversed(model.towers()) if isinstance(query, str | os.PathLike) else ()
    return next((t for t in towers if is_accepted_file(t.config.input, Path(query))), None)


def select_tower_and_corpus(
    model: Model,
    data: Data,
    column: str | None,
    query_tower: Model | None = None,
    sample_rate: float | None = None,
) -> tuple[Model, Corpus]:
    """Return the tower that encodes `data`, and the corpus that it finds there.

    This is the tower of `column`, or else the tower that finds the most items of its modality.
    A tie is decided against `query_tower`.
    """
    if column or len(model.towers()) == 1:
        tower = model.tower(column)
        return tower, find_corpus(data, tower.config.input, sample_rate)
    corpora: dict[Model, Corpus] = {}
    for tower in model.towers():
        with suppress_info_logs(), suppress(CPCError):
            corpora[tower] = find_corpus(data, tower.config.input, sample_rate)
    counts = {tower: _count_matching_items(tower, corpus) for tower, corpus in corpora.items()}
    tower = max(model.towers(), key=lambda t: (counts.get(t, 0), t is not query_tower))
    logger.info("Reading the data with the tower of the column %s.", *tower.columns)
    # If this tower found no corpus, listing `data` again raises the reason.
    return tower, find_corpus(corpora.get(tower, data), tower.config.input, sample_rate)


def _count_matching_items(tower: Model, corpus: Corpus) -> int:
    modality = tower.config.input
    return sum(
        modality.accepts_text == isinstance(item.memory.data, Text)
        if item.memory
        else is_accepted_file(modality, item.path)
        for item in corpus.items
    )
