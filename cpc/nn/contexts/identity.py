"""The identity context network, for models whose features are their latents."""

from torch import Tensor

from cpc.nn.base import Context, ContextSettings, State
from cpc.utils.settings import ANY_AXES


class IdentityContextSettings(ContextSettings):
    """Use the latents as the contexts."""

    axes = ANY_AXES

    def build(self, channels: int) -> Context:
        return IdentityContext(channels)


class IdentityContext(Context):
    """Returns the latents unchanged, and has no state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def initial_state(self, batch: int) -> State:
        return ()

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        return latents, state
