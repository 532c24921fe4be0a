"""Early stopping, and selection of the saved weights by their validation loss.

Evaluations are scheduled by step, whatever the clock and the budget, and the state is part of every
checkpoint. A resumed or extended run therefore selects the same weights as a direct one.
"""

import torch

from cpc.model.checkpoint import load_weights
from cpc.training.validation import Validator
from cpc.utils.logging import logger

_FIRST_EVALUATION_STEP = 4
_SIGNIFICANT_BITS = 2
"""Steps with this many significant bits are evaluated: two for each doubling of the step count."""
_MIN_TOLERANCE, _TOLERANCE_FRACTION = 0.02, 0.05
"""A loss this close to the minimum is as good. The fraction is of the improvement since step 0."""
_MIN_STEPS_AFTER_SELECTION = 50
_WEIGHTS_PREFIX = "network."


class EarlyStopping:
    """Selects the latest weights whose validation loss is within a tolerance of the minimum.

    A run that does not overfit thus ends with its last weights. Only rank 0 calls the methods that
    change the state, which is `Trainer.selection_state`.
    """

    def __init__(self, validator: Validator) -> None:
        self.validator = validator
        self.trainer = validator.trainer

    @property
    def selected_step(self) -> int:
        """The step of the selected weights."""
        return int(self.trainer.selection_state["step"])

    @staticmethod
    def is_evaluation_step(step: int) -> bool:
        """Return whether `step` is 0 or one of 4, 6, 8, 12, 16, 24, ..."""
        interval = 1 << max(0, step.bit_length() - _SIGNIFICANT_BITS)
        return step == 0 or (step >= _FIRST_EVALUATION_STEP and step % interval == 0)

    def update_selection(self, step: int) -> bool:
        """Evaluate the weights of `step`, and return whether training should stop.

        It stops once `step` is twice the selected step, and well past both that and the warmup.
        """
        state = self.trainer.selection_state
        loss = torch.tensor(self.validator.compute_selection_loss())
        initial_loss = state.setdefault("initial_loss", loss)
        min_loss = state["min_loss"] = torch.fmin(state.get("min_loss", loss), loss)
        tolerance = (_TOLERANCE_FRACTION * (initial_loss - min_loss)).clamp_min(_MIN_TOLERANCE)
        if "step" not in state or loss <= min_loss + tolerance:
            state["step"] = torch.tensor(step)
            for name, tensor in self.trainer.network.state_dict().items():
                state[_WEIGHTS_PREFIX + name] = tensor.to("cpu", copy=True)
        start_step = max(self.selected_step, self.trainer.config.training.warmup_steps)
        return step >= max(2 * self.selected_step, start_step + _MIN_STEPS_AFTER_SELECTION)

    def restore_weights(self, last_step: int) -> None:
        """Evaluate the weights of `last_step`, and load the selected ones into the network."""
        if not self.is_evaluation_step(last_step):
            self.update_selection(last_step)
        if self.selected_step == last_step:
            return
        state = self.trainer.selection_state
        network = self.trainer.network
        load_weights(network, {key: state[_WEIGHTS_PREFIX + key] for key in network.state_dict()})
        if self.selected_step:
            message = "The validation loss has risen, so the weights of step %d are saved."
            logger.info(message, self.selected_step)
        else:
            logger.warning(
                "Training only raised the validation loss, so the initial weights are saved. Add "
                "data, or set `training.early_stopping=False` in a new run to save the last ones."
            )
