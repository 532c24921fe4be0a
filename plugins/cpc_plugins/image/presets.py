"""The configurations of CPC v1 and v2 from the papers. Other settings keep their defaults."""

from typing import Any

_PLAIN_SCORES = {"negatives": None, "plain": True}
_TRAINING = {"batch_size": 16, "weight_decay": 0, "default_steps": 100_000}

V1: dict[str, Any] = {
    "input": {"size": 256},
    "encoder": {"size": "resnet-101", "patch": 64, "stride": 32, "stem": 4},
    "context": {"name": "gated", "directions": 1, "width": 256, "layers": 5},
    "objective": {**_PLAIN_SCORES, "steps": 5, "projection": 1024},
    "augment": {
        "patch_jitter": {"amount": 0.03},
        "colour_drop": {"chance": 1},
        "colour_change": None,
    },
    "training": {**_TRAINING, "learning_rate": 2e-4},
}

V2: dict[str, Any] = {
    "input": {"size": 256},
    "encoder": {"size": "resnet-161", "patch": 80, "stride": 36, "stem": 4},
    "context": {"name": "rows", "width": 4096, "layers": 5},
    "objective": {**_PLAIN_SCORES, "steps": 3},
    "augment": {"patch_jitter": {"shear": 0.2}, "flip": {}, "colour_drop": {"chance": 0.8}},
    "training": {**_TRAINING, "learning_rate": 4e-4},
}
