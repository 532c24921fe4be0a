"""The text plugin. This module is its entry point, so it must stay fast to import."""

from collections.abc import Callable

from cpc.plugin import hookimpl


@hookimpl
def register_modalities(register: Callable[[str, str], None]) -> None:
    register("text", f"{__name__}.modality:TextModality")


@hookimpl
def register_components(register: Callable[[str, str, str], None]) -> None:
    register("encoder", "sentence-conv", f"{__name__}.convolution:ConvolutionSettings")
    register("encoder", "sentence-transformer", f"{__name__}.transformers:TransformerSettings")
    register("encoder", "bert", f"{__name__}.transformers:BertSettings")
    register("augmentation", "token_drop", f"{__name__}.tokens:TokenDrop")
