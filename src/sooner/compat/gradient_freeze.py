"""Freezing groups by parameter name and registration order."""

from torch import nn
from torch.optim import Optimizer

from sooner.compat.freeze_opt import FreezeOpt, Groups
from sooner.errors import warn
from sooner.functional import FreezeSchedule, first_trained_indices
from sooner.layers import RemovedNorm
from sooner.optim.optimizers import parameters_of, require_optimizer


class GradientFreeze:
    """Builds the groups and the schedule of gradient freezing."""

    def __init__(
        self,
        param_groups: int,
        freeze_type: int,
        freeze_p: float,
        total_steps: int,
        *,
        seed: int = 0,
        optimizer_state: str = "shared",
    ) -> None:
        FreezeSchedule(param_groups, freeze_type, freeze_p, total_steps)  # checks the arguments
        self._param_groups, self._settings = param_groups, (freeze_type, freeze_p, total_steps)
        self._seed, self._optimizer_state = seed, optimizer_state

    def split_parameters_groups(self, net: nn.Module, n: int) -> list[list[nn.Parameter]]:
        """The parameters that each of `n` depths trains. Fewer if the network has fewer units."""
        entries: list[tuple[str, nn.Parameter | None]] = []
        seen: set[nn.Parameter] = set()
        for path, module in net.named_modules():
            if isinstance(module, RemovedNorm):
                entries += [(f"{path}.{name}", None) for name in module.removed_parameters]
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.requires_grad and parameter not in seen:
                    seen.add(parameter)
                    entries.append((name, parameter))
        may_open = ["bn" not in name and "bias" not in name for name, _ in entries]
        starts = first_trained_indices(may_open, n)
        if len(starts) < n:
            warn(f"the network has only {len(starts)} units to freeze, too few for {n} groups.")
        return [[p for _, p in entries[start:] if p is not None] for start in starts]

    def generate_freeze_index_sequence(
        self, n: int, strategy: int, p: float, total_steps: int
    ) -> list[int]:
        """The depth of each update, for `n` groups."""
        return list(FreezeSchedule(n, strategy, p, total_steps, self._seed))

    def plan(self, network: nn.Module, optimizer: Optimizer) -> tuple[Groups, FreezeSchedule]:
        """The groups, limited to what `optimizer` holds, and their schedule."""
        require_optimizer(optimizer)
        held = parameters_of(optimizer)
        groups = self.split_parameters_groups(network, self._param_groups)
        # What the optimizer holds besides, such as a loss's own weights, is never frozen.
        frozen = [set(groups[0]) - set(group) for group in groups]
        trained = [[p for p in held if p not in prefix] for prefix in frozen]
        return trained, FreezeSchedule(len(groups), *self._settings, self._seed)

    def freeze_generate(
        self, network: nn.Module, optimizer: Optimizer
    ) -> tuple[nn.Module, FreezeOpt]:
        """The network, and the optimizer to train it with from now on."""
        groups, schedule = self.plan(network, optimizer)
        wrapper = FreezeOpt(optimizer, groups, schedule, optimizer_state=self._optimizer_state)
        try:
            wrapper.bind(network)
        except BaseException:
            wrapper.runtime.cleanup.close()
            raise
        return network, wrapper
