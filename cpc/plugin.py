"""The pluggy hooks that a plugin implements. Importing this module does not import torch.

Each hook receives a `register` function, whose last argument is the target: the object itself, or
a `"module:attribute"` reference that is imported on first use.
"""

from collections.abc import Callable

import pluggy

CONTRACT = 1
"""Version of the plugin contract. A plugin declares its own as `CONTRACT`, beside its hooks."""
PAIRS = "pairs"
"""Used in place of a modality name for a model with two towers of any modalities."""
TWO_VIEWS = "two-view"
"""Used in place of a modality name for a preset that extends every modality's `view_defaults`."""

hookspec = pluggy.HookspecMarker("cpc")
hookimpl = pluggy.HookimplMarker("cpc")


@hookspec
def register_modalities(register: Callable[[str, object], None]) -> None:
    """Call `register(name, target)` for each subclass of `Modality`."""


@hookspec
def register_components(register: Callable[[str, str, object], None]) -> None:
    """Call `register(kind, name, target)` for each component or extension.

    The target depends on the kind:

    - `frontend`, `encoder`, `context`, `predictor`, `objective`, `augmentation`: a subclass of
      the settings class for that kind in `cpc.kit`.
    - `label reader`, `corpus reader`, `pause finder`: a subclass of `LabelReader`, `CorpusReader`
      or `PauseFinder`.
    - `command`: a module with a docstring, `add_arguments(parser)` and `run_command(args)`.
    - `exporter`: a function `(model, path, **options)`, or `(model, directory, **options)`.
    - `api`: any object, which becomes `cpc.NAME`.
    - `pretrained model`: the `Path` of a model directory, which becomes `pretrained:NAME`.
    - `external architecture`: a subclass of `ExternalEncoder`, named by its `model_type`.
    - `backbone`: a subclass of `BackboneSettings`, named by a key of its checkpoints' config.json.
    - `training callback`: a function `(network, config, train_clips, valid_clips)`, which is
      called on rank 0 when training finishes.
    """


@hookspec
def register_presets(register: Callable[[str, str, object], None]) -> None:
    """Call `register(modality, name, target)` for each preset.

    A preset is a dict of settings by section, or a function that maps the `Shape` of the training
    data to such a dict.
    """
