"""The training budget, the progress through it, and the learning rate schedule."""

import math
from dataclasses import dataclass
from itertools import count

from cpc.config.schema import TrainingSettings
from cpc.errors import CPCError


@dataclass(frozen=True)
class Budget:
    """The length of a run, in optimizer steps or in minutes. Its fields are saved with the run."""

    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.minutes is not None:
            raise CPCError(f"pass `steps={self.steps}` or `minutes={self.minutes:g}`, not both")
        if not 0 <= (value := self.steps or self.minutes or 0) < math.inf:
            name = "steps" if self.steps else "minutes"
            raise CPCError(f"`{name}={value}` must be finite, and zero or more")

    @classmethod
    def from_arguments(cls, steps: int | None, minutes: float | None) -> Budget | None:
        """Return None if neither is set. NumPy scalars, as from a grid search, are converted."""
        if steps is None:
            return None if minutes is None else cls(minutes=float(minutes))
        return cls(int(steps), minutes)

    @classmethod
    def build_default(
        cls, settings: TrainingSettings, frame_count: int, device_type: str
    ) -> Budget:
        """Return the preset's step count, or else 1 to 60 minutes, in proportion to the data."""
        if settings.default_steps:
            return cls(steps=settings.default_steps)
        frames_per_minute = 360_000 if device_type == "cuda" else 72_000
        return cls(minutes=min(max(round(frame_count / frames_per_minute), 1), 60))

    def get_completed_fraction(self, state: TrainState) -> float:
        """Return the fraction of this budget that `state` has used: 1 or more at the end."""
        if self.minutes:
            return state.seconds / (60 * self.minutes)
        return state.step / self.steps if self.steps else 1.0

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.minutes is None else f"{self.minutes:g} min"


@dataclass
class TrainState:
    """The progress of a run. Its fields are saved in every checkpoint."""

    budget: Budget
    step: int = 0
    seconds: float = 0.0
    decaying: bool = False
    """Whether the learning rate decay has begun."""
    finished: bool = False
    extending: bool = False
    """Whether the run holds the finished model of a smaller budget, which stays until the end."""
    total_steps: int | None = None
    """The step count that replaces a budget in minutes from the start of the decay."""

    @property
    def effective_budget(self) -> Budget:
        """The budget that the learning rate and the end of the run follow."""
        return self.budget if self.total_steps is None else Budget(self.total_steps)

    @property
    def completed_fraction(self) -> float:
        return self.effective_budget.get_completed_fraction(self)

    def fix_total_steps(self, settings: TrainingSettings) -> bool:
        """Set `total_steps` if a budget in minutes has reached its decay. Return whether it has.

        It is the smallest budget in steps that gives every earlier step the same learning rate, so
        the run is identical to a run of that many steps, and can be repeated as one.
        """
        is_open_ended = self.effective_budget.minutes and not self.decaying
        if not is_open_ended or self.completed_fraction < 1 - settings.decay:
            return False
        last_step = self.step - 1
        candidates = count(max(self.step, int(last_step / (1 - settings.decay))))
        self.total_steps = next(n for n in candidates if 1 - last_step / n >= settings.decay)
        return True

    def compute_learning_rate(self, settings: TrainingSettings) -> float:
        """Return the learning rate of this step: linear warmup, a plateau, then linear decay.

        The warmup does not depend on the budget, so runs of any length agree until their decay.
        """
        warmup = min(1, (self.step + 1) / max(1, settings.warmup_steps))
        decay = min(1, (1 - self.completed_fraction) / settings.decay) if settings.decay else 1
        return settings.learning_rate * warmup * decay
