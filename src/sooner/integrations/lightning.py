"""`boost` inside Lightning."""

import math
from collections.abc import Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import nn

from sooner._torch_private import compiled_module, without_compiler
from sooner.errors import ConfigError, suggest
from sooner.integrations.lightning_last_moment import LastMoment
from sooner.integrations.metrics import log_to_lightning
from sooner.integrations.staged import Habits, StagedBoost, may_stop_early
from sooner.optim.optimizers import parameters_of
from sooner.run import Run
from sooner.runtime.core import runtime_of


class LightningCallback(LastMoment):
    """Takes the arguments of `sooner.boost`, and finds `total_steps` itself.

    It boosts the child that holds all of an optimizer's parameters, since `training_step` often
    calls that directly, and otherwise the LightningModule. `module` names another submodule. Once
    `fit` has begun, `runs` holds a `Run` for each optimizer, and `run` the first. With
    `last_moment`, a signal or a dead peer makes the trainer save its last step as `last.ckpt`.
    """

    def __init__(
        self,
        level: str = "safe",
        *,
        module: str | None = None,
        last_moment: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(is_on=last_moment)
        self._staged, self._module = StagedBoost(level, options), module
        self.runs: list[Run] = []

    @property
    def run(self) -> Run | None:
        return self.runs[0] if self.runs else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for kind, name in ((DeepSpeedStrategy, "DeepSpeed"), (FSDPStrategy, "FSDP1")):
            if isinstance(trainer.strategy, kind):
                raise ConfigError(f'{name} cannot be boosted. Use strategy="ddp", or FSDP2.')
        # In every stage, since a checkpoint fits only a model that is converted in the same way.
        if trained := {p for p in pl_module.parameters() if p.requires_grad}:
            self._staged.operate(self._network(pl_module, trained), None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        is_cap = may_stop_early(trainer.callbacks)  # type: ignore[attr-defined]
        steps = math.inf if is_cap else _steps_of_this_fit(trainer)
        habits = Habits(
            steps=int(steps) if 0 < steps < math.inf else None,
            accumulates=trainer.accumulate_grad_batches > 1,
            clips=bool(trainer.gradient_clip_val),
            compiles=any(compiled_module(module) is not None for module in pl_module.modules()),
            is_distributed=trainer.world_size > 1,
        )
        networks = [self._network(pl_module, parameters_of(o)) for o in trainer.optimizers]
        if len(set(networks)) < len(networks):
            raise ConfigError(
                "Two optimizers train the same module, and a module has one run. Give each "
                "optimizer a child module of its own."
            )
        self._staged.release_all_but(networks)
        # Lightning loads the optimizers' state after this hook.
        self.runs = [
            self._staged.boost(network, optimizer, habits, resumes=False)
            for network, optimizer in zip(networks, trainer.optimizers, strict=True)
        ]
        for runtime in map(runtime_of, trainer.optimizers):
            if runtime is not None and not pl_module.automatic_optimization:
                runtime.reducer.known_reason = "Lightning drives it under manual optimization"

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        log_to_lightning(trainer, self.runs)

    def _network(self, pl_module: nn.Module, parameters: Collection[Any]) -> nn.Module:
        modules = dict(pl_module.named_modules())
        if self._module is not None and self._module not in modules:
            raise ConfigError(
                f"There is no module {self._module!r}. {suggest(self._module, modules)}"
            )
        holders = (
            child
            for child in pl_module.children()
            if type(child).forward is not nn.Module.forward
            and set(child.parameters()) >= set(parameters)
        )
        network = next(holders, pl_module) if self._module is None else modules[self._module]
        return without_compiler(network)


def _steps_of_this_fit(trainer: Trainer) -> float:
    """A trainer's counts go on in a second `fit`, but its optimizers start anew."""
    steps = trainer.estimated_stepping_batches
    if trainer.ckpt_path is not None or not trainer.global_step:
        return steps  # a checkpoint brings the run's own count along
    limits = [math.inf if trainer.max_steps == -1 else trainer.max_steps - trainer.global_step]
    if (epochs := trainer.max_epochs or -1) > 0 and trainer.num_training_batches < math.inf:
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits.append(per_epoch * (epochs - trainer.current_epoch))
    return min(limits)
