"""Clipping of the gradient that an update really uses."""

import torch

from sooner.engine.optimizers import parameters_of, runs_line_search, scale_gradients
from sooner.engine.protocol import Method, Stage, Update
from sooner.errors import ConfigError, real_number
from sooner.shards import norms


class ClipNorm(Method):
    """Limits the norm of the whole gradient, after unscaling and accumulation."""

    name = "clip_norm"
    stage = Stage.CLIPPING

    def __init__(self, max_norm: float) -> None:
        self.max_norm = real_number("clip_norm", max_norm)

    def set_up(self) -> None:
        if runs_line_search(self.engine.optimizer):
            raise ConfigError("A line search, as in L-BFGS, needs true gradients. Drop clip_norm.")
        self.report_applied(f"each update's gradient is clipped to a norm of {self.max_norm:g}")

    def gradients_ready(self, update: Update) -> None:
        parameters = parameters_of(self.engine.optimizer)
        gradients = [p.grad for p in parameters if p.grad is not None]
        # Torch's own clipping rejects sparse gradients.
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        norm = torch.linalg.vector_norm(norms(values)) if values else torch.zeros(())
        scale_gradients(parameters, (self.max_norm / (norm + 1e-6)).clamp(max=1))
