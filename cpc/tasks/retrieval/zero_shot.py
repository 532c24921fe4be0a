"""Zero-shot classification: the similarity of each item to the embeddings of the class names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor
from torch.nn import functional as F

from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import Data
from cpc.errors import CPCError
from cpc.inference.pooling import Pooling
from cpc.modality.items import Text
from cpc.model.model import Model
from cpc.objectives.clip import CLIPObjective
from cpc.tasks.retrieval.embeddings import ItemEmbeddings
from cpc.tasks.retrieval.towers import find_text_tower, select_tower_and_corpus


@dataclass(frozen=True)
class ZeroShotPredictions:
    """The embedded items, and their class probabilities with shape `(items, classes)`."""

    vectors: ItemEmbeddings
    probabilities: Tensor


def classify_zero_shot(
    model: Model,
    data: Data,
    classes: Sequence[str],
    templates: Sequence[str],
    sample_rate: float | None,
) -> ZeroShotPredictions:
    """Classify `data` with a two-tower model and no labeled examples.

    Each template is a prompt with the placeholder `{}` or `{class}`. A class's embedding is the
    normalized mean of the embeddings of its prompts.

    Raises:
        CPCError: If no tower accepts `Text`, a template has no placeholder, or the classes are not
            at least two names with distinct embeddings.
    """
    text_tower = find_text_tower(model)
    if len(model.towers()) < 2 or text_tower is None:
        raise CPCError("`classes` needs a two-tower model with a tower that accepts cpc.Text")
    if len({name.casefold() for name in classes if name.strip()}) < max(2, len(classes)):
        raise CPCError(f"`classes` must be two or more distinct names, not {list(classes)}")
    patterns = [template.replace("{class}", "{}") for template in templates or ["{}"]]
    if invalid := [pattern for pattern in patterns if "{}" not in pattern]:
        raise CPCError(f"the template {invalid[0]!r} needs the placeholder {{}} for the class")
    prompts = [Text(pattern.replace("{}", name)) for name in classes for pattern in patterns]
    embedded = embed_data(text_tower, prompts)
    if embedded.skipped:
        raise CPCError(f"a name in `classes` cannot be read: {embedded.skipped[0].reason}")
    centers = F.normalize(F.normalize(embedded.matrix).unflatten(0, (len(classes), -1)).mean(1))
    if len(centers.unique(dim=0)) < len(classes):
        raise CPCError("two `classes` have equal embeddings: the vocabulary may lack their script")
    vectors = embed_data(*select_tower_and_corpus(model, data, None, text_tower, sample_rate))
    scale = cast(CLIPObjective, model.network.objective).logit_scale
    logits = scale * F.normalize(vectors.matrix) @ centers.T
    return ZeroShotPredictions(vectors, logits.softmax(1))


def embed_data(tower: Model, data: Data) -> ItemEmbeddings:
    """Embed every item of `data` with the tower's default layer and pooling, without the cache."""
    items = find_corpus(data, tower.config.input).items
    return ItemEmbeddings(Pooling.from_options(tower.build_engine(), "default"), items)
