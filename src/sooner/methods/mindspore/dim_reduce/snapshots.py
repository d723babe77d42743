"""Saves the weights at even steps, for the basis of dimension-reduced training."""

import os
from pathlib import Path
from typing import Any

import torch

from sooner import settings
from sooner._system import replacing
from sooner.distributed.collectives import is_first_rank
from sooner.errors import ConfigError, ConfigTypeError, whole_number
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Count,
)
from sooner.shards import whole

_USUAL_COUNT = 40


class Snapshots(Method):
    """Writes the trained parameters into `dir` after every `every` updates, from rank 0.

    By default it takes about 40 snapshots over `total_steps`.
    """

    name = "snapshots"
    stage = Stage.AVERAGING

    def __init__(self, dir: settings.Path, every: Count | None = None) -> None:
        if not isinstance(dir, str | os.PathLike):
            raise ConfigTypeError(f"The snapshots' dir must be the path of a folder, got {dir!r}.")
        self.dir = Path(dir).expanduser()
        self.every = None if every is None else whole_number("every", every, minimum=1)

    def set_up(self) -> None:
        total_steps = self.context.budget.total_steps
        if self.every is None and total_steps is None:
            raise ConfigError("snapshots must know how often to save. Set every, or total_steps.")
        self._period = self.every or max(1, (total_steps or 0) // _USUAL_COUNT)
        nearest = next(path for path in (self.dir, *self.dir.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ConfigError(
                f"Snapshots cannot be written to {str(self.dir)!r}. Choose another dir."
            )
        self.report_applied(f"one for every {self._period} updates, in {self.dir}")

    def shared_settings(self) -> dict[str, Any]:
        return {"every": self._period}

    def after_update(self) -> None:
        context = self.context
        if context.updates % self._period:
            return
        weights = {name: whole(p.detach()) for p, name in context.trained_parameters().items()}
        collectives = context.collectives
        if collectives.rank if collectives else not is_first_rank():
            return
        self.dir.mkdir(parents=True, exist_ok=True)
        with replacing(self.dir / f"snapshot-{context.updates:09}.pt") as partial:
            torch.save({name: w.cpu().contiguous() for name, w in weights.items()}, partial)
