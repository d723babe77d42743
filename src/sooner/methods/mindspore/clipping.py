"""Clipping of the gradient that an update really uses."""

from sooner.errors import ConfigError, real_number
from sooner.optim.optimizers import clip_gradients, parameters_of, runs_line_search
from sooner.runtime.events import Update
from sooner.runtime.method import Method, Stage


class ClipNorm(Method):
    """Limits the norm of the whole gradient, after unscaling and accumulation."""

    name = "clip_norm"
    stage = Stage.CLIPPING
    section = None

    def __init__(self, max_norm: float) -> None:
        self.max_norm = real_number("clip_norm", max_norm)

    def set_up(self) -> None:
        if runs_line_search(self.context.optimizer):
            raise ConfigError("A line search, as in L-BFGS, needs true gradients. Drop clip_norm.")
        self.report_applied(f"each update's gradient is clipped to a norm of {self.max_norm:g}")

    def gradients_ready(self, update: Update) -> None:
        clip_gradients(parameters_of(self.context.optimizer), self.max_norm)
