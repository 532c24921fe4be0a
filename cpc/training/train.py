"""`cpc.train`: the entry point that assembles the data, the trainer and the training loop."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from cpc.config.experiment import with_experiment_file
from cpc.config.schema import Config
from cpc.data.corpus.items import Data
from cpc.device import DeviceConfig, translate_oom_error
from cpc.distributed.context import get_distributed_context
from cpc.errors import CPCError
from cpc.model.checkpoint import CONFIG_FILENAME, FORMAT
from cpc.model.hub import PRETRAINED_PREFIX
from cpc.model.model import Model, as_model
from cpc.objectives.causality import check_chunking
from cpc.plugin import PAIRS
from cpc.registry import get_preset_kind, get_registry
from cpc.training import datasets, warm_start
from cpc.training.loop import TrainingLoop
from cpc.training.pairs import decode_pairs, split_pairs
from cpc.training.preset_variants import select_variant_settings
from cpc.training.run_directory import RunDirectory
from cpc.training.schedule import Budget
from cpc.training.teacher import attach_teacher
from cpc.training.trainer import ExecutionOptions, Trainer
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import validate_output_directory
from cpc.utils.logging import logger

_SMALL_CORPUS_FRAMES = 3_600_000
"""10 hours at 100 frames per second."""
_LARGE_CORPUS_FRAMES = 18_000_000
"""50 hours at 100 frames per second."""


@with_experiment_file
@with_data_options
@translate_oom_error(
    "resume with `recompute=True` or a larger `accumulate`, or start a new run with a lower "
    "`training.batch_size`"
)
def train(
    modality: str = "",
    data: Data = None,
    out: str | Path = "",
    *,
    config: str | Path | None = None,
    preset: str = "default",
    init: Model | str | Path | None = None,
    teacher: Model | str | Path | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    accumulate: int = 1,
    recompute: bool = False,
    compile: bool = False,
    graph: bool | None = None,
    sample_rate: float | None = None,
    columns: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    **data_options: Unpack[DataOptions],
) -> Model:
    """Train a model on `data` into the directory `out`, or resume the run that is there.

    Args:
        modality: The name of a registered modality, or `pairs` for two columns of a manifest.
        data: A file, a directory, a manifest, or data in memory.
        out: The run directory. It must be new, empty, or a run with the same data and settings.
        config: An experiment file, such as `RUN/experiment.toml`. It supplies the arguments that
            are omitted, and `settings` are applied over its own.
        preset: The name of the configuration to start from.
        init: A model whose settings and weights initialize the run, in place of a preset.
        teacher: A frozen model whose features the network learns to regress, which selects the
            objective `distill`. If `init` was distilled, the default is `init` itself.
        steps: The budget in optimizer steps. 0 saves the untrained model.
        minutes: The budget in minutes, summed over restarts. Without `steps` or `minutes`, the
            budget follows from the preset, the size of the corpus and the device.
        seed: The seed of the initial weights and of every batch. The default is 0.
        device: A torch device name, or `auto` for a GPU if there is one.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for 16 bits where that is faster.
        accumulate: The number of micro-batches per step, for gradient accumulation.
        recompute: Whether to use activation checkpointing in the encoder.
        compile: Whether to use `torch.compile`. It requires CUDA.
        graph: Whether to replay each step as a CUDA graph. By default, a network of built-in
            components on one GPU does, unless `accumulate` or `recompute` is set.
        sample_rate: The sample rate of any arrays in `data`.
        columns: For `pairs`, the two manifest columns. By default they are inferred.
        settings: Overrides of the preset, such as `{"encoder.width": 512}`.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The trained model.

    Raises:
        CPCError: An argument or the data is invalid, or `out` holds something else.
        TrainingError: The model is not causal, or training diverged or collapsed.
    """
    arguments = dict(locals())
    run_path = Path(out)
    context = get_distributed_context()
    budget = Budget.from_arguments(steps, minutes)
    device_config = DeviceConfig.resolve(device, precision)
    execution = ExecutionOptions(accumulate, recompute, compile, graph)
    execution.validate_for_device(device_config.device)
    context.run_on_rank_zero(lambda: validate_output_directory(run_path, CONFIG_FILENAME, FORMAT))
    # An experiment file means the same on every device, and `init` replaces the preset.
    prefers_gpu = device_config.device.type == "cuda" and config is None and init is None
    variant_key = run_path, modality, preset, settings or {}
    select_variant = partial(select_variant_settings, *variant_key, prefers_gpu=prefers_gpu)
    settings = context.run_on_rank_zero(select_variant) | dict(settings or {})
    arguments["settings"] = settings
    overrides = {**settings, **({} if seed is None else {"training.seed": seed})}
    source = None if init is None else as_model(init)
    if teacher is not None:
        overrides = {"objective.name": "distill"} | overrides

    def load_split() -> tuple[datasets.TrainValidSplit, list[Model | None]]:
        if modality == PAIRS:
            if source or teacher is not None:
                raise CPCError("`init` and `teacher` are not for pairs: use `COLUMN.from`")
            return split_pairs(decode_pairs(data, columns, preset, overrides))
        if columns:
            raise CPCError(f"`columns` is for pairs, but the modality is {modality}")
        base: str | Config = preset
        if source:
            has_teacher = teacher is not None
            base = warm_start.derive_config(
                source, modality, preset, overrides, has_teacher=has_teacher
            )
        decoded = datasets.decode_corpus(modality, data, base, overrides, sample_rate=sample_rate)
        return attach_teacher(
            datasets.split_train_valid(decoded), teacher, source, device_config
        ), []

    split, tower_sources = context.run_rank_zero_first(load_split)
    datasets.check_same_data_on_all_ranks(split)
    split.config.input.forget()
    trainer = Trainer(split.config, device_config, execution)
    if (window := split.config.training.window) < (minimum := trainer.network.objective.min_frames):
        raise CPCError(f"`training.window={window}` must be at least {minimum} for this model")
    trainer.check_causality()
    for tower_config, tower in zip(split.config.towers, trainer.network.towers, strict=True):
        if tower.supports_streaming:
            check_chunking(tower, tower_config.input.width)
    if source:
        warm_start.load_initial_weights(trainer.network, source)
    warm_start.load_initial_towers(trainer.network, tower_sources)

    geometry = trainer.network.tower.geometry
    frame_count = sum(geometry.count_frames(clip.length) for clip in split.train)
    if preset == "default" and not source and teacher is None:
        _suggest_better_start(modality, frame_count, trainer.device.type)
    run = RunDirectory(run_path, trainer)
    loop = TrainingLoop(run, split)
    default_budget = Budget.build_default(split.config.training, frame_count, trainer.device.type)
    with device_config.use_device(), run.lock_and_validate(data, split):
        state = run.restore_or_initialize(budget, default_budget)
        if state.finished:
            logger.info("%s is finished, at step %d. A larger budget extends it.", out, state.step)
        else:
            record = arguments, split, state, [source, *tower_sources]
            context.run_on_rank_zero(lambda: run.save_experiment(*record))
            loop.fit(state)
    trainer.broadcast_state()
    return trainer.build_model(run_path)


def _suggest_better_start(modality: str, frame_count: int, device_type: str) -> None:
    """Name the modality's pretrained model for a small corpus, or its preset for a large one."""
    registry = get_registry()
    is_large = device_type == "cuda" and frame_count >= _LARGE_CORPUS_FRAMES
    if frame_count < _SMALL_CORPUS_FRAMES:
        if modality in registry.list_names("pretrained model"):
            message = "With this little data, `init='%s%s'` is likely better than a new model."
            logger.info(message, PRETRAINED_PREFIX, modality)
    elif is_large and "large" in registry.list_names(get_preset_kind(modality)):
        logger.info("With this much data and a GPU, consider `preset='large'`.")
