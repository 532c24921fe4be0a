"""The image plugin. This module is its entry point, so it must stay fast to import."""

from collections.abc import Callable

from cpc.plugin import hookimpl


@hookimpl
def register_modalities(register: Callable[[str, str], None]) -> None:
    register("image", f"{__name__}.modality:ImageModality")


@hookimpl
def register_components(register: Callable[[str, str, str], None]) -> None:
    register("encoder", "published", f"{__name__}.pretrained:PretrainedImageSettings")
    register("encoder", "backbone", f"{__name__}.backbone:ImageBackboneSettings")
    for key in ("pretrained_cfg", "num_channels"):  # Of timm, and of transformers.
        register("backbone", key, f"{__name__}.backbone:ImageBackboneSettings")
    for library in ("timm", "transformers"):
        register("exporter", library, f"{__name__}.backbone:export_{library}")
    register("augmentation", "colour_drop", f"{__name__}.augmentations:ColorDrop")
    register("augmentation", "colour_change", f"{__name__}.augmentations:ColorChange")
    register("augmentation", "flip", f"{__name__}.augmentations:Flip")
    register("augmentation", "patch_jitter", f"{__name__}.augmentations:PatchJitter")
    register("augmentation", "colour_jitter", f"{__name__}.colors:ColorJitter")
    register("augmentation", "greyscale", f"{__name__}.colors:Grayscale")
    register("augmentation", "zoom", f"{__name__}.augmentations:Zoom")
    register("augmentation", "blur", f"{__name__}.colors:Blur")


@hookimpl
def register_presets(register: Callable[[str, str, str], None]) -> None:
    register("image", "v1", f"{__name__}.presets:V1")
    register("image", "v2", f"{__name__}.presets:V2")
