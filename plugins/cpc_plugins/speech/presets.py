"""Speech presets. A setting that a preset omits has its component's default value."""

from typing import Any

_PLAIN: dict[str, Any] = {
    "frontend": {"name": "log-mel"},
    "encoder": {"width": 256, "kernels": (4, 1, 1), "strides": (1, 1, 1)},
    "context": {"width": 256, "with_latents": True},
    "frames": {"look_ahead": 0.05},
    "objective": {"steps": 3, "projection": 64, "negatives_from": "sequence", "dropout": 0.1},
    "augment": {"warp": {}, "gain": {}, "low_pass": {}},
    "training": {"batch_size": 8, "learning_rate": 2e-3, "weight_decay": 0.1},
}

DEFAULT: dict[str, Any] = _PLAIN | {
    "objective": _PLAIN["objective"] | {"name": "clustered-cpc"},
    "augment": {"pitch": {}, **_PLAIN["augment"], "warp": {"amount": 0.15}},
    "training": _PLAIN["training"] | {"optimizer": "muon", "learning_rate": 5e-3},
    "gpu": {"training.batch_size": 32},
    "previous": {"objective.name": "cpc", "augment.pitch": None, "augment.warp.amount": 0.1}
    | {"training.optimizer": "adamw", "training.learning_rate": 2e-3},
}

# The voice is what stays constant over 0.3 s and differs from the negatives, in other windows.
SPEAKER: dict[str, Any] = _PLAIN | {
    "context": {"width": 256},
    "objective": {"steps": 2, "skip": 24, "projection": 64}
    | {"negatives_from": "batch", "without_own": True},
    "augment": {},
}

LARGE: dict[str, Any] = _PLAIN | {
    "encoder": _PLAIN["encoder"] | {"width": 512},
    "context": _PLAIN["context"] | {"width": 512, "layers": 2},
    "objective": _PLAIN["objective"] | {"projection": 128, "negatives": 256},
    "augment": _PLAIN["augment"] | {"time_warp": {}, "noise": {}, "reverb": {}, "band_reject": {}},
    "training": {"batch_size": 64, "window": 256, "learning_rate": 1e-3, "weight_decay": 0.05}
    | {"warmup_steps": 1000, "default_steps": 100_000},
}

# The features are as wide as the targets, so they are the student's estimate of the teacher's.
DISTILL: dict[str, Any] = {
    "frontend": {"name": "log-mel"},
    "encoder": {"width": 256, "kernels": (4, 3, 3, 1), "strides": (2, 1, 1, 1)},
    "context": {"width": 256, "layers": 2, "with_latents": True, "mlp": (512, 128)},
    "frames": {"look_ahead": 0.1},
    "objective": {"name": "distill", "centering": 2, "steps": 1, "projection": 32, "negatives": 32},
    "augment": {"noise": {"chance": 0.25}, "reverb": {"chance": 0.2, "frames": 60}}
    | _PLAIN["augment"],
    "training": {"batch_size": 24, "window": 96, "optimizer": "muon", "learning_rate": 4e-3}
    | {"weight_decay": 0.1, "warmup_steps": 40, "decay": 0.6},
}

_WAVEFORM = {"kernels": (10, 8, 4, 4, 4), "strides": (5, 4, 2, 2, 2), "zero_padding": True}
# These encoders read 465 samples at a hop of 160, so their first two targets overlap the context.
_TWELVE_STEPS = {"steps": 12, "overlap": True, "negatives": 128}

REFERENCE: dict[str, Any] = {
    "encoder": {"width": 256, **_WAVEFORM},
    "context": {"width": 256},
    "objective": {**_TWELVE_STEPS, "negatives_from": "batch"},
    "training": {"batch_size": 8, "window": 128, "learning_rate": 2e-4},
}

# Both sources use Adam's default betas at a constant rate, and draw negatives within a GPU's batch.
_CONSTANT_ADAM = REFERENCE["training"] | {"beta2": 0.999, "warmup_steps": 0, "decay": 0.0}
_PREVIOUS: dict[str, Any] = {"objective.pool_size": None, "objective.scale_exponent": 0.5}
_PREVIOUS |= {"training.beta2": 0.98, "training.warmup_steps": 100, "training.decay": 0.3}

PAPER: dict[str, Any] = REFERENCE | {
    "encoder": {"width": 512, **_WAVEFORM},
    "objective": REFERENCE["objective"] | {"pool_size": 8, "scale_exponent": 0.0},
    "training": _CONSTANT_ADAM | {"batch_size": 64},
    "previous": _PREVIOUS,
}

MODIFIED: dict[str, Any] = REFERENCE | {
    "context": {"name": "lstm", "width": 256},
    "objective": {
        **_TWELVE_STEPS,
        "full_horizon": True,
        "negatives_from": "group",
        "pool_size": 8,
        "independent_negatives": True,
        "scale_exponent": 1.0,
        "predictor": {"name": "transformer", "window": 116, "norm": "post", "dropout": 0.1}
        | {"positions": "keys", "attention_bias": False},
    },
    "training": _CONSTANT_ADAM,
    "previous": {
        **_PREVIOUS,
        "objective.full_horizon": False,
        "objective.independent_negatives": False,
        "objective.predictor.window": 128,
        "objective.predictor.norm": "pre",
        "objective.predictor.dropout": 0.0,
        "objective.predictor.positions": "bias",
        "objective.predictor.attention_bias": True,
    },
}
