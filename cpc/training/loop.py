"""The training loop, with its logging, periodic checkpoints and signal handling."""

import math
import signal
import time
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from cpc.errors import CPCError, TrainingError
from cpc.registry import get_registry
from cpc.training import metrics
from cpc.training.datasets import TrainValidSplit
from cpc.training.early_stopping import EarlyStopping
from cpc.training.filter_bank import fit_filter_bank
from cpc.training.prefetch import MicroBatches, build_batch_loader, prefetch_batches
from cpc.training.run_directory import TENSORBOARD_DIRECTORY, RunDirectory
from cpc.training.schedule import TrainState
from cpc.training.validation import Validator
from cpc.utils.logging import logger, show_progress
from cpc.utils.signals import defer_stop_signals
from cpc.utils.strings import format_duration

LOG_INTERVAL_SECONDS = 1.0
CHECKPOINT_INTERVAL_SECONDS = 20.0
MAX_CHECKPOINT_OVERHEAD = 0.1
"""The interval grows if validation and saving would take more than this fraction of the time."""
MIN_CHECKPOINT_COUNT = 10
"""A short run gets extra checkpoints up to this count, so that it has validation curves."""
MAX_EXTRA_CHECKPOINT_OVERHEAD = 0.025


class TrainingLoop:
    """Trains until the budget is used. Every rank runs it; only rank 0 validates and writes.

    Create it before restoring a checkpoint, since its validator measures the initial network.
    """

    def __init__(self, run: RunDirectory, split: TrainValidSplit) -> None:
        """Build the loaders and the validator. Raise `CPCError` if the batch is too small."""
        self.run = run
        self.split = split
        self.trainer = trainer = run.trainer
        network, config = trainer.network, trainer.config
        objective = network.objective
        if objective.windows_per_group > 1 and not any(clip.item.group for clip in split.train):
            logger.info("No groups are known, so each recording is a separate group.")
        self.loader, valid_loader = (
            build_batch_loader(network, config, clips, split.partners, split.read_targets)
            for clips in (split.train, split.valid)
        )
        self.context = trainer.distributed_context
        self.shards = trainer.execution.build_shards(self.loader.batch_size, self.context)
        if (size := len(self.shards[0].micro_batch_rows)) < objective.min_batch_size:
            raise CPCError(
                f"{config.objective.name} needs {objective.min_batch_size} items or more in each "
                f"pass, not {size}: add data, raise `training.batch_size` or lower `accumulate`"
            )
        self.validator = Validator(trainer, valid_loader)
        self.early_stopping = EarlyStopping(self.validator)
        self._losses: list[Tensor] = []
        self._curves: dict[str, dict[int, float]] = {}
        self._status = ""

    def fit(self, state: TrainState) -> None:
        """Train from `state`. After a stop signal, write a checkpoint and deliver the signal.

        Raises:
            TrainingError: Training diverged or collapsed. The last good checkpoint remains.
        """
        self.state = state
        context = self.context
        count = sum(p.numel() for p in self.trainer.parameters if p.requires_grad)
        device_config = self.trainer.device_config
        logger.info("Training %s weights for %s on %s.", f"{count:,}", state.budget, device_config)
        if not state.step:
            fit_filter_bank(self.trainer, self.split.train)
        self.loader.prepare()
        log_directory = self.run.path / TENSORBOARD_DIRECTORY if context.is_rank_zero else None
        seed = self.trainer.config.training.seed
        batches = prefetch_batches(self.loader, self.shards, seed, state.step, self.trainer.device)
        with (
            defer_stop_signals() as signals,
            metrics.open_metric_writer(log_directory, state.step) as self._write_metrics,
            closing(batches),
            context.translate_distributed_errors(),
        ):
            if log_directory and state.step:
                self._curves = metrics.read_metric_history(log_directory).curves
            self._start_time = time.monotonic() - state.seconds
            self._last_log_time = state.seconds
            self._checkpoint_step = state.step
            should_stop = 0.0
            is_complete = self._check_completion()
            if not is_complete:
                self._save_checkpoint()
            with (
                show_progress("Training", 1, state.completed_fraction) as update_progress,
                self.trainer.use_worker_threads(self.shards[0], self.loader.window_samples),
            ):
                while not (is_complete or should_stop):
                    self._run_step(next(batches))
                    # All ranks agree on the time and on stopping, so they take the same branches.
                    elapsed = time.monotonic() - self._start_time
                    should_stop, state.seconds = context.all_reduce_max(len(signals), elapsed)
                    if state.fix_total_steps(self.trainer.config.training):
                        context.run_on_rank_zero(lambda: self.run.update_experiment(state))
                    is_complete = self._check_completion()
                    self._log_and_checkpoint_if_due()
                    update_progress(state.completed_fraction, self._status)
            self._log_train_metrics()
            if is_complete:
                self._finalize_weights()
                state.finished = True
                context.run_on_rank_zero(self._run_callbacks)
            self._save_checkpoint()
            for finding in metrics.diagnose_training(self._curves) if state.finished else []:
                logger.warning(finding)
            outcome = "Finished" if state.finished else "Stopped, to resume with the same command,"
            logger.info("%s at step %d. The model is in %s.", outcome, state.step, self.run.path)
            if should_stop and not signals:  # Another rank received the signal.
                signals.append(signal.SIGTERM)

    def _run_step(self, micro_batches: MicroBatches) -> None:
        state = self.state
        settings = self.trainer.config.training
        if not state.decaying and state.completed_fraction > 1 - settings.decay:
            self._save_checkpoint()
            self.run.save_state_before_decay(state)
            state.decaying = True
        learning_rate = state.compute_learning_rate(settings)
        self._losses.append(self.trainer.train_step(micro_batches, state.step, learning_rate))
        state.step += 1

    def _check_completion(self) -> bool:
        """Return whether the budget is used, or an evaluation that is due stops training early."""
        step = self.state.step
        is_enabled = self.trainer.config.training.early_stopping
        is_due = is_enabled and self.early_stopping.is_evaluation_step(step)
        update_selection = partial(self.early_stopping.update_selection, step)
        has_stopped = is_due and self.context.run_on_rank_zero(update_selection)
        return has_stopped or self.state.completed_fraction >= 1

    def _finalize_weights(self) -> None:
        """On rank 0, load the weights that early stopping selected."""
        state = self.state
        if not self.trainer.config.training.early_stopping:
            return
        if not state.decaying:
            self.run.save_state_before_decay(state)  # A larger budget continues from this state.
            state.decaying = True
        self.context.run_on_rank_zero(partial(self.early_stopping.restore_weights, state.step))

    def _run_callbacks(self) -> None:
        """Call every registered training callback. Its changes to the network are then saved."""
        for name in get_registry().list_names("training callback"):
            callback = get_registry().load_target("training callback", name)
            callback(self.trainer.network, self.split.config, self.split.train, self.split.valid)

    def _get_elapsed_seconds(self) -> float:
        """Return the training time, summed over restarts, as the same value on every rank."""
        return self.context.all_reduce_max(time.monotonic() - self._start_time)[0]

    def _log_and_checkpoint_if_due(self) -> None:
        state = self.state
        if state.seconds - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._log_train_metrics()
        is_extra = state.completed_fraction >= self._checkpoint_fraction + 1 / MIN_CHECKPOINT_COUNT
        due_time = self._next_extra_checkpoint_time if is_extra else self._next_checkpoint_time
        if state.completed_fraction < 1 and state.seconds >= due_time:
            self._save_checkpoint()

    def _log_train_metrics(self) -> None:
        """Log the steps since the last call. Between checkpoints, only this synchronizes a GPU."""
        if not self._losses:
            return
        loss = torch.stack(self._losses).mean().item()
        if not math.isfinite(loss):
            raise self._make_divergence_error("the loss is NaN")
        now = self._get_elapsed_seconds()
        steps_per_second = len(self._losses) / (now - self._last_log_time)
        samples_per_second = steps_per_second * self.loader.batch_size * self.loader.window_samples
        scalars = {
            "loss": loss,
            "learning_rate": max(0, self.state.compute_learning_rate(self.trainer.config.training)),
            "throughput/steps_per_second": steps_per_second,
        }
        if self.loader.modality.axes == 1:
            scalars["throughput/times_real_time"] = samples_per_second / self.loader.modality.rate
        self._write_metrics(self.state.step, "train", scalars)
        throughput = self.loader.modality.format_sample_count(samples_per_second)
        self._status = f"step {self.state.step}, loss {loss:.3f}, {throughput} of data a second"
        self._losses = []
        self._last_log_time = now

    def _save_checkpoint(self) -> None:
        """Validate and write a checkpoint on rank 0, and schedule the next one."""
        self._log_train_metrics()
        duration = self.context.run_on_rank_zero(self._validate_and_save)
        now = self._last_log_time = self._get_elapsed_seconds()
        self._checkpoint_step = self.state.step
        self._checkpoint_fraction = self.state.completed_fraction
        interval = max(CHECKPOINT_INTERVAL_SECONDS, duration / MAX_CHECKPOINT_OVERHEAD)
        extra_interval = min(interval, duration / MAX_EXTRA_CHECKPOINT_OVERHEAD)
        self._next_checkpoint_time = now + interval
        self._next_extra_checkpoint_time = now + extra_interval

    def _validate_and_save(self) -> float:
        """Write a checkpoint only if validation passes. Return the duration in seconds."""
        state = self.state
        start_time = time.monotonic()
        result = self.validator.evaluate() if state.step else self.validator.initial_metrics
        scalars = result.scalars
        for name, value in scalars.items():
            self._curves.setdefault(f"valid/{name}", {})[state.step] = value
        self._write_metrics(state.step, "valid", scalars)
        if reason := self.validator.detect_divergence(scalars):
            raise self._make_divergence_error(reason)
        self._write_metrics(state.step, metrics.SPECTRUM_SECTION, result.spectra)
        self.run.save_checkpoint(state)
        fraction = state.completed_fraction
        remaining = state.seconds * (1 / fraction - 1) if 0 < fraction < 1 else 0
        logger.info(
            f"step {state.step}: validation loss {scalars['loss']:.3f}"
            + (f", bound {scalars['bound']:z.2f} nats" if "bound" in scalars else "")
            + f", effective rank {scalars['effective_rank/context']:.0f}"
            + (f", {format_duration(remaining)} left" if remaining else "")
        )
        return time.monotonic() - start_time

    def _make_divergence_error(self, reason: str) -> TrainingError:
        saved = "the finished model" if self.state.extending else f"step {self._checkpoint_step}"
        return TrainingError(
            f"stopped at step {self.state.step}: {reason}. The last good weights, of {saved}, are "
            f"kept in {self.run.path}. Unless the data is pure noise, start a new run with "
            f"`training.learning_rate` below {self.trainer.config.training.learning_rate:g}"
        )
