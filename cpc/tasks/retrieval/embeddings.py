"""One embedding per item, either encoded or read from the vector cache."""

import uuid
from collections.abc import Iterator, Sequence
from itertools import batched, compress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cpc.data.cache.builder import hash_modality
from cpc.data.cache.directory import CacheDirectory, Lease
from cpc.errors import CPCError, ReadError, make_no_usable_input_error
from cpc.inference.pooling import Pooling, iter_feature_chunks
from cpc.modality.items import Item, SkippedItem, order_skipped_items, skip_item
from cpc.model.checkpoint import save_tensors, verify_checksum
from cpc.utils.files import hash_json
from cpc.utils.logging import logger
from cpc.utils.strings import format_count
from cpc.utils.text_files import get_encoding

MAX_ELEMENT_COUNT = 2_000_000_000
"""Maximum number of elements in the embedding matrix, which is 8 GB."""
_ITEMS_PER_CACHE_FILE = 8192


class ItemEmbeddings:
    """The embeddings of the usable items, in input order.

    Args:
        pooling: A pooling that gives one row per item.
        items: The items to embed.
        model_key: Identifies the model and the layer. If it is set, the embeddings of items on
            disk are read from and written to the cache.

    Attributes:
        items: The items that could be embedded.
        matrix: Their embeddings, with shape `(len(items), width)`.
        skipped: The other items, each with its reason.

    Raises:
        CPCError: If no item is usable, or the matrix would exceed `MAX_ELEMENT_COUNT`.
    """

    def __init__(self, pooling: Pooling, items: Sequence[Item], model_key: str = "") -> None:
        self._pooling = pooling
        self._inputs = items
        self._is_embedded = np.zeros(len(items), bool)
        self._skipped_by_id: dict[str, SkippedItem] = {}
        self.matrix = torch.zeros(0, 0)
        if model_key:
            self._embed_with_cache(model_key)
        for _ in self._encode_remaining():
            pass
        self.skipped = order_skipped_items(self._skipped_by_id, items)
        self.items = list(compress(items, self._is_embedded))
        if not self.items:
            raise make_no_usable_input_error("items", self.skipped[0])
        if self.skipped:
            self.matrix = self.matrix[torch.from_numpy(self._is_embedded)]

    def _embed_with_cache(self, model_key: str) -> None:
        modality = self._pooling.engine.modality
        cache_key = hash_json(
            model_key, hash_modality(modality), self._pooling.name, get_encoding()
        )
        cache = CacheDirectory.for_modality("vectors", cache_key)
        keys = self._compute_keys()
        lease = Lease(cache, temporary=modality.source_hash is None)
        key_array = np.array([*keys.values()], "S32")
        order = key_array.argsort()
        indices = np.fromiter(keys, np.int64)[order]
        for path in cache.iter_files() if keys else []:
            if not path.name.startswith("."):
                self._load_cache_file(path, key_array[order], indices)
        if new_count := len(keys) - self._is_embedded.sum():
            logger.info("Encoding %s, to be cached for searches.", format_count(new_count, "item"))
        encoded = (index for index in self._encode_remaining() if index in keys)
        for group in batched(encoded, _ITEMS_PER_CACHE_FILE, strict=False):
            packed = torch.tensor(np.array([keys[index] for index in group], "S32").view(np.uint8))
            name = uuid.uuid4().hex
            tensors = {"keys": packed, "rows": self.matrix[[*group]]}
            save_tensors(cache.path / name[:2] / name, tensors)
        del lease

    def _compute_keys(self) -> dict[int, str]:
        """Return the cache key of each item on disk, by index."""
        keys = {}
        for index, item in enumerate(self._inputs):
            try:
                if item.on_disk:
                    keys[index] = hash_json(item.get_fingerprint())
            except ReadError as error:
                self._skipped_by_id[item.id] = skip_item(item, error)
        return keys

    def _load_cache_file(self, path: Path, keys: np.ndarray, indices: np.ndarray) -> None:
        """Copy the cached rows of the sorted `keys`, which may repeat, to the rows `indices`."""
        try:
            with safe_open(path, "pt") as file:
                cached_keys = file.get_tensor("keys").numpy().view("S32")
                starts = keys.searchsorted(cached_keys)
                match_counts = keys.searchsorted(cached_keys, "right") - starts
                if len(rows := np.repeat(np.arange(len(cached_keys)), match_counts)):
                    positions = starts[rows] + np.arange(len(rows)) - rows.searchsorted(rows)
                    tensors = {name: file.get_tensor(name) for name in ("keys", "rows")}
                    verify_checksum(tensors, file.metadata())
                    self._set_rows(indices[positions], tensors["rows"][rows])
        except SafetensorError:
            logger.warning("%s in the cache is damaged, so its items are encoded again.", path)
            path.unlink(missing_ok=True)

    def _encode_remaining(self) -> Iterator[int]:
        """Encode the items that have no embedding yet, and yield the index of each."""
        indices = np.flatnonzero(~self._is_embedded).tolist()
        items = [self._inputs[index] for index in indices]
        for _, chunk in iter_feature_chunks(self._pooling, items, self._skipped_by_id):
            self._set_rows(np.array([indices[chunk.index]]), torch.from_numpy(chunk.values))
            yield indices[chunk.index]

    def _set_rows(self, indices: np.ndarray, rows: Tensor) -> None:
        if not len(self.matrix):
            if len(self._inputs) * rows.shape[1] > MAX_ELEMENT_COUNT:
                raise CPCError(
                    f"{len(self._inputs):,} vectors of width {rows.shape[1]:,} exceed the limit of "
                    f"{MAX_ELEMENT_COUNT:,} values: pass `pool='mean'`, or fewer items"
                )
            self.matrix = torch.empty(len(self._inputs), rows.shape[1])
        self.matrix[indices] = rows
        self._is_embedded[indices] = True
