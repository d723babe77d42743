"""A method's read-only view of the run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sooner._torch_private import is_compiled_module
from sooner.distributed.collectives import Collectives
from sooner.distributed.reducer import Demands, GradientReducer
from sooner.errors import ConfigError
from sooner.optim.optimizers import runs_line_search
from sooner.runtime.budget import Budget
from sooner.runtime.interception import Around
from sooner.runtime.run_state import RunState
from sooner.runtime.surgery import replace_modules
from sooner.runtime.wrappers import TRAINING, Wrapper, Wrappers

Value = TypeVar("Value")


class AllMethods(Demands, Protocol):
    @property
    def freezes(self) -> bool: ...

    @property
    def replaces_optimizer(self) -> bool: ...


class Context:
    """It leads to no other method, and none of its attributes can be set."""

    __slots__ = ("_demands", "_name", "_reducer", "_run_state", "_stage")

    def __init__(
        self,
        run_state: RunState,
        demands: AllMethods,
        reducer: GradientReducer,
        name: str,
        stage: int,
    ) -> None:
        self._run_state, self._demands, self._reducer = run_state, demands, reducer
        self._name, self._stage = name, stage

    @property
    def model(self) -> nn.Module:
        return self._run_state.network

    @property
    def optimizer(self) -> Optimizer:
        """The one whose steps are the run's updates."""
        return self._run_state.optimizers[0]

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return tuple(self._run_state.optimizers)

    @property
    def budget(self) -> Budget:
        return self._run_state.keeper.budget

    @property
    def updates(self) -> int:
        return self.budget.updates

    @property
    def calls_per_update(self) -> int:
        """The calls of `optimizer.step()` that a method's accumulation makes into one update."""
        return self._demands.calls_per_update

    @property
    def seed(self) -> int:
        return self._run_state.seed

    @property
    def example(self) -> Any:
        """What the user passed as `example`, during `set_up`."""
        return self._run_state.example

    @property
    def loader(self) -> Any:
        """What the user passed as `loader`."""
        return self._run_state.loader()

    @property
    def is_sharded(self) -> bool:
        return self._run_state.is_sharded

    @property
    def is_compiled_by_user(self) -> bool:
        return self._run_state.is_compiled_by_user

    @property
    def has_compiled_modules(self) -> bool:
        """Whether the user has compiled the model, or any part of it."""
        return self.is_compiled_by_user or any(map(is_compiled_module, self.model.modules()))

    @property
    def is_pretrained(self) -> bool:
        """Judged when first asked, which all ranks must do at the same point."""
        return self._run_state.is_pretrained()

    @property
    def has_freezing(self) -> bool:
        """Whether any method freezes layers on some updates."""
        return self._demands.freezes

    @property
    def has_line_search(self) -> bool:
        """Whether an optimizer, or a method in its place, compares losses at nearby weights."""
        return self._demands.replaces_optimizer or any(map(runs_line_search, self.optimizers))

    def trained_parameters(self) -> dict[nn.Parameter, str]:
        """Those that an optimizer holds and the user has not frozen, with their names."""
        named = self._run_state.optimized_parameters()
        return {p: name for p, name in named.items() if p.requires_grad}

    def frozen_parameters(self) -> Sequence[Tensor]:
        """Those that any method keeps out of the coming update."""
        return self._demands.frozen_parameters()

    @property
    def collectives(self) -> Collectives | None:
        return self._run_state.ranks.collectives

    @property
    def ddp(self) -> DistributedDataParallel | None:
        ranks = self._run_state.ranks
        return ranks.attached if ranks.ddp is None else ranks.ddp

    @property
    def in_lockstep(self) -> bool:
        """Whether other ranks make the same updates as this one."""
        return self._run_state.ranks.in_lockstep

    @property
    def has_own_gradients(self) -> bool:
        """Whether the ranks hold different gradients when `optimizer.step()` begins."""
        return self._reducer.leaves_gradients_unequal

    def broadcast(self, value: Value) -> Value:
        """Rank 0's `value`, in `prepare` or `begin_update`. Every rank must call it."""
        return self._run_state.ranks.broadcast(value)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, under the same rule."""
        return self._run_state.ranks.gather(value)

    def any_reason(self, reason: str | None) -> str | None:
        """The first rank's that has one, under the same rule."""
        return next(filter(None, self.gather(reason)), None)

    def until_removal(self) -> ExitStack:
        """A new stack, which `remove()` closes if the method has not."""
        return self._run_state.cleanup.enter_context(ExitStack())

    def intercept(self, module: nn.Module, around: Around) -> Callable[[], None]:
        """Route one module's training passes through `around`. Returns what undoes it."""
        return self.wrappers.add(module, Wrapper(self._stage, self._name, TRAINING, around))

    @property
    def wrappers(self) -> Wrappers:
        return self._run_state.wrappers

    def replace_modules(self, replacements: Mapping[nn.Module, nn.Module]) -> None:
        """Surgery, in `set_up`. It is undone if set-up fails, but not by `remove()`."""
        if replacements and self._run_state.ranks.attached is not None:
            raise ConfigError(
                f"{self._name} replaces layers, which DistributedDataParallel would not "
                "notice. Call boost first, then wrap the model."
            )
        replace_modules(self.model, self.optimizer, replacements, self._run_state.rollback)
