"""The schema of `config.json`: every setting of a model and of its training."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from cpc.errors import CPCError
from cpc.modality.base import Modality
from cpc.nn.base import Augmentation, ContextSettings, EncoderSettings, FrontendSettings
from cpc.nn.filter_bank import FilterBankSettings
from cpc.objectives.base import ObjectiveSettings
from cpc.objectives.clip import DEFAULT_PAIR_OBJECTIVE
from cpc.registry import make_component_validator, resolve_component
from cpc.utils.files import hash_json
from cpc.utils.settings import Component, Settings, make_optional_field

SINGLE_TOWER_OVERRIDES = {"objective": {"name": "simclr", "projection": None}}
"""Completes a `TowerConfig` to a `Config` with an objective that has no parameters."""


class FrameSettings(Settings):
    """The alignment of frames with the input."""

    look_ahead: NonNegativeFloat | None = None
    """Seconds of input that a frame reads past its time. If null, half of the receptive field."""


class TrainingSettings(Settings):
    """The hyperparameters of batching and optimization."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Random seed of the initial parameters and of every batch."""
    batch_size: PositiveInt = 8
    """Number of windows per step, over all processes."""
    window: PositiveInt = 128
    """Number of frames per window."""
    optimizer: Literal["adamw", "muon"] = make_optional_field("adamw")
    """adamw, or muon, which learns faster from batches of a thousand frames or more."""
    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate, between warm-up and decay."""
    encoder_rate: PositiveFloat = make_optional_field(1.0)
    """Multiplies the learning rate of the encoder. --init lowers it for a pretrained backbone."""
    weight_decay: NonNegativeFloat = 0.0
    """The decoupled weight decay."""
    beta2: float = make_optional_field(0.98, ge=0, lt=1)
    """AdamW's decay rate for its average of squared gradients."""
    warmup_steps: NonNegativeInt = 100
    """Number of steps over which the learning rate rises."""
    decay: float = Field(default=0.3, ge=0, lt=1)
    """Final fraction of the budget, over which the learning rate falls to zero. 0 disables it."""
    default_steps: PositiveInt | None = None
    """Default budget in steps. If null, the default is in minutes and depends on the corpus."""
    early_stopping: bool = make_optional_field(False)
    """Stop if the validation loss rises, and save the last weights from before the rise."""
    keep_silence: bool = False
    """Also train on long silences, if the modality detects them."""
    init: str | None = None
    """Digest of the model that the run was initialized from. --init sets it."""


class PairedTowerConfig(Settings):
    """The settings that a tower has only in a two-tower model."""

    column: str
    """Manifest column that the tower was trained on."""
    width: PositiveInt | None
    """Output size of the linear projection after the context network, if there is one."""
    source: str | None = None
    """Model that the tower was initialized from. --COLUMN.from sets it."""
    frozen: bool = False
    """Whether only the projection was trained."""


def _parse_augmentations(section: Any, info: ValidationInfo) -> Any:
    """Resolve each augmentation by its key, and drop those that are set to null."""
    if not isinstance(section, Mapping):
        return section
    enabled = {name: value for name, value in section.items() if value is not None}
    for name, value in enabled.items():
        if isinstance(value, Mapping):
            enabled[name] = resolve_component("augmentation", {**value, "name": name}, info.context)
    return enabled


