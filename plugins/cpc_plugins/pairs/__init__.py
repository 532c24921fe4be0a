"""The presets for pairs. Each tower's settings are under the name of its modality.

A modality that a preset does not list gets its default tower.
"""

from collections.abc import Callable
from typing import Any

from cpc.plugin import hookimpl

_BERT = "sentence-transformers/all-MiniLM-L6-v2"
_RESNET = "timm/resnet18.a1_in1k"
_SPEECH = {"augment": {"pitch": None, "warp": {"amount": 0.1}}}
"""A caption may describe the pitch, which the default speech preset learns to ignore."""

CLIP: dict[str, Any] = {
    "text": {
        "encoder": {"name": "sentence-transformer", "layers": 1},
        "context": {"name": "none"},
        "augment": {"token_drop": {"chance": 0.4}},
    },
    "image": {
        "input": {"size": 32},
        "encoder": {"patch": 32, "stem": 4},
        "context": {"name": "none"},
        "augment": {"patch_jitter": None, "colour_drop": None, "colour_change": None}
        | {"zoom": {"smallest": 0.15}, "flip": {}, "colour_jitter": {"strength": 0.2}},
    },
    "speech": _SPEECH,
    "objective": {"dropout": 0.4},
    "training": {"batch_size": 128, "learning_rate": 2e-3, "weight_decay": 0.5},
}

CDTOM: dict[str, Any] = {
    "text": {"from": _BERT},
    "speech": _SPEECH,
    "objective": {"projection": None, "shared": True},
    "training": {"batch_size": 64, "learning_rate": 1e-3, "weight_decay": 0.01, "warmup_steps": 20},
}

WCLIP: dict[str, Any] = {
    "text": {"from": _BERT, "frozen": True},
    "image": {"from": _RESNET, "frozen": True},
    "speech": _SPEECH,
    "objective": {"dropout": 0.5},
    "training": {"batch_size": 256, "learning_rate": 1e-3, "weight_decay": 0.1, "warmup_steps": 20},
}


@hookimpl
def register_presets(register: Callable[[str, str, object], None]) -> None:
    for name, preset in {"default": CLIP, "clip": CLIP, "cdtom": CDTOM, "wclip": WCLIP}.items():
        register("pairs", name, preset)
