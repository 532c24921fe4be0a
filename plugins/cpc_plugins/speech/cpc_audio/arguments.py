"""Conversion between CPC_audio's arguments and the equivalent `Config`."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from cpc.kit import Config, CPCError, FrameGeometry, build_config, flatten_settings

_HOP_LENGTH = 160
_NEGATIVES_FROM = {"samespeaker": "group", "uniform": "batch", "samesequence": "sequence"}


class CPCAudioArguments(BaseModel):
    """CPC_audio's arguments with their defaults. A `Literal` lists the supported values."""

    KERNELS: ClassVar = (10, 8, 4, 4, 4)
    FIXED: ClassVar = {
        "input.name": "speech",
        "input.sample_rate": 16_000,
        "frontend.name": "none",
        "encoder.name": "conv",
        "encoder.kernels": KERNELS,
        "encoder.strides": (5, 4, 2, 2, 2),
        "encoder.zero_padding": True,
        "context.with_latents": False,
    }
    """The settings whose values CPC_audio hard-codes."""

    hiddenEncoder: int = Field(default=256, ge=2)
    hiddenGar: PositiveInt = 256
    arMode: Literal["GRU", "LSTM"] = "LSTM"
    nLevelsGRU: PositiveInt = 1
    encoder_type: Literal["cpc"] = "cpc"
    normMode: Literal["layerNorm"] = "layerNorm"
    cpc_mode: Literal["none"] | None = None

    nPredicts: PositiveInt = 12
    negativeSamplingExt: PositiveInt = 128
    samplingType: str = "samespeaker"
    rnnMode: str | None = "transformer"
    speakerEmbedding: int = 0
    supervised: bool = False
    learningRate: PositiveFloat = 2e-4
    beta2: float = 0.999
    sizeWindow: int = Field(default=20_480, ge=_HOP_LENGTH)

    @classmethod
    def from_dict(cls, arguments: object) -> Self:
        """Validate saved arguments. Raises `CPCError` for the first unsupported value."""
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            details = error.errors()[0]
        if not details["loc"]:
            raise CPCError("its arguments are not a dictionary")
        subject = f"its {details['loc'][0]} is {details['input']!r}"
        if details["type"] == "literal_error":
            raise CPCError(f"{subject}, and cpc supports only {details['ctx']['expected']}")
        raise CPCError(f"{subject}: {details['msg'].lower()}")

    @classmethod
    def from_config(cls, config: Config, geometry: FrameGeometry) -> Self:
        """Convert a model's settings. Raises `CPCError` if CPC_audio cannot reproduce the model."""
        settings = {key: value for key, value, _ in flatten_settings(config)}
        allowed = {key: [value] for key, value in cls.FIXED.items()}
        for key, values in ({"context.name": ["gru", "lstm"]} | allowed).items():
            if settings.get(key) not in values:
                raise _make_export_error(key, settings.get(key), " or ".join(map(str, values)))
        if geometry != FrameGeometry.from_span(geometry.span):
            raise _make_export_error("frames.look_ahead", config.frames.look_ahead, "null")
        if settings["encoder.width"] < 2:  # One channel has no sample variance.
            raise _make_export_error("encoder.width", 1, "at least 2")
        sampling = {source: name for name, source in _NEGATIVES_FROM.items()}
        arguments = {
            "hiddenEncoder": settings["encoder.width"],
            "hiddenGar": settings["context.width"],
            "arMode": settings["context.name"].upper(),
            "nLevelsGRU": settings["context.layers"],
            "nPredicts": settings.get("objective.steps"),
            "negativeSamplingExt": settings.get("objective.negatives"),
            "samplingType": sampling.get(settings.get("objective.negatives_from", "")),
            "rnnMode": settings.get("objective.predictor.name"),
            "learningRate": config.training.learning_rate,
            "beta2": config.training.beta2,
            "sizeWindow": config.training.window * _HOP_LENGTH,
        }
        return cls.from_dict({key: value for key, value in arguments.items() if value is not None})

    @property
    def has_supported_predictors(self) -> bool:
        """Whether the criterion has a matrix or a transformer per step, and no other parameters."""
        plain = not (self.supervised or self.speakerEmbedding or self.cpc_mode)
        return plain and self.rnnMode in ("linear", "transformer", None)

    def to_config(self) -> Config:
        """Return the equivalent configuration, based on the preset `modified`.

        The learning rate warms up and decays, since further training has a new optimizer.
        """
        window = self.sizeWindow // _HOP_LENGTH
        schedule = build_config("speech", "reference").training
        predictor = "transformer" if self.rnnMode == "transformer" else "linear"
        overrides = {
            "encoder.width": self.hiddenEncoder,
            "context.name": self.arMode.lower(),
            "context.width": self.hiddenGar,
            "context.layers": self.nLevelsGRU,
            "objective.steps": self.nPredicts,
            "objective.negatives": self.negativeSamplingExt,
            "objective.negatives_from": _NEGATIVES_FROM.get(self.samplingType, "batch"),
            "objective.predictor.name": predictor,
            "training.learning_rate": self.learningRate,
            "training.beta2": self.beta2,
            "training.warmup_steps": schedule.warmup_steps,
            "training.decay": schedule.decay,
            "training.window": window,
        }
        if predictor == "transformer":
            overrides["objective.predictor.window"] = max(1, window - self.nPredicts)
        return build_config("speech", "modified", self.FIXED | overrides)


def _make_export_error(key: str, value: object, expected: str) -> CPCError:
    return CPCError(
        f"cannot export this model to CPC_audio: its {key} is {value}, but must be {expected}. "
        "The presets reference, paper and modified have CPC_audio's architecture"
    )
