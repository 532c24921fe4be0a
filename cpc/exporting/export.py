"""`cpc.export`: validation of the options and the output path, and dispatch to an exporter."""

import os
from inspect import signature
from pathlib import Path

from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.model.model import Model, load
from cpc.registry import get_registry
from cpc.tasks.finetuning.checkpoint import find_head_name
from cpc.tasks.finetuning.classifier import Classifier
from cpc.tasks.finetuning.classify import load_finetuned
from cpc.tasks.finetuning.recognizer import Recognizer
from cpc.utils.files import (
    atomic_directory,
    validate_output_directory,
    validate_output_file,
    write_json,
)
from cpc.utils.logging import logger

PRODUCER = "exported by cpc-engine"
"""An exporter writes this near the start of its file, so that a later export may replace it."""
_MARKER_FILENAME = "export.json"
"""Identifies a directory as an export, so that a later export may replace it."""
_IS_ONNX_SUFFIX = {".onnx": True, ".pt": False, ".pth": False}


@rank_zero_only
def export(
    run: Classifier | Recognizer | Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "onnx",
    stream: bool = False,
    layer: str | None = None,
) -> Path:
    """Write a model for another runtime, and return the path of the output.

    Args:
        run: A model, or anything that `cpc.load` accepts. An ONNX graph of a `Classifier`, a
            `Recognizer` or their directory includes the head. A `Model` has no head.
        out: The file to write, or the directory for a format with several files. An existing one
            is replaced only if it is an earlier export.
        format: The name of a registered exporter.
        stream: For ONNX, export a graph for chunks, with its state as explicit inputs and outputs,
            instead of a graph for whole clips.
        layer: For ONNX, output the features of this layer, without any head. The default layer
            depends on the modality.

    Raises:
        CPCError: If the format does not support the model or an option, or `out` is unusable.
    """
    path = Path(out)
    exporter = get_registry().load_target("exporter", format)
    if _IS_ONNX_SUFFIX.get(path.suffix.lower()) == (format != "onnx"):
        formats = ", ".join(get_registry().list_names("exporter"))
        raise CPCError(f"the suffix of {path} contradicts `{format=}` (installed: {formats})")
    options: dict[str, object] = {
        name: value for name, value in (("stream", stream), ("layer", layer)) if value
    }
    try:
        signature(exporter).bind(run, path, **options)
    except TypeError:
        raise CPCError(f"`{format=}` does not support `{'` or `'.join(options)}`") from None
    if writes_directory := "directory" in signature(exporter).parameters:
        if path.suffix.lower() in (*_IS_ONNX_SUFFIX, ".safetensors", ".bin"):
            raise CPCError(f"`{format=}` writes a directory, so remove the suffix of {path}")
        validate_output_directory(path, _MARKER_FILENAME, PRODUCER)
    elif path.is_dir():
        raise CPCError(f"`out` must be a file, but {path} is a directory")
    else:
        validate_output_file(path, PRODUCER.encode())
    if isinstance(run, str | os.PathLike):
        run = load_finetuned(Path(run), "cpu") or load(run, "cpu")
    model = run if isinstance(run, Model) else run.model
    if not isinstance(run, Model) and not layer and "classifier" in signature(exporter).parameters:
        options["classifier"] = run
    elif not layer and model.folder and find_head_name(model.folder):
        logger.warning("The export has only the features of %s, without its head.", model.folder)
    if not (modality := model.config.input).exportable:
        raise CPCError(f"a {modality.name} model cannot be exported without its preprocessing")
    if not writes_directory:
        exporter(model, path, **options)
        return path
    with atomic_directory(path, _MARKER_FILENAME, PRODUCER) as staging:
        exporter(model, staging, **options)
        write_json(staging / _MARKER_FILENAME, {"format": PRODUCER})
    return path
