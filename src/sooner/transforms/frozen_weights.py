"""Casts each frozen weight to 16 bits once, where autocast would on every pass."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Trace
from sooner.profile.weights import linear_maps
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call
from sooner.runtime.method import Stage
from sooner.transforms.cast_weight import CastWeight, copies_of, hold, release


class FrozenWeights(Autotuned):
    """The products get the same operands as without it, so every result is the same too."""

    name = "frozen_weights"
    # After compilation, to see which passes that takes.
    stage = Stage.COMPILATION
    changes_rounding = False
    needless_beside = ("compile", "cuda_graphs")
    fails_when_sharded = "FSDP2 gathers and casts the weights itself"

    def set_up(self) -> None:
        self._weights: list[nn.Parameter] = []
        self._held: list[nn.Parameter] = []
        super().set_up()

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        used = dict.fromkeys(w for op, w, _ in linear_maps(trace) if op.name != "embedding")
        self._weights = [
            weight
            for weight in used
            if type(weight) is nn.Parameter and weight.dtype == torch.float32
            if not weight.requires_grad
        ]
        if not self._weights:
            return "no product has a frozen float32 weight"
        if self.context.has_compiled_modules:
            return "you compile the model yourself"
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[bool] | str:
        return [True] if conditions.is_lowered else "the products run in float32"

    @property
    def scope(self) -> str:
        copies = [count for count in map(copies_of, self._weights) if count]
        return f"{len(copies)} weights, {copies.count(1)} in one copy" if copies else ""

    def install(self, undo: ExitStack) -> None:
        undo.callback(self._release)

    def _release(self) -> None:
        for weight in self._weights:
            release(weight)

    def before_evaluation(self, inputs: Inputs) -> None:
        self._release()

    def before_forward(self, call: Call) -> None:
        self._held = []
        if not (self.is_on and self.is_installed) or call.is_dry_run or call.recomputing:
            return
        if call.is_compiled or self.context.is_compiled_by_user:
            return self._release()
        for weight in self._weights:
            hold(weight)
        self._held = [weight for weight in self._weights if type(weight) is CastWeight]

    def after_forward(self, call: Call) -> None:
        """A weight that the model also reads in another way would be cast anew on every pass."""
        if read := {weight for weight in self._held if type(weight) is not CastWeight}:
            self._weights = [weight for weight in self._weights if weight not in read]
