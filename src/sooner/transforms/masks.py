"""The base of methods that draw other dropout masks than torch would."""

from collections import deque

import torch

from sooner.autotune.method import Autotuned
from sooner.profile.randomness import Generators
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, StepTimes

_REMEMBERED_PASSES = 4096
_REPLAYED = "the loop repeats a pass under no_grad from the same random state, for the same dropout"


class OwnMasks(Autotuned):
    """Passes under `no_grad` stay plain. So must a loop that replays them, as GradCache does."""

    # Only to see them.
    acts_without_gradients = True

    def set_up(self) -> None:
        super().set_up()
        # Whether wrappers are to act: in the running pass, or in what checkpointing repeats of it.
        self.is_acting = False
        self._generators = Generators(self.context.model)
        self._is_random = True
        # Since the last update: each pass's random state, and whether it had gradients.
        self._starts: deque[tuple[int, bool]] = deque(maxlen=_REMEMBERED_PASSES)

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._generators, self._is_random = Generators(dry_run.model), bool(trace.stochastic)
        return None

    def before_forward(self, call: Call) -> None:
        has_gradients = torch.is_grad_enabled()
        if self._is_random and self.may_act and not call.is_dry_run:
            states = self._generators.torch_states()
            start = hash(tuple(state.numpy().tobytes() for state in states))
            if self.is_installed and (start, not has_gradients) in self._starts:
                self.step_back(_REPLAYED)
            self._starts.append((start, has_gradients))
        if not has_gradients:
            call.scope.callback(setattr, self, "is_acting", self.is_acting)
        self.is_acting = has_gradients and self.is_on and self.is_installed

    @property
    def may_act(self) -> bool:
        return self.given is None or self.is_on

    def end_update(self, times: StepTimes | None) -> None:
        super().end_update(times)
        self._starts.clear()
