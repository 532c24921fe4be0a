"""The checkpoint of a fine-tuned model: the model's files, `NAME.safetensors` and `NAME.json`."""

from pathlib import Path
from typing import Literal, TypedDict

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from cpc.errors import CPCError
from cpc.model.checkpoint import load_tensors, save_model, save_tensors
from cpc.model.model import Model
from cpc.utils.files import read_json, write_json

CLASSIFIER, RECOGNIZER = "classifier", "recogniser"
"""The values of `NAME`, which are part of the saved format."""
RESULTS_FILENAME = "results.json"
_CLASS_NAMES = {CLASSIFIER: "Classifier", RECOGNIZER: "Recognizer"}


class _Header(TypedDict):
    format: str
    format_version: Literal[1, 2]


def save_checkpoint(
    directory: Path, name: str, model: Model, head: dict[str, Tensor], **metadata: object
) -> None:
    """Write `model`, the state dict `head` and the head's `metadata` to `directory`.

    The format version is 1, unless `metadata` has a `format_version`.
    """
    save_model(directory, model.config, model.network)
    save_tensors(directory / f"{name}.safetensors", head)
    header = {"format": f"cpc-{name}", "format_version": 1}
    write_json(directory / f"{name}.json", header | metadata)


def find_head_name(directory: Path) -> str | None:
    """Return the `NAME` of the head in `directory`, or None if it has none."""
    return next((name for name in _CLASS_NAMES if (directory / f"{name}.json").is_file()), None)


def load_head[T](directory: Path, name: str, schema: type[T]) -> tuple[dict[str, Tensor], T]:
    """Return the head's state dict, and its metadata as an instance of `schema`.

    Raises:
        CPCError: If the head is missing, its metadata has another format or version or does not
            match `schema`, or it has NaN or infinite weights.
    """
    if (saved_name := find_head_name(directory)) != name:
        hint = "train one with cpc finetune"
        if saved_name:
            hint = f"open it with cpc.{_CLASS_NAMES[saved_name]}.load"
        raise CPCError(f"{directory} holds no {_CLASS_NAMES[name].lower()}: {hint}")
    metadata = read_json(path := directory / f"{name}.json")
    try:
        header = TypeAdapter(_Header).validate_python(metadata)
        fields = TypeAdapter(schema).validate_python(metadata)
    except ValidationError:
        header = None
    if not header or header["format"] != f"cpc-{name}":
        raise CPCError(f"{path} is damaged, or needs a later version of cpc")
    tensors = load_tensors(path := path.with_suffix(".safetensors"))
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CPCError(f"{path} is damaged: it holds NaN or infinite weights")
    return tensors, fields
