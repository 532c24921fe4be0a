"""Resolution of a run argument: a local directory, `pretrained:NAME` or `hf://OWNER/NAME`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import huggingface_hub

from cpc.data.cache.directory import get_cache_root
from cpc.errors import CPCError
from cpc.model.checkpoint import CONFIG_FILENAME, WEIGHTS_FILENAME
from cpc.registry import get_registry
from cpc.utils.files import atomic_write, hash_file, hash_json, read_json
from cpc.utils.logging import logger

HUB_PREFIX = "hf://"
PRETRAINED_PREFIX = "pretrained:"
PREPROCESSOR_FILENAMES = "preprocessor_config.json", "processor_config.json"
_MODEL_FILENAMES = CONFIG_FILENAME, WEIGHTS_FILENAME
_EXTERNAL_KIND = "external architecture"
_BACKBONE_KIND = "backbone"
_EXTERNAL_WEIGHT_PATTERNS = (
    *(WEIGHTS_FILENAME, "model-?????-of-?????.safetensors"),
    *("pytorch_model.bin", "pytorch_model-?????-of-?????.bin"),
)
"""The weight files of a transformers checkpoint. Only the first pattern that matches is used."""
_HUB_ID = re.compile(r"(?P<repository>\w[\w-]*/\w[\w.-]*)(?:@(?P<revision>.+))?", re.ASCII)


def is_model_reference(run: object) -> bool:
    """Return whether `run` names a registered or Hub model. A `Path` is always a local path."""
    return isinstance(run, str) and run.startswith((HUB_PREFIX, PRETRAINED_PREFIX))


def get_models_root() -> Path:
    """Return the cache directory for the results of models that have no run directory."""
    return get_cache_root().with_name("models")


def read_external_model_type(directory: Path) -> str | None:
    """Return the architecture of a transformers or timm checkpoint, or else None."""
    with suppress(OSError, CPCError, TypeError, KeyError):
        config = read_json(directory / CONFIG_FILENAME)
        return str(config["architecture" if "pretrained_cfg" in config else "model_type"])
    return None


def find_backbone_class(directory: Path) -> Any:
    """Return the `BackboneSettings` subclass for an external checkpoint, or None if it has none."""
    registry = get_registry()
    if read_external_model_type(directory) in registry.list_names(_EXTERNAL_KIND):
        return None
    config = read_json(directory / CONFIG_FILENAME)
    keys = (key for key in registry.list_names(_BACKBONE_KIND) if key in config)
    return next((registry.load_target(_BACKBONE_KIND, key) for key in keys), None)


def get_external_encoder_class(run: str, directory: Path) -> Any:
    """Return the `ExternalEncoder` subclass for a transformers checkpoint, or raise `CPCError`."""
    model_type = read_external_model_type(directory)
    if model_type not in (names := get_registry().list_names(_EXTERNAL_KIND)):
        backbones = ["a backbone"] if get_registry().list_names(_BACKBONE_KIND) else []
        supported = ", ".join([*backbones, *names]) or "none"
        raise CPCError(
            f"{run} is a {model_type!r} model, which cannot be opened (only {supported})"
        )
    return get_registry().load_target(_EXTERNAL_KIND, model_type)


def find_external_weights(directory: Path) -> list[Path]:
    """Return the weight files of a transformers checkpoint, which may be none."""
    matches = (sorted(directory.glob(pattern)) for pattern in _EXTERNAL_WEIGHT_PATTERNS)
    return next(filter(None, matches), [])


def resolve_run_directory(run: str | os.PathLike[str]) -> Path:
    """Return the local directory of `run`.

    A registered or Hub model is copied to the cache, because probes and reports are written beside
    a model's files, and neither an installed package nor the Hub's cache may be modified.
    A transformers checkpoint is not copied, since nothing is written beside it.

    Raises:
        CPCError: If the model is not registered, cannot be downloaded or is not a cpc model.
    """
    if not (isinstance(run, str) and is_model_reference(run)):
        return Path(run)
    if run.startswith(HUB_PREFIX):
        name, source = _download_snapshot(run)
    else:
        name = run.removeprefix(PRETRAINED_PREFIX)
        source = Path(get_registry().load_target("pretrained model", name))
    if read_external_model_type(source):
        return source
    if missing := [file for file in _MODEL_FILENAMES if not (source / file).is_file()]:
        raise CPCError(f"{run} is not a cpc model: it has no {missing[0]}")
    hashes = {filename: hash_file(source / filename) for filename in _MODEL_FILENAMES}
    directory = get_models_root() / name / hash_json(hashes)
    for filename, expected in hashes.items():
        if not (path := directory / filename).exists() or hash_file(path) != expected:
            with atomic_write(path) as file:
                file.write((source / filename).read_bytes())
    return directory


def _download_snapshot(run: str) -> tuple[str, Path]:
    """Download only the files that are loaded, and return the repository id and their directory."""
    if not (match := _HUB_ID.fullmatch(run.removeprefix(HUB_PREFIX))):
        raise CPCError(f"{run} is not of the form {HUB_PREFIX}OWNER/NAME[@REVISION]")
    repository = match["repository"]
    logger.info("Looking for %s on Hugging Face.", repository)

    def download_files(revision: str | None, *patterns: str) -> Path:
        try:
            options: dict[str, Any] = {"revision": revision, "allow_patterns": [*patterns]}
            return Path(huggingface_hub.snapshot_download(repository, max_workers=1, **options))
        except Exception as error:  # The errors of the Hub and its HTTP library share no base.
            reason = str(error).strip().partition("\n")[0]
            raise CPCError(f"cannot download {run}: {reason}") from error

    # The configuration shows whether the weights are usable. A snapshot is named after its commit.
    snapshot = download_files(match["revision"], CONFIG_FILENAME)
    if not read_external_model_type(snapshot):
        return repository, download_files(snapshot.name, WEIGHTS_FILENAME)
    if not find_backbone_class(snapshot):
        get_external_encoder_class(run, snapshot)
    for pattern in _EXTERNAL_WEIGHT_PATTERNS:
        if any(download_files(snapshot.name, pattern, *PREPROCESSOR_FILENAMES).glob(pattern)):
            break
    return repository, snapshot
