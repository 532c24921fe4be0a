"""The time-series plugin's entry point. It registers references, and imports nothing heavy."""

from collections.abc import Callable

from cpc.plugin import hookimpl


@hookimpl
def register_modalities(register: Callable[[str, str], None]) -> None:
    register("timeseries", f"{__name__}.modality:TimeSeries")


@hookimpl
def register_components(register: Callable[[str, str, str], None]) -> None:
    register("augmentation", "jitter", f"{__name__}.augmentations:Jitter")
    register("augmentation", "scaling", f"{__name__}.augmentations:Scaling")
    register("augmentation", "channel_dropout", f"{__name__}.augmentations:ChannelDropout")
    register("api", "CPCTransformer", f"{__name__}.estimator:CPCTransformer")