class TowerConfig(Settings):
    """The modality, front end, encoder, context network and augmentations of one tower."""

    input: Annotated[SerializeAsAny[Modality], make_component_validator("modality")]
    frontend: Annotated[SerializeAsAny[FrontendSettings], make_component_validator("frontend")]
    encoder: Annotated[SerializeAsAny[EncoderSettings], make_component_validator("encoder")]
    context: Annotated[SerializeAsAny[ContextSettings], make_component_validator("context")]
    frames: FrameSettings = FrameSettings()
    filter_bank: FilterBankSettings = make_optional_field(FilterBankSettings())
    augment: Annotated[
        dict[str, SerializeAsAny[Augmentation]], BeforeValidator(_parse_augmentations)
    ] = {}
    joint: PairedTowerConfig | None = None

    @property
    def layer(self) -> str:
        """The name of the default feature layer."""
        return "context" if self.joint else self.input.layer

    def with_fitted_modality(self, modality: Modality) -> Self:
        """Return a copy with the fitted `modality`, and with the components that depend on it."""
        augment = {name: value.fitted(modality) for name, value in self.augment.items()}
        fitted = {"input": modality, "encoder": self.encoder.fitted(modality), "augment": augment}
        return self.model_copy(update=fitted)

    @model_validator(mode="after")
    def _validate_components(self) -> Self:
        components = [value for _, value in self if isinstance(value, Component)]
        for component in [*components, *self.augment.values()]:
            if not component.supports_axes(self.input.axes):
                usage = f"{component.name} is for {'grids' if component.axes == 2 else 'sequences'}"
                raise CPCError(f"{usage}, so the modality {self.input.name} cannot use it")
        if self.filter_bank.filters and (self.input.axes != 1 or self.joint):
            raise CPCError("`filter_bank.filters` is for a single tower of sequences: set it to 0")
        for name, augmentation in self.augment.items():
            if augmentation.frontend not in (None, self.frontend.name):
                raise CPCError(
                    f"the augmentation {name} needs the {augmentation.frontend} front end, "
                    f"not {self.frontend.name}: disable it with `augment.{name}=None`"
                )
        return self


TOWER_SECTIONS = set(TowerConfig.model_fields)


def _parse_tower(section: Any) -> Any:
    if not isinstance(section, Mapping):
        return section
    return TowerConfig.model_validate(section, context=_get_modality_name(section))


class Config(TowerConfig):
    """One or two towers with their objective and training settings.

    The inherited sections describe the first tower, and `partner` describes the second.
    """

    objective: Annotated[SerializeAsAny[ObjectiveSettings], make_component_validator("objective")]
    training: TrainingSettings = TrainingSettings()
    partner: Annotated[TowerConfig | None, BeforeValidator(_parse_tower)] = Field(
        default=None, exclude_if=lambda tower: tower is None
    )

    @property
    def towers(self) -> list[TowerConfig]:
        """The configuration of each tower, in column order."""
        return [self, self.partner] if self.partner else [self]

    @model_validator(mode="after")
    def _validate_tower_count(self) -> Self:
        self.objective.check_tower_count(self.objective.name, len(self.towers))
        return self


def parse_config(config_dict: Mapping[str, Any]) -> Config:
    """Validate nested sections as a `Config`. With two towers, the objective's name is optional."""
    if "partner" in config_dict and isinstance(section := config_dict.get("objective"), Mapping):
        config_dict = {**config_dict, "objective": {"name": DEFAULT_PAIR_OBJECTIVE, **section}}
    return validate_settings(Config, config_dict)


def validate_settings[S: Settings](schema: type[S], config_dict: Mapping[str, Any]) -> S:
    """Validate `config_dict` against `schema`.

    Raises:
        CPCError: For the first unknown or invalid setting, with its dotted key.
    """
    try:
        return schema.model_validate(config_dict, context=_get_modality_name(config_dict))
    except ValidationError as error:
        details = error.errors()[0]
    key = ".".join(name for name in details["loc"] if isinstance(name, str))
    if details["type"] == "extra_forbidden":
        raise CPCError(f"there is no setting {key}; `cpc train MODALITY --help` lists them")
    value = "" if isinstance(details["input"], Mapping) else f", not {details['input']!r}"
    raise CPCError(f"{key}: {details['msg'].removeprefix('Value error, ')}{value}")


def flatten_settings(
    settings: Settings | Mapping[str, Settings], prefix: str = ""
) -> Iterator[tuple[str, Any, str]]:
    """Yield each setting's dotted key, value and description.

    The value of a field with `repr=False`, such as a vocabulary, is replaced by its digest.
    """
    fields = type(settings).model_fields if isinstance(settings, Settings) else {}
    for name, value in dict(settings).items():
        repeats_key = name == "name" and isinstance(settings, Augmentation)
        if isinstance(value, Settings | Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        elif (name, value) not in [("joint", None), ("partner", None)] and not repeats_key:
            shown = value if fields[name].repr or not value else f"(digest {hash_json(value)[:8]})"
            yield prefix + name, shown, fields[name].description or ""


def _get_modality_name(config_dict: Mapping[str, Any]) -> str | None:
    section = config_dict.get("input")
    return section.get("name") if isinstance(section, Mapping) else None
