"""MindSpore's entry point."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner.autotune.tuner import Tuner
from sooner.compat.freeze_opt import ListedFreezing
from sooner.compat.gradient_freeze import GradientFreeze
from sooner.compat.less_bn import CentralizationByName, LastRegisteredHead, LessBN
from sooner.config.files import ConfigSource
from sooner.config.resolve import Resolved, resolve
from sooner.config.schema import Config, validate
from sooner.distributed.ranks import announcing_errors
from sooner.errors import ConfigError
from sooner.levels import methods_for, overridden
from sooner.methods import Centralization, FNHead
from sooner.run import Run
from sooner.runtime.core import Runtime
from sooner.runtime.method import Freezes
from sooner.runtime.technique import Technique

_SECTIONS = ("common", "less_bn", "grad_freeze", "grad_accumulation", "dim_reduce")


class _FreezingByName(ListedFreezing):
    """Forms its groups at set-up, once surgery has had its turn."""

    def __init__(self, section: Any) -> None:
        super().__init__([], [], section.optimizer_state)
        self._planner = GradientFreeze(**section.model_dump())

    def set_up(self) -> None:
        self.groups, self.schedule = self._planner.plan(self.context.model, self.context.optimizer)
        super().set_up()


class AutoBoost:
    """Holds a level and a config, and applies them to a network and its optimizer."""

    def __init__(self, level: str = "O0", boost_config_dict: ConfigSource = None) -> None:
        resolved = resolve(level, boost_config_dict, ("O0", "O1", "O2"))
        if "recipe" in resolved.config.model_fields_set:
            raise ConfigError("AutoBoost takes no section 'recipe'. Pass this config to boost.")
        self.level = level
        self.boost_config = resolved.switches
        self._config = resolved.config
        # The latest `network_auto_process_train`'s, if it had anything to apply.
        self.run: Run | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The value in force for each key of MindSpore's sections."""
        sections = self._config.model_dump(exclude={"grad_freeze": {"optimizer_state"}})
        return {key: value for name in _SECTIONS for key, value in sections[name].items()}

    def network_auto_process_train(
        self, network: nn.Module, optimizer: Optimizer, *, example: Any = None
    ) -> tuple[nn.Module, Optimizer]:
        """Apply the switches that are on, in place. Train the results in an ordinary loop."""
        resolved = Resolved(self.level, self.boost_config, self._config)
        starts = self._config.common.gradient_split_groups
        chosen = methods_for(resolved)
        left_out = overridden(chosen)
        if methods := [self._by_name(method) for method in chosen if method.name not in left_out]:
            with announcing_errors(network):
                runtime = Runtime(
                    network,
                    optimizer,
                    methods,
                    make_tuner=Tuner.of,
                    example=example,
                    bucket_starts=starts,
                )
            runtime.meet_at_set_up()
            self.run = Run(runtime, self.level, left_out)
        return network, optimizer

    def network_auto_process_eval(self, network: nn.Module, *, example: Any = None) -> nn.Module:
        """Convert a fresh network as training did, so that the trained weights load into it."""
        if self.boost_config["less_bn"] and not self.boost_config["dim_reduce"]:
            LessBN(network, self._config.less_bn.fn_flag, example=example)
        return network

    def _by_name(self, method: Technique) -> Technique:
        if isinstance(method, FNHead):
            return LastRegisteredHead()
        if isinstance(method, Centralization):
            return CentralizationByName(method.groups)
        is_freezing = isinstance(method, Freezes) and method.freezes
        return _FreezingByName(self._config.grad_freeze) if is_freezing else method

    def _set(self, section: str, key: str, value: Any) -> None:
        values = self._config.model_dump(exclude_unset=True)
        values.setdefault(section, {})[key] = value
        self._config = validate(Config, values)

    def set_fn_flag(self, fn_flag: bool) -> None:
        self._set("less_bn", "fn_flag", fn_flag)

    def set_gc_flag(self, gc_flag: bool) -> None:
        self._set("less_bn", "gc_flag", gc_flag)

    def set_param_groups(self, param_groups: int) -> None:
        self._set("grad_freeze", "param_groups", param_groups)

    def set_freeze_type(self, freeze_type: int) -> None:
        self._set("grad_freeze", "freeze_type", freeze_type)

    def set_freeze_p(self, freeze_p: float) -> None:
        self._set("grad_freeze", "freeze_p", freeze_p)

    def set_total_steps(self, total_steps: int) -> None:
        self._set("grad_freeze", "total_steps", total_steps)

    def set_device_number(self, device_number: int) -> None:
        self._set("common", "device_number", device_number)

    def set_grad_accumulation_step(self, grad_accumulation_step: int) -> None:
        self._set("grad_accumulation", "grad_accumulation_step", grad_accumulation_step)

    def set_gradient_split_groups(self, gradient_split_groups: int | list[int] | None) -> None:
        self._set("common", "gradient_split_groups", gradient_split_groups)
